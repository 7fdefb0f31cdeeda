"""Looks for damage in a data directory that no server has open, and changes nothing in it."""

import os
import sqlite3
import sys
import urllib.parse
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ndwire.errors import quote
from ndwire.wire.backups import is_unfinished_backup
from ndwire.wire.jobs import STATES
from ndwire_server.storage.blob_files import BlobFiles
from ndwire_server.storage.sqlite.errors import sqlite_code
from ndwire_server.storage.sqlite.manifest import (
    SELECT_RECORDS,
    Manifest,
    NameRecord,
    function_record,
)
from ndwire_server.storage.sqlite.schema import (
    DATABASE,
    LOG,
    MARKER,
    REFERRING_TABLES,
    SELECT_COMMITS,
)
from ndwire_server.storage.sqlite.wal import PAGE_BYTES, WalContents, read_log

LOCK_SECONDS = 2.0
"""How long to wait for the lock: enough for a server that was just killed to be gone."""


def _have_type(kind: str, *columns: str) -> str:
    return " AND ".join(f"typeof({column}) = '{kind}'" for column in columns)


IS_SOUND_NAME = f"{_have_type('text', 'owner', 'name')} AND {_have_type('real', 'saved')}"
IS_SOUND_BLOB = "typeof(size) = 'integer' AND typeof(data) IN ('blob', 'null')"
IS_SOUND_USAGE = f"""
    {_have_type("text", "day", "owner")} AND day IS date(day, '+0 days') AND day >= '0001'
    AND {_have_type("real", "cpu_seconds", "gpu_seconds")}
    AND {_have_type("integer", "received_bytes", "sent_bytes", "requests")}
    AND min(cpu_seconds, gpu_seconds, received_bytes, sent_bytes, requests) >= 0
"""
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
SELECT_DAMAGED_FUNCTIONS = f"""
    SELECT owner, name, version FROM functions WHERE NOT (
        {_have_type("text", "owner", "name", "request_id", "ports")}
        AND {_have_type("integer", "version", "size")} AND {_have_type("real", "published")}
        AND kind IN ('graph', 'onnx') AND batched IN (0, 1) AND json_valid(ports)
        AND (owner, name, version) IN
            (SELECT owner, name, version FROM function_blobs WHERE tensor = '')
    ) UNION SELECT owner, name, version FROM function_blobs WHERE blob NOT IN (SELECT id FROM blobs)
        OR (owner, name, version) NOT IN (SELECT owner, name, version FROM functions)
"""
_SELECT_MISCOUNTED = """
    SELECT name FROM functions LEFT JOIN function_names USING (owner, name)
    WHERE typeof(last_version) != 'integer' OR last_version < version
"""
SELECT_REFERENCED = " UNION ".join(f"SELECT blob FROM {table}" for table in REFERRING_TABLES)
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


def query_of(db: sqlite3.Connection) -> Callable[..., list[Any]]:
    return lambda sql, *values: db.execute(sql, values).fetchall()


def model_of(migrations: Sequence[str]) -> sqlite3.Connection:
    """Makes an empty database in memory, whose tables start on the pages that a real one's do."""
    model = sqlite3.connect(":memory:")
    settings = f"PRAGMA page_size = {PAGE_BYTES}", "PRAGMA auto_vacuum = INCREMENTAL"
    model.executescript(";".join((*settings, *migrations)))
    return model


def tables_of(db: sqlite3.Connection) -> list[str]:
    sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
    return [name for (name,) in db.execute(sql)]


def _add_later_tables(db: sqlite3.Connection, migrations: Sequence[str]) -> None:
    """Gives a connection to an older format the tables that it lacks, empty and in memory."""
    db.execute("PRAGMA temp_store = MEMORY")
    with closing(model_of(migrations)) as model:
        for table in set(tables_of(model)) - set(tables_of(db)):
            columns = (row[1] for row in model.execute(f"PRAGMA table_info({table})"))
            db.execute(f"CREATE TEMP TABLE {table} ({', '.join(columns)})")


def has_schema(db: sqlite3.Connection, model: sqlite3.Connection) -> bool:
    """Whether it has each of the model's tables and indexes, as the model defines them."""
    sql = "SELECT type, name, tbl_name, sql FROM sqlite_master"
    return set(model.execute(sql)) <= set(db.execute(sql))


def is_damage(cause: Exception) -> bool:
    """Whether a failure to read a database means that it is damaged."""
    return sqlite_code(cause) in _DAMAGE_CODES


def find_damage(path: Path, migrations: Sequence[str]) -> str | None:
    """Describes the first damage to the database. Blobs' bytes are checked as they are read.

    Raises if another server has the directory, it is an unfinished backup, or its format is newer
    than `migrations`.
    """
    if is_unfinished_backup(path):
        raise ValueError("it is a backup that was never finished")
    marked, database = read_format(path), path / DATABASE
    if marked and marked > len(migrations):
        raise ValueError(
            f"its format is version {marked}, and this ndwire reads up to {len(migrations)}"
        )
    if is_missing_or_empty(database):
        is_new = marked == 0 and not _has_had_tables(path)
        return None if is_new else f"{DATABASE} is missing or empty"
    require_unused(database)
    if marked is None:
        return f"{MARKER} does not hold a number"
    log = read_log(path / LOG)
    # A power cut may leave a gap among commits that were not synced, so a count knows better.
    if log.has_gap and Manifest(path).read_commits() is None:
        return f"{LOG} has a damaged frame, and SQLite would drop the changes after it"
    try:
        with closing(_connect_with_log(database, log)) as db:
            return next(_faults(path, db, migrations), None)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as cause:
        if not is_damage(cause):
            raise
        return f"{DATABASE} cannot be read ({quote(str(cause))})"


