"""The lazy tensors that are in memory as arrays, and their eviction when memory is short."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory, footprint
from ndwire_server.base.tensor import Tensor

# A growing tensor gets this fraction more memory than it needs.
_GROWTH = 1 / 8


class TensorCache:
    """Finds a lazy tensor's array, by key, for as long as anything uses that array.

    An array that is *kept* also stays while nothing uses it, until `memory` needs the room.
    """

    def __init__(self, memory: HostMemory) -> None:
        self.memory = memory
        self._loaded = weakref.WeakValueDictionary[int, Array]()
        self._kept: OrderedDict[int, Array] = OrderedDict()
        """Least recently used first. Each use of it is one atomic call, so it needs no lock."""
        memory.evict, memory.evictable = self._evict, self._evictable

    def __contains__(self, key: int) -> bool:
        return key in self._loaded

    def is_large(self, spec: Spec) -> bool:
        """Whether a tensor would take more than a quarter of the server's memory."""
        return spec.nbytes > self.memory.limit // 4

    def get(self, key: int) -> Array | None:
        return self._loaded.get(key)

    def allocate(self, spec: Spec, context: RunContext, own: Iterable[Array]) -> Array:
        """Makes an empty array to load a blob into, within the memory limits."""
        return self.memory.allocate(spec, f"loading {spec}", context, own)

    def has_room(self, size: int, tenant: str) -> bool:
        """Whether a growing tensor of that size fits beside all that is in memory."""
        return self.memory.fits(size + self._slack(size, tenant), tenant)

    def allocate_growing(self, spec: Spec, context: RunContext, own: Iterable[Array]) -> Array:
        """As `allocate`, but gives bytes, with room for more rows unless memory is short."""
        tenant, size = context.tenant, spec.nbytes
        roomy = size + self._slack(size, tenant)
        if self.memory.fits(roomy - self._evictable(tenant), tenant):
            size = roomy
        flat = Spec(np.dtype(np.uint8), [size])
        return self.memory.allocate(flat, f"loading {spec}", context, own)

    def _slack(self, size: int, tenant: str) -> int:
        """Most of the memory that the tensor leaves must stay free for work on it."""
        limit = min(self.memory.limit, self.memory.limit_of(tenant) or self.memory.limit)
        return int(max(min(size, limit - size), 0) * _GROWTH)

    def add(self, key: int, array: Array) -> None:
        """Makes an array findable. It becomes read-only, so that no run takes its memory over."""
        array.flags.writeable = False
        self._loaded[key] = array

    def keep(self, key: int, array: Array) -> None:
        """Keeps an array that has been added, as the most recently used."""
        self._kept.pop(key, None)
        self._kept[key] = array

    def discard(self, key: int) -> None:
        """Stops keeping an array."""
        self._kept.pop(key, None)

    def _evictable(self, tenant: str | None) -> int:
        """The bytes that are kept for a tenant, or for all."""
        arrays = list(self._kept.values())
        return footprint(
            Tensor(x) for x in arrays if tenant is None or self.memory.tenant_of(x) == tenant
        )

    def _evict(self, tenant: str | None) -> bool:
        """Discards the least recently used array of a tenant, or of all. False if there is none."""
        if tenant is None:
            with suppress(KeyError):
                return self._kept.popitem(last=False) is not None
        for key, array in list(self._kept.items()):
            if self.memory.tenant_of(array) == tenant:
                self.discard(key)
                return True
        return False
