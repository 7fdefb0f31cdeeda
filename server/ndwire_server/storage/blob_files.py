"""The blob store of a data directory: a file for each blob, and an empty file for each mark."""

import os
import shutil
from collections.abc import Collection, Hashable, Iterable, Set
from contextlib import suppress
from pathlib import Path

import numpy as np

from ndwire._syncing import sync_file, sync_folder
from ndwire.wire.tensors import Array
from ndwire_server.storage.blob_store import BlobStore

_NAME = "[0-7]" + "[0-9a-f]" * 15


def _keys(folder: Path) -> set[int]:
    return {int(path.name, 16) for path in folder.glob(_NAME)}


class BlobFiles(BlobStore):
    def __init__(self, directory: Path) -> None:
        self.folder = directory / "blobs"
        self._marks = directory / "pending"

    def path(self, key: int) -> Path:
        return self.folder / f"{key:016x}"

    def keys(self) -> set[int]:
        """The keys of all the files, pending or not."""
        return _keys(self.folder)

    @property
    def location(self) -> str:
        return str(self.folder)

    def name(self, key: int) -> str:
        return f"{self.folder.name}/{key:016x}"

    def open(self) -> None:
        self.folder.mkdir(exist_ok=True)
        sync_folder(self.folder.parent)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.folder).free

    def write(self, key: int, parts: Iterable[Array]) -> None:
        self._touch_mark(key)
        with self.path(key).open("xb") as file:
            for part in parts:
                file.write(part.data)

    def link(self, old: int, key: int) -> None:
        self._touch_mark(key)
        self.path(key).hardlink_to(self.path(old))

    def links(self, key: int) -> tuple[Hashable, int]:
        status = self.path(key).stat()
        return (status.st_dev, status.st_ino), status.st_nlink

    def write_at(self, key: int, start: int, parts: Iterable[Array]) -> None:
        self.truncate(key, start)
        with self.path(key).open("ab") as file:
            for part in parts:
                file.write(part.data)

    def truncate(self, key: int, size: int) -> None:
        if (path := self.path(key)).stat().st_size > size:
            os.truncate(path, size)

    def sync(self, key: int) -> None:
        sync_file(self.path(key))
        sync_folder(self.folder)

    def size(self, key: int) -> int | None:
        path = self.path(key)
        return path.stat().st_size if path.exists() else None

    def read_into(self, key: int, flat: Array, start: int = 0) -> int:
        with self.path(key).open("rb") as file:
            file.seek(start)
            return file.readinto(flat.data)

    def map(self, key: int, size: int) -> Array:
        try:
            return np.memmap(self.path(key), np.uint8, "r", shape=size)
        except ValueError as cause:
            raise OSError("the file is cut short") from cause

    def remove(self, key: int) -> None:
        # Windows refuses to delete a file that is mapped.
        with suppress(OSError):
            self.path(key).unlink(missing_ok=True)
            self.unmark(key)

    def mark(self, keys: Collection[int]) -> None:
        for key in keys:
            self._touch_mark(key)
        if keys:
            with suppress(OSError):
                sync_folder(self._marks)

    def _touch_mark(self, key: int) -> None:
        # A full disk must not stop a delete. Without its mark, a file is only kept too long.
        with suppress(OSError):
            self._marks.mkdir(exist_ok=True)
            (self._marks / f"{key:016x}").touch()

    def unmark(self, key: int) -> None:
        with suppress(OSError):
            (self._marks / f"{key:016x}").unlink()

    def sweep(self, rows: Set[int]) -> None:
        for key in _keys(self._marks):
            if key in rows:
                self.unmark(key)
            else:
                self.remove(key)

    def orphans(self, rows: Set[int]) -> set[int]:
        return self.keys() - rows - _keys(self._marks)
