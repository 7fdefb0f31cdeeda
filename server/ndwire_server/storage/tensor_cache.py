"""The lazy tensors that are in memory as arrays, and their eviction when memory is short."""

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress

from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory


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
        return sum(x.nbytes for x in arrays if tenant is None or self.memory.tenant_of(x) == tenant)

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
