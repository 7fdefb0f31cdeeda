"""Reads one blob, an immutable tensor on disk, and checks it against its checksum."""

import errno
import hashlib
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ndwire.errors import Error, error
from ndwire.wire.chunks import pieces
from ndwire.wire.tensors import Array, spec_of
from ndwire_server.base.context import RunContext
from ndwire_server.base.timing import Span
from ndwire_server.storage.blob_store import BlobStore
from ndwire_server.storage.checksums import spec_checksum, toggle_spec
from ndwire_server.storage.disk import disk_failure
from ndwire_server.storage.lazy import LazyTensor
from ndwire_server.storage.series import Prefix, Series
from ndwire_server.storage.tables import NO_TENANT, BlobRow
from ndwire_server.storage.tensor_cache import TensorCache

REMEDY = "restore it from a backup, or save or submit it again"
_MISMATCH = "is damaged: its checksum does not match"
_PIECE_BYTES = 1 << 20


class Blob(LazyTensor):
    """A tensor on disk. It can be read for as long as this object lives, even with no row."""

    def __init__(self, row: BlobRow, store: BlobStore, cache: TensorCache) -> None:
        self.key, self.spec, self.checksum, self.data = row
        self.keep_cached = False
        """Whether it stays in memory after it is used, until room is needed."""
        self.is_synced = True
        """Whether it would survive the machine's death. A spooled one need not."""
        self.removal: weakref.finalize[[int, int, str], Blob] | None = None
        """Deletes it along with this object, while it has no row."""
        self.charged_to = NO_TENANT
        """The tenant that it counts against, while it has no row."""
        self.owner: str | None = None
        """The tenant whose name or function it was found by, since others may be reading it."""
        self.series: Series | None = None
        """The blobs that it shares its bytes with, if it has been appended to or made so."""
        self._store = store
        self._cache = cache
        self._loading = threading.Lock()

    @property
    def is_resident(self) -> bool:
        return self.key in self._cache

    @property
    def is_large(self) -> bool:
        """Whether it is better mapped than loaded."""
        return self.data is None and self._cache.is_large(self.spec)

    def load(self, context: RunContext, own: Iterable[Array] = ()) -> Array:
        with self._loading:
            array = self._cache.get(self.key)
            if array is None:
                with Span(context.timing, "transfer", "from the disk"):
                    if self.series:
                        array = self._load_shared(self.series, context, own)
                    else:
                        array = self._cache.allocate(self.spec, context, own)
                        self._read_into(array)
                self._cache.add(self.key, array)
            if self.keep_cached:
                self._cache.keep(self.key, array)
                self.share_memory()
            return array

    def share_memory(self) -> None:
        """Keeps the memory of its series, which is its own array if the series has none yet."""
        if not (series := self.series):
            return
        flat = prefix.flat() if (prefix := series.in_memory) else None
        array = self._cache.get(self.key)
        if flat is None and array is not None and array.flags.c_contiguous:
            crc = toggle_spec(self.checksum, self.spec)
            series.in_memory = prefix = Prefix(array, self.spec.nbytes, crc)
        if prefix and (buffer := prefix.buffer()) is not None:
            self._cache.keep(series.key, buffer)

    def _load_shared(self, series: Series, context: RunContext, own: Iterable[Array]) -> Array:
        """Views the buffer of its series, and reads only the bytes that this lacks."""
        size = self.spec.nbytes
        with series.loading:
            prefix = series.in_memory
            flat = prefix.flat() if prefix else None
            start, crc = (prefix.size, prefix.crc) if prefix and flat is not None else (0, 0)
            if flat is None or len(flat) < size:
                if start and not self._cache.has_room(size, context.tenant):
                    # Reading it all again is slower than a copy, but needs half the memory.
                    flat, start, crc = None, 0, 0
                    for key in (series.key, *series.sizes.copy()):
                        self._cache.discard(key)
                grown = self._cache.allocate_growing(self.spec, context, own)
                if flat is not None:
                    grown[:start] = flat[:start]
                flat = grown
            if start < size:
                crc = zlib.crc32(self._read(flat[start:size], start).data, crc)
                self._check(crc)
                buffer = flat.base if isinstance(flat.base, np.ndarray) else flat
                series.in_memory = Prefix(buffer, size, crc)
        return flat[:size].view(self.spec.dtype).reshape(self.spec.shape)

    def map(self) -> Array:
        """Gives its elements as an array that the system pages in, outside the memory limits."""
        try:
            flat = self._store.map(self.key, self.spec.nbytes)
        except OSError:
            raise self._damaged("cannot be read") from None
        self._verify(flat)
        # The file of a series is cut back when its longest blob goes, and must not be while mapped.
        weakref.finalize(flat, id, self).atexit = False
        return flat.view(self.spec.dtype).reshape(self.spec.shape)

    def peek(self) -> Array:
        """Gives its elements without taking memory that counts against the limits."""
        array = self._cache.get(self.key)
        return self._from_disk() if array is None else array

    def holds(self, array: Array) -> bool:
        """Whether it is sound on the disk, and has the array's dtype, shape and bytes."""
        if spec_of(array).form != self.spec.form:
            return False
        try:
            own = self._from_disk().reshape(-1).view(np.uint8)
        except Error:
            return False
        end = 0
        for piece in pieces(array):
            start, end = end, end + piece.nbytes
            if not np.array_equal(own[start:end], piece):
                return False
        return True

    def read_bytes(self) -> bytes:
        """Reads a stored message, which is short, outside the memory limits."""
        array = np.empty(self.spec.shape, self.spec.dtype)
        self._read_into(array)
        return array.tobytes()

    def pieces(self) -> Iterator[Array]:
        """Yields its bytes from the disk, each piece in the memory of the last, and checks them."""
        buffer, crc = np.empty(_PIECE_BYTES, np.uint8), 0
        for start in range(0, self.spec.nbytes, _PIECE_BYTES):
            piece = self._read(buffer[: self.spec.nbytes - start], start)
            crc = zlib.crc32(piece.data, crc)
            yield piece
        self._check(crc)

    def find_missing_bytes(self) -> str | None:
        """Says so if its file is missing or too short. It reads none of it."""
        size = self._store.size(self.key) if self.data is None else self.spec.nbytes
        if size is not None and size >= self.spec.nbytes:
            return None
        return f"{self._place} is {'missing' if size is None else 'cut short'}"

    def find_damage(self, take: Callable[[Array], object] = len) -> str | None:
        """Reads it all, and says what is wrong with it. `take` gets each piece that can be read."""
        try:
            for piece in self.pieces():
                take(piece)
        except Error as failure:
            if failure.reason == "DISK_FAILED":
                return f"{self._place} cannot be read ({failure})"
            if failure.reason != "DATA_LOSS":
                raise
            how = "does not match its checksum" if _MISMATCH in str(failure) else "cannot be read"
            return self.find_missing_bytes() or f"{self._place} {how}"
        return None

    @property
    def _place(self) -> str:
        if self.data is None:
            return self._store.name(self.key)
        return f"the blob {self.key:016x} in the database"

    def starts_with(self, head: bytes) -> bool:
        """Whether these are its first bytes. False if it cannot be read."""
        try:
            return self._read(np.empty(len(head), np.uint8), 0).tobytes() == head
        except Error:
            return False

    def sha256(self, context: RunContext) -> bytes | None:
        """Hashes its bytes as they are on the disk now. None if they are damaged."""
        digest = hashlib.sha256()
        try:
            for piece in self.pieces():
                if context.cancelled.is_set():
                    return None
                digest.update(piece.data)
        except Error:
            return None
        return digest.digest()

    def require_whole(self) -> None:
        """Raises if its end is missing. It reads only that."""
        if size := self.spec.nbytes:
            self._read(np.empty(1, np.uint8), size - 1)

    def _from_disk(self) -> Array:
        if self.data is None and self.spec.size:
            return self.map()
        return np.frombuffer(self.read_bytes(), self.spec.dtype).reshape(self.spec.shape)

    def _read_into(self, array: Array) -> None:
        self._verify(self._read(array.reshape(-1).view(np.uint8), 0))

    def _read(self, flat: Array, start: int) -> Array:
        """Fills an array with its bytes from `start` on, unchecked, and returns that."""
        if self.data is None:
            try:
                is_whole = self._store.read_into(self.key, flat, start) == len(flat)
            except OSError as cause:
                if cause.errno not in (errno.ENOENT, errno.EIO):
                    raise disk_failure(cause) from None
                raise self._damaged(f"cannot be read: {cause.strerror}") from None
        elif is_whole := len(self.data) == self.spec.nbytes:
            flat[:] = np.frombuffer(self.data, np.uint8)[start : start + len(flat)]
        if not is_whole:
            raise self._damaged(_MISMATCH)
        return flat

    def _verify(self, flat: Array) -> None:
        if zlib.crc32(flat.data, spec_checksum(self.spec)) != self.checksum:
            raise self._damaged(_MISMATCH)

    def _check(self, crc: int) -> None:
        """As `_verify`, given the CRC-32 of the bytes alone."""
        if toggle_spec(crc, self.spec) != self.checksum:
            raise self._damaged(_MISMATCH)

    def _damaged(self, how: str) -> Error:
        where = self._store.name(self.key) if self.data is None else f"{self.key:016x}"
        return error("DATA_LOSS", f"the server's stored tensor {where} {how}; {REMEDY}")
