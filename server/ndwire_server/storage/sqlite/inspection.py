"""Looks for damage in a data directory that no server has open, and changes nothing in it."""

import os
import sqlite3
import sys
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from ndwire.errors import quote
from ndwire.wire.jobs import STATES
from ndwire_server.storage.blob_files import BlobFiles
from ndwire_server.storage.sqlite.errors import sqlite_code
from ndwire_server.storage.sqlite.manifest import SELECT_RECORDS, Manifest, NameKey, NameRecord
from ndwire_server.storage.sqlite.schema import DATABASE, LOG, MARKER, SELECT_COMMITS
from ndwire_server.storage.sqlite.wal import read_log

LOCK_SECONDS = 2.0
"""How long to wait for the lock: enough for a server that was just killed to be gone."""


def _have_type(kind: str, *columns: str) -> str:
    return " AND ".join(f"typeof({column}) = '{kind}'" for column in columns)


IS_SOUND_NAME = f"{_have_type('text', 'owner', 'name')} AND {_have_type('real', 'saved')}"
IS_SOUND_BLOB = "typeof(size) = 'integer' AND typeof(data) IN ('blob', 'null')"
SELECT_DAMAGED_JOBS = f"""
    SELECT seq, id FROM jobs WHERE NOT (
        state IN {tuple(STATES)}
        AND {_have_type("text", "id", "owner", "name", "device", "bookmark")}
        AND {_have_type("real", "created", "updated")} AND {_have_type("integer", "priority")}
        AND min(succeeded, failed) >= 0 AND succeeded + failed IS
            (SELECT coalesce(sum(count), 0) FROM units WHERE job = seq AND state = 'done')
        AND (state = 'cancelled' OR items IS
            (SELECT coalesce(sum(count), 0) FROM units WHERE job = seq))
    ) OR EXISTS (
        SELECT 1 FROM units WHERE job = seq AND state != 'done' AND NOT EXISTS (
            SELECT 1 FROM job_blobs WHERE units.state IN ('waiting', 'running')
            AND job = seq AND role = 'input' AND name = batch_first || '/' || units.blob
        )
    )
"""
SELECT_REFERENCED = "SELECT blob FROM names UNION SELECT blob FROM job_blobs"
_WITHOUT_LOCKS = "vfs=win32-none" if sys.platform == "win32" else "vfs=unix-none"
# The others, such as a file that may not be read, are no sign of damage.
_DAMAGE_CODES = (0, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# Where the file's header says which versions of SQLite may write it, and the highest that there is.
_WRITE_VERSION_OFFSET, _WAL_VERSION = 18, 2


def read_format(path: Path) -> int | None:
    """The directory's version: 0 for a new one, and None if its marker is damaged."""
    try:
        return int((path / MARKER).read_bytes())
    except FileNotFoundError:
        return 0
    except ValueError:
        return None


def connect_read_only(database: Path, options: str) -> sqlite3.Connection:
    # With its slashes escaped too, no path can be taken for a host.
    name = urllib.parse.quote(os.fsencode(database.absolute()), safe="")
    db = sqlite3.connect(f"file:{name}?mode=ro&{options}", timeout=LOCK_SECONDS, uri=True)
    # In this mode SQLite indexes the log in memory, and needs no room on the disk.
    db.execute("PRAGMA locking_mode = EXCLUSIVE")
    return db


def has_schema(db: sqlite3.Connection, model: sqlite3.Connection) -> bool:
    """Whether it has each of the model's tables and indexes, as the model defines them."""
    sql = "SELECT type, name, tbl_name, sql FROM sqlite_master"
    return set(model.execute(sql)) <= set(db.execute(sql))


def is_damage(cause: Exception) -> bool:
    """Whether a failure to read a database means that it is damaged."""
    return sqlite_code(cause) in _DAMAGE_CODES


def find_damage(path: Path, migrations: Sequence[str]) -> str | None:
    """Describes the first damage to the database. Blobs' bytes are checked as they are read.

    Raises if another server has the directory, or its format is newer than `migrations`.
    """
    marked, database = read_format(path), path / DATABASE
    if marked and marked > len(migrations):
        raise ValueError(
            f"its format is version {marked}, and this ndwire reads up to {len(migrations)}"
        )
    # SQLite takes a file of one byte for a new database, and deletes the log beside that.
    if not database.exists() or database.stat().st_size <= 1:
        is_new = marked == 0 and not _has_had_tables(path)
        return None if is_new else f"{DATABASE} is missing or empty"
    _require_unused(database)
    if marked is None:
        return f"{MARKER} does not hold a number"
    log = read_log(path / LOG)
    # A power cut may leave a gap among commits that were not synced, so a count knows better.
    if log.has_gap and Manifest(path).read_commits() is None:
        return f"{LOG} has a damaged frame, and SQLite would drop the changes after it"
    # As it closed, an ordinary connection would delete a damaged log. So would a reader that found
    # nothing to replay, unless it is told to leave the log unopened.
    options = _WITHOUT_LOCKS if log.has_commits else "immutable=1"
    try:
        with closing(connect_read_only(database, options)) as db:
            return next(_faults(path, db, migrations), None)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as cause:
        if not is_damage(cause):
            raise
        return f"{DATABASE} cannot be read ({quote(str(cause))})"


def _has_had_tables(path: Path) -> bool:
    """Whether the directory has blobs or a manifest, both of which are made after the tables."""
    return BlobFiles(path).folder.exists() or Manifest(path).read_commits() is not None


def _require_unused(database: Path) -> None:
    """Raises SQLITE_BUSY if a server has the database open.

    A reader waits for that server's lock. If there is none, it fails to take its own before it has
    read anything, and that failure is ignored.
    """
    try:
        with closing(connect_read_only(database, "")) as db:
            db.execute("PRAGMA user_version")
    except sqlite3.DatabaseError as cause:
        if sqlite_code(cause) == sqlite3.SQLITE_BUSY:
            raise


def _faults(path: Path, db: sqlite3.Connection, migrations: Sequence[str]) -> Iterator[str]:
    """Yields descriptions of damage to the database, from its header down to its rows.

    Each check relies on those before it, so only the first fault is to be taken.
    """
    manifest = Manifest(path)
    recorded, records = manifest.read_commits(), manifest.read_records()
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version == 0:
        if _has_had_tables(path):
            yield f"{DATABASE} has lost its tables, as it does if {LOG} is missing or damaged"
        return
    with closing(sqlite3.connect(":memory:")) as model, (path / DATABASE).open("rb") as file:
        model.executescript(";".join(migrations[:version]))
        is_writable = file.read(_WRITE_VERSION_OFFSET + 1)[-1] <= _WAL_VERSION
        if not (is_writable and 0 < version <= len(migrations) and has_schema(db, model)):
            yield f"{DATABASE} has a damaged header or schema"

    (commits,) = db.execute(SELECT_COMMITS).fetchone()
    if not isinstance(commits, int):
        yield f"{DATABASE} has a damaged count of its changes"
    if (lost := max([recorded or 0, *(each.commit for each in records.values())]) - commits) > 0:
        yield (
            f"{DATABASE} lacks its last {lost} of {commits + lost} changes, so either {LOG} is "
            f"missing or damaged, or {DATABASE} is an older copy"
        )
    (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        yield f"{DATABASE} has a damaged page ({quote(verdict.splitlines()[-1])})"
    yield from _row_faults(db, records, BlobFiles(path))


def _row_faults(
    db: sqlite3.Connection, records: Mapping[NameKey, NameRecord], files: BlobFiles
) -> Iterator[str]:
    """Yields descriptions of rows that disagree with other rows, the manifest or the files.

    SQLite has no checksums, so a changed value shows only against another that it must fit.
    """
    for (key,) in db.execute(
        f"{SELECT_REFERENCED} EXCEPT SELECT id FROM blobs WHERE {IS_SOUND_BLOB}"
    ):
        yield f"{DATABASE} has lost the row of the blob {quote(key)}"
    for (name,) in db.execute(f"SELECT name FROM names WHERE NOT ({IS_SOUND_NAME})"):
        yield f"{DATABASE} has a damaged row for the tensor {quote(name)}"
    for row in db.execute(SELECT_RECORDS):
        found = NameRecord(*row)
        record = records.get(found.key, found)
        # A later save of the same blob changes only these.
        expected = record._replace(saved=found.saved, commit=found.commit)
        if record.blob == found.blob and found != expected:
            yield f"{DATABASE} has a damaged row for the tensor {quote(found.name)}"
    orphans = files.orphans({key for (key,) in db.execute("SELECT id FROM blobs")})
    for record in records.values():
        if record.blob in orphans:
            yield f"{DATABASE} has lost the tensor {quote(record.name)}, whose file is still there"
    # Text that is no longer UTF-8 fails as it is read.
    db.execute("SELECT name, device, bookmark FROM jobs").fetchall()
    for _, job_id in db.execute(SELECT_DAMAGED_JOBS):
        yield f"{DATABASE} has damaged rows for the job {quote(job_id)}"
