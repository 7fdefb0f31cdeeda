"""What the database should hold, kept outside it: how many commits, and each name's tensor.

SQLite cannot tell that it has lost its latest commits, and a blob's file does not say what it is.
The manifest shows the loss, and lets a recovery give the files their names back.

It is written after each commit, so it may lag behind the database and is never ahead of it. That
is why it needs no sync of its own, and why a write that fails is no failure of the commit.
"""

import hashlib
import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

# The count is overwritten in place, which a full disk allows, so its length never changes.
_COUNT_WIDTH = 20


class Record(NamedTuple):
    """A row of `names` joined with its blob's, and the number of a commit that had both."""

    owner: str
    name: str
    blob: int
    saved: float
    dtype: str
    shape: str
    size: int
    checksum: int
    commit: int = 0

    @property
    def key(self) -> tuple[str, str]:
        return self.owner, self.name

    def agrees_with(self, other: "Record") -> bool:
        return self[:-1] == other[:-1]


SELECT_RECORDS = (
    "SELECT owner, name, blob, saved, dtype, shape, size, checksum "
    "FROM names JOIN blobs ON blob = id"
)


def _encode(text: str) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text.encode()), text.encode())


def _read(path: Path) -> Any:
    """The JSON in a file. None if that is missing, or does not match its checksum."""
    with suppress(FileNotFoundError, ValueError):
        line = path.read_bytes()
        if _encode(text := line[9:-1].decode()) == line:
            return json.loads(text)
    return None


class Manifest:
    def __init__(self, directory: Path) -> None:
        self._folder = directory / "manifest"
        self._count = self._folder / "commits"

    def create(self) -> None:
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)

    def commits(self) -> int | None:
        """The number of the last durable commit. None if it is not known."""
        count: int | None = _read(self._count)
        return count

    def write_commits(self, count: int) -> None:
        def open_in_place(path: str, flags: int) -> int:
            return os.open(path, flags & ~os.O_TRUNC, 0o666)

        with suppress(OSError), open(self._count, "wb", opener=open_in_place) as file:
            file.write(_encode(str(count).rjust(_COUNT_WIDTH)))
            file.truncate()

    def records(self) -> dict[tuple[str, str], Record]:
        """By owner and name. A damaged one is left out."""
        found = map(_read, self._folder.glob("[0-9a-f]" * 32))
        return {(record := Record(*fields)).key: record for fields in found if fields}

    def has(self, owner: str, name: str) -> bool:
        return _read(self._path(owner, name)) is not None

    def write(self, record: Record) -> None:
        # ext4 would flush a file that is replaced in one step, and make each save wait for that.
        self.remove(*record.key)
        with suppress(OSError):
            self._path(*record.key).write_bytes(_encode(json.dumps(record)))

    def remove(self, owner: str, name: str) -> None:
        with suppress(OSError):
            self._path(owner, name).unlink()

    def _path(self, owner: str, name: str) -> Path:
        return self._folder / hashlib.sha256(json.dumps([owner, name]).encode()).hexdigest()[:32]
