"""Shares one backend's slots among tenants by weight, and within a tenant by the length of work.

Each tenant has a virtual time: the seconds that it has used, over its weight. A free slot goes to
the tenant with the least. One that falls behind takes a slot from the one that is furthest ahead,
whose work gives way at its next checkpoint. A tenant's own work is sorted into classes by its
length, which share that tenant's turns by the same rule. Within a class, work runs in order.
"""

import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from operator import attrgetter

from ndwire.errors import error
from ndwire_server.backends.interface import Turn
from ndwire_server.base.context import RunContext
from ndwire_server.base.timing import Span

# How far ahead work may get before it has to give way. Idle work starts twice as far behind.
_QUANTUM_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 0.5
# The first class is for work of up to this long, and each other is for this many times as long.
_SHORT_SECONDS, _CLASS_RATIO, _LAST_CLASS = 0.01, 8, 6
# Each class has half the weight of the one before it. Jobs have the weight of this one.
_JOBS, _JOB_CLASS = "jobs", 5
_VIRTUAL_TIME = attrgetter("virtual_time")


def length_class(seconds: float) -> int:
    if seconds <= _SHORT_SECONDS:
        return 0
    return math.ceil(min(math.log(seconds / _SHORT_SECONDS, _CLASS_RATIO), _LAST_CLASS))


class _Share:
    """The whole queue, a tenant's part of it, or one class of that tenant's work."""

    def __init__(self, parent: "_Share | None" = None) -> None:
        self.parent = parent
        self.weight = 1.0
        self.virtual_time = 0.0
        self.waiting = 0
        self.children: dict[Hashable, _Share] = {}
        self.clock = 0.0
        """The virtual time that its children have reached."""
        self.line: deque[_Turn] = deque()
        """For a class, the turns that are waiting."""

    def child(self, key: Hashable, weight: float, running: Iterable["_Share"]) -> "_Share":
        """The child for work that has just come. It gets little credit for having been idle.

        `running` are the children that have slots.
        """
        if not (share := self.children.get(key)):
            share = self.children[key] = _Share(self)
            share.virtual_time = -math.inf
        share.weight = weight
        if not share.waiting:
            if self.waiting:
                # Those that wait may be far ahead, and a newcomer must not inherit their debt.
                furthest = max(map(_VIRTUAL_TIME, running), default=math.inf)
                self.clock = min(self.backlogged()[0].virtual_time, furthest)
            share.virtual_time = max(share.virtual_time, self.clock - 2 * _QUANTUM_SECONDS / weight)
        return share

    def backlogged(self) -> list["_Share"]:
        """The children that have work waiting, the one that is furthest behind first."""
        return sorted([each for each in self.children.values() if each.waiting], key=_VIRTUAL_TIME)

    def charge(self, seconds: float) -> None:
        share = self
        while parent := share.parent:
            share.virtual_time += seconds / share.weight
            if not parent.waiting:
                parent.clock = max(parent.clock, share.virtual_time)
            share = parent

    def count_waiting(self, change: int) -> None:
        share: _Share | None = self
        while share:
            share.waiting += change
            share = share.parent

    def is_ahead_of(self, other: "_Share") -> bool:
        """Whether a sibling has fallen far enough behind it to take one of its slots."""
        slack = _QUANTUM_SECONDS / max(self.weight, other.weight)
        return self.virtual_time > other.virtual_time + slack


class _Turn(Turn):
    share: _Share
    """Its class."""
    tenant_share: _Share
    payers: list[tuple[_Share, float]]
    """The shares that its time counts against, each with its fraction."""

    def __init__(self, queue: "FairQueue", context: RunContext, seconds: float) -> None:
        self.context = context
        self.seconds = seconds
        """Its estimate, or what it has used if that is more."""
        self.used_seconds = self.charged_at = 0.0
        self.is_borrowed = False
        self.may_displace = True
        self.granted = threading.Lock()
        """Is held while it waits."""
        self._queue = queue

    def held_seconds(self) -> float:
        # In this order, a charge from another thread cannot make it count a span twice.
        return self.used_seconds + time.monotonic() - self.charged_at

    def give_way(self) -> None:
        self._queue.give_way(self)

    def borrow(self, most: int) -> list[Turn]:
        return self._queue.borrow(self, most)

    def end(self) -> None:
        self._queue.end(self)


