"""Builds a new database from what is left of a damaged one, and from the manifest.

Nothing is deleted. The old database, its log and the files that nothing refers to are set aside.
"""

import logging
import shutil
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ndwire._syncing import sync_file, sync_folder
from ndwire.errors import quote
from ndwire_server.storage.blob_files import BlobFiles
from ndwire_server.storage.sqlite import schema
from ndwire_server.storage.sqlite.inspection import (
    IS_SOUND_BLOB,
    IS_SOUND_NAME,
    IS_SOUND_USAGE,
    SELECT_DAMAGED_FUNCTIONS,
    SELECT_DAMAGED_JOBS,
    SELECT_REFERENCED,
    connect_read_only,
    has_schema,
    is_damage,
    model_of,
    read_format,
    tables_of,
)
from ndwire_server.storage.sqlite.manifest import FunctionRecord, Manifest, NameRecord
from ndwire_server.storage.sqlite.wal import PAGE_BYTES, read_log

log = logging.getLogger(__name__)

# Where the header has the count of pages.
_LENGTH_OFFSET = 28
_SELECT_BLOB = f"SELECT * FROM blobs WHERE id = ? AND {IS_SOUND_BLOB}"


class Rebuilt(NamedTuple):
    """What a new database has, and what it lacks."""

    keys: set[int]
    """Those of its blobs."""
    losses: list[str]
    """Describes each tensor, function and job that could not be brought back."""
    doubts: list[str]
    """Describes those that are back, but perhaps not as they were."""


@contextmanager
def _ignoring_damage() -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as cause:
        if not is_damage(cause):
            raise


def _rows(old: sqlite3.Connection, sql: str, *values: object) -> Iterator[Any]:
    """Yields a query's rows, until it meets damage."""
    with _ignoring_damage():
        yield from old.execute(sql, values)


def _insert(new: sqlite3.Connection, table: str, row: tuple[object, ...]) -> None:
    """Inserts a row, unless it breaks a constraint or has the wrong length."""
    with _ignoring_damage():
        new.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(row))})", row)


def _copy_rows(old: sqlite3.Connection, new: sqlite3.Connection) -> None:
    for table in set(tables_of(new)) - {"blobs"}:
        sql = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
        columns = [name for (name,) in new.execute(sql, [table])]
        # A scan ends at a damaged page, so each table is read from both ends.
        for direction in ("ASC", "DESC"):
            order = ", ".join(f"{column} {direction}" for column in columns)
            for row in _rows(old, f"SELECT * FROM {table} NOT INDEXED ORDER BY {order}"):
                _insert(new, table, row)
    for (key,) in new.execute(SELECT_REFERENCED).fetchall():
        for row in _rows(old, _SELECT_BLOB, key):
            _insert(new, "blobs", row)


def _restore_name(
    old: sqlite3.Connection, new: sqlite3.Connection, record: NameRecord, commits: int
) -> None:
    """Gives a name the value that the manifest records, unless the database has a later one.

    If that value's bytes are lost, reading the name fails. It never gives an older value.
    """
    is_superseded = new.execute(
        "SELECT 1 FROM names JOIN blobs ON blob = id "
        "WHERE owner = ? AND name = ? AND blob != ? AND saved > ?",
        record[:4],
    ).fetchone()
    if record.commit > commits or not is_superseded:
        new.execute("REPLACE INTO names VALUES (?, ?, ?, ?)", record[:4])
        _restore_blob(
            old, new, record.blob, record.dtype, record.shape, record.size, record.checksum
        )


def _restore_blob(
    old: sqlite3.Connection, new: sqlite3.Connection, key: int, *rest: object
) -> None:
    data = next((row[-1] for row in _rows(old, _SELECT_BLOB, key)), None)
    new.execute("REPLACE INTO blobs VALUES (?, ?, ?, ?, ?, ?)", (key, *rest, data))


def _delete_version(new: sqlite3.Connection, key: tuple[object, ...]) -> None:
    for table in ("functions", "function_blobs"):
        new.execute(f"DELETE FROM {table} WHERE owner = ? AND name = ? AND version = ?", key)


def _restore_version(
    old: sqlite3.Connection, new: sqlite3.Connection, record: FunctionRecord
) -> None:
    """If some of its bytes are lost, calling it fails. No older version takes its place."""
    _delete_version(new, key := record[:3])
    _insert(new, "functions", (*key, *record.row))
    for tensor, blob, *rest in record.blobs:
        _insert(new, "function_blobs", (*key, tensor, blob))
        _restore_blob(old, new, blob, *rest)


