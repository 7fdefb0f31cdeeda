"""Device copies: the host arrays that a GPU has a copy of, and which of those it gives up first."""

import threading
import weakref
from collections.abc import Container, Iterable
from functools import partial

import numpy as np

from ndwire.wire.tensors import Array
from ndwire_server.kernels.device import DeviceArray

# A smaller array is sent in about the time of a launch.
_LEAST_BYTES = 64 << 10
# Copies of arrays that have been used only once may take this share of the GPU's memory.
_UNPROVEN_SHARE = 1 / 8


class _Entry:
    """What is known of one host array."""

    __slots__ = ("copy", "is_awaited", "nbytes", "readers", "uses", "watcher")

    def __init__(self, watcher: "weakref.ref[Array]", nbytes: int) -> None:
        self.watcher, self.nbytes = watcher, nbytes
        self.uses = 0
        """The runs that have read it on any device, since it last lost a copy."""
        self.copy: DeviceArray | None = None
        self.readers = 0
        """The runs that have begun with its copy, and whose kernels may still read that."""
        self.is_awaited = False
        """Its copy was sent ahead of a run that has yet to begin."""


class DeviceCopies:
    """One GPU's copies of host arrays. Any thread may use it.

    An array is known by its identity, and is never referred to, so its copy goes when it does and
    donation still sees who holds it. Arrays are immutable but for donation, which calls `forget`.
    """

    def __init__(self, limit: int) -> None:
        self._most_unproven = limit * _UNPROVEN_SHARE
        self._entries: dict[int, _Entry] = {}
        self._copied: dict[int, _Entry] = {}
        """The entries that have a copy, least recently used first."""
        self._lock = threading.Lock()

    @property
    def idle_bytes(self) -> int:
        """The bytes that eviction could free."""
        return sum(each.nbytes for each in self._copied.copy().values() if not each.readers)

    @property
    def awaited_bytes(self) -> int:
        return sum(each.nbytes for each in self._copied.copy().values() if each.is_awaited)

    def note_use(self, array: Array) -> None:
        """Counts a run that reads the array, wherever that is placed."""
        if array.nbytes < _LEAST_BYTES:
            return
        with self._lock:
            if not (entry := self._entries.get(key := id(array))):
                watcher = weakref.ref(array, partial(self._drop, key))
                entry = self._entries[key] = _Entry(watcher, array.nbytes)
            entry.uses += 1

    def forget(self, array: Array) -> None:
        """Drops all that is known of an array that may be overwritten, and of those it views."""
        link: object = array
        while isinstance(link, np.ndarray):
            self._drop(id(link))
            link = link.base

    def _drop(self, key: int, watcher: object = None) -> None:
        # The garbage collector may call this in the middle of anything, so it takes no lock.
        self._entries.pop(key, None)
        self._copied.pop(key, None)

    def lacks(self, array: Array) -> bool:
        """Whether it would take a copy of the array, and has none."""
        return bool((entry := self._entries.get(id(array))) and entry.copy is None)

    def is_being_read(self, array: Array) -> bool:
        return bool((entry := self._copied.get(id(array))) and entry.readers)

    def share_to_send(self, array: Array) -> float:
        """The part of the array's transfer that a run should be charged for.

        An array that has been used n times is expected to be used as often again.
        """
        if not (entry := self._entries.get(id(array))):
            return 1.0
        return 0.0 if entry.copy is not None else 1 / max(entry.uses, 1)

    def add_awaited(self, array: Array, copy: DeviceArray) -> None:
        """Takes a copy for a run that is still queued. Until `settle`, it is the last to go."""
        with self._lock:
            if entry := self._add(array, copy):
                entry.is_awaited = True

    def read(self, array: Array, copy: DeviceArray | None = None) -> DeviceArray | None:
        """Gives the array's copy, which may be the one offered, and keeps it until `release`.

        None means that it has no copy, or wants none.
        """
        with self._lock:
            entry = self._copied.get(id(array)) if copy is None else self._add(array, copy)
            if not entry:
                return None
            self._copied[id(array)] = self._copied.pop(id(array))
            entry.readers += 1
            entry.is_awaited = False
            return entry.copy

    def release(self, arrays: Iterable[Array], viewed: Container[int]) -> None:
        """Ends a `read` of each array, once the run's kernels are done.

        `viewed` has the ids of the allocations that the run's kept results lie in. A copy among
        them is now that tensor's memory, which eviction could not free.
        """
        with self._lock:
            for key in map(id, arrays):
                entry = self._entries[key]
                entry.readers -= 1
                if entry.copy is not None and id(entry.copy.data.mem) in viewed:
                    self._evict(key, entry)
            self._trim()

    def settle(self, arrays: Iterable[Array]) -> None:
        """Notes that a run no longer waits for these arrays' copies."""
        with self._lock:
            for array in arrays:
                if entry := self._entries.get(id(array)):
                    entry.is_awaited = False
            self._trim()

    def evict(self, nbytes: float, spare_awaited: bool = False) -> bool:
        """Drops idle copies of at least that many bytes, or all. Says whether there was any.

        Those that were used only once go first, and otherwise the least recently used.
        """
        with self._lock:
            idle = [x for x in self._idle() if not (spare_awaited and x[1].is_awaited)]
            for key, entry in sorted(idle, key=lambda x: (x[1].is_awaited, x[1].uses > 1)):
                self._evict(key, entry)
                # It must earn its place again, or two sets that do not both fit would thrash.
                entry.uses = 0
                if (nbytes := nbytes - entry.nbytes) <= 0:
                    break
            return bool(idle)

    def _add(self, array: Array, copy: DeviceArray) -> _Entry | None:
        if (entry := self._entries.get(id(array))) and entry.copy is None:
            entry.copy, self._copied[id(array)] = copy, entry
            return entry
        return None

    def _idle(self) -> list[tuple[int, _Entry]]:
        return [(key, entry) for key, entry in self._copied.copy().items() if not entry.readers]

    def _evict(self, key: int, entry: _Entry) -> None:
        if self._copied.get(key) is entry:
            self._copied.pop(key, None)
        entry.copy, entry.is_awaited = None, False

    def _trim(self) -> None:
        """Keeps as many of the latest copies that were used only once as fit in their share."""
        room = self._most_unproven
        for key, entry in reversed(self._idle()):
            if entry.uses <= 1 and not entry.is_awaited:
                if entry.nbytes > room:
                    self._evict(key, entry)
                else:
                    room -= entry.nbytes
