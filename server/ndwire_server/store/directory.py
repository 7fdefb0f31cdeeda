"""Opens a data directory for one server alone, and runs transactions on its database."""

import errno
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ndwire.errors import Error, Unavailable, error
from ndwire_server.store.schema import MIGRATIONS

# Long enough for a server that was just killed to be gone.
_LOCK_SECONDS = 2.0
_JOURNAL_BYTES = 8 << 20
_SHRINK_PAGES = 1024


def disk_failure(cause: OSError | sqlite3.Error) -> Error:
    code = getattr(cause, "sqlite_errorcode", 0) & 0xFF
    why = getattr(cause, "strerror", None) or cause
    is_full = getattr(cause, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if is_full or code == sqlite3.SQLITE_FULL:
        return error("DISK_FULL", f"the server's disk is full ({why}); delete jobs or tensors")
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return error("DATA_LOSS", f"the server's database is damaged: {why}")
    return error("DISK_FAILED", f"the server cannot use its data directory: {why}")


def sync_path(path: Path) -> None:
    """Makes a file's contents durable, or the names of a folder's new files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Directory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.RLock()
        """Holding it keeps several queries consistent."""
        self._after_commit: list[Callable[[], object]] = []
        try:
            with ExitStack() as undo:
                self._open(undo)
                undo.pop_all()
        except (OSError, sqlite3.Error, ValueError) as cause:
            busy = getattr(cause, "sqlite_errorcode", 0) == sqlite3.SQLITE_BUSY
            why = "another server is using it" if busy else getattr(cause, "strerror", "") or cause
            raise Unavailable(
                f"cannot open the data directory {str(path)!r}: {why}; choose another --data-dir"
            ) from None

    def _open(self, undo: ExitStack) -> None:
        marker, database = self.path / "ndwire-format", self.path / "ndwire.db"
        # It is read before SQLite sees the directory, which would replay its journal.
        marked = int(marker.read_text()) if marker.exists() else 0
        if marked > len(MIGRATIONS):
            raise ValueError(
                f"its format is version {marked}, and this ndwire reads up to {len(MIGRATIONS)}"
            )
        if marked and not (database.exists() and database.stat().st_size):
            raise ValueError(f"{database.name} is missing or empty")
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._db = sqlite3.connect(
            database, timeout=_LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        undo.callback(self._db.close)
        self._db.row_factory = sqlite3.Row
        # SQLite's exclusive lock is the directory's, and the system lifts it if the server dies.
        self._db.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA auto_vacuum = INCREMENTAL;"
            # Otherwise a delete would write as much as it frees, which a full disk has no room for.
            "PRAGMA secure_delete = OFF; PRAGMA journal_mode = WAL;"
            f"PRAGMA journal_size_limit = {_JOURNAL_BYTES}; PRAGMA temp_store = MEMORY;"
            "BEGIN EXCLUSIVE; COMMIT"
        )
        if marked < len(MIGRATIONS):
            draft = marker.with_suffix(".new")
            with draft.open("w") as file:
                print(len(MIGRATIONS), file=file, flush=True)
                os.fsync(file.fileno())
            draft.replace(marker)
            sync_path(self.path)
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")

    def query(self, sql: str, *values: object) -> list[Any]:
        """Runs one statement. One that writes belongs in a transaction."""
        try:
            with self.lock:
                return self._db.execute(sql, values).fetchall()
        except sqlite3.DatabaseError as cause:
            raise disk_failure(cause) from None

    def first(self, sql: str, *values: object) -> Any:
        return next(iter(self.query(f"{sql} LIMIT 1", *values)), None)

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        """Any commit survives the server's death. A `durable` one survives the machine's too."""
        with self.lock:
            self.query(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self.query("BEGIN")
            try:
                yield
                self.query("COMMIT")
                for action in self._after_commit:
                    action()
            finally:
                self._after_commit.clear()
                if self._db.in_transaction:
                    self.query("ROLLBACK")

    def after_commit(self, action: Callable[[], object]) -> None:
        self._after_commit.append(action)

    def shrink(self) -> None:
        """Gives a little of the database's free space back to the disk."""
        with self.lock, suppress(sqlite3.Error):
            if self._db.execute("PRAGMA freelist_count").fetchone()[0] > _SHRINK_PAGES:
                self._db.executescript(
                    f"PRAGMA incremental_vacuum({_SHRINK_PAGES}); PRAGMA wal_checkpoint"
                )

    def close(self) -> None:
        with self.lock:
            self._db.close()
