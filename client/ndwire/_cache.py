"""The one cache of the client and the server: bounded by size, and least recently used first."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class _Recent(dict[Key, Item]):
    """The fast path of `SizedCache.get`: the items that were used since the last `put`.

    The first lookup of a key misses here, and marks its entry as recently used. Later lookups are
    plain dict hits.
    """

    __slots__ = ("_entries",)

    def __init__(self, entries: OrderedDict[Key, tuple[Item, int]]) -> None:
        self._entries = entries

    def __missing__(self, key: Key) -> Item | None:
        if (entry := self._entries.get(key)) is None:
            return None
        try:
            self._entries.move_to_end(key)
        except KeyError:
            # Another thread has just evicted it.
            return None
        self[key] = entry[0]
        return entry[0]


class SizedCache(Generic[Key, Item]):
    """Keeps items until their sizes pass `capacity`, and then evicts the least recently used.

    Sizes are the caller's estimates, in bytes, of all that an entry keeps alive. The newest item
    is kept whatever its size. Threads may share a cache: each change is one atomic call, since a
    lock could be left held by a fork.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._entries: OrderedDict[Key, tuple[Item, int]] = OrderedDict()
        self._recent = _Recent(self._entries)
        self.get: Callable[[Key], Item | None] = self._recent.__getitem__
        """Returns a key's item, or None. A repeated hit runs no Python code."""

    def __len__(self) -> int:
        return len(self._entries)

    def keys(self) -> list[Key]:
        return list(self._entries)

    def items(self) -> list[tuple[Key, Item]]:
        """Returns the keys and items, without marking them as used."""
        return [(key, entry[0]) for key, entry in list(self._entries.items())]

    def put(self, key: Key, item: Item, size: int) -> list[Item]:
        """Adds or replaces an item. Returns those that were evicted to make room for it."""
        self.discard(key)
        evicted = []
        with suppress(KeyError):
            while self.size + size > self.capacity:
                _, (oldest, freed) = self._entries.popitem(last=False)
                self.size -= freed
                evicted.append(oldest)
        entry = item, size
        if self._entries.setdefault(key, entry) is entry:
            self.size += size
        self._recent.clear()
        return evicted

    def discard(self, key: Key) -> None:
        if entry := self._entries.pop(key, None):
            self.size -= entry[1]
            self._recent.clear()

    def clear(self) -> None:
        for key in self.keys():
            self.discard(key)
