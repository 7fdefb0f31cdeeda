"""SQLite's failures, as the errors that a client gets."""

import sqlite3

from ndwire.errors import Error, error
from ndwire_server.storage.disk import disk_failed, disk_full


def sqlite_code(cause: Exception) -> int:
    """SQLite's primary result code, or 0 for an exception that has none."""
    return getattr(cause, "sqlite_errorcode", 0) & 0xFF


def database_failure(cause: sqlite3.Error) -> Error:
    """Translates a failure into DISK_FULL, DATA_LOSS or DISK_FAILED."""
    code = sqlite_code(cause)
    if code == sqlite3.SQLITE_FULL:
        return disk_full(cause)
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return damaged_database(str(cause))
    return disk_failed(cause)


def damaged_database(how: str) -> Error:
    return error(
        "DATA_LOSS",
        f"the server's database is damaged: {how}; its operator can restart it with --recover",
    )
