"""Memory's books: the host's one limit, shared by held tensors and work, and each name's share."""

import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ndwire.errors import Error, error, format_size, within
from ndwire.ops.spec import Spec
from ndwire.wire.buffers import BufferPool
from ndwire.wire.tensors import Array
from ndwire_server.meter import METER
from ndwire_server.workers.interface import Tensor, Terms

# Work that has waited this long for running work to end is urgent.
_SENIOR_SECONDS = 1.0
_SMALL_SHARE = 64


def out_of_memory() -> Error:
    """What a `MemoryError` is to a client."""
    return error("MEMORY_LIMIT", "the server's machine is out of memory")


def _root(array: Any) -> Any:
    while isinstance(getattr(array, "base", None), type(array)):
        array = array.base
    return array


def footprint(tensors: Iterable[Tensor]) -> tuple[int, int]:
    """The memory behind tensors: on the host, and in all."""
    roots = {id(root): root for root in (_root(tensor.array) for tensor in tensors)}.values()
    on_host = sum(root.nbytes for root in roots if isinstance(root, np.ndarray))
    return on_host, sum(root.nbytes for root in roots)


class _Waiter:
    def __init__(self, size: int, terms: Terms) -> None:
        self.size = size
        self.terms = terms
        self.began = time.monotonic()
        self.holds, self.holds_in_all = terms.holding() if terms.holding else (0, 0)
        self.rank = not self.holds, self.began
        """Those who hold tensors go first, since they give most back when they are done."""
        self.is_urgent = False
        """All but small work of a later rank must leave room for it."""


class Reservation(NamedTuple):
    """Bytes that stay set aside until its `with` block ends."""

    memory: "HostMemory"
    size: int
    owner: str
    own_size: int

    def __enter__(self) -> None:
        return

    def __exit__(self, *failure: object) -> None:
        self.memory.unreserve(self.size, self.owner, self.own_size)


