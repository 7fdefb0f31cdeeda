"""Blobs: immutable tensors on disk, with checksums.

A small blob's bytes are in its row of the database, and a large one's are in the blob store. A new
blob has no row, and is deleted along with its object unless a transaction keeps it.
"""

import logging
import secrets
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain

import numpy as np

from ndwire.errors import DataLoss, error, quote
from ndwire.ops.spec import Spec
from ndwire.wire.chunks import pieces
from ndwire.wire.tensors import Array, spec_of
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.quotas import Quotas
from ndwire_server.storage.blob import REMEDY, Blob
from ndwire_server.storage.checksums import spec_checksum, toggle_spec
from ndwire_server.storage.contents import Contents
from ndwire_server.storage.database import Database
from ndwire_server.storage.disk import disk_failure
from ndwire_server.storage.disk_items import DiskItem, apportion
from ndwire_server.storage.disk_quota import DiskQuota
from ndwire_server.storage.series import SeriesTable
from ndwire_server.storage.tables import NO_TENANT, BlobRow, Holder, Holding
from ndwire_server.storage.tensor_cache import TensorCache

__all__ = ["Blob", "Blobs"]

log = logging.getLogger(__name__)

_INLINE_BYTES = 256 << 10
# A search reads the first bytes of at most so many blobs, and all the bytes of at most so many.
_MAX_HEADS, _MAX_CANDIDATES = 256, 4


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
        self._series = SeriesTable(self._store, self._quota)
        self._contents = Contents(database.blobs.in_store_by_tenant())
        self._objects = weakref.WeakValueDictionary[int, Blob]()
        self._tenants = database.blobs.shared_with_removed_jobs()
        """The tenants of the blobs that a job which was removed before the start may release."""
        self._holds: dict[object, dict[int, Blob | None]] = {}
        self.on_remove: list[Callable[[int], object]] = []
        """Each is told the key of a blob that is gone, perhaps by a finalizer."""
        try:
            _open_store(database, self._series)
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

    @property
    def quota(self) -> DiskQuota:
        return self._quota

    def room(self, tenant: str) -> int:
        """How many more bytes a tenant may store."""
        return self._quota.room(tenant)

    def used_by_tenant(self) -> dict[str, int]:
        return self._quota.used_by_tenant()

    def itemise(
        self, tenant: str, held: Mapping[Holder, Iterable[Blob]]
    ) -> tuple[int, list[DiskItem]]:
        """A tenant's bytes, and what holds them. `held` has the blobs of holders without rows."""
        with self._database.lock:
            stored = self._database.blobs.holdings(tenant)
            unstored = [
                Holding(holder, blob.key, blob.spec.nbytes)
                for holder, blobs in held.items()
                for blob in blobs
                if blob.removal and blob.charged_to == tenant
            ]
            used, files = self.used_by_tenant().get(tenant, 0), self._series.keys()
        return used, apportion(chain(stored, unstored), files, used)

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
                raise error("DATA_LOSS", f"the stored tensor {key:016x} is missing; {REMEDY}")
            blob = self._objects[key] = Blob(row, self._store, self.cache)
            blob.series = self._series.get(key)
            return blob

    @contextmanager
    def hold_stored(self) -> Iterator[dict[int, Blob | None]]:
        """Keeps the blobs that are in the store now readable by `get`, even once they are deleted.

        It gives a dict by their keys. Deleting an entry, under the database's lock, lets go of one.
        """
        with self._database.lock:
            hold = self._holds[token := object()] = dict.fromkeys(
                self._database.blobs.sizes_in_store()
            )
        try:
            yield hold
        finally:
            with self._database.lock:
                del self._holds[token]
            hold.clear()

    def may_have(self, tenant: str, spec: Spec, head: bytes) -> bool:
        """Whether the tenant may have a large blob of this form that starts with these bytes."""
        with self._database.lock:
            keys = self._contents.checksums(tenant, spec)
            if len(keys) > _MAX_HEADS:
                return True
            blobs = list(map(self.get, keys))
        return any(blob.starts_with(head) for blob in blobs)

    def with_crc(self, tenant: str, spec: Spec, crc: int) -> list[Blob]:
        """Finds some of the tenant's large blobs of this form whose bytes had that CRC-32."""
        wanted = toggle_spec(crc, spec)
        with self._database.lock:
            checksums = self._contents.checksums(tenant, spec)
            keys = [key for key, checksum in checksums.items() if checksum == wanted]
            return list(map(self.get, keys[: -_MAX_CANDIDATES - 1 : -1]))

    def append(self, old: Blob, rows: Array, tenant: str) -> Blob:
        """Writes a new blob of an old one's rows and some more, ready for a transaction to keep.

        The two share the old bytes, unless those are few or another blob already goes on from them.
        """
        spec = Spec(old.spec.dtype, (old.spec.shape[0] + len(rows), *old.spec.shape[1:]))
        old.require_whole()
        if old.data is None and (blob := self._extend(old, spec, rows, tenant)):
            return self.sync(blob)
        parts = chain(map(np.copy, old.pieces()), pieces(rows))
        return self.sync(self._create(spec, parts, tenant, spec.nbytes <= _INLINE_BYTES))

    def _extend(self, old: Blob, spec: Spec, rows: Array, tenant: str) -> Blob | None:
        size, crc = old.spec.nbytes, toggle_spec(old.checksum, old.spec)
        row = BlobRow(key=secrets.randbits(63), spec=spec, checksum=crc, data=None)
        blob = Blob(row, self._store, self.cache)
        with _removed_on_failure(blob, self._database):
            if not (series := self._series.extend(old.key, size, blob.key, spec.nbytes, tenant)):
                return None
            self._remove_with_object(blob, tenant)
            self._store.write_at(blob.key, size, _checksummed(pieces(rows), blob))
        blob.checksum, blob.is_synced = toggle_spec(blob.checksum, spec), False
        old.series = blob.series = series
        old.share_memory()
        self._objects[blob.key] = blob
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
                raise self._database.failed(disk_failure(cause)) from None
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
            self._database.after_commit(
                partial(self._contents.add, tenant, blob.key, blob.spec, blob.checksum)
            )

    def release(self, keys: Iterable[int], tenant: str) -> None:
        """Deletes those of a tenant's blobs that nothing refers to, in a durable transaction."""
        in_store = []
        for key in keys:
            for hold in self._holds.values():
                if key in hold:
                    # Its object keeps its file. One with a damaged row cannot be read anyway.
                    with suppress(DataLoss):
                        hold[key] = self.get(key)
            if deleted := self._database.blobs.delete_if_unused(key):
                if deleted.is_in_store:
                    in_store.append(key)
                    self._database.after_commit(partial(self._contents.discard, key))
                remove = partial(self._remove_when_unused, key, deleted.size, tenant)
                self._database.after_commit(remove)
        self._store.mark(in_store)

    def _create(self, spec: Spec, parts: Iterable[Array], tenant: str, is_inline: bool) -> Blob:
        row = BlobRow(key=secrets.randbits(63), spec=spec, checksum=spec_checksum(spec), data=None)
        blob = Blob(row, self._store, self.cache)
        with _removed_on_failure(blob, self._database):
            self._quota.claim(spec.nbytes, tenant)
            self._remove_with_object(blob, tenant)
            if is_inline:
                blob.data = b"".join(part.data for part in _checksummed(parts, blob))
            else:
                self._store.write(blob.key, _checksummed(parts, blob))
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
        if series := self._series.remove(key):
            if not series.sizes:
                self.cache.discard(series.key)
        else:
            self._store.remove(key)
            self._quota.release(size, tenant)


