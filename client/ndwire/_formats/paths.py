"""What the readers need of a place that holds files, and the local disk as one such place."""

import io
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import truediv
from pathlib import Path
from typing import NamedTuple, Protocol, Self

# The clock that Linux stamps files with. Python has no name for it.
_CLOCK_REALTIME_COARSE = 5
_LONGEST_TICK_NS = 20_000_000
_LOCAL_VERSION = re.compile(r"\w+-(?P<shared>\w+-[\w-]+-(?P<ctime>[0-9a-f]+))")


class FileChanged(OSError):
    """A file is no longer what it was when it was opened or listed."""

    def __init__(self) -> None:
        super().__init__("it has changed since it was opened")


class File(Protocol):
    """An open file, which one thread uses at a time."""

    @property
    def size(self) -> int: ...

    @property
    def version(self) -> str:
        """A short text that changes when the file does."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills a buffer of bytes. Raises `FileChanged` if the file has changed or is too short."""

    def close(self) -> None: ...


class Child(NamedTuple):
    """A name in a folder."""

    name: str
    is_folder: bool
    """Also true of a link to a folder."""
    is_link: bool = False


class FilePath(Protocol):
    """The path of a file or a folder, which need not exist. Messages show it by `str`.

    Its methods raise an `OSError`, which the readers word, or an `ndwire.Error`, which passes.
    """

    @property
    def name(self) -> str: ...

    @property
    def parent(self) -> "FilePath": ...

    @property
    def is_remote(self) -> bool:
        """Whether each read waits for a network, so that few, large or parallel ones pay."""

    def __truediv__(self, name: str, /) -> "FilePath":
        """Gives the path of one name in this folder."""

    def is_folder(self) -> bool:
        """Says whether it is a folder, or a link to one. What does not exist is none."""

    def children(self) -> Sequence[Child]:
        """Lists the whole folder, in any order."""

    def open(self) -> File:
        """Opens the file. Raises `FileNotFoundError` if there is none."""


class LocalFile:
    """A regular file, read through a descriptor that this object takes over.

    Open the descriptor with `O_NONBLOCK`, or a named pipe would wait for its writer.
    """

    def __init__(self, descriptor: int) -> None:
        try:
            status = os.fstat(descriptor)
            if stat.S_ISDIR(status.st_mode):
                raise IsADirectoryError("it is a folder")
            if not stat.S_ISREG(status.st_mode):
                raise OSError("it is no regular file")
        except OSError:
            os.close(descriptor)
            raise
        self._file = io.FileIO(descriptor)
        self._stamp = _stamp(status)
        self.size = status.st_size
        self.version = "{:x}-{:x}-{:x}-{:x}".format(*self._stamp)
        _outwait_writes(descriptor, status)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._file.seek(offset)
        while buffer:
            if not (count := self._file.readinto(buffer)):
                raise FileChanged
            buffer = buffer[count:]
        if _stamp(os.fstat(self._file.fileno())) != self._stamp:
            raise FileChanged

    def close(self) -> None:
        self._file.close()


def _stamp(status: os.stat_result) -> tuple[int, int, int, int]:
    # A writer can set mtime back, but not ctime. The device's number differs between machines.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def without_inode(version: str) -> str:
    """Gives the part of a file's version on which all hosts agree.

    Hosts may number a shared disk's inodes differently, so its size and times decide. Two files
    on different disks do not share a ctime, unless that is only to the millisecond or worse.
    """
    found = _LOCAL_VERSION.fullmatch(version)
    return found["shared"] if found and int(found["ctime"], 16) % 1_000_000 else version


def _outwait_writes(descriptor: int, status: os.stat_result) -> None:
    """Waits out the writes that would change a file's bytes and leave its times as they are."""
    if sys.platform == "linux":
        # All writes within one tick of the clock get the same time.
        while (
            0
            <= status.st_ctime_ns - time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
            < _LONGEST_TICK_NS
        ):
            time.sleep(0.0005)
        # A write is stamped as it starts. Unlike a read, this seek waits for it to end.
        with suppress(OSError):
            os.lseek(descriptor, 0, os.SEEK_DATA)


@dataclass(frozen=True, slots=True)
class LocalPath:
    """A path on the local disk, which reaches whatever its user may read."""

    path: Path
    is_remote = False

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent)

    def is_folder(self) -> bool:
        # Unlike pathlib's, this leaves a bad name for the read to report.
        return os.path.isdir(self.path)  # noqa: PTH112

    def children(self) -> list[Child]:
        with os.scandir(self.path) as found:
            return [Child(each.name, _is_folder(each), each.is_symlink()) for each in found]

    def open(self) -> LocalFile:
        flags = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
        return LocalFile(os.open(self.path, flags))


def _is_folder(found: os.DirEntry[str]) -> bool:
    try:
        return found.is_dir()
    except OSError:
        return False


def read_bytes(file: File, offset: int, count: int) -> bytes:
    """Reads `count` bytes, or as many as the file has from there."""
    buffer = bytearray(max(0, min(count, file.size - offset)))
    if buffer:
        file.read_into(offset, memoryview(buffer))
    return bytes(buffer)


def join(folder: FilePath, parts: Iterable[str]) -> FilePath:
    return reduce(truediv, parts, folder)


def open_if_there(path: FilePath) -> File | None:
    try:
        return path.open()
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: FilePath) -> bool:
    """Says whether there is a file or a folder at a path, even one that cannot be read."""
    try:
        path.open().close()
    except (FileNotFoundError, NotADirectoryError):
        return path.is_folder()
    except OSError:
        pass
    return True
