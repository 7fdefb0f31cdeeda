"""What the database should hold, kept outside it: how many commits, and each name's tensor.

SQLite cannot tell that it has lost its latest commits, and a blob's file does not say what it is.
The manifest shows the loss, and lets a recovery give the files their names back.

It is written after each commit, so it may lag behind the database and is never ahead of it. That
is why it needs no sync at each commit, and why a write that fails is no failure of the commit.
"""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ndwire_server.storage.disk import replace_file

NameKey: TypeAlias = tuple[str, str]
"""A tenant and a name."""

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

    @property
    def key(self) -> NameKey:
        return self.tenant, self.name


SELECT_RECORDS = (
    "SELECT owner, name, blob, saved, dtype, shape, size, checksum "
    "FROM names JOIN blobs ON blob = id"
)


def _encode(text: str) -> bytes:
    # The line break comes first, so that a line that was cut off does not spoil the next.
    return b"\n%08x %s" % (zlib.crc32(text.encode()), text.encode())


def _read(path: Path) -> Iterator[Any]:
    """Yields the JSON value of each line that matches its checksum."""
    with suppress(FileNotFoundError):
        for line in path.read_bytes().split(b"\n"):
            if b"%08x" % zlib.crc32(line[9:]) == line[:8] and line[9:]:
                yield json.loads(line[9:])


class Manifest:
    """Reads and writes the two files in `manifest/`.

    `commits` has the count of durable commits. `names` has a line for each save and delete, and is
    written anew once most of them are outdated.
    """

    def __init__(self, directory: Path) -> None:
        self._folder = directory / "manifest"
        self._count, self._names = self._folder / "commits", self._folder / "names"
        self._records: dict[NameKey, NameRecord] = {}
        self._commits = 0
        self._lines = 0
        self._is_behind = False
        """A write of `names` has failed."""

    def read_commits(self) -> int | None:
        """The number of the last durable commit. None if it is not known."""
        return next(_read(self._count), None)

    def read_records(self) -> dict[NameKey, NameRecord]:
        """Reads the latest record of each name that has not been deleted."""
        latest = {(tenant, name): rest for tenant, name, *rest in _read(self._names)}
        return {key: NameRecord(*key, *rest) for key, rest in latest.items() if rest}

    def start(self, commits: int, records: Iterable[NameRecord]) -> None:
        """Writes the manifest anew from the database, since it may be behind or missing."""
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
        self.write_commits(commits)
        self._records = {record.key: record._replace(commit=commits) for record in records}
        self._rewrite()

    def write_commits(self, count: int) -> None:
        """Records the number of the latest durable commit."""

        def open_in_place(path: str, flags: int) -> int:
            return os.open(path, flags & ~os.O_TRUNC, 0o666)

        self._commits = count
        with suppress(OSError), open(self._count, "wb", opener=open_in_place) as file:
            file.write(_encode(str(count).rjust(_COUNT_WIDTH)))
            file.truncate()

    def has(self, tenant: str, name: str) -> bool:
        return (tenant, name) in self._records

    def add(self, record: NameRecord) -> None:
        """Records a save that the latest durable commit made."""
        record = self._records[record.key] = record._replace(commit=self._commits)
        self._append(record)
        if self._is_behind or self._lines > 2 * len(self._records) + _SPARE_LINES:
            self._rewrite()

    def remove(self, tenant: str, name: str) -> None:
        if self._records.pop((tenant, name), None):
            self._append((tenant, name))

    def _append(self, fields: NameRecord | NameKey) -> None:
        self._lines += 1
        try:
            with self._names.open("ab") as file:
                file.write(_encode(json.dumps(fields)))
        except OSError:
            self._is_behind = True

    def _rewrite(self) -> None:
        try:
            replace_file(
                self._names, b"".join(map(_encode, map(json.dumps, self._records.values())))
            )
            self._lines, self._is_behind = len(self._records), False
        except OSError:
            self._is_behind = True