def _restore_functions(
    old: sqlite3.Connection, new: sqlite3.Connection, manifest: Manifest, result: Rebuilt
) -> None:
    """Restores what the manifest records, drops versions that lack rows, and ends all sharing."""
    records = manifest.functions.read()
    for record in records.values():
        _restore_version(old, new, record)
    for owner, name, version in new.execute(SELECT_DAMAGED_FUNCTIONS).fetchall():
        _delete_version(new, (owner, name, version))
        result.losses.append(
            f"version {quote(version)} of the function {quote(name)} of {quote(owner)} is lost"
        )
    kept = set(new.execute("SELECT owner, name, version FROM functions"))
    for owner, name, version in kept - records.keys():
        result.doubts.append(
            f"version {version} of the function {quote(name)} of {quote(owner)} is not in the "
            "manifest, so it may have been deleted since"
        )
    new.execute("DELETE FROM function_names WHERE typeof(last_version) != 'integer'")
    new.executemany(
        "INSERT INTO function_names VALUES (?, ?, ?) ON CONFLICT (owner, name) "
        "DO UPDATE SET last_version = max(last_version, excluded.last_version)",
        [*kept, *(record[:3] for record in manifest.versions.read().values())],
    )
    # The change that ended a share may be among those that were lost.
    for kind, owner, name in set(new.execute("DELETE FROM shares RETURNING kind, owner, name")):
        what = "function" if kind == "function" else "tensor"
        result.doubts.append(f"the {what} {quote(name)} of {quote(owner)} is no longer shared")


def _drop_incomplete(old: sqlite3.Connection, new: sqlite3.Connection, losses: list[str]) -> None:
    """Deletes and lists the names, jobs and usage that are not whole, and then the unneeded rows.

    A job that has only lost results stays, and those items fail when they are read.
    """
    lacks_blob = "blob NOT IN (SELECT id FROM blobs)"
    for tenant, name in new.execute(
        f"DELETE FROM names WHERE {lacks_blob} OR NOT ({IS_SOUND_NAME}) RETURNING owner, name"
    ):
        losses.append(f"the tensor {quote(name)} of {quote(tenant)} is lost")
    for job_id, tenant in new.execute(
        f"SELECT DISTINCT id, owner FROM job_blobs JOIN jobs ON job = seq WHERE {lacks_blob}"
    ):
        losses.append(f"the job {quote(job_id)} of {quote(tenant)} has lost some of its data")
    new.execute(f"DELETE FROM job_blobs WHERE {lacks_blob}")
    owners = dict(new.execute("SELECT id, owner FROM jobs").fetchall())
    # The index of ids may outlive the table.
    known = {*owners, *(job_id for (job_id,) in _rows(old, "SELECT id FROM jobs ORDER BY id"))}
    new.execute(f"DELETE FROM jobs WHERE seq IN (SELECT seq FROM ({SELECT_DAMAGED_JOBS}))")
    for job_id in known - {job_id for (job_id,) in new.execute("SELECT id FROM jobs")}:
        whose = f" of {quote(owners[job_id])}" if job_id in owners else ""
        losses.append(f"the job {quote(job_id)}{whose} is lost; submit it again")
    for table in ("units", "failed_units", "job_blobs", "job_details", "outputs"):
        new.execute(f"DELETE FROM {table} WHERE job NOT IN (SELECT seq FROM jobs)")
    new.execute(schema.SUSPECT_ALL_UNITS)
    for day, tenant in new.execute(
        f"DELETE FROM usage WHERE NOT ({IS_SOUND_USAGE}) RETURNING day, owner"
    ):
        losses.append(f"the usage of {quote(tenant)} on {quote(day)} is lost")
    new.execute(f"DELETE FROM blobs WHERE id NOT IN ({SELECT_REFERENCED})")


def _create(draft: Path) -> sqlite3.Connection:
    new = sqlite3.connect(draft)
    new.executescript(
        f"PRAGMA page_size = {PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL;"
        f"PRAGMA journal_mode = OFF; PRAGMA temp_store = MEMORY; {';'.join(schema.MIGRATIONS)};"
        f"PRAGMA user_version = {len(schema.MIGRATIONS)}"
    )
    return new


def _replay(path: Path, image: Path) -> None:
    """Copies the database with every commit of its log, those beyond any damage too."""
    image.touch()
    with suppress(FileNotFoundError):
        shutil.copyfile(path / schema.DATABASE, image)
    with image.open("r+b") as file:
        for number, page in read_log(path / schema.LOG).pages.items():
            file.seek((number - 1) * PAGE_BYTES)
            file.write(page.data)


