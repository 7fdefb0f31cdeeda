"""Opens a data directory for one server alone, and runs transactions on its SQLite database."""

import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from ndwire._syncing import sync_file, sync_folder
from ndwire.errors import Error, Unavailable, error
from ndwire_server.storage.blob_files import BlobFiles
from ndwire_server.storage.database import Database, T
from ndwire_server.storage.disk import disk_failure, replace_file
from ndwire_server.storage.sqlite import recovery
from ndwire_server.storage.sqlite.errors import database_failure, sqlite_code
from ndwire_server.storage.sqlite.function_tables import SqliteFunctionTable, SqliteShareTable
from ndwire_server.storage.sqlite.inspection import LOCK_SECONDS, find_damage, query_of, read_format
from ndwire_server.storage.sqlite.job_tables import (
    SqliteJobBlobTable,
    SqliteJobTable,
    SqliteUnitTable,
    prepare_connection,
)
from ndwire_server.storage.sqlite.manifest import Manifest
from ndwire_server.storage.sqlite.output_table import SqliteOutputTable
from ndwire_server.storage.sqlite.reserve import Reserve
from ndwire_server.storage.sqlite.schema import (
    BACKUP_MARKER,
    DATABASE,
    LOG,
    MARKER,
    MIGRATIONS,
    SELECT_COMMITS,
    SET_COMMITS,
)
from ndwire_server.storage.sqlite.snapshot import DatabaseFile
from ndwire_server.storage.sqlite.tables import SqliteAppendTable, SqliteBlobTable, SqliteNameTable
from ndwire_server.storage.sqlite.usage_table import SqliteUsageTable
from ndwire_server.storage.sqlite.verification import LIVE_COPY, find_copy_losses
from ndwire_server.storage.sqlite.wal import PAGE_BYTES

log = logging.getLogger(__name__)

_JOURNAL_BYTES = 8 << 20
_SHRINK_PAGES = 1024
# The log is emptied into the database once it has so many pages, which is SQLite's default.
_CHECKPOINT_PAGES = 1000
# After this long with no commit, the log is emptied into the database.
_IDLE_SECONDS = 10.0
_PROBE_SECONDS = 1.0
_PROBE_BYTES = 64 << 10


def _is_full(cause: Exception) -> bool:
    return sqlite_code(cause) == sqlite3.SQLITE_FULL or (
        isinstance(cause, OSError) and disk_failure(cause).reason == "DISK_FULL"
    )


