"""Syncs that survive a power cut on each system."""

import os
import sys
from contextlib import suppress
from pathlib import Path


def sync_file(path: Path) -> None:
    """Makes a file's contents durable."""
    # Windows syncs only a descriptor that can write.
    _sync(path, os.O_RDWR)


def sync_folder(path: Path) -> None:
    """Makes the names of a folder's new files durable. Windows cannot open a folder to do so."""
    if sys.platform != "win32":
        _sync(path, os.O_RDONLY)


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