def _mend_schema(image: Path, version: int | None) -> None:
    """Replaces the image's header and schema, if they are damaged, with those of its format.

    That will do, since every database of a format has its tables start on the same pages.
    """
    with _ignoring_damage(), closing(_open_image(image)) as old:
        (own,) = old.execute("PRAGMA user_version").fetchone()
        with closing(model_of(schema.MIGRATIONS[:own])) as model:
            if own > 0 and has_schema(old, model):
                return
    with closing(model_of(schema.MIGRATIONS[: version or None])) as model:
        rows = model.execute("SELECT * FROM sqlite_master").fetchall()
        pages = max(model.execute("PRAGMA page_count").fetchone()[0], _pages(image))
    blank = image.with_suffix(".blank")
    with closing(sqlite3.connect(blank)) as db:
        db.executescript(
            f"PRAGMA page_size = {PAGE_BYTES}; CREATE TABLE t (x); DROP TABLE t; VACUUM"
        )
    with image.open("r+b") as file:
        file.write(blank.read_bytes()[:PAGE_BYTES])
        file.truncate(pages * PAGE_BYTES)
    blank.unlink()
    _forget_length(image)
    # A schema that outgrows the first page gets new ones at the end, so it overwrites no table's.
    with closing(sqlite3.connect(image)) as db:
        db.executescript("PRAGMA journal_mode = OFF; PRAGMA writable_schema = ON")
        db.executemany("INSERT INTO sqlite_master VALUES (?, ?, ?, ?, ?)", rows)
        db.commit()


def _pages(image: Path) -> int:
    return -(-image.stat().st_size // PAGE_BYTES)


def _forget_length(image: Path) -> None:
    with image.open("r+b") as file:
        # With no length in the header, SQLite goes by the file's.
        file.seek(_LENGTH_OFFSET)
        file.write(bytes(4))


def _open_image(image: Path) -> sqlite3.Connection:
    _forget_length(image)
    return connect_read_only(image, "immutable=1")


def rebuild(path: Path, draft: Path) -> Rebuilt:
    """Writes a new database at `draft`, and changes nothing outside that file's folder."""
    result = Rebuilt(set(), [], [])
    manifest, image = Manifest(path), draft.with_name("replayed.db")
    records = manifest.names.read()
    with ExitStack() as stack:
        new = stack.enter_context(closing(_create(draft)))
        _replay(path, image)
        stack.callback(image.unlink)
        _mend_schema(image, read_format(path))
        old = stack.enter_context(closing(_open_image(image)))
        commits = next((n for (n,) in _rows(old, schema.SELECT_COMMITS) if isinstance(n, int)), 0)
        _copy_rows(old, new)
        for record in records.values():
            _restore_name(old, new, record, commits)
        _restore_functions(old, new, manifest, result)
        _drop_incomplete(old, new, result.losses)
        for tenant, name in set(new.execute("SELECT owner, name FROM names")) - records.keys():
            result.doubts.append(
                f"the tensor {quote(name)} of {quote(tenant)} is not in the manifest, so it may "
                "have been replaced or deleted since it had this value"
            )
        new.execute(schema.SET_COMMITS, [manifest.read_latest_commit()])
        new.commit()
        result.keys.update(key for (key,) in new.execute("SELECT id FROM blobs"))
    return result


def recover(path: Path) -> None:
    """Replaces the database of a directory that no server has open."""
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("damaged-%Y%m%d-%H%M%S-"), dir=path))
    draft, files = aside / "rebuilt.db", BlobFiles(path)
    try:
        keys, losses, doubts = rebuild(path, draft)
        sync_file(draft)
    except BaseException:
        shutil.rmtree(aside)
        raise
    for loss in losses:
        log.error("%s", loss)
    for doubt in doubts:
        log.warning("%s", doubt)
    # The log goes first, since it must never be replayed over the new database.
    for name in (schema.LOG, schema.DATABASE, *[schema.MARKER] * (read_format(path) is None)):
        if (path / name).exists():
            (path / name).rename(aside / name)
    sync_folder(aside)
    draft.rename(path / schema.DATABASE)
    sync_folder(path)
    for key in (orphans := files.keys() - keys):
        files.path(key).rename(aside / files.path(key).name)
    log.warning(
        "the database was rebuilt. Jobs that it had lost are gone, and the others may be as they "
        "were earlier. Nothing is shared between tenants until it is shared again."
        " The old one, and %d files that nothing refers to, are in %r",
        *(len(orphans), str(aside)),
    )
