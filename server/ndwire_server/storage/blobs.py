"""Blobs: immutable tensors on disk, with checksums.

A small blob's bytes are in its row of the database, and a large one's are in the blob store. A new
blob has no row, and is deleted along with its object unless a transaction keeps it.
"""

import errno
import logging
import secrets
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from ndwire.errors import Error, error, quote
from ndwire.ops.spec import Spec
from ndwire.wire.chunks import pieces
from ndwire.wire.tensors import Array, spec_of
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.quotas import Quotas
from ndwire_server.storage.blob_store import BlobStore
from ndwire_server.storage.database import Database
from ndwire_server.storage.disk import disk_failure
from ndwire_server.storage.disk_quota import DiskQuota
from ndwire_server.storage.lazy import LazyTensor
from ndwire_server.storage.tables import NO_TENANT, BlobRow
from ndwire_server.storage.tensor_cache import TensorCache

log = logging.getLogger(__name__)

_INLINE_BYTES = 256 << 10
_REMEDY = "restore it from a backup, or save or submit it again"


def _spec_checksum(spec: Spec) -> int:
    """The CRC-32 of a dtype and shape, from which a blob's goes on over its bytes."""
    return zlib.crc32(f"{spec.dtype}{list(spec.shape)}".encode())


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
                array = self._cache.allocate(self.spec, context, own)
                self._read_into(array)
                self._cache.add(self.key, array)
            if self.keep_cached:
                self._cache.keep(self.key, array)
            return array

    def map(self) -> Array:
        """Gives its elements as an array that the system pages in, outside the memory limits."""
        try:
            flat = self._store.map(self.key, self.spec.nbytes)
        except OSError:
            raise self._damaged("cannot be read") from None
        self._verify(flat)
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

    def _from_disk(self) -> Array:
        if self.data is None and self.spec.size:
            return self.map()
        return np.frombuffer(self.read_bytes(), self.spec.dtype).reshape(self.spec.shape)

    def _read_into(self, array: Array) -> None:
        flat = array.reshape(-1).view(np.uint8)
        if self.data is None:
            try:
                size = self._store.read_into(self.key, flat)
            except OSError as cause:
                if cause.errno not in (errno.ENOENT, errno.EIO):
                    raise disk_failure(cause) from None
                raise self._damaged(f"cannot be read: {cause.strerror}") from None
        elif (size := len(self.data)) == len(flat):
            flat[:] = np.frombuffer(self.data, np.uint8)
        self._verify(flat, is_whole=size == len(flat))

    def _verify(self, flat: Array, is_whole: bool = True) -> None:
        if not is_whole or zlib.crc32(flat.data, _spec_checksum(self.spec)) != self.checksum:
            raise self._damaged("is damaged: its checksum does not match")

    def _damaged(self, how: str) -> Error:
        where = f"blobs/{self.key:016x}" if self.data is None else f"{self.key:016x}"
        return error("DATA_LOSS", f"the server's stored tensor {where} {how}; {_REMEDY}")


