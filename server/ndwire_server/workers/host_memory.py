"""The host's memory: one limit, shared by held tensors and by work under way."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from ndwire.errors import Error, error, format_size
from ndwire.ops.spec import Spec
from ndwire.wire.buffers import BufferPool
from ndwire.wire.tensors import Array


def out_of_memory() -> Error:
    """What a `MemoryError` is to a client."""
    return error("MEMORY_LIMIT", "the server's machine is out of memory")


def _root(array: Array) -> Array:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


class HostMemory:
    def __init__(self, limit: int, name: str = "the server's --memory-limit") -> None:
        self._name = name
        self.limit = limit
        self.pool = BufferPool(limit // 4)
        self.evict: Callable[[], bool] = lambda: False
        """Lets go of one array that can be loaded again, and says whether there was any."""
        self._held = 0
        self._reserved = 0
        self._charged: set[int] = set()
        # Its lock is reentrant, which a finalizer needs.
        self._changed = threading.Condition()

    @property
    def used(self) -> int:
        return self._held + self._reserved

    @contextmanager
    def reserve(
        self, size: int, what: object, cancelled: threading.Event, own: Iterable[Array] = ()
    ) -> Iterator[None]:
        """Sets bytes aside. It waits for work under way to end, if that is all that it takes.

        `own` are the arrays that this caller cannot do without. If others are in the way instead,
        the refusal says that another try may succeed.
        """
        with self._changed:
            while self.used + size > self.limit:
                if not self._make_room(size):
                    raise self._shortage(size, what, own)
                if self.used + size <= self.limit:
                    break
                if cancelled.is_set():
                    raise error("CANCELLED", "the call was cancelled while it waited for memory")
                self._changed.wait(0.05)
            self._reserved += size
            self.pool.trim(self.limit - self._held - self._reserved + size)
        try:
            yield
        finally:
            with self._changed:
                self._reserved -= size
                self._changed.notify_all()

    def _make_room(self, size: int) -> bool:
        """Whether the bytes fit beside the tensors that are held, after evicting what it takes."""
        while self._held + size > self.limit:
            if size > self.limit or not self.evict():
                return False
        return True

    def require_sendable(self, size: int, what: object) -> None:
        """A view takes no memory here, but whoever receives it has to hold all of it."""
        if size > self.limit:
            raise self._shortage(size, what, ())

    def _shortage(self, size: int, what: object, own: Iterable[Array]) -> Error:
        roots = {id(root): root.nbytes for root in map(_root, own) if id(root) in self._charged}
        held = f", of which tensors hold {format_size(self._held)}" if size <= self.limit else ""
        return error(
            "MEMORY_LIMIT" if size + sum(roots.values()) > self.limit else "MEMORY_BUSY",
            f"{what} needs {format_size(size)}, but {self._name} is "
            f"{format_size(self.limit)}{held}",
        )

    def uncharged_bytes(self, arrays: Iterable[Array]) -> int:
        charged = self._charged
        roots = [_root(x) for x in arrays if id(x.base) not in charged]
        return sum(root.nbytes for root in roots if id(root) not in charged)

    def charge(self, array: Array) -> None:
        """Counts the memory behind an array, once, until the last view of it is gone."""
        array = _root(array)
        with self._changed:
            if id(array) not in self._charged:
                self._charged.add(id(array))
                self._held += array.nbytes
                weakref.finalize(array, self._release, id(array), array.nbytes).atexit = False

    def admit(self, array: Array, what: str) -> None:
        """Charges for an array that is already here. Work under way is no reason to refuse it."""
        with self._changed:
            if not self._make_room(array.nbytes):
                raise self._shortage(array.nbytes, what, ())
            self.charge(array)

    def allocate(
        self, spec: Spec, what: str, cancelled: threading.Event, own: Iterable[Array]
    ) -> Array:
        with self.reserve(spec.nbytes, what, cancelled, own):
            array = self.pool.empty(spec.shape, spec.dtype)
            self.charge(array)
        return array

    def _release(self, key: int, size: int) -> None:
        with self._changed:
            self._charged.discard(key)
            self._held -= size
            self._changed.notify_all()
