"""The files of large blobs, and the marks that say which of them a crash may leave behind.

A file is marked as pending from before it is made until its row is committed, and again from before
its row is deleted until it is gone. So a file with neither row nor mark has lost its row, and may
be the only copy of its tensor.
"""

from collections.abc import Collection, Set
from contextlib import suppress
from pathlib import Path

from ndwire_server.storage.disk import sync_folder

_NAME = "[0-7]" + "[0-9a-f]" * 15


def _keys(folder: Path) -> set[int]:
    return {int(path.name, 16) for path in folder.glob(_NAME)}


class BlobFiles:
    def __init__(self, directory: Path) -> None:
        self.folder = directory / "blobs"
        self._marks = directory / "pending"

    def path(self, key: int) -> Path:
        return self.folder / f"{key:016x}"

    def mark(self, key: int) -> None:
        # A full disk must not stop a delete. Without its mark, a file is only kept too long.
        with suppress(OSError):
            self._marks.mkdir(exist_ok=True)
            (self._marks / f"{key:016x}").touch()

    def mark_durably(self, keys: Collection[int]) -> None:
        """For files whose rows are being deleted, which a power cut must not turn into strays."""
        for key in keys:
            self.mark(key)
        if keys:
            with suppress(OSError):
                sync_folder(self._marks)

    def unmark(self, key: int) -> None:
        with suppress(OSError):
            (self._marks / f"{key:016x}").unlink()

    def remove(self, key: int) -> None:
        # One that stays, as a mapped file does on Windows, keeps its mark for the next sweep.
        with suppress(OSError):
            self.path(key).unlink(missing_ok=True)
            self.unmark(key)

    def sweep(self, rows: Set[int]) -> None:
        """Finishes what a crash interrupted. `rows` has the keys that the database has."""
        for key in _keys(self._marks):
            if key in rows:
                self.unmark(key)
            else:
                self.remove(key)

    def strays(self, rows: Set[int]) -> set[int]:
        """The keys of the files that have neither row nor mark."""
        return self.present() - rows - _keys(self._marks)

    def present(self) -> set[int]:
        return _keys(self.folder)
