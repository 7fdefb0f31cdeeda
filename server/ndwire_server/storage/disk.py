"""Replaces a file durably, and words the errors for a disk that fails."""

import errno
from pathlib import Path

from ndwire._syncing import sync_file, sync_folder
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
