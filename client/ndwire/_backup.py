"""Writes the files that a server sends as a backup into a folder."""

import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError

from ndwire._syncing import sync_file, sync_folder
from ndwire._transport.transport import Transport
from ndwire.errors import DataLoss, InvalidArgument, quote
from ndwire.v1.backup_pb2 import BackupResponse
from ndwire.wire.backups import MARKER, UNFINISHED, is_unfinished_backup
from ndwire.wire.chunks import view_chunk

_PATH = re.compile(r"ndwire[.-][a-z]{1,32}|manifest/[a-z]{4,32}|blobs/[0-9a-f]{16}")
_FOLDERS = "blobs", "manifest"
# The server's marker waits under this name, which `_PATH` does not match.
_NEXT_MARKER = f"{MARKER}.new"


@dataclass(frozen=True, kw_only=True)
class Damage:
    """Something that is damaged on the server, and so in its backup too."""

    kind: str
    """One of "tensor", "function" and "job", or "blob" if it was deleted during the backup."""
    name: str
    """Its name, or the id of a job or a blob."""
    tenant: str
    """Its owner."""
    problem: str
    """What is wrong with it."""


@dataclass(frozen=True, kw_only=True)
class BackupInfo:
    """What `Admin.backup` wrote."""

    files: int
    """How many files the backup has."""
    nbytes: int
    """Their size in all."""
    damaged: tuple[Damage, ...]
    """What could not be copied whole. Everything else is in the backup."""


def back_up(transport: Transport, folder: Path) -> BackupInfo:
    """Fills a new or empty folder with a backup, or leaves it as it was.

    The marker that gives a data directory's format is what makes it one. Until all else is on the
    disk, it says that the backup is unfinished, so no server starts on what a kill leaves.
    """
    is_new = _claim(folder)
    try:
        (folder / MARKER).write_bytes(UNFINISHED)
        sync_file(folder / MARKER)
        sync_folder(folder)
        info = transport.stream("Backup", b"", partial(_receive, folder))
        for each in (*(folder / name for name in _FOLDERS), folder):
            with os.scandir(each) as entries:
                for entry in entries:
                    if entry.is_file():
                        sync_file(Path(entry))
            sync_folder(each)
        (folder / _NEXT_MARKER).replace(folder / MARKER)
    except BaseException:
        with suppress(OSError):
            _clear(folder)
            (folder / MARKER).unlink()
            if is_new:
                folder.rmdir()
        raise
    sync_folder(folder)
    if is_new:
        # A folder may let its users add to it, but not read it.
        with suppress(PermissionError):
            sync_folder(folder.absolute().parent)
    return info


def _create(path: Path) -> BinaryIO:
    """Opens a new file that only its owner can read."""
    return open(path, "xb", opener=partial(os.open, mode=0o600))


def _claim(folder: Path) -> bool:
    """Creates the marker in an empty folder. Returns whether the folder had to be made."""
    is_new = not folder.exists()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if any(folder.iterdir()):
        what = "has an unfinished backup" if is_unfinished_backup(folder) else "is not empty"
        raise InvalidArgument(f"{str(folder)!r} {what}; back up to a new or empty folder")
    _create(folder / MARKER).close()
    return is_new


def _clear(folder: Path) -> None:
    """Removes what was received, and nothing that another program has put there."""
    for path in folder.iterdir():
        if path.name in _FOLDERS:
            shutil.rmtree(path)
        elif path.name != MARKER and (path.name == _NEXT_MARKER or _PATH.fullmatch(path.name)):
            path.unlink()


def _bad(why: str) -> DataLoss:
    return DataLoss(f"the backup did not arrive whole: {why}", "DATA_LOSS")


def _parse(message: bytes) -> BackupResponse:
    try:
        return BackupResponse.FromString(message)
    except DecodeError:
        raise _bad("a message cannot be parsed") from None


def _receive(folder: Path, messages: Iterator[bytes]) -> BackupInfo:
    """Writes one try's files, in place of an earlier try's, which were of another moment."""
    _clear(folder)
    for name in _FOLDERS:
        (folder / name).mkdir(0o700)
    files, nbytes, damaged = 0, 0, dict[Damage, None]()
    for part in map(_parse, messages):
        if part.HasField("path"):
            nbytes += _receive_file(folder, part.path, messages)
            files += 1
        elif part.HasField("damage"):
            x = part.damage
            damaged[Damage(kind=x.kind, name=x.name, tenant=x.tenant, problem=x.problem)] = None
        elif not part.HasField("files"):
            raise _bad("a message is out of order")
        elif part.files != files or not (folder / _NEXT_MARKER).exists():
            raise _bad("some of its files are missing")
        else:
            return BackupInfo(files=files, nbytes=nbytes, damaged=tuple(damaged))
    raise _bad("it ended early")


def _receive_file(folder: Path, name: str, messages: Iterator[bytes]) -> int:
    """Writes a file's chunks, checks them, and returns their size."""
    if not _PATH.fullmatch(name):
        raise _bad(f"no data directory has a file {quote(name)}")
    if (path := folder / (_NEXT_MARKER if name == MARKER else name)).exists():
        raise _bad(f"{name} came twice")
    with _create(path) as file:
        crc = 0
        while True:
            chunk: bytes | memoryview | None = view_chunk(message := next(messages, b""))
            if chunk is None:
                if not (part := _parse(message)).HasField("chunk"):
                    break
                chunk = part.chunk
            file.write(chunk)
            crc = zlib.crc32(chunk, crc)
        if not part.HasField("crc32"):
            raise _bad(f"{name} was cut short")
        if part.crc32 != crc:
            raise _bad(f"{name} does not match its checksum")
        return file.tell()
