"""The calls that wait for one function and row shape, and whose rows go into its next batch."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext
from ndwire_server.base.timing import Span
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.scheduler.stacks import STACK_SECONDS, Sizes

# A call waits this long at most for a batch of other tenants, which may have been paused.
_PATIENCE_SECONDS = 2 * STACK_SECONDS
# A batch that cannot take all rows is dealt out in at least this many portions.
_PORTIONS = 32


class Call:
    """One request's rows, from its arrival until its outputs are filled."""

    def __init__(self, rows: Sequence[Array], context: RunContext) -> None:
        self.rows = rows
        self.count = len(rows[0])
        self.context = context
        self.began = time.monotonic()
        self.outputs: list[Array] = []
        self.device = ""
        self.taken = 0
        """How many of its rows, from the first, have been put in batches."""
        self.done = 0
        self.is_handed_back = False
        """A batch could not finish its rows, so it must run by itself."""
        self.woken = threading.Event()
        self.waiting: Span | None = None
        """Its time in the queue, which ends when its first rows run."""

    def stop_waiting(self) -> None:
        if self.waiting:
            self.waiting.end()

    @property
    def is_unwanted(self) -> bool:
        return self.context.cancelled.is_set() or time.monotonic() > self.context.deadline


class Piece(NamedTuple):
    """The rows of one call that are in a batch."""

    call: Call
    rows: slice

    @property
    def size(self) -> int:
        return int(self.rows.stop - self.rows.start)


class _Tenant:
    def __init__(self, virtual_rows: float) -> None:
        self.calls: deque[Call] = deque()
        self.rows = 0
        """Those of its calls that are in no batch yet."""
        self.virtual_rows = virtual_rows
        """The rows that it has had, over its weight."""


class MergeQueue:
    """Deals out each batch's rows among tenants by weight, and among a tenant's calls in turn.

    Its owner holds one lock around every use.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.sizes: Sizes | None = None
        """It is known once a call has had to wait."""
        self.running: list[set[str]] = []
        """The tenants of each batch that is under way."""
        self._scheduler = scheduler
        self._slots = sum(backend.slots for backend in scheduler.local)
        self._waiting: dict[str, _Tenant] = {}
        self._clock = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.running or self._waiting)

    def add(self, call: Call) -> None:
        name = call.context.tenant
        if not (tenant := self._waiting.get(name)):
            tenant = self._waiting[name] = _Tenant(self._clock)
        tenant.calls.append(call)
        tenant.rows += call.count

    def withdraw(self, call: Call) -> None:
        """Takes out those of its rows that are in no batch yet."""
        if call.taken < call.count:
            self._waiting[call.context.tenant].calls.remove(call)
            self._advance(call, call.count - call.taken)

    def wake(self) -> None:
        """Wakes the call that is to run the next batch, if one may start."""
        if leader := self._leader():
            leader.woken.set()

    def take(self, call: Call) -> list[Piece]:
        """The batch that this call's thread is to run now, if any. Its own rows come first."""
        if call.taken == call.count:
            return []
        if (leader := self._leader()) is not call and not self._is_held_up(call):
            if leader:
                leader.woken.set()
            return []
        pieces = self._deal(call)
        self.running.append(tenants_of(pieces))
        self.wake()
        return pieces

    def _leader(self) -> Call | None:
        """The first call of the tenant that is furthest behind, if a batch may start.

        A batch has its leader's place in the devices' queues, so nobody waits for another's debt.
        """
        waiting = self._waiting
        if not waiting or len(self.running) >= self._slots:
            return None
        assert self.sizes
        if self.running and sum(each.rows for each in waiting.values()) < self.sizes.enough:
            return None
        if len(waiting) == 1:
            return next(iter(waiting.values())).calls[0]
        leads = self._scheduler.leads(list(waiting))
        first = min(waiting, key=lambda name: (leads[name], waiting[name].virtual_rows))
        return waiting[first].calls[0]

    def _is_held_up(self, call: Call) -> bool:
        name = call.context.tenant
        has_waited = time.monotonic() - call.began > _PATIENCE_SECONDS
        return has_waited and not any(name in tenants for tenants in self.running)

    def _riders(self, leader: str) -> list[_Tenant]:
        """The leader's tenant, and those whom its place in a queue would not take far ahead."""
        waiting, scheduler = self._waiting, self._scheduler
        if len(waiting) == 1:
            return [waiting[leader]]
        leads = scheduler.leads(list(waiting))
        return [
            tenant
            for name, tenant in waiting.items()
            if (leads[name] - leads[leader]) * scheduler.weight_of(name) <= STACK_SECONDS
        ]

    def _deal(self, leader: Call) -> list[Piece]:
        assert self.sizes
        for call in [x for tenant in self._waiting.values() for x in tenant.calls]:
            if call is not leader and call.is_unwanted:
                self.withdraw(call)
                call.is_handed_back = True
                call.woken.set()
        tenants = self._riders(leader.context.tenant)
        rows = sum(each.rows for each in tenants)
        room = self.sizes.to_take(rows)
        portion = room if room == rows else max(room // _PORTIONS, 1)
        call, starts = leader, dict[Call, int]()
        while True:
            name, count = call.context.tenant, min(call.count - call.taken, portion, room)
            tenant = self._waiting[name]
            starts.setdefault(call, call.taken)
            self._clock = max(self._clock, tenant.virtual_rows)
            tenant.virtual_rows += count / self._scheduler.weight_of(name)
            tenant.calls.remove(call)
            self._advance(call, count)
            if call.taken < call.count:
                tenant.calls.append(call)
            if not (room := room - count):
                return [Piece(each, slice(start, each.taken)) for each, start in starts.items()]
            call = min((x for x in tenants if x.rows), key=attrgetter("virtual_rows")).calls[0]

    def _advance(self, call: Call, count: int) -> None:
        tenant = self._waiting[call.context.tenant]
        call.taken += count
        tenant.rows -= count
        if not tenant.rows:
            del self._waiting[call.context.tenant]


def tenants_of(pieces: Sequence[Piece]) -> set[str]:
    return {piece.call.context.tenant for piece in pieces}
