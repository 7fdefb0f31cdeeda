"""Reads the database's file as it was at one moment, while commits go on.

Commits only add to the write-ahead log, and the file changes only at a checkpoint. So a snapshot
is a checkpoint, and then no other until the file has been read. It copies nothing.
"""

import shutil
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ndwire.errors import Error, error, within
from ndwire.wire.chunks import CHUNK_BYTES
from ndwire_server.storage.disk import disk_failure
from ndwire_server.storage.sqlite.schema import DATABASE, LOG


class DatabaseFile:
    """The file of a database that this process has open. `lock` is the database's."""

    def __init__(self, directory: Path, lock: threading.RLock) -> None:
        self._directory = directory
        self._lock = lock
        self._file: BinaryIO | None = None
        self.is_in_snapshot = False
        self._failure: Error | None = None
        self._log_bytes = 0

    @property
    def is_frozen(self) -> bool:
        """Whether a snapshot still needs the file to stay as it is."""
        return self.is_in_snapshot and not self._failure

    def freeze(self) -> Iterator[bytes]:
        """Starts a snapshot, just after a checkpoint, and returns the pieces of the file."""
        try:
            # Closing any descriptor of the file would lift SQLite's lock, so this one stays open.
            self._file = self._file or (self._directory / DATABASE).open("rb", buffering=0)
            self._file.seek(0)
            self._log_bytes = (self._directory / LOG).stat().st_size
        except OSError as cause:
            raise disk_failure(cause) from None
        self.is_in_snapshot, self._failure = True, None
        return iter(self._read, b"")

    def _read(self) -> bytes:
        with self._lock:
            if self._failure:
                raise within("", self._failure)
            assert self._file
            try:
                return self._file.read(CHUNK_BYTES)
            except OSError as cause:
                raise disk_failure(cause) from None

    def is_crowding_the_disk(self) -> bool:
        """Whether the log has taken more room since the snapshot began than is left."""
        with suppress(OSError):
            growth = (self._directory / LOG).stat().st_size - self._log_bytes
            return growth > shutil.disk_usage(self._directory).free
        return False

    def give_up(self) -> None:
        """Makes a snapshot fail, because the disk's lack of room calls for a checkpoint."""
        self._failure = error(
            "DISK_FULL",
            "the server's disk has no room for the changes that came while its database was being "
            "copied; make room, or back up when the server is less busy",
        )

    def close(self) -> None:
        """Call it only once SQLite has closed the database."""
        self._failure = error("SHUTTING_DOWN", "the server stopped during the backup")
        if self._file:
            self._file.close()