class FairQueue:
    """With `may_overcommit`, work starts at once when it displaces other work.

    So it need not wait for the end of a kernel that has no checkpoints.
    """

    def __init__(self, slots: int, may_overcommit: bool, weight_of: Callable[[str], float]) -> None:
        self._slots = slots
        self._may_overcommit = may_overcommit
        self._weight_of = weight_of
        self._root = _Share()
        self._running: dict[_Turn, None] = {}
        self._paused: set[_Turn] = set()
        """The waiting turns whose work has begun, and still has its memory."""
        self._reviewed_at = 0.0
        self._lock = threading.Lock()

    def take(self, context: RunContext, seconds: float, may_displace: bool = True) -> Turn:
        """Waits for a turn for work of about that long. Raises if it is cancelled meanwhile.

        Without `may_displace`, it does not start while any other work is running or paused.
        """
        turn = _Turn(self, context, seconds)
        turn.may_displace = may_displace
        with self._lock:
            self._charge()
            self._classify(turn)
            if len(self._running) < self._slots and not self._root.waiting:
                self._start(turn)
                return turn
            self._enqueue(turn, at_front=False)
            self._dispatch()
        self._wait(turn, has_begun=False)
        return turn

    def give_way(self, turn: _Turn) -> None:
        with self._lock:
            turn.must_yield = False
            # What displaced it may have ended already.
            if self._may_overcommit and len(self._running) <= self._slots:
                return
            self._charge()
            del self._running[turn]
            self._classify(turn)
            self._enqueue(turn, at_front=True)
            turn.may_displace = True
            self._paused.add(turn)
            self._dispatch()
        self._wait(turn, has_begun=True)

    def borrow(self, lender: _Turn, most: int) -> list[Turn]:
        """Takes idle slots, and those of other tenants and classes that are ahead."""
        borrowed: list[Turn] = []
        with self._lock:
            self._charge()
            while len(borrowed) < most and not (lender.must_yield or lender.share.waiting):
                turn = _Turn(self, lender.context, lender.seconds)
                turn.is_borrowed = True
                self._classify(turn)
                if len(self._running) >= self._slots and not self._displace_for(turn):
                    break
                self._start(turn)
                timing = turn.context.timing
                timing.ledger.start(turn, turn.charged_at, None, "cpu", timing)
                borrowed.append(turn)
        return borrowed

    def end(self, turn: _Turn) -> None:
        with self._lock:
            turn.has_ended = True
            if turn in self._running:
                self._charge()
                del self._running[turn]
                if turn.is_borrowed:
                    turn.context.timing.ledger.stop(turn, turn.charged_at)
                if self._may_overcommit:
                    self._reprieve()
                self._dispatch()

    def leads(self, tenants: Iterable[str]) -> list[float]:
        """How far each tenant's virtual time is past that of all who have work in this queue."""
        with self._lock:
            self._charge()
            busy = [*self._root.backlogged(), *(each.tenant_share for each in self._running)]
            least = min(map(_VIRTUAL_TIME, busy), default=math.inf)
            shares = map(self._root.children.get, tenants)
            return [max(each.virtual_time - least, 0.0) if each else 0.0 for each in shares]

    def _reprieve(self) -> None:
        """Takes back the requests to give way that no work needs any more.

        A kernel with no checkpoints never answers one, and could not be displaced again.
        """
        asked = [each for each in self._running if each.must_yield]
        for turn in asked[max(len(self._running) - self._slots, 0) :]:
            turn.must_yield = False

    def _classify(self, turn: _Turn) -> None:
        name, running = turn.context.tenant, self._running
        tenant = self._tenant(name)
        length = _JOB_CLASS if turn.context.is_job else length_class(turn.seconds)
        classes = (each.share for each in running if each.tenant_share is tenant)
        turn.share = tenant.child(_JOBS if turn.context.is_job else length, 0.5**length, classes)
        turn.tenant_share, turn.payers = tenant, [(turn.share, 1.0)]
        if shares := turn.context.shares:
            turn.payers = [
                (turn.share if payer == name else self._tenant(payer), fraction)
                for payer, fraction in shares.items()
            ]

    def _tenant(self, name: str) -> _Share:
        running = (each.tenant_share for each in self._running)
        return self._root.child(name, self._weight_of(name), running)

    def _start(self, turn: _Turn) -> None:
        turn.charged_at, self._running[turn] = self._reviewed_at, None

    def _enqueue(self, turn: _Turn, at_front: bool) -> None:
        turn.granted.acquire(blocking=False)
        (turn.share.line.appendleft if at_front else turn.share.line.append)(turn)
        turn.share.count_waiting(1)

    def _dequeue(self, turn: _Turn) -> None:
        turn.share.line.remove(turn)
        turn.share.count_waiting(-1)

    def _charge(self) -> None:
        """Counts the time that each running turn has had since it was last charged."""
        self._reviewed_at = now = time.monotonic()
        for turn in self._running:
            seconds, turn.charged_at = now - turn.charged_at, now
            for share, fraction in turn.payers:
                share.charge(seconds * fraction)
            turn.used_seconds += seconds
            if turn.used_seconds > max(_CLASS_RATIO * turn.seconds, _SHORT_SECONDS):
                # Its estimate was far too low, and must not keep it among the short work.
                turn.seconds = turn.used_seconds
                self._classify(turn)

    def _dispatch(self) -> None:
        """Gives free slots to the work that is furthest behind, and then displaces other work."""
        while self._root.waiting and (turn := self._next()):
            self._dequeue(turn)
            self._paused.discard(turn)
            self._start(turn)
            turn.granted.release()

    def _next(self) -> _Turn | None:
        for turn in self._heads():
            if self._paused and not turn.may_displace:
                continue
            if len(self._running) < self._slots:
                return turn
            if turn.may_displace and self._displace_for(turn):
                return turn if self._may_overcommit else None
        return None

    def _heads(self) -> Iterator[_Turn]:
        """The first waiting turn of each class, the most deserving first."""
        for tenant in self._root.backlogged():
            for share in tenant.backlogged():
                yield share.line[0]

    def _displace_for(self, turn: _Turn) -> bool:
        """Asks the running turn that least deserves its slot to give way, if any deserves less."""
        running = self._running
        # Slots are overcommitted at most twice, but never at the cost of a class's first turn.
        if len(running) >= 2 * self._slots and any(each.share is turn.share for each in running):
            return False

        def deserves_less(other: _Turn) -> bool:
            if other.tenant_share is not turn.tenant_share:
                return other.tenant_share.is_ahead_of(turn.tenant_share)
            if other.share is not turn.share:
                return other.share.is_ahead_of(turn.share)
            return other.is_borrowed and not turn.is_borrowed

        def excess(other: _Turn) -> tuple[float, float, bool]:
            return other.tenant_share.virtual_time, other.share.virtual_time, other.is_borrowed

        victims = [
            each for each in reversed(running) if not each.must_yield and deserves_less(each)
        ]
        if victims:
            max(victims, key=excess).must_yield = True
        return bool(victims)

    def _wait(self, turn: _Turn, has_begun: bool) -> None:
        """Waits for the grant. The threads that wait are also the ones that review the shares."""
        if turn.granted.acquire(blocking=False):
            return
        with Span(turn.context.timing, "queue", "a turn"):
            while not turn.granted.acquire(timeout=self._poll_seconds()):
                with self._lock:
                    if turn not in self._running and turn.context.cancelled.is_set():
                        self._withdraw(turn, has_begun)
                    if time.monotonic() > self._reviewed_at + _QUANTUM_SECONDS / 2:
                        self._charge()
                        self._dispatch()

    def _poll_seconds(self) -> float:
        """The more threads wait, the less often each needs to wake."""
        seconds = _QUANTUM_SECONDS * max(self._root.waiting / 2, 1)
        return min(seconds, _LONGEST_POLL_SECONDS) * random.uniform(0.5, 1)

    def _withdraw(self, turn: _Turn, has_begun: bool) -> None:
        self._dequeue(turn)
        if not has_begun:
            raise error("CANCELLED", "the work was cancelled while it was queued")
        # All that it has left to do is to let go of what it holds.
        turn.context, turn.seconds, turn.used_seconds = turn.context._replace(is_job=False), 0, 0
        self._classify(turn)
        self._enqueue(turn, at_front=True)