@contextmanager
def _removed_on_failure(blob: Blob, database: Database) -> Iterator[None]:
    try:
        yield
    except BaseException as cause:
        # The traceback would keep the object, and so its space, for as long as it lasts.
        if blob.removal:
            blob.removal()
        if isinstance(cause, OSError):
            raise database.failed(disk_failure(cause)) from None
        raise


def _checksummed(parts: Iterable[Array], blob: Blob) -> Iterator[Array]:
    """Passes the parts on, and adds each to the blob's checksum."""
    for part in parts:
        blob.checksum = zlib.crc32(part.data, blob.checksum)
        yield part


def _open_store(database: Database, series: SeriesTable) -> None:
    """Opens the blob store, sweeps up after a crash, and logs where it does not match the rows."""
    store, sizes = database.blob_store, database.blobs.sizes_in_store()
    referrers = database.blobs.referrers
    store.open()
    series.restore(sizes, lambda key: next((x.tenant for x in referrers(key)), NO_TENANT))
    lost = [key for key, size in sizes.items() if (got := store.size(key)) is None or got < size]
    for key in lost:
        for kind, name, tenant in referrers(key):
            log.error(
                "the %s %s of %s is damaged: blobs/%016x is missing or cut short; %s",
                *(kind, quote(name), quote(tenant), key, REMEDY),
            )
    database.mark_in_use(lost)
    if orphans := store.orphans(sizes.keys()):
        log.warning(
            "the database does not know %d files in %r, such as %016x. They are kept, since it "
            "may have lost the changes that saved them; if nothing is missing, delete them",
            *(len(orphans), store.location, min(orphans)),
        )
