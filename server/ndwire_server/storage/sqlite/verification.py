"""Names all that a data directory has lost, for `ndwire verify` and a start on a careless copy.

`inspection` finds damage to the database, and `recovery` works out what that has cost.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ndwire.errors import DataLoss, InvalidArgument, Unavailable, quote
from ndwire_server.base.memory import HostMemory
from ndwire_server.storage.blob import Blob
from ndwire_server.storage.blob_files import BlobFiles
from ndwire_server.storage.sqlite import recovery
from ndwire_server.storage.sqlite.errors import sqlite_code
from ndwire_server.storage.sqlite.inspection import (
    connect_read_only,
    find_damage,
    is_missing_or_empty,
    query_of,
    read_database,
    require_unused,
)
from ndwire_server.storage.sqlite.manifest import Manifest
from ndwire_server.storage.sqlite.schema import DATABASE, LOG, MARKER, MIGRATIONS
from ndwire_server.storage.sqlite.tables import SqliteBlobTable
from ndwire_server.storage.tensor_cache import TensorCache

LIVE_COPY = "was copied while a server was using it, or was moved or chowned after a crash"

_SELECT_WITHOUT_RESULTS = """
    SELECT DISTINCT id, owner FROM units JOIN jobs ON job = seq
    WHERE units.state = 'done' AND blob NOT IN (SELECT id FROM blobs)
"""


class Verdict(NamedTuple):
    faults: list[str]
    """What is lost or damaged."""
    notes: list[str]
    """What an operator should know besides."""
    counts: dict[str, int]
    """How many tensors, function versions and jobs were checked."""


def _losses(path: Path, db: sqlite3.Connection, reads_files: bool) -> Iterator[tuple[int, str]]:
    """Describes each tensor, function and job that has a blob which is not whole, after its key.

    Without `reads_files`, it goes by the sizes of the blobs that are not in the database.
    """
    files, table = BlobFiles(path), SqliteBlobTable(query_of(db))
    cache = TensorCache(HostMemory(0))
    for (key,) in db.execute("SELECT id FROM blobs"):
        try:
            row = table.get(key)
            assert row
            blob = Blob(row, files, cache)
            is_read = reads_files or blob.data is not None
            problem = blob.find_damage() if is_read else blob.find_missing_bytes()
        except DataLoss as failure:
            problem = str(failure)
        for kind, name, tenant in table.referrers(key) if problem else ():
            yield key, f"the {kind} {quote(name)} of {quote(tenant)} is damaged: {problem}"


def _unknown_files(path: Path, db: sqlite3.Connection) -> list[str]:
    orphans = BlobFiles(path).orphans({key for (key,) in db.execute("SELECT id FROM blobs")})
    if not orphans:
        return []
    return [
        f"the database does not know {len(orphans)} of the files in blobs/, such as "
        f"{min(orphans):016x}, so it may lack the changes that saved them"
    ]


def find_copy_losses(path: Path) -> list[tuple[int, str]]:
    """Finds the blobs that a copy with a sound database lacks. It reads no blob's file.

    A file that the database does not know is no loss, since a crash too may leave one.
    """
    with read_database(path, MIGRATIONS) as db:
        return list(_losses(path, db, reads_files=False))


def _check_blobs(path: Path, db: sqlite3.Connection, verdict: Verdict) -> None:
    verdict.faults.extend(fault for _, fault in _losses(path, db, reads_files=True))
    for job_id, tenant in db.execute(_SELECT_WITHOUT_RESULTS):
        verdict.faults.append(f"the job {quote(job_id)} of {quote(tenant)} has lost some results")
    for what, table in (("tensors", "names"), ("function versions", "functions"), ("jobs", "jobs")):
        (verdict.counts[what],) = db.execute(f"SELECT count() FROM {table}").fetchone()


def _check_what_is_left(path: Path, verdict: Verdict) -> None:
    """Finds what `--recover` could not bring back, by a trial in a temporary folder."""
    with TemporaryDirectory(prefix="ndwire-verify-") as folder:
        draft = Path(folder, DATABASE)
        verdict.faults.extend(recovery.rebuild(path, draft).losses)
        with closing(connect_read_only(draft, "immutable=1")) as db:
            _check_blobs(path, db, verdict)
    verdict.notes.append(
        "a server refuses it. `ndwire serve --recover` brings back all but what is named here, "
        "and any jobs of which the database has lost every trace"
    )


def _verify(path: Path) -> Verdict:
    verdict = Verdict([], [], {})
    if Manifest(path).may_be_of_live_copy():
        verdict.notes.append(f"it {LIVE_COPY}; `ndwire admin backup` makes a consistent copy")
    if damage := find_damage(path, MIGRATIONS):
        verdict.faults.append(damage)
        _check_what_is_left(path, verdict)
    elif is_missing_or_empty(path / DATABASE):
        raise ValueError(f"it is not a data directory, since {DATABASE} is missing or empty")
    else:
        with read_database(path, MIGRATIONS) as db:
            _check_blobs(path, db, verdict)
            verdict.notes.extend(_unknown_files(path, db))
        # A server that started meanwhile may have changed what was being read.
        require_unused(path / DATABASE)
    return verdict._replace(faults=list(dict.fromkeys(verdict.faults)))


def verify(path: Path) -> Verdict:
    """Checks the database and every blob, and changes nothing. Raises if it cannot."""
    if not any((path / name).exists() for name in (MARKER, DATABASE, LOG, "manifest/commits")):
        why = f"it has no {DATABASE}" if path.is_dir() else "there is no such folder"
        raise InvalidArgument(f"{str(path)!r} is not a data directory: {why}")
    try:
        return _verify(path)
    except (OSError, sqlite3.Error, ValueError) as cause:
        why = str(cause)
        if sqlite_code(cause) == sqlite3.SQLITE_BUSY:
            why = "a server is using it. Stop that, or use `ndwire admin backup`, which checks too"
        raise Unavailable(f"cannot verify {str(path)!r}: {why}") from None


def check_database(path: Path) -> str | None:
    """Describes the first damage to a new backup's database, unless its format is too new."""
    try:
        return find_damage(path, MIGRATIONS)
    except ValueError:
        return None
    except sqlite3.Error as cause:
        raise Unavailable(f"cannot check the database of {str(path)!r}: {cause}") from None