def is_missing_or_empty(database: Path) -> bool:
    # SQLite takes a file of one byte for a new database, and deletes the log beside that.
    return not database.exists() or database.stat().st_size <= 1


def _connect_with_log(database: Path, log: WalContents) -> sqlite3.Connection:
    # As it closed, an ordinary connection would delete a damaged log. So would a reader that found
    # nothing to replay, unless it is told to leave the log unopened.
    return connect_read_only(database, _WITHOUT_LOCKS if log.has_commits else "immutable=1")


@contextmanager
def read_database(path: Path, migrations: Sequence[str]) -> Iterator[sqlite3.Connection]:
    """Opens a database in which `find_damage` found none, with the newest format's tables."""
    with closing(_connect_with_log(path / DATABASE, read_log(path / LOG))) as db:
        _add_later_tables(db, migrations)
        yield db


def _has_had_tables(path: Path) -> bool:
    """Whether the directory has blobs or a manifest, both of which are made after the tables."""
    return BlobFiles(path).folder.exists() or Manifest(path).read_commits() is not None


def require_unused(database: Path) -> None:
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
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version == 0:
        if _has_had_tables(path):
            yield f"{DATABASE} has lost its tables, as it does if {LOG} is missing or damaged"
        return
    with closing(model_of(migrations[:version])) as model, (path / DATABASE).open("rb") as file:
        is_writable = file.read(_WRITE_VERSION_OFFSET + 1)[-1] <= _WAL_VERSION
        if not (is_writable and 0 < version <= len(migrations) and has_schema(db, model)):
            yield f"{DATABASE} has a damaged header or schema"

    (commits,) = db.execute(SELECT_COMMITS).fetchone()
    if not isinstance(commits, int):
        yield f"{DATABASE} has a damaged count of its changes"
    if (lost := manifest.read_latest_commit() - commits) > 0:
        yield (
            f"{DATABASE} lacks its last {lost} of {commits + lost} changes, so either {LOG} is "
            f"missing or damaged, or {DATABASE} is an older copy"
        )
    (verdict,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    if verdict != "ok":
        yield f"{DATABASE} has a damaged page ({quote(verdict.splitlines()[-1])})"
    _add_later_tables(db, migrations)
    orphans = BlobFiles(path).orphans({key for (key,) in db.execute("SELECT id FROM blobs")})
    yield from _row_faults(db, manifest, orphans)
    yield from _function_faults(db, manifest, orphans)


def _row_faults(
    db: sqlite3.Connection, manifest: Manifest, orphans: Container[int]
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
    records = manifest.names.read()
    for row in db.execute(SELECT_RECORDS):
        found = NameRecord(*row)
        record = records.get(found[:2], found)
        # A later save of the same blob changes only these.
        expected = record._replace(saved=found.saved, commit=found.commit)
        if record.blob == found.blob and found != expected:
            yield f"{DATABASE} has a damaged row for the tensor {quote(found.name)}"
    for record in records.values():
        if record.blob in orphans:
            yield f"{DATABASE} has lost the tensor {quote(record.name)}, whose file is still there"
    # Text that is no longer UTF-8 fails as it is read.
    db.execute("SELECT name, device, bookmark FROM jobs").fetchall()
    for _, job_id in db.execute(SELECT_DAMAGED_JOBS):
        yield f"{DATABASE} has damaged rows for the job {quote(job_id)}"
    for tenant, is_sound in db.execute(f"SELECT DISTINCT owner, {IS_SOUND_USAGE} FROM usage"):
        if not is_sound:
            yield f"{DATABASE} has a damaged row for the usage of {quote(tenant)}"


def _function_faults(
    db: sqlite3.Connection, manifest: Manifest, orphans: Container[int]
) -> Iterator[str]:
    """As `_row_faults`. An index repeats all of `shares`, so SQLite's own check covers that."""
    records, query = manifest.functions.read(), query_of(db)
    damaged = [name for _, name, _ in query(SELECT_DAMAGED_FUNCTIONS)]
    damaged += [name for (name,) in query(_SELECT_MISCOUNTED)]
    for row in query("SELECT * FROM functions"):
        found = function_record(query, row)
        if records.get(found[:3], found)._replace(commit=0) != found:
            damaged.append(found.name)
    counts = {row[:2]: row[2] for row in query("SELECT * FROM function_names")}
    for key, record in manifest.versions.read().items():
        if not isinstance(count := counts.get(key), int) or count < record.last_version:
            damaged.append(record.name)
    for name in damaged:
        yield f"{DATABASE} has damaged rows for the function {quote(name)}"
    for each in records.values():
        if any(key in orphans for _, key, *_ in each.blobs):
            yield f"{DATABASE} has lost the function {quote(each.name)}, whose file is still there"
