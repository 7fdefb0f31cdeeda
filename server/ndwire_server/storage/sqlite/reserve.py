"""Disk space that is held in a file, so that deletes can be recorded once the disk is full."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ndwire_server.storage.disk import HEADROOM

_MIB = 1 << 20
_LEAST = 2 * _MIB
# It is given up a little at a time, since whatever filled the disk may take what is left over.
_STEP = 64 << 10


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "ndwire-reserve"
        self._wanted = _LEAST

    @property
    def size(self) -> int:
        try:
            return self._path.stat().st_size
        except OSError:
            return 0

    @property
    def is_whole(self) -> bool:
        return self.size >= self._wanted

    def fit(self, database_bytes: int) -> None:
        """Sizes it for a database, and fills it as far as the disk has room.

        No transaction writes more to the log than the database holds, so a small one needs less.
        """
        self._wanted = min(_LEAST + database_bytes // _MIB * _MIB, HEADROOM)
        self.refill()

    def refill(self) -> None:
        with suppress(OSError):
            missing = self._wanted - self.size
            if missing < 0:
                os.truncate(self._path, self._wanted)
            elif missing and (spare := shutil.disk_usage(self._path.parent).free - _STEP) > 0:
                # A file system may store zeros in no space at all.
                with self._path.open("ab") as file:
                    file.write(os.urandom(min(missing, spare)))

    def release(self) -> bool:
        """Gives a part of it back to the disk. Returns whether there was any."""
        with suppress(OSError):
            if size := self.size:
                os.truncate(self._path, max(size - _STEP, 0))
                return True
        return False
