"""Syncs that survive a power cut on each system, and the errors for a disk that fails."""

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path

from ndwire.errors import Error, error

HEADROOM = 32 << 20
"""The part of the disk that blobs never take. The database's reserve is within it."""


def disk_failure(cause: OSError) -> Error:
    """Translates a failure into DISK_FULL or DISK_FAILED."""
    is_full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return (disk_full if is_full else disk_failed)(cause.strerror or cause)


def disk_full(why: object) -> Error:
    return error(
        "DISK_FULL",
        f"the server's disk is full ({why}); delete jobs or tensors or functions, or other files",
    )


def disk_failed(why: object) -> Error:
    return error("DISK_FAILED", f"the server cannot use its data directory: {why}")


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


def sync_descriptor(descriptor: int) -> None:
    """Makes an open file or folder durable."""
    if sys.platform == "darwin":
        import fcntl

        # There fsync leaves the data in the drive's cache. Network file systems refuse this.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)
