"""Memory accounts: the host's limit, shared by held tensors and work, and each tenant's own."""

import math
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ndwire.errors import Error, error, format_size, within
from ndwire.ops.spec import Spec
from ndwire.wire.buffers import BufferPool
from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.base.timing import Span

# Work that has waited this long for running work to end is urgent.
_URGENT_SECONDS = 1.0
_SMALL_SHARE = 64
_POLL_SECONDS = 0.05
# A waiter spends at most this share of its time on listing what its session holds.
_SCAN_SHARE = 0.01


def out_of_memory() -> Error:
    """What a `MemoryError` is to a client."""
    return error("MEMORY_LIMIT", "the server's machine is out of memory")


def _root(array: Any) -> Any:
    """Returns the array that owns the buffer behind a view."""
    while isinstance(getattr(array, "base", None), type(array)):
        array = array.base
    return array


def footprint(tensors: Iterable[Tensor]) -> int:
    """The bytes behind tensors, on any device."""
    return sum({id(root): root.nbytes for root in (_root(each.array) for each in tensors)}.values())


class _Charge(NamedTuple):
    tenant: str
    size: int
    on_host: bool


class _Waiter:
    """A reservation that is waiting for memory. `own` are the arrays that it needs."""

    def __init__(self, size: int, tenant_size: int, context: RunContext, own: list[Array]) -> None:
        self.size = size
        self.tenant_size = tenant_size
        self.context = context
        self.own = own
        self.began = self.next_scan = time.monotonic()
        self.pinned: set[int] = set()
        """The ids of the buffers that cannot be freed for as long as it waits."""
        self.holds = False
        """Whether it has a session, and pins memory on the host."""
        self.is_refused = False
        """Held tensors are in its way, and not only running work."""
        self.is_blocked_by_waiters = False
        """It cannot run until others who wait have let go of their tensors."""
        self.is_urgent = False
        """All but small work of a later rank must leave room for it."""

    @property
    def rank(self) -> tuple[bool, float]:
        """Its sort key. Those who hold tensors go first, as they free most when done."""
        return not self.holds, self.began


class Reservation(NamedTuple):
    """Bytes that stay set aside until its `with` block ends."""

    memory: "HostMemory"
    size: int
    by_tenant: Mapping[str, int]

    def __enter__(self) -> None:
        return

    def __exit__(self, *failure: object) -> None:
        self.memory.unreserve(self.size, self.by_tenant)


