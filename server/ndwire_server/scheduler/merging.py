"""Merges the calls that wait for one batched function, from any clients, into one run.

There is no timer. A call that finds its function idle runs at once, and those that arrive
meanwhile make the next batch, which one of their own threads runs.
"""

import threading
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress

from ndwire.errors import Error, error, within
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext
from ndwire_server.base.meter import METER
from ndwire_server.base.stopwatch import measuring
from ndwire_server.base.tally import Activity, Tally, on_worker
from ndwire_server.base.timing import Span, Timing
from ndwire_server.scheduler.batching import by_halves
from ndwire_server.scheduler.merge_queue import Call, MergeQueue, Piece, tenants_of
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.scheduler.stacks import ONE_BY_ONE, RowFunction, Sizes

_POLL_SECONDS = 0.1

_QUEUES: dict[Hashable, MergeQueue] = {}
"""Those that have a call waiting or a batch under way."""
_LOCK = threading.Lock()


def call_rows(
    scheduler: Scheduler, function: RowFunction, rows: Sequence[Array], context: RunContext
) -> tuple[str, Sequence[Array]]:
    """Returns the device, and outputs that hold the results of these rows and of no others.

    `rows` has an array for each of the function's positions, all of one length.
    """
    if context.device:
        scheduler.check_device(context.device)
    return _Caller(scheduler, function, Call(rows, context)).run()


class _AllSet(threading.Event):
    """Is set once each of some events is."""

    def __init__(self, events: Sequence[threading.Event]) -> None:
        super().__init__()
        self._events = events

    def is_set(self) -> bool:
        return all(event.is_set() for event in self._events)