class Blobs:
    """Creates, finds and deletes blobs, and keeps the database, store, quota and cache in step.

    A blob counts against one tenant, and only that tenant's names, functions and jobs refer to it.
    """

    def __init__(
        self, database: Database, memory: HostMemory, limit: int | None, quotas: Quotas
    ) -> None:
        self._database = database
        self._store = database.blob_store
        self._quota = DiskQuota(database, limit, quotas)
        self.cache = TensorCache(memory)
        self._objects = weakref.WeakValueDictionary[int, Blob]()
        self._tenants = database.blobs.shared_with_removed_jobs()
        """The tenants of the blobs that a job which was removed before the start may release."""
        self.on_remove: list[Callable[[int], object]] = []
        """Each is told the key of a blob that is gone, perhaps by a finalizer."""
        try:
            _open_store(database)
        except OSError as cause:
            raise disk_failure(cause) from None

    @property
    def limit(self) -> int | None:
        return self._quota.limit

    @property
    def used(self) -> int:
        return self._quota.used

    @property
    def free(self) -> int:
        return self._quota.free

    def room(self, tenant: str) -> int:
        """How many more bytes a tenant may store."""
        return self._quota.room(tenant)

    def used_by_tenant(self) -> dict[str, int]:
        return self._quota.used_by_tenant()

    def is_large(self, spec: Spec) -> bool:
        """Whether a tensor should stay out of the server's memory, unless a client reads it."""
        return self.cache.is_large(spec)

    def is_resident(self, key: int) -> bool:
        return key in self.cache

    def get(self, key: int) -> Blob:
        """Finds a blob by key. There is one object for each."""
        with self._database.lock:
            if blob := self._objects.get(key):
                return blob
            if not (row := self._database.blobs.get(key)):
                raise error("DATA_LOSS", f"the stored tensor {key:016x} is missing; {_REMEDY}")
            blob = self._objects[key] = Blob(row, self._store, self.cache)
            return blob

    def write(self, value: Array | bytes, tenant: str) -> Blob:
        """Writes a new blob, ready for a transaction to keep."""
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
        is_inline = array.nbytes <= _INLINE_BYTES
        return self.sync(self._create(spec_of(array), pieces(array), tenant, is_inline))

    def spool(self, array: Array, tenant: str) -> Blob:
        """Writes a new blob without syncing it. The array stays in memory until room is needed."""
        blob = self.spool_pieces(spec_of(array), pieces(array), tenant)
        blob.keep_cached = True
        self.cache.add(blob.key, array)
        self.cache.keep(blob.key, array)
        return blob

    def spool_pieces(self, spec: Spec, parts: Iterable[Array], tenant: str) -> Blob:
        """Writes a new blob from the pieces of its bytes, without syncing it."""
        return self._create(spec, parts, tenant, is_inline=False)

    def sync(self, blob: Blob) -> Blob:
        """Makes a spooled blob survive a power cut, so that a transaction may keep it."""
        if not blob.is_synced:
            try:
                self._store.sync(blob.key)
            except OSError as cause:
                raise disk_failure(cause) from None
            blob.is_synced = True
        return blob

    def keep(self, blob: Blob, tenant: str) -> None:
        """Gives a blob its row, in the transaction in which the tenant refers to it."""
        if blob.removal:
            if blob.charged_to != tenant:
                self._quota.transfer(blob.spec.nbytes, blob.charged_to, tenant)
                self._remove_with_object(blob, tenant)
            self._database.blobs.insert(
                BlobRow(key=blob.key, spec=blob.spec, checksum=blob.checksum, data=blob.data)
            )
            self._database.after_commit(partial(self._cancel_removal, blob))

    def release(self, keys: Iterable[int], tenant: str) -> None:
        """Deletes those of a tenant's blobs that nothing refers to, in a durable transaction."""
        in_store = []
        for key in keys:
            if deleted := self._database.blobs.delete_if_unused(key):
                if deleted.is_in_store:
                    in_store.append(key)
                remove = partial(self._remove_when_unused, key, deleted.size, tenant)
                self._database.after_commit(remove)
        self._store.mark(in_store)

    def _create(self, spec: Spec, parts: Iterable[Array], tenant: str, is_inline: bool) -> Blob:
        row = BlobRow(key=secrets.randbits(63), spec=spec, checksum=_spec_checksum(spec), data=None)
        blob = Blob(row, self._store, self.cache)
        try:
            self._quota.claim(spec.nbytes, tenant)
            self._remove_with_object(blob, tenant)
            if is_inline:
                blob.data = b"".join(part.data for part in _checksummed(parts, blob))
            else:
                self._store.write(blob.key, _checksummed(parts, blob))
        except BaseException as cause:
            # The traceback would keep the object, and so its space, for as long as it lasts.
            if blob.removal:
                blob.removal()
            if isinstance(cause, OSError):
                raise disk_failure(cause) from None
            raise
        blob.is_synced = is_inline
        self._objects[blob.key] = blob
        return blob

    def _remove_with_object(self, blob: Blob, tenant: str) -> None:
        if blob.removal:
            blob.removal.detach()
        blob.charged_to = tenant
        blob.removal = weakref.finalize(blob, self._remove, blob.key, blob.spec.nbytes, tenant)
        blob.removal.atexit = False

    def _cancel_removal(self, blob: Blob) -> None:
        if blob.removal:
            blob.removal.detach()
            blob.removal = None
            if blob.data is None:
                self._store.unmark(blob.key)

    def _remove_when_unused(self, key: int, size: int, tenant: str) -> None:
        tenant = self._tenants.pop(key, tenant)
        if blob := self._objects.get(key):
            self._remove_with_object(blob, tenant)
        else:
            self._remove(key, size, tenant)

    def _remove(self, key: int, size: int, tenant: str) -> None:
        self.cache.discard(key)
        for listener in self.on_remove:
            listener(key)
        self._store.remove(key)
        self._quota.release(size, tenant)


def _checksummed(parts: Iterable[Array], blob: Blob) -> Iterator[Array]:
    """Passes the parts on, and adds each to the blob's checksum."""
    for part in parts:
        blob.checksum = zlib.crc32(part.data, blob.checksum)
        yield part


def _open_store(database: Database) -> None:
    """Opens the blob store, sweeps up after a crash, and logs where it does not match the rows."""
    store, sizes = database.blob_store, database.blobs.sizes_in_store()
    store.open()
    store.sweep(sizes.keys())
    for key, size in sizes.items():
        if (found := store.size(key)) is None or found < size:
            for kind, name, tenant in database.blobs.referrers(key):
                log.error(
                    "the %s %s of %s is damaged: blobs/%016x is missing or cut short; %s",
                    *(kind, quote(name), quote(tenant), key, _REMEDY),
                )
    if orphans := store.orphans(sizes.keys()):
        log.warning(
            "the database does not know %d files in %r, such as %016x. They are kept, since it "
            "may have lost the changes that saved them; if nothing is missing, delete them",
            *(len(orphans), store.location, min(orphans)),
        )
