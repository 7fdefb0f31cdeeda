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
from typing import Any

from ndwire.errors import quote
from ndwire_server.storage.blob_files import BlobFiles
from ndwire_server.storage.disk import sync_file, sync_folder
from ndwire_server.storage.sqlite import schema
from ndwire_server.storage.sqlite.inspection import (
    IS_SOUND_BLOB,
    IS_SOUND_NAME,
    SELECT_DAMAGED_JOBS,
    SELECT_REFERENCED,
    connect_read_only,
    has_schema,
    is_damage,
    read_format,
)
from ndwire_server.storage.sqlite.manifest import Manifest, NameRecord
from ndwire_server.storage.sqlite.wal import PAGE_BYTES, read_log

log = logging.getLogger(__name__)

# Where the header has the count of pages.
_LENGTH_OFFSET = 28
_ORDERS = {
    "names": ("owner", "name"),
    "jobs": ("seq",),
    "units": ("job", "first"),
    "job_blobs": ("job", "role", "name"),
}
_SELECT_BLOB = f"SELECT * FROM blobs WHERE id = ? AND {IS_SOUND_BLOB}"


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
    for table, columns in _ORDERS.items():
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
        data = next((row[-1] for row in _rows(old, _SELECT_BLOB, record.blob)), None)
        new.execute("REPLACE INTO names VALUES (?, ?, ?, ?)", record[:4])
        new.execute(
            "REPLACE INTO blobs VALUES (?, ?, ?, ?, ?, ?)",
            (record.blob, record.dtype, record.shape, record.size, record.checksum, data),
        )


def _drop_incomplete(old: sqlite3.Connection, new: sqlite3.Connection) -> None:
    """Deletes and logs the names and jobs that lack rows, and then the rows that nothing needs.

    A job that has only lost results stays, and those items fail when they are read.
    """
    lacks_blob = "blob NOT IN (SELECT id FROM blobs)"
    for tenant, name in new.execute(
        f"DELETE FROM names WHERE {lacks_blob} OR NOT ({IS_SOUND_NAME}) RETURNING owner, name"
    ):
        log.error("the tensor %s of %s is lost", quote(name), quote(tenant))
    new.execute(f"DELETE FROM job_blobs WHERE {lacks_blob}")
    known = {job_id for (job_id,) in new.execute("SELECT id FROM jobs")}
    # The index of ids may outlive the table.
    known.update(job_id for (job_id,) in _rows(old, "SELECT id FROM jobs ORDER BY id"))
    new.execute(f"DELETE FROM jobs WHERE seq IN (SELECT seq FROM ({SELECT_DAMAGED_JOBS}))")
    for job_id in known - {job_id for (job_id,) in new.execute("SELECT id FROM jobs")}:
        log.error("the job %s is lost; submit it again", quote(job_id))
    for table in ("units", "job_blobs"):
        new.execute(f"DELETE FROM {table} WHERE job NOT IN (SELECT seq FROM jobs)")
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


def _mend_first_page(image: Path, new: sqlite3.Connection, draft: Path) -> None:
    """Replaces the image's first page, which has the header and the schema, if it is damaged.

    A new database's first page will do, since its tables start on the same pages.
    """
    with _ignoring_damage(), closing(_open_image(image)) as old:
        if has_schema(old, new):
            return
    with image.open("r+b") as file:
        file.write(draft.read_bytes()[:PAGE_BYTES])


def _open_image(image: Path) -> sqlite3.Connection:
    with image.open("r+b") as file:
        # With no length in the header, SQLite goes by the file's.
        file.seek(_LENGTH_OFFSET)
        file.write(bytes(4))
    return connect_read_only(image, "immutable=1")


def _rebuild(path: Path, draft: Path) -> set[int]:
    """Writes the new database, and returns the keys of its blobs."""
    manifest, image = Manifest(path), draft.with_name("replayed.db")
    records = manifest.read_records()
    with ExitStack() as stack:
        new = stack.enter_context(closing(_create(draft)))
        _replay(path, image)
        stack.callback(image.unlink)
        _mend_first_page(image, new, draft)
        old = stack.enter_context(closing(_open_image(image)))
        commits = next((n for (n,) in _rows(old, schema.SELECT_COMMITS) if isinstance(n, int)), 0)
        _copy_rows(old, new)
        for record in records.values():
            _restore_name(old, new, record, commits)
        _drop_incomplete(old, new)
        for tenant, name in set(new.execute("SELECT owner, name FROM names")) - records.keys():
            log.warning(
                "the tensor %s of %s is not in the manifest, so it may have been replaced or "
                "deleted since it had this value",
                *(quote(name), quote(tenant)),
            )
        recorded = [manifest.read_commits() or 0, *(record.commit for record in records.values())]
        new.execute(schema.SET_COMMITS, [max(recorded)])
        new.commit()
        return {key for (key,) in new.execute("SELECT id FROM blobs")}


def recover(path: Path) -> None:
    """Replaces the database of a directory that no server has open."""
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("damaged-%Y%m%d-%H%M%S-"), dir=path))
    draft, files = aside / "rebuilt.db", BlobFiles(path)
    try:
        keys = _rebuild(path, draft)
        sync_file(draft)
    except BaseException:
        shutil.rmtree(aside)
        raise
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
        "were earlier. The old one, and %d files that nothing refers to, are in %r",
        *(len(orphans), str(aside)),
    )