class _Caller:
    """What one call's thread does, for that call and for the batches that it leads."""

    def __init__(self, scheduler: Scheduler, function: RowFunction, call: Call) -> None:
        self._scheduler, self._function, self._call = scheduler, function, call
        # A cluster's task has one tenant, who would pay for all.
        mixes_tenants = len(scheduler.local) == len(scheduler.backends)
        self._key = function.identity, call.context.device, mixes_tenants or call.context.tenant

    def run(self) -> tuple[str, Sequence[Array]]:
        scheduler, function, call = self._scheduler, self._function, self._call
        if self._is_one_stack() and (queue := self._claim()):
            try:
                METER.batched(rows=call.count, calls=1, wait_seconds=0)
                return function.run(scheduler, [call.rows], call.context)
            except Error:
                # Fewer rows at once may fit in memory, and otherwise the bad row gets named.
                if call.count == 1:
                    raise
                call.is_handed_back = True
            finally:
                self._end(queue, {call.context.tenant})
        sizes = function.sizes(scheduler, call.context.device)
        fixed = sizes.fixed_rows if sizes else 0
        scheduler.limits.check(function.plan, (fixed + call.count) / (fixed + 1))
        for row in function.executable.outputs:
            spec = Spec(row.dtype, (call.count, *row.shape))
            array = scheduler.memory.allocate(
                spec, f"a result of {spec}", call.context, call.outputs
            )
            call.outputs.append(array)
        if sizes and call.count and not call.is_handed_back:
            self._wait_for_batches(sizes)
        if call.done < call.count:
            self._run_alone(sizes or ONE_BY_ONE)
        return call.device or scheduler.cpu.device, call.outputs

    def _is_one_stack(self) -> bool:
        count, device = self._call.count, self._call.context.device
        if count == 1:
            return True
        sizes = count.bit_count() == 1 and self._function.sizes(self._scheduler, device)
        return bool(sizes and count <= sizes.most)

    def _claim(self) -> MergeQueue | None:
        """Counts the call as a batch under way, unless there are other calls."""
        with _LOCK:
            if self._key in _QUEUES:
                return None
            queue = _QUEUES[self._key] = MergeQueue(self._scheduler)
            queue.running.append({self._call.context.tenant})
            return queue

    def _end(self, queue: MergeQueue, tenants: set[str]) -> None:
        with _LOCK:
            queue.running.remove(tenants)
            self._move_on(queue)

    def _move_on(self, queue: MergeQueue) -> None:
        if not queue.is_idle:
            queue.wake()
        elif _QUEUES.get(self._key) is queue:
            del _QUEUES[self._key]

    def _wait_for_batches(self, sizes: Sizes) -> None:
        """Returns once batches have done the call or handed it back, or it is unwanted."""
        call = self._call
        call.waiting = Span(call.context.timing, "queue", "a batch")
        with _LOCK:
            if not (queue := _QUEUES.get(self._key)):
                queue = _QUEUES[self._key] = MergeQueue(self._scheduler)
            queue.sizes = sizes
            queue.add(call)
        try:
            while True:
                with _LOCK:
                    if call.done == call.count or call.is_handed_back or call.is_unwanted:
                        return
                    call.woken.clear()
                    pieces = queue.take(call)
                if pieces:
                    self._lead(queue, pieces)
                else:
                    call.woken.wait(_POLL_SECONDS)
        finally:
            call.stop_waiting()
            if call.done < call.count:
                with _LOCK:
                    queue.withdraw(call)
                    self._move_on(queue)

    def _lead(self, queue: MergeQueue, pieces: list[Piece]) -> None:
        """Runs a batch. A call whose rows fail is handed back, and finds its own error."""
        now, unsettled = time.monotonic(), dict(enumerate(pieces))

        def attempt(some: range) -> None:
            members = pieces[some.start : some.stop]
            context = self._joint_context(members)
            calls, timing = {piece.call for piece in members}, context.timing
            # Steps would tell one caller about the rows of others.
            if len(calls) == 1 and (tally := members[0].call.context.timing.tally):
                timing.tally = Tally()
                timing.tally.deliver = tally.deliver
            try:
                with measuring(timing):
                    self._run_pieces(members, context)
            finally:
                for call in calls:
                    _share(timing, call.context.timing)

        try:
            for call, rows in pieces:
                if not rows.start:
                    METER.batched(wait_seconds=now - call.began)
                    call.stop_waiting()
            with suppress(Error):
                for some, result in by_halves(range(len(pieces)), attempt):
                    _settle([unsettled.pop(i) for i in some], not isinstance(result, Error))
        finally:
            _settle(list(unsettled.values()), succeeded=False)
            self._end(queue, tenants_of(pieces))

    def _joint_context(self, pieces: Sequence[Piece]) -> RunContext:
        """Has this call's place in the queues, and lasts for as long as any piece is wanted."""
        own, counts = self._call.context, Counter[str]()
        for piece in pieces:
            counts[piece.call.context.tenant] += piece.size
        total, contexts = counts.total(), [piece.call.context for piece in pieces]
        shares = {name: count / total for name, count in counts.items()}
        timing = Timing(own.tenant, own.timing.request_id)
        timing.shares = None if shares.keys() == {own.tenant} else shares
        if any(each.timing.intervals is not None for each in contexts):
            timing.intervals = []
        return RunContext(
            _AllSet([each.cancelled for each in contexts]),
            own.tenant,
            own.device,
            deadline=max(each.deadline for each in contexts),
            shares=timing.shares,
            timing=timing,
        )

    def _run_alone(self, sizes: Sizes) -> None:
        """Runs the call as if there were no others, and raises the failure of its first bad row."""
        call, start = self._call, 0

        def attempt(rows: range) -> None:
            if call.is_unwanted:
                raise error("CANCELLED", "the call was cancelled")
            context = call.context if len(rows) == 1 else call.context._replace(wait_seconds=0)
            self._run_pieces([Piece(call, slice(rows.start, rows.stop))], context)

        while start < call.count:
            stack = range(start, start := start + sizes.to_take(call.count - start))
            for rows, result in by_halves(stack, attempt):
                if isinstance(result, Error):
                    raise within(f"row {rows.start}" if call.count > 1 else "", result)

    def _run_pieces(self, pieces: Sequence[Piece], context: RunContext) -> None:
        """Runs pieces as one stack, and copies each one's results to its call's outputs."""
        parts = [[array[rows] for array in call.rows] for call, rows in pieces]
        METER.batched(rows=sum(piece.size for piece in pieces), calls=len(pieces))
        device, stacks = self._function.run(self._scheduler, parts, context)
        start = 0
        for piece in pieces:
            own = slice(start, start := start + piece.size)
            for output, stack in zip(piece.call.outputs, stacks, strict=True):
                output[piece.rows] = stack[own]
            piece.call.device = device


def _share(run: Timing, call: Timing) -> None:
    """Gives a call the times of a run that had its rows. To a profile, a merged one is one step."""
    call.absorb(run)
    if (tally := call.tally) and not run.tally:
        step = Activity("step", "merged run", on_worker(run.device, run.worker))
        tally.add(step, run.began, time.monotonic(), run.compute)


def _settle(pieces: Sequence[Piece], succeeded: bool) -> None:
    with _LOCK:
        for piece in pieces:
            call = piece.call
            call.done += piece.size * succeeded
            call.is_handed_back |= not succeeded
            if call.is_handed_back or call.done == call.count:
                call.woken.set()
