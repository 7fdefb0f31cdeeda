"""Tells whether some rows of a tensor that lies in many files have changed.

Such a tensor's version is only that of its metadata, which stays as it is when a chunk is written.
"""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from typing import NamedTuple, Protocol, runtime_checkable

from ndwire._formats.entry import Checkpoint
from ndwire._formats.paths import FilePath, without_inode
from ndwire.errors import InvalidArgument, PermissionDenied

_REMOTE_CHECKERS, _CHUNKS_AT_ONCE = 16, 256


@runtime_checkable
class Chunked(Protocol):
    """The source of a tensor whose chunks are files."""

    def band(self, rows: range) -> range:
        """Widens some rows to all that share their files."""

    def files(self, band: range) -> Iterator[FilePath]:
        """Yields the paths of a band's files, which need not exist."""


class Stamp(NamedTuple):
    """A digest of the versions of the files that hold a band of rows."""

    band: range
    digest: bytes


def stamp(source: Chunked, band: range, is_remote: bool, checkpoint: Checkpoint) -> Stamp:
    digest, files = hashlib.blake2b(digest_size=12), source.files(band)
    with ThreadPoolExecutor(_REMOTE_CHECKERS, "ndwire-chunks") as pool:
        while some := list(islice(files, _CHUNKS_AT_ONCE)):
            checkpoint()
            versions = pool.map(_version, some) if is_remote else map(_version, some)
            digest.update(repr(list(versions)).encode())
    return Stamp(band, digest.digest())


def _version(path: FilePath) -> str | None:
    # A chunk that cannot be opened is reported when it is read.
    with suppress(OSError, InvalidArgument, PermissionDenied), closing(path.open()) as file:
        return without_inode(file.version)
    return None
