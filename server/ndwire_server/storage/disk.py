"""Syncs that survive a power cut on each system, and the errors for a disk that fails."""

import errno
import os
import sqlite3
import sys
from contextlib import suppress
from pathlib import Path

from ndwire.errors import Error, error


def disk_failure(cause: OSError | sqlite3.Error) -> Error:
    code = sqlite_code(cause)
    why = getattr(cause, "strerror", None) or cause
    is_full = getattr(cause, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if is_full or code == sqlite3.SQLITE_FULL:
        return error(
            "DISK_FULL",
            f"the server's disk is full ({why}); delete jobs or tensors, or other files on it",
        )
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return damaged_database(str(why))
    return error("DISK_FAILED", f"the server cannot use its data directory: {why}")


def damaged_database(how: str) -> Error:
    return error(
        "DATA_LOSS",
        f"the server's database is damaged: {how}; its operator can restart it with --recover",
    )


def sqlite_code(cause: Exception) -> int:
    """SQLite's primary result code, or 0 for an exception that has none."""
    return getattr(cause, "sqlite_errorcode", 0) & 0xFF


def sync_file(path: Path) -> None:
    """Makes a file's contents durable."""
    # Windows syncs only a descriptor that can write.
    _sync(path, os.O_RDWR)


def sync_folder(path: Path) -> None:
    """Makes the names of a folder's new files durable. Windows cannot open a folder to do so."""
    if sys.platform != "win32":
        _sync(path, os.O_RDONLY)


def replace_file(path: Path, content: bytes) -> None:
    """Gives a file new contents, durably and in one step."""
    draft = path.with_suffix(".new")
    try:
        draft.write_bytes(content)
        sync_file(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        if sys.platform == "darwin":
            import fcntl

            # There fsync leaves the data in the drive's cache. Network file systems refuse this.
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