class SqliteDatabase(Database):
    """The database of the data directory at `path`, which is created or migrated if need be.

    A damaged directory is refused untouched, unless `recover` says to rebuild its database.
    """

    def __init__(self, path: Path, recover: bool = False) -> None:
        self.path = path
        self.lock = threading.RLock()
        self._manifest = Manifest(path)
        self._reserve = Reserve(path)
        self._file = DatabaseFile(path, self.lock)
        self.blobs = SqliteBlobTable(self.query)
        self.names = SqliteNameTable(self.query, self.after_commit, self._manifest)
        self.functions = SqliteFunctionTable(self.query, self.after_commit, self._manifest)
        self.appends = SqliteAppendTable(self.query)
        self.shares = SqliteShareTable(self.query)
        self.jobs = SqliteJobTable(self.query)
        self.job_blobs = SqliteJobBlobTable(self.query)
        self.units = SqliteUnitTable(self.query)
        self.outputs = SqliteOutputTable(self.query)
        self.usage = SqliteUsageTable(self.query)
        self.blob_store = BlobFiles(path)
        self._probed_at = 0.0
        self._lost: Collection[int] = ()
        """The keys of the blobs that the check of a copy found damaged."""
        self._commits = 0
        """How many durable transactions have changed the database."""
        self._after_commit: list[Callable[[], object]] = []
        self._written_at: float | None = time.monotonic()
        """When the log was last written, or None while it is known to be empty."""
        try:
            with ExitStack() as undo:
                self._check(recover)
                self._open(undo)
                undo.pop_all()
        except (OSError, sqlite3.Error, ValueError) as cause:
            busy = sqlite_code(cause) == sqlite3.SQLITE_BUSY
            why = "another server is using it" if busy else getattr(cause, "strerror", "") or cause
            raise Unavailable(
                f"cannot open the data directory {str(path)!r}: {why}; "
                f"{'make room on its disk, or ' * _is_full(cause)}choose another --data-dir"
            ) from None

    def _check(self, recover: bool) -> None:
        if damage := find_damage(self.path, MIGRATIONS):
            summary = f"the data directory {str(self.path)!r} is damaged: {damage}"
            if not recover:
                raise error(
                    "DATA_LOSS",
                    f"{summary}. Nothing in it was changed. Restore the whole directory from a "
                    "backup, or start with --recover to go on with what is left",
                )
            log.warning("%s", summary)
            recovery.recover(self.path)
        elif self._manifest.may_be_of_live_copy():
            self._check_copy(recover)

    def _check_copy(self, recover: bool) -> None:
        """Refuses a copy that lacks something which its last server had."""
        summary, earlier = f"{str(self.path)!r} {LIVE_COPY}", self._manifest.read_earlier_losses()
        losses = find_copy_losses(self.path)
        self._lost = {key for key, _ in losses}
        if (faults := [fault for key, fault in losses if key not in earlier]) and not recover:
            raise error(
                "DATA_LOSS",
                f"{summary}. It is not whole: {faults[0]}. Nothing in it was changed, and `ndwire "
                "verify` lists all that is lost. Restore a copy that `ndwire admin backup` made, "
                "or start with --recover to go on with what is left",
            )
        log.warning("%s. A copy may lack changes, unless `ndwire admin backup` made it", summary)
        for fault in faults:
            log.error("%s", fault)

    def _open(self, undo: ExitStack) -> None:
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._db = sqlite3.connect(
            self.path / DATABASE,
            timeout=LOCK_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        undo.callback(self._db.close)
        # SQLite's exclusive lock is the directory's, and the system lifts it if the server dies.
        self._db.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA fullfsync = ON; PRAGMA synchronous = FULL"
        )
        if not self._pragma("user_version"):
            # Setting it is a write even when it changes nothing, which a full disk would refuse.
            self._db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            self._db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        self._db.executescript(
            # Otherwise a delete would write as much as it frees, which a full disk has no room for.
            "PRAGMA secure_delete = OFF; PRAGMA journal_mode = WAL;"
            f"PRAGMA journal_size_limit = {_JOURNAL_BYTES}; PRAGMA temp_store = MEMORY;"
            "BEGIN EXCLUSIVE; COMMIT"
        )
        # A directory that has filled its disk must still open, so that something can be deleted.
        while True:
            try:
                self._migrate()
                break
            except (OSError, sqlite3.Error) as cause:
                self._db.rollback()
                if not (_is_full(cause) and self._reserve.release()):
                    raise
        prepare_connection(self._db)
        self._finish_restoring()
        self._start_manifest()
        self._fit_reserve()

    def _migrate(self) -> None:
        """Brings the directory to the newest format, in one transaction for each version."""
        if read_format(self.path) != len(MIGRATIONS):
            replace_file(self.path / MARKER, b"%d\n" % len(MIGRATIONS))
        version = self._pragma("user_version")
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")

    def _finish_restoring(self) -> None:
        """Puts back the units that were running when a backup was taken, which was no crash."""
        if (marker := self.path / BACKUP_MARKER).exists():
            self.with_reserve(self.units.requeue_running)
            marker.unlink()
            sync_folder(self.path)

    def _start_manifest(self) -> None:
        (self._commits,) = self._db.execute(SELECT_COMMITS).fetchone()
        if not self._commits:
            # The first counted commit stands for all that a release with no manifest made.
            with suppress(sqlite3.OperationalError):
                self._db.execute(SET_COMMITS, [1])
                self._commits = 1
        if self._commits != self._manifest.read_commits():
            # A killed server's last commit may not have reached the disk. It must, to be counted.
            sync_file(self.path / LOG)
        self._manifest.start(self._commits, query_of(self._db))

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    def query(self, sql: str, *values: object) -> list[Any]:
        """Runs one statement for a table, and returns its rows."""
        try:
            with self.lock:
                return self._db.execute(sql, values).fetchall()
        except sqlite3.DatabaseError as cause:
            raise self.failed(database_failure(cause)) from None

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        with self.lock:
            self.query(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self.query("BEGIN")
            changes = self._db.total_changes
            try:
                yield
                if is_counted := durable and self._db.total_changes > changes:
                    self.query(SET_COMMITS, self._commits + 1)
                self.query("COMMIT")
                self._written_at = time.monotonic()
                if is_counted:
                    self._commits += 1
                    self._manifest.write_commits(self._commits)
                for action in self._after_commit:
                    action()
            finally:
                self._after_commit.clear()
                if self._db.in_transaction:
                    self.query("ROLLBACK")

    def after_commit(self, action: Callable[[], object]) -> None:
        self._after_commit.append(action)

    def with_reserve(self, transact: Callable[[], T]) -> T:
        with self.lock:
            is_first = True
            while True:
                try:
                    return transact()
                except Error as cause:
                    # SQLite reports a user's full quota as a failed write.
                    if cause.reason not in ("DISK_FULL", "DISK_FAILED"):
                        raise
                    # A checkpoint alone may do, since the log is then written from its start.
                    if not is_first and not self._reserve.release():
                        raise
                is_first = False
                self._checkpoint("RESTART")

    def mark_in_use(self, lost: Collection[int]) -> None:
        self._manifest.mark_in_use({*lost, *self._lost})

    @contextmanager
    def snapshot(self) -> Iterator[dict[str, Iterable[bytes]]]:
        with self.lock:
            if self._file.is_in_snapshot:
                raise error("SERVER_BUSY", "another backup is copying the database; try again")
            self.with_reserve(lambda: self.query("PRAGMA wal_checkpoint(RESTART)"))
            files = {
                MARKER: [b"%d\n" % len(MIGRATIONS)],
                BACKUP_MARKER: [time.strftime("%Y-%m-%dT%H:%M:%SZ\n", time.gmtime()).encode()],
                DATABASE: self._file.freeze(),
                **self._manifest.snapshot(self._commits),
            }
            self.query("PRAGMA wal_autocheckpoint = 0")
        try:
            yield files
        finally:
            with self.lock:
                self._file.is_in_snapshot = False
                self._resume_checkpoints()

    def _resume_checkpoints(self) -> None:
        with suppress(sqlite3.Error):
            self._pragma(f"wal_autocheckpoint = {_CHECKPOINT_PAGES}")

    @property
    def reserved_bytes(self) -> int:
        return self._reserve.size

    def maintain(self) -> None:
        """Gives some free pages back to the disk, empties an idle log and refills the reserve."""
        with self.lock, suppress(sqlite3.Error, Error):
            if self.fault and time.monotonic() - self._probed_at > _PROBE_SECONDS:
                self._probe()
            self._fit_reserve()
            if self._file.is_frozen:
                if self._file.is_crowding_the_disk():
                    self._checkpoint("TRUNCATE")
                return
            if is_shrinking := self._pragma("freelist_count") > _SHRINK_PAGES:
                self.with_reserve(self._shrink)
            is_idle = self._written_at and time.monotonic() - self._written_at > _IDLE_SECONDS
            if is_shrinking or is_idle:
                # While the disk is short of room, the log keeps its space for the next delete.
                self._checkpoint("TRUNCATE" if self._reserve.is_whole else "RESTART")

    def _probe(self) -> None:
        """Ends the fault if a blob and then a page can be written.

        In that order, a full disk loses none of the log's space that deletes need.
        """
        self._probed_at, key = time.monotonic(), secrets.randbits(63)
        if self.is_damaged:
            return
        with suppress(OSError, Error):
            self.blob_store.write(key, [np.zeros(_PROBE_BYTES, np.uint8)])
            self.blob_store.sync(key)
            with self.transaction():
                self.query(f"PRAGMA user_version = {len(MIGRATIONS)}")
            self.fault = None
        self.blob_store.remove(key)

    def _shrink(self) -> None:
        try:
            # `execute` would stop after one page.
            self._db.executescript(f"PRAGMA incremental_vacuum({_SHRINK_PAGES})")
        except sqlite3.DatabaseError as cause:
            raise database_failure(cause) from None

    def _checkpoint(self, mode: str) -> None:
        # The server's own work comes before a backup.
        if self._file.is_frozen:
            self._file.give_up()
            self._resume_checkpoints()
        self._written_at = time.monotonic()
        with suppress(sqlite3.Error):
            self._pragma(f"wal_checkpoint({mode})")
            self._written_at = None

    def _fit_reserve(self) -> None:
        self._reserve.fit(self._pragma("page_count") * PAGE_BYTES)

    def close(self) -> None:
        with self.lock:
            self._manifest.stop()
            self._db.close()
            self._file.close()
            # The log is gone now, and with it any space that it took from the reserve.
            self._reserve.refill()