class HostMemory:
    """The accounts of the host's memory, and the waiting for room in it.

    `limit_of` gives a tenant's own limit, which also counts what it keeps on GPUs and the cluster.
    """

    def __init__(
        self,
        limit: int,
        limit_of: Callable[[str], int | None] = lambda tenant: None,
        label: str = "the server's --memory-limit",
    ) -> None:
        self.limit = limit
        self.limit_of = limit_of
        self.pool = BufferPool(limit // 4)
        self.evict: Callable[[str | None], bool] = lambda tenant: False
        """Lets go of an array that can be loaded again, and says whether there was any."""
        self.evictable: Callable[[str | None], int] = lambda tenant: 0
        """The most bytes that doing so again and again would free."""
        self.held = 0
        self.held_elsewhere = 0
        self.reserved = 0
        self._label = label
        self._held_by: Counter[str] = Counter()
        self._reserved_by: Counter[str] = Counter()
        self._charged: dict[int, _Charge] = {}
        self._waiters: list[_Waiter] = []
        # Reentrant, which a finalizer needs.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    @property
    def used(self) -> int:
        return self.held + self.reserved

    def by_tenant(self) -> Counter[str]:
        with self._lock:
            return Counter(dict(self._held_by)) + self._reserved_by

    def tenant_of(self, array: Array) -> str | None:
        charge = self._charged.get(id(_root(array)))
        return charge.tenant if charge else None

    def fits(self, size: int, tenant: str, elsewhere: int = 0) -> bool:
        """Whether the bytes could be reserved just now, leaving room for those who go first."""
        return self._fits(size + self._ahead(size, tenant, None), tenant, size + elsewhere)

    def _ahead(self, size: int, tenant: str, waiter: _Waiter | None) -> int:
        """Returns the bytes to leave free for urgent waiters of an earlier rank."""
        if not self._waiters or size <= self.limit // _SMALL_SHARE:
            return 0
        rank = waiter.rank if waiter else (True, math.inf)
        urgent = (w for w in tuple(self._waiters) if w.is_urgent and w.rank < rank)
        return max((w.size for w in urgent if self._holds_back(w, tenant)), default=0)

    def _holds_back(self, waiter: _Waiter, tenant: str) -> bool:
        """Whether a tenant must leave room for it: not if it waits for its own tenant's work."""
        own = waiter.context.tenant
        in_its_way = self._reserved_by[own]
        return own == tenant or not in_its_way or self.held + in_its_way + waiter.size <= self.limit

    def _fits(self, size: int, tenant: str, tenant_size: int) -> bool:
        if self.held + self.reserved + size > self.limit:
            return False
        most = self.limit_of(tenant)
        return not most or self._held_by[tenant] + self._reserved_by[tenant] + tenant_size <= most

    def reserve(
        self,
        size: int,
        what: object,
        context: RunContext,
        own: Iterable[Array] = (),
        elsewhere: int = 0,
        before_waiting: Callable[[], None] | None = None,
    ) -> Reservation:
        """Sets bytes aside, after waiting for running work, and for a while for others' tensors.

        `own` are the arrays that this caller cannot do without. If others are in the way instead,
        the refusal says that another try may succeed. `elsewhere` counts only for the tenant.
        """
        tenant = context.tenant
        if context.shares:
            return self._reserve_jointly(size, what, context.shares)
        with self._lock:
            if self.fits(size, tenant, elsewhere):
                return self._set_aside(size, {tenant: size + elsewhere})
        # A finalizer may want this lock while its thread has any other, so none is taken under it.
        if before_waiting:
            before_waiting()
        with Span(context.timing, "queue", "memory"), self._lock:
            self._await_room(_Waiter(size, size + elsewhere, context, list(own)), what)
            return self._set_aside(size, {tenant: size + elsewhere})

    def _reserve_jointly(self, size: int, what: object, shares: Mapping[str, float]) -> Reservation:
        """Sets bytes aside for several tenants. It never waits, since one would hold up all."""
        parts = {tenant: math.ceil(size * share) for tenant, share in shares.items()}
        with self._lock:
            for tenant, part in parts.items():
                if not self._fits(size + self._ahead(size, tenant, None), tenant, part):
                    raise error("MEMORY_BUSY", f"{what} needs {format_size(size)}")
            return self._set_aside(size, parts)

    def reserve_now(self, size: int, tenant: str) -> Reservation | None:
        """Sets bytes aside if they are free, and otherwise returns None."""
        with self._lock:
            return self._set_aside(size, {tenant: size}) if self.fits(size, tenant) else None

    def reserve_or_refuse(self, size: int, what: str, tenant: str) -> Reservation:
        """Sets bytes aside without waiting, after evicting arrays if need be."""
        with self._lock:
            if refusal := self._refusal(size, size, what, tenant, ()):
                raise within("", refusal)
            if not (room := self.reserve_now(size, tenant)):
                raise error("MEMORY_BUSY", f"{what} needs {format_size(size)}, which is in use")
            return room

    def _set_aside(self, size: int, by_tenant: Mapping[str, int]) -> Reservation:
        self.reserved += size
        for tenant, part in by_tenant.items():
            self._reserved_by[tenant] += part
        self.pool.trim(self.limit - self.held - self.reserved + size)
        return Reservation(self, size, by_tenant)

    def unreserve(self, size: int, by_tenant: Mapping[str, int]) -> None:
        with self._lock:
            self.reserved -= size
            for tenant, part in by_tenant.items():
                self._reserved_by[tenant] -= part
            if self._waiters:
                self._changed.notify_all()

    def _await_room(self, waiter: _Waiter, what: object) -> None:
        """Blocks until the waiter's bytes fit. Raises if they cannot, or not in time."""
        size, tenant_size, context = waiter.size, waiter.tenant_size, waiter.context
        tenant, since = context.tenant, waiter.began
        self._waiters.append(waiter)
        try:
            while True:
                refusal = self._refusal(size, tenant_size, what, tenant, waiter.own)
                if refusal and refusal.reason != "MEMORY_BUSY":
                    raise within("", refusal)
                waiter.is_refused = bool(refusal)
                if time.monotonic() >= waiter.next_scan:
                    self._find_pinned(waiter)
                    if refusal and (deadlock := self._deadlock(waiter, refusal)):
                        raise within("", deadlock)
                ahead = self._ahead(size, tenant, waiter)
                if not refusal and self._fits(size + ahead, tenant, tenant_size):
                    return
                if not refusal and self.held + size + ahead > self.limit:
                    refusal = error("MEMORY_BUSY", f"{what} must wait for work that came first")
                # Waiting for running work, which is sure to end, uses none of `wait_seconds`.
                since = since if refusal else time.monotonic()
                if refusal and time.monotonic() - since >= context.wait_seconds:
                    raise within("", refusal)
                has_waited_long = not refusal and time.monotonic() - waiter.began > _URGENT_SECONDS
                # A tenant that is past its own share must not hold up the others.
                waiter.is_urgent = (
                    (waiter.holds or has_waited_long)
                    and self._fits(-self.used, tenant, tenant_size)
                    and not waiter.is_blocked_by_waiters
                )
                if context.cancelled.is_set():
                    raise error("CANCELLED", "the call was cancelled while it waited for memory")
                self._changed.wait(_POLL_SECONDS)
        finally:
            self._waiters.remove(waiter)

    def _queued_behind(self, waiter: _Waiter) -> list[_Waiter]:
        """The waiter, and those who cannot run before it could, as they need at least as much."""
        others = (w for w in self._waiters if w.is_refused and w is not waiter)
        larger = (w for w in others if w.size >= waiter.size)
        return [waiter, *(w for w in larger if w.tenant_size >= waiter.tenant_size)]

    def _find_pinned(self, waiter: _Waiter) -> None:
        """Finds what the waiter pins, which changes as its session's other commands are done."""
        began, context = time.monotonic(), waiter.context
        tensors = list(context.live_tensors)
        if context.holding:
            tensors += context.holding(
                {each.context.cancelled for each in self._queued_behind(waiter)}
            )
        waiter.pinned = {
            id(_root(array)) for array in (*waiter.own, *(each.array for each in tensors))
        }
        waiter.holds = bool(context.holding and self._pinned_bytes([waiter], waiter)[0])
        waiter.is_blocked_by_waiters = (
            self._pinned_bytes(self._waiters, waiter)[0] + waiter.size > self.limit
        )
        waiter.next_scan = began + max(_POLL_SECONDS, (time.monotonic() - began) / _SCAN_SHARE)

    def _pinned_bytes(self, waiters: Iterable[_Waiter], waiter: _Waiter) -> tuple[int, int]:
        """Returns the bytes that the waiters pin: on the host, and of `waiter`'s tenant."""
        keys = set[int]().union(*(each.pinned for each in waiters))
        charges = list(filter(None, map(self._charged.get, keys)))
        return (
            sum(each.size for each in charges if each.on_host),
            sum(each.size for each in charges if each.tenant == waiter.context.tenant),
        )

    def _excess(self, waiters: Iterable[_Waiter], waiter: _Waiter) -> int:
        """The bytes that the waiters pin, if those alone leave no room for one of them, or 0."""
        on_host, of_tenant = self._pinned_bytes(waiters, waiter)
        if on_host + waiter.size > self.limit:
            return on_host
        most = self.limit_of(waiter.context.tenant)
        return of_tenant if most and of_tenant + waiter.tenant_size > most else 0

    def _deadlock(self, waiter: _Waiter, refusal: Error) -> Error | None:
        """Returns a failure if the waiter waits for itself, or for others who wait for it."""
        if own := self._excess([waiter], waiter):
            if not waiter.context.holding:
                return error("MEMORY_LIMIT", f"{refusal}, and it needs {format_size(own)} of those")
            failure = error(
                "MEMORY_BUSY",
                f"{refusal}; its own session holds {format_size(own)}, so drop some arrays",
            )
            # Trying again cannot help, so the client gets no hint of when to.
            failure.retry_after = 0
            return failure
        pins = any(self._pinned_bytes([waiter], waiter))
        return refusal if pins and self._excess(self._queued_behind(waiter), waiter) else None

    def _refusal(
        self, size: int, tenant_size: int, what: object, tenant: str, own: Iterable[Array]
    ) -> Error | None:
        """Why the bytes do not fit beside the tensors that are held, after evicting what helps."""
        most = self.limit_of(tenant)
        while most and self._held_by[tenant] + tenant_size > most:
            least = tenant_size + self._held_by[tenant] - self.evictable(tenant)
            if least > most or not self.evict(tenant):
                held, label = (
                    self._held_by[tenant],
                    "its tenant's --quotas or --memory-limit-per-name",
                )
                return self._shortage(tenant_size, what, own, (label, most, held))
        while self.held + size > self.limit:
            if size + self.held - self.evictable(None) > self.limit or not self.evict(None):
                return self._shortage(size, what, own, (self._label, self.limit, self.held))
        return None

    def require_sendable(self, size: int, what: object) -> None:
        """Refuses to send a tensor that is larger than the memory limit.

        A view takes no memory here, but whoever receives it has to hold all of it.
        """
        if size > self.limit:
            raise self._shortage(size, what, (), (self._label, self.limit, 0))

    def _shortage(
        self, size: int, what: object, own: Iterable[Array], account: tuple[str, int, int]
    ) -> Error:
        label, limit, held = account
        roots = {id(root): root.nbytes for root in map(_root, own) if id(root) in self._charged}
        in_the_way = f", of which tensors hold {format_size(held)}" if size <= limit else ""
        return error(
            "MEMORY_LIMIT" if size + sum(roots.values()) > limit else "MEMORY_BUSY",
            f"{what} needs {format_size(size)}, but {label} is {format_size(limit)}{in_the_way}",
        )

    def uncharged_bytes(self, arrays: Iterable[Array]) -> int:
        charged, total = self._charged, 0
        for array in arrays:
            if id(base := array.base) not in charged:
                root = array if base is None else _root(array)
                total += 0 if id(root) in charged else root.nbytes
        return total

    def charge(self, array: Any, tenant: str) -> None:
        """Counts an array's buffer, on any device, against a tenant until its last view goes.

        A buffer that is already counted stays with its first tenant.
        """
        array = _root(array)
        with self._lock:
            if id(array) not in self._charged:
                charge = _Charge(tenant, array.nbytes, isinstance(array, np.ndarray))
                self._charged[id(array)] = charge
                self._add_held(*charge)
                weakref.finalize(array, self._release, id(array)).atexit = False

    def admit(self, array: Array, what: str, tenant: str) -> None:
        """Charges for an array that is already here. Work under way is no reason to refuse it."""
        with self._lock:
            if refusal := self._refusal(array.nbytes, array.nbytes, what, tenant, ()):
                raise within("", refusal)
            self.charge(array, tenant)

    def allocate(self, spec: Spec, what: str, context: RunContext, own: Iterable[Array]) -> Array:
        """Waits for room, and returns an empty array that is charged to the tenant."""
        with self.reserve(spec.nbytes, what, context, own):
            array = self.pool.empty(spec.shape, spec.dtype)
            self.charge(array, context.tenant)
        return array

    def _add_held(self, tenant: str, size: int, on_host: bool) -> None:
        self._held_by[tenant] += size
        if on_host:
            self.held += size
        else:
            self.held_elsewhere += size

    def _release(self, key: int) -> None:
        with self._lock:
            tenant, size, on_host = self._charged.pop(key)
            self._add_held(tenant, -size, on_host)
            if self._waiters:
                self._changed.notify_all()
