"""What the database should hold, kept outside it: how many commits, and its names and functions.

SQLite cannot tell that it has lost its latest commits, and a blob's file does not say what it is.
The manifest shows the loss, and lets a recovery give the files their names back.

It is written after each commit, so it may lag behind the database and is never ahead of it. That
is why it needs no sync at each commit, and why a write that fails is no failure of the commit.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from ndwire.wire.chunks import CHUNK_BYTES
from ndwire_server.storage.disk import replace_file
from ndwire_server.storage.sqlite.schema import MARKER

# The count is overwritten in place, which a full disk allows, so its length never changes.
_COUNT_WIDTH = 20
_SPARE_LINES = 1000


class NameRecord(NamedTuple):
    """A row of `names` joined with its blob's, and the number of a commit that had both."""

    tenant: str
    name: str
    blob: int
    saved: float
    dtype: str
    shape: str
    size: int
    checksum: int
    commit: int = 0


class FunctionRecord(NamedTuple):
    """All the rows of a function's version, which never change."""

    owner: str
    name: str
    version: int
    row: list[Any]
    """The rest of its row in `functions`."""
    blobs: list[list[Any]]
    """For each of its tensors, the name and then the row in `blobs`, without the data."""
    commit: int = 0


class VersionRecord(NamedTuple):
    """A row of `function_names`."""

    owner: str
    name: str
    last_version: int
    commit: int = 0


Record = TypeVar("Record", NameRecord, FunctionRecord, VersionRecord)
Query = Callable[..., Iterable[Any]]
"""Runs a statement with some values, and gives its rows."""

SELECT_RECORDS = (
    "SELECT owner, name, blob, saved, dtype, shape, size, checksum "
    "FROM names JOIN blobs ON blob = id"
)


def function_record(query: Query, row: tuple[Any, ...]) -> FunctionRecord:
    """Makes the record for a row of `functions`."""
    blobs = query(
        "SELECT tensor, id, dtype, shape, size, checksum FROM function_blobs JOIN blobs "
        "ON blob = id WHERE owner = ? AND name = ? AND version = ? ORDER BY tensor",
        *row[:3],
    )
    return FunctionRecord(row[0], row[1], row[2], list(row[3:]), list(map(list, blobs)))


def _encode(text: str) -> bytes:
    # The line break comes first, so that a line that was cut off does not spoil the next.
    return b"\n%08x %s" % (zlib.crc32(text.encode()), text.encode())


def _encode_count(count: int) -> bytes:
    return _encode(str(count).rjust(_COUNT_WIDTH))


def _pieces(records: Iterable[object]) -> Iterator[bytes]:
    """Yields a ledger's file a few lines at a time."""
    lines = map(_encode, map(json.dumps, records))
    while text := b"".join(islice(lines, 256)):
        yield from (text[i : i + CHUNK_BYTES] for i in range(0, len(text), CHUNK_BYTES))


def _read(path: Path) -> Iterator[Any]:
    """Yields the JSON value of each line that matches its checksum."""
    with suppress(FileNotFoundError):
        for line in path.read_bytes().split(b"\n"):
            if b"%08x" % zlib.crc32(line[9:]) == line[:8] and line[9:]:
                yield json.loads(line[9:])


