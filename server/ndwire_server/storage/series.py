"""The values that appends have given a tensor, which share their bytes on disk and in memory.

Each value is a blob with a key of its own, and is the first so many bytes of the longest. So old
values stay as they were, and nothing but this module need know that they overlap.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from ndwire.wire.tensors import Array
from ndwire_server.storage.blob_store import BlobStore
from ndwire_server.storage.disk_quota import DiskQuota
from ndwire_server.storage.tables import NO_TENANT


class Series:
    """Blobs of one tenant's that are prefixes of each other. Only the longest is counted."""

    def __init__(self, tenant: str, sizes: dict[int, int]) -> None:
        self.tenant = tenant
        self.key = ~min(sizes)
        """Its buffer's key in the tensor cache, which is no blob's."""
        self.sizes = sizes
        """The size of each blob that is still on the disk, by key."""
        self.loading = threading.Lock()
        self.in_memory: Prefix | None = None

    @property
    def size(self) -> int:
        # A finalizer may remove an entry at any time, and copying is one atomic call.
        return max(self.sizes.copy().values(), default=0)


class Prefix:
    """The first `size` bytes of a series, in a buffer that may have room for more.

    It does not keep the buffer alive. The arrays that view it do.
    """

    def __init__(self, buffer: Array, size: int, crc: int) -> None:
        self.buffer = weakref.ref(buffer)
        self.size = size
        self.crc = crc

    def flat(self) -> Array | None:
        """The whole buffer as bytes, unless it is gone."""
        buffer = self.buffer()
        return None if buffer is None else buffer.reshape(-1).view(np.uint8)


class SeriesTable:
    """Finds each blob's series, and keeps the store and the quota in step with them."""

    def __init__(self, store: BlobStore, quota: DiskQuota) -> None:
        self._store = store
        self._quota = quota
        self._by_key: dict[int, Series] = {}
        # A blob's finalizer may run under either lock and need the other, so they must be one.
        self._lock = quota.lock

    def get(self, key: int) -> Series | None:
        return self._by_key.get(key)

    def keys(self) -> dict[int, int]:
        """For the key of each blob that is in a series, that series' own."""
        return {key: series.key for key, series in self._by_key.copy().items()}

    def restore(self, sizes: Mapping[int, int], tenant_of: Callable[[int], str]) -> None:
        """Finds the series among the blobs that have rows, and sweeps up after a crash."""
        groups, links = defaultdict[object, dict[int, int]](dict), {}
        for key, size in sizes.items():
            with suppress(OSError):
                identity, links[key] = self._store.links(key)
                if links[key] > 1:
                    groups[identity][key] = size
        self._store.sweep(sizes.keys())
        for members in groups.values():
            tenants = {key: tenant_of(key) for key in members}
            series = Series(next(filter(None, tenants.values()), NO_TENANT), members)
            for key, size in members.items():
                self._quota.release(size, tenants[key])
                self._by_key[key] = series
            self._quota.count(series.size, series.tenant)
            # A link that the sweep removed was of an append that was never committed.
            if links[key := min(members)] > len(members):
                self._trim(series, key, series.size)

    def extend(self, old: int, old_size: int, key: int, size: int, tenant: str) -> Series | None:
        """Makes `key` a pending blob that starts with `old`'s bytes, and counts the rest of it.

        It returns None if the bytes after `old`'s are taken, or the store cannot share any.
        """
        with self._lock:
            series = self._by_key.get(old) or Series(tenant, {old: old_size})
            if series.size > old_size or not self._owns(series, old):
                return None
            self._quota.claim(size - old_size, tenant)
            try:
                self._store.link(old, key)
            except OSError:
                self._store.remove(key)
                self._quota.release(size - old_size, tenant)
                return None
            series.sizes[key] = size
            self._by_key[old] = self._by_key[key] = series
            return series

    def remove(self, key: int) -> Series | None:
        """Deletes a blob if it is in a series, which it returns. Shared bytes stay."""
        if key not in self._by_key:
            return None
        with self._lock:
            series = self._by_key.pop(key)
            others = (size for each, size in series.sizes.copy().items() if each != key)
            rest, size = max(others, default=0), series.sizes[key]
            if 0 < rest < size:
                self._trim(series, key, rest)
            del series.sizes[key]
            self._store.remove(key)
            self._quota.release(max(size - rest, 0), series.tenant)
        return series

    def _trim(self, series: Series, key: int, size: int) -> None:
        if series.in_memory and series.in_memory.size > size:
            series.in_memory = None
        with suppress(OSError):
            if self._owns(series, key):
                self._store.truncate(key, size)

    def _owns(self, series: Series, key: int) -> bool:
        """Whether nothing else has its file, as a backup by hard links or a lost change may."""
        return self._store.links(key)[1] == len(series.sizes)
