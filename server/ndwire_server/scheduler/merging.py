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
from ndwire.ops.spec import Spec, invalid
from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext
from ndwire_server.base.meter import METER
from ndwire_server.scheduler.batching import by_halves
from ndwire_server.scheduler.merge_queue import Call, MergeQueue, Piece, tenants_of
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.scheduler.stacks import ONE_BY_ONE, RowFunction, Sizes

_POLL_SECONDS = 0.1


class _AllSet(threading.Event):
    """Is set once each of some events is."""

    def __init__(self, events: Sequence[threading.Event]) -> None:
        super().__init__()
        self._events = events

    def is_set(self) -> bool:
        return all(event.is_set() for event in self._events)


class Merger:
    """Runs the calls of batched functions."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        # A cluster's task has one tenant, who would pay for all.
        self._mixes_tenants = len(scheduler.local) == len(scheduler.backends)
        self._queues: dict[Hashable, MergeQueue] = {}
        self._lock = threading.Lock()

    def call(
        self, identity: Hashable, function: RowFunction, rows: Sequence[Array], context: RunContext
    ) -> tuple[str, Sequence[Array]]:
        """Returns the device, and outputs that hold the results of these rows and of no others.

        `rows` has an array for each of the function's positions, all of one length. Calls of one
        `identity` must have the same executable and shared arguments.
        """
        call = Call(rows, context)
        key = identity, context.device, self._mixes_tenants or context.tenant
        if context.device:
            self._scheduler.check_device(context.device)
        if self._is_one_stack(function, call.count) and (queue := self._claim(key, context.tenant)):
            try:
                METER.batched(rows=call.count, calls=1, wait_seconds=0)
                return function.run(self._scheduler, [rows], context)
            except Error as cause:
                # Fewer rows at once may fit.
                if call.count == 1 or cause.reason != "MEMORY_LIMIT":
                    raise
            finally:
                self._end(key, queue, {context.tenant})
        sizes = function.sizes(self._scheduler)
        if plan := function.executable.plan:
            fixed = sizes.fixed_rows if sizes else 0
            self._scheduler.limits.check(plan, (fixed + call.count) / (fixed + 1))
            self._allocate(call, function.executable.outputs)
        elif not call.count:
            raise invalid("elements decide the shapes of its outputs, so it needs at least one row")
        if not call.count:
            return self._scheduler.cpu.device, call.outputs
        if sizes:
            self._share(key, function, sizes, call)
        if call.done < call.count:
            self._run_alone(function, sizes or ONE_BY_ONE, call)
        return call.device, call.outputs

    def _is_one_stack(self, function: RowFunction, count: int) -> bool:
        if count == 1:
            return True
        sizes = count.bit_count() == 1 and function.sizes(self._scheduler)
        return bool(sizes and count <= sizes.most)

    def _claim(self, key: Hashable, tenant: str) -> MergeQueue | None:
        """Counts a lone call as a batch under way, unless there are other calls."""
        with self._lock:
            if key in self._queues:
                return None
            queue = self._queues[key] = MergeQueue(self._scheduler)
            queue.running.append({tenant})
            return queue

    def _end(self, key: Hashable, queue: MergeQueue, tenants: set[str]) -> None:
        with self._lock:
            queue.running.remove(tenants)
            self._move_on(key, queue)

    def _move_on(self, key: Hashable, queue: MergeQueue) -> None:
        if not queue.is_idle:
            queue.wake()
        elif self._queues.get(key) is queue:
            del self._queues[key]

    def _allocate(self, call: Call, forms: Sequence[Spec]) -> None:
        """Gives a call outputs of its own, which count against its tenant."""
        memory, outputs = self._scheduler.memory, list[Array]()
        for form in forms:
            spec = Spec(form.dtype, (call.count, *form.shape))
            outputs.append(memory.allocate(spec, f"a result of {spec}", call.context, outputs))
        call.outputs = outputs

    def _share(self, key: Hashable, function: RowFunction, sizes: Sizes, call: Call) -> None:
        """Waits until batches have done the call or handed it back. It runs those that it leads."""
        with self._lock:
            if not (queue := self._queues.get(key)):
                queue = self._queues[key] = MergeQueue(self._scheduler)
            queue.sizes = sizes
            queue.add(call)
        try:
            while True:
                with self._lock:
                    if call.done == call.count or call.is_handed_back or call.is_unwanted:
                        return
                    call.woken.clear()
                    pieces = queue.take(call)
                if pieces:
                    self._lead(key, queue, function, pieces)
                else:
                    call.woken.wait(_POLL_SECONDS)
        finally:
            if call.done < call.count:
                with self._lock:
                    queue.withdraw(call)
                    self._move_on(key, queue)

    def _lead(
        self, key: Hashable, queue: MergeQueue, function: RowFunction, pieces: list[Piece]
    ) -> None:
        """Runs a batch. A call whose rows fail is handed back, and finds its own error."""
        now, unsettled = time.monotonic(), dict(enumerate(pieces))
        for call, rows in pieces:
            if not rows.start:
                METER.batched(wait_seconds=now - call.began)
                METER.spent("queue", now - call.began)

        def attempt(some: range) -> None:
            self._run_merged(function, pieces[some.start : some.stop], pieces[0].call.context)

        try:
            with suppress(Error):
                for some, result in by_halves(range(len(pieces)), attempt):
                    self._settle([unsettled.pop(i) for i in some], not isinstance(result, Error))
        finally:
            self._end(key, queue, tenants_of(pieces))
            self._settle(list(unsettled.values()), succeeded=False)

    def _settle(self, pieces: Sequence[Piece], succeeded: bool) -> None:
        with self._lock:
            for piece in pieces:
                call = piece.call
                call.done += piece.size * succeeded
                call.is_handed_back |= not succeeded
                if call.is_handed_back or call.done == call.count:
                    call.woken.set()

    def _run_merged(self, function: RowFunction, pieces: list[Piece], leader: RunContext) -> None:
        """Runs pieces in the leader's place in the queue, for as long as any of them is wanted."""
        counts = Counter[str]()
        for piece in pieces:
            counts[piece.call.context.tenant] += piece.size
        total, contexts = counts.total(), [piece.call.context for piece in pieces]
        is_own = counts.keys() == {leader.tenant}
        context = RunContext(
            _AllSet([each.cancelled for each in contexts]),
            leader.tenant,
            leader.device,
            deadline=max(each.deadline for each in contexts),
            shares=None if is_own else {name: count / total for name, count in counts.items()},
        )
        self._run_pieces(function, pieces, context)

    def _run_alone(self, function: RowFunction, sizes: Sizes, call: Call) -> None:
        """Runs a call as if there were no others, and raises the failure of its first bad row."""

        def attempt(rows: range) -> None:
            if call.is_unwanted:
                raise error("CANCELLED", "the call was cancelled")
            context = call.context if len(rows) == 1 else call.context._replace(wait_seconds=0)
            self._run_pieces(function, [Piece(call, slice(rows.start, rows.stop))], context)

        start = 0
        while start < call.count:
            stack = range(start, start := start + sizes.to_take(call.count - start))
            for rows, result in by_halves(stack, attempt):
                if isinstance(result, Error):
                    raise within(f"row {rows.start}" * (call.count > 1), result)

    def _run_pieces(self, function: RowFunction, pieces: list[Piece], context: RunContext) -> None:
        """Runs pieces as one stack, and copies each one's results to its call's outputs."""
        parts = [[array[rows] for array in call.rows] for call, rows in pieces]
        METER.batched(rows=sum(piece.size for piece in pieces), calls=len(pieces))
        device, stacks = function.run(self._scheduler, parts, context)
        start = 0
        for piece in pieces:
            call, own = piece.call, slice(start, start := start + piece.size)
            if not call.outputs:
                self._allocate(call, [Spec(x.dtype, x.shape[1:]) for x in stacks])
            for output, stack in zip(call.outputs, stacks, strict=True):
                if output.shape[1:] != stack.shape[1:]:
                    shapes = f"{list(stack.shape[1:])}, but the first has {list(output.shape[1:])}"
                    raise invalid(f"its result has the shape {shapes}")
                output[piece.rows] = stack[own]
            call.device = device