class HostMemory:
    """`name_limit` also counts what a name keeps on GPUs and on the cluster."""

    def __init__(
        self,
        limit: int,
        name_limit: int | None = None,
        label: str = "the server's --memory-limit",
    ) -> None:
        self.limit = limit
        self.name_limit = name_limit
        self.pool = BufferPool(limit // 4)
        self.evict: Callable[[str | None], bool] = lambda owner: False
        """Lets go of an array that can be loaded again, and says whether there was any."""
        self.evictable: Callable[[str | None], int] = lambda owner: 0
        """The most bytes that doing so again and again would free."""
        self.held = 0
        self.held_elsewhere = 0
        self.reserved = 0
        self._label = label
        self._held_by: Counter[str] = Counter()
        self._reserved_by: Counter[str] = Counter()
        self._charged: dict[int, str] = {}
        self._waiters: list[_Waiter] = []
        # Reentrant, which a finalizer needs.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    @property
    def used(self) -> int:
        return self.held + self.reserved

    def by_name(self) -> Counter[str]:
        with self._lock:
            return Counter(dict(self._held_by)) + self._reserved_by

    def owner_of(self, array: Array) -> str | None:
        return self._charged.get(id(_root(array)))

    def fits(self, size: int, owner: str, elsewhere: int = 0) -> bool:
        """Whether the bytes could be reserved just now, leaving room for those who go first."""
        return self._fits(size + self._ahead(size, None), owner, size + elsewhere)

    def _ahead(self, size: int, me: _Waiter | None) -> int:
        if not self._waiters or size <= self.limit // _SMALL_SHARE:
            return 0
        rank = me.rank if me else (True, math.inf)
        return max(
            (w.size for w in tuple(self._waiters) if w.is_urgent and w.rank < rank), default=0
        )

    def _fits(self, size: int, owner: str, own_size: int) -> bool:
        return self.held + self.reserved + size <= self.limit and (
            not self.name_limit
            or self._held_by[owner] + self._reserved_by[owner] + own_size <= self.name_limit
        )

    def reserve(
        self, size: int, what: object, terms: Terms, own: Iterable[Array] = (), elsewhere: int = 0
    ) -> Reservation:
        """Sets bytes aside, after waiting for running work, and for a while for others' tensors.

        `own` are the arrays that this caller cannot do without. If others are in the way instead,
        the refusal says that another try may succeed. `elsewhere` counts only for the name.
        """
        owner = terms.owner
        with self._lock:
            if not self.fits(size, owner, elsewhere):
                self._await_room(size, elsewhere, what, terms, list(own))
            self.reserved += size
            self._reserved_by[owner] += size + elsewhere
            self.pool.trim(self.limit - self.held - self.reserved + size)
        return Reservation(self, size, owner, size + elsewhere)

    def unreserve(self, size: int, owner: str, own_size: int) -> None:
        with self._lock:
            self.reserved -= size
            self._reserved_by[owner] -= own_size
            if self._waiters:
                self._changed.notify_all()

    def _await_room(
        self, size: int, elsewhere: int, what: object, terms: Terms, own: list[Array]
    ) -> None:
        owner, in_all = terms.owner, size + elsewhere
        me = _Waiter(size, terms)
        patience = terms.patience if self._is_safe_to_wait(me, in_all) else 0
        since = me.began
        self._waiters.append(me)
        try:
            while True:
                refusal = self._refusal(size, in_all, what, owner, own)
                ahead = self._ahead(size, me)
                if not refusal and self._fits(size + ahead, owner, in_all):
                    return
                if not refusal and self.held + size + ahead > self.limit:
                    refusal = error("MEMORY_BUSY", f"{what} must wait for work that came first")
                # Waiting for running work, which is sure to end, takes no patience.
                since = since if refusal else time.monotonic()
                is_late = time.monotonic() - since >= patience
                if refusal and (is_late or refusal.reason != "MEMORY_BUSY"):
                    raise within("", refusal)
                # A name that is past its own share must not hold up the others.
                me.is_urgent = self._fits(-self.used, owner, in_all) and (
                    me.holds > 0 or (not refusal and time.monotonic() - me.began > _SENIOR_SECONDS)
                )
                if terms.cancelled.is_set():
                    raise error("CANCELLED", "the call was cancelled while it waited for memory")
                self._changed.wait(0.05)
        finally:
            self._waiters.remove(me)
            METER.spent("queue", time.monotonic() - me.began)

    def _is_safe_to_wait(self, me: _Waiter, in_all: int) -> bool:
        """Whether it could run once all who are not waiting had let go of their tensors.

        Otherwise it would wait for itself, or for others who in turn wait for it.
        """
        holders = {each.terms.holding: each for each in (*self._waiters, me)}.values()
        own_name = sum(w.holds_in_all for w in holders if w.terms.owner == me.terms.owner)
        is_within_share = not self.name_limit or own_name + in_all <= self.name_limit
        fits = sum(each.holds for each in holders) + me.size <= self.limit
        return not me.holds_in_all or (fits and is_within_share)

    def _refusal(
        self, size: int, in_all: int, what: object, owner: str, own: Iterable[Array]
    ) -> Error | None:
        """Why the bytes do not fit beside the tensors that are held, after evicting what helps."""
        while self.name_limit and self._held_by[owner] + in_all > self.name_limit:
            least = in_all + self._held_by[owner] - self.evictable(owner)
            if least > self.name_limit or not self.evict(owner):
                held, label = self._held_by[owner], "the server's --memory-limit-per-name"
                return self._shortage(in_all, what, own, (label, self.name_limit, held))
        while self.held + size > self.limit:
            if size + self.held - self.evictable(None) > self.limit or not self.evict(None):
                return self._shortage(size, what, own, (self._label, self.limit, self.held))
        return None

    def require_sendable(self, size: int, what: object) -> None:
        """A view takes no memory here, but whoever receives it has to hold all of it."""
        if size > self.limit:
            raise self._shortage(size, what, (), (self._label, self.limit, 0))

    def _shortage(
        self, size: int, what: object, own: Iterable[Array], book: tuple[str, int, int]
    ) -> Error:
        label, limit, held = book
        roots = {id(root): root.nbytes for root in map(_root, own) if id(root) in self._charged}
        in_the_way = f", of which tensors hold {format_size(held)}" if size <= limit else ""
        return error(
            "MEMORY_LIMIT" if size + sum(roots.values()) > limit else "MEMORY_BUSY",
            f"{what} needs {format_size(size)}, but {label} is {format_size(limit)}{in_the_way}",
        )

    def uncharged_bytes(self, arrays: Iterable[Array]) -> int:
        charged = self._charged
        roots = [_root(x) for x in arrays if id(x.base) not in charged]
        return sum(root.nbytes for root in roots if id(root) not in charged)

    def charge(self, array: Any, owner: str) -> None:
        """Counts the memory behind an array of any home, once, until its last view is gone."""
        array = _root(array)
        with self._lock:
            if id(array) not in self._charged:
                self._charged[id(array)] = owner
                entry = id(array), array.nbytes, isinstance(array, np.ndarray)
                self._book(owner, *entry[1:])
                weakref.finalize(array, self._release, *entry).atexit = False

    def admit(self, array: Array, what: str, owner: str) -> None:
        """Charges for an array that is already here. Work under way is no reason to refuse it."""
        with self._lock:
            if refusal := self._refusal(array.nbytes, array.nbytes, what, owner, ()):
                raise within("", refusal)
            self.charge(array, owner)

    def allocate(self, spec: Spec, what: str, terms: Terms, own: Iterable[Array]) -> Array:
        with self.reserve(spec.nbytes, what, terms, own):
            array = self.pool.empty(spec.shape, spec.dtype)
            self.charge(array, terms.owner)
        return array

    def _book(self, owner: str, size: int, on_host: bool) -> None:
        self._held_by[owner] += size
        if on_host:
            self.held += size
        else:
            self.held_elsewhere += size

    def _release(self, key: int, size: int, on_host: bool) -> None:
        with self._lock:
            self._book(self._charged.pop(key), -size, on_host)
            if self._waiters:
                self._changed.notify_all()