class Ledger(Generic[Record]):
    """A file with a line for each record that is added or removed.

    A record's first `width` fields are its key. The file is written anew once most of its lines
    are outdated.
    """

    def __init__(self, path: Path, kind: type[Record], width: int) -> None:
        self.commit = 0
        """The number of the latest durable commit, which new records are given."""
        self._path = path
        self._kind: type[Record] = kind
        self._width = width
        self._records: dict[tuple[Any, ...], Record] = {}
        self._lines = 0
        self._is_behind = False
        """A write has failed."""

    def read(self) -> dict[tuple[Any, ...], Record]:
        """Reads the latest record of each key that has not been removed."""
        latest = {tuple(line[: self._width]): line for line in _read(self._path)}
        return {key: self._kind(*line) for key, line in latest.items() if line[self._width :]}

    def start(self, records: Iterable[Record]) -> None:
        self._records = {x[: self._width]: x._replace(commit=self.commit) for x in records}
        if self._records or self._path.exists():
            self._rewrite()

    def snapshot(self) -> Iterator[bytes]:
        """The pieces of a file with the records that it has now."""
        return _pieces(list(self._records.values()))

    def get(self, *key: object) -> Record | None:
        return self._records.get(key)

    def add(self, record: Record) -> None:
        """Records what the latest durable commit made."""
        record = self._records[record[: self._width]] = record._replace(commit=self.commit)
        self._append(record)
        if self._is_behind or self._lines > 2 * len(self._records) + _SPARE_LINES:
            self._rewrite()

    def remove(self, *key: object) -> None:
        if self._records.pop(key, None):
            self._append(key)

    def _append(self, fields: tuple[object, ...]) -> None:
        self._lines += 1
        try:
            with self._path.open("ab") as file:
                file.write(_encode(json.dumps(fields)))
        except OSError:
            self._is_behind = True

    def _rewrite(self) -> None:
        try:
            replace_file(self._path, b"".join(self.snapshot()))
            self._lines, self._is_behind = len(self._records), False
        except OSError:
            self._is_behind = True


class Manifest:
    """Reads and writes the files in `manifest/`: the count of durable commits, and the ledgers."""

    def __init__(self, directory: Path) -> None:
        self._folder = folder = directory / "manifest"
        self._count = folder / "commits"
        self._in_use = folder / "in-use"
        self._marker = directory / MARKER
        self.names = Ledger(folder / "names", NameRecord, 2)
        self.functions = Ledger(folder / "functions", FunctionRecord, 3)
        self.versions = Ledger(folder / "versions", VersionRecord, 2)
        self._ledgers: tuple[Ledger[Any], ...] = self.names, self.functions, self.versions

    def read_commits(self) -> int | None:
        """The number of the last durable commit. None if it is not known."""
        return next(_read(self._count), None)

    def read_latest_commit(self) -> int:
        """The highest number of a commit that any of its files has."""
        records = (record for ledger in self._ledgers for record in ledger.read().values())
        return max([self.read_commits() or 0, *(record.commit for record in records)])

    def start(self, commits: int, query: Query) -> None:
        """Writes the manifest anew from the database, since it may be behind or missing."""
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
        self.write_commits(commits)
        self.names.start(NameRecord(*row) for row in query(SELECT_RECORDS))
        self.functions.start(function_record(query, x) for x in query("SELECT * FROM functions"))
        self.versions.start(VersionRecord(*row) for row in query("SELECT * FROM function_names"))

    def mark_in_use(self, lost: Iterable[int]) -> None:
        """Records that a server is using the directory, and which blobs it already lacks."""
        with suppress(OSError):
            self._in_use.write_bytes(_encode(json.dumps([self._identity(), sorted(lost)])))

    def stop(self) -> None:
        """Records that no server is using the directory."""
        with suppress(OSError):
            self._in_use.unlink()

    def may_be_of_live_copy(self) -> bool:
        """Whether its server had not stopped, and its files have since been copied or changed.

        A kill and then `chown`, or a move to another disk, looks the same.
        """
        return any(self._marker.exists() and x != self._identity() for x, _ in _read(self._in_use))

    def read_earlier_losses(self) -> set[int]:
        """The keys of the blobs that a server which has not stopped began without."""
        return {key for _, lost in _read(self._in_use) for key in lost}

    def _identity(self) -> list[int]:
        """What a crash leaves as it was, and no tool can copy."""
        status = self._marker.stat()
        return [status.st_ino, status.st_ctime_ns]

    def snapshot(self, commits: int) -> dict[str, Iterable[bytes]]:
        """The pieces of each file that a backup needs, by its path."""
        return {
            "manifest/commits": [_encode_count(commits)],
            "manifest/names": self.names.snapshot(),
            "manifest/functions": self.functions.snapshot(),
            "manifest/versions": self.versions.snapshot(),
        }

    def write_commits(self, count: int) -> None:
        """Records the number of the latest durable commit."""

        def open_in_place(path: str, flags: int) -> int:
            return os.open(path, flags & ~os.O_TRUNC, 0o666)

        for ledger in self._ledgers:
            ledger.commit = count
        with suppress(OSError), open(self._count, "wb", opener=open_in_place) as file:
            file.write(_encode_count(count))
            file.truncate()
