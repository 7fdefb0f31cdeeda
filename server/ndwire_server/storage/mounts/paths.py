"""Paths in mounts. They refuse what could leave a mount, count bytes, and word failures."""

import errno
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ndwire._formats.paths import Child, File
from ndwire.errors import Error, error, quote
from ndwire_server.base.meter import METER
from ndwire_server.base.mounting import MountSetting
from ndwire_server.storage.mounts.store import LeadsOut, Names, Store, StoreDown, checkpoint

_MAX_PATH = 4096
# Surrogates stand for the bytes of a name that is not UTF-8, which no message could carry.
_BAD_CHARACTER = re.compile(r"[/\\\x00-\x1f\x7f\ud800-\udfff]")
# A disk's reads and writes stop for a cancel between pieces of this size.
_PIECE_BYTES = 16 << 20
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOTCONN, errno.ETIMEDOUT)


@dataclass(frozen=True, eq=False)
class Mount:
    setting: MountSetting
    store: Store


def check_names(path: str, names: Sequence[str]) -> None:
    """Raises unless each name can stand only for something directly inside a folder."""
    if len(path) > _MAX_PATH:
        why = f"it has over {_MAX_PATH} characters"
    elif ".." in names:
        why = "it has '..'"
    elif "" in names or "." in names:
        why = "it must be MOUNT/FOLDER/FILE, and not absolute, a URL, or have an empty part or '.'"
    elif any(map(_BAD_CHARACTER.search, names)):
        why = "it has a backslash or a control character, or is not UTF-8"
    else:
        return
    raise error("BAD_PATH", f"{quote(path)} is no path inside a mount: {why}")


@dataclass(frozen=True, slots=True)
class MountPath:
    """A `FilePath` that reaches only what is inside its mount. Its text starts with that name."""

    mount: Mount
    names: Names = ()

    def __str__(self) -> str:
        return "/".join((self.mount.setting.name, *self.names))

    def __truediv__(self, name: str) -> "MountPath":
        return MountPath(self.mount, (*self.names, name))

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else self.mount.setting.name

    @property
    def parent(self) -> "MountPath":
        return MountPath(self.mount, self.names[:-1])

    @property
    def is_remote(self) -> bool:
        return self.mount.store.is_remote

    def is_folder(self) -> bool:
        with self._using() as store:
            return store.is_folder(self.names)

    def children(self) -> Sequence[Child]:
        with self._using() as store:
            return store.children(self.names)

    def open(self) -> File:
        with self._using() as store:
            return _MountFile(self, store.open(self.names))

    def require_writable(self) -> None:
        if not self.mount.setting.writable:
            raise error("MOUNT_DENIED", f"the mount {quote(self.mount.setting.name)} is read-only")

    def write(self, pieces: Iterable[Any], replace: bool = True) -> bool:
        """Writes a whole file from contiguous buffers, and makes the folders that it needs.

        It is never visible in part, and is on disk when this returns. A link of its name is
        replaced, not followed. Without `replace`, it returns False if the name is taken.
        """
        with self._changing() as store, suppress(*[] if replace else [FileExistsError]):
            store.write(self.names, self._counted(pieces), replace)
            return True
        return False

    def delete(self) -> None:
        """Deletes the file, if there is one."""
        with self._changing() as store, suppress(FileNotFoundError):
            store.delete(self.names)

    def _counted(self, pieces: Iterable[Any]) -> Iterator[memoryview]:
        for whole in pieces:
            view = memoryview(whole)
            for start in range(0, view.nbytes, _PIECE_BYTES):
                checkpoint()
                yield (piece := view.cast("B")[start : start + _PIECE_BYTES])
                METER.mounted(self.mount.setting.label, "written", len(piece))

    @contextmanager
    def _using(self) -> Iterator[Store]:
        # Names also come from listings and from shard indexes, so each use checks them.
        check_names(str(self), self.names)
        checkpoint()
        try:
            yield self.mount.store
        except OSError as cause:
            raise self.reworded(cause) from None

    @contextmanager
    def _changing(self) -> Iterator[Store]:
        self.require_writable()
        if not self.names:
            raise error("BAD_PATH", f"{quote(str(self))} is a mount, and not a file in one")
        try:
            with self._using() as store:
                yield store
        except OSError as cause:
            if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                reason = "MOUNT_FULL"
            elif isinstance(cause, PermissionError) or cause.errno == errno.EROFS:
                reason = "MOUNT_DENIED"
            else:
                reason = "MOUNT_FAILED" if cause.errno == errno.EIO else "BAD_PATH"
            why = cause.strerror or cause
            raise error(reason, f"{quote(str(self))} cannot be written: {why}") from None

    def reworded(self, cause: OSError) -> OSError | Error:
        """Gives a store's failure in a form that names none of the server's own paths."""
        if isinstance(cause, LeadsOut):
            return error("BAD_PATH", f"{quote(str(self))} has a link that leads out of its mount")
        if isinstance(cause, StoreDown) or cause.errno in _SHORTAGES:
            name, why = quote(self.mount.setting.name), cause.strerror or cause
            return error("MOUNT_FAILED", f"the mount {name} is unavailable: {why}")
        return OSError(cause.errno, cause.strerror) if cause.filename else cause


class _MountFile:
    """A store's file, whose reads are counted and can be cancelled."""

    def __init__(self, path: MountPath, file: File) -> None:
        self._path, self._file = path, file
        self.size, self.version = file.size, file.version

    def read_into(self, offset: int, buffer: memoryview) -> None:
        # A remote store cuts a read up itself, to have several pieces under way.
        step = max(len(buffer), 1) if self._path.is_remote else _PIECE_BYTES
        for start in range(0, len(buffer), step):
            checkpoint()
            piece = buffer[start : start + step]
            try:
                self._file.read_into(offset + start, piece)
            except OSError as cause:
                raise self._path.reworded(cause) from None
            METER.mounted(self._path.mount.setting.label, "read", len(piece))

    def close(self) -> None:
        self._file.close()
