"""A function of one row, run on stacks of rows whose sizes are powers of two.

Each size needs a plan of its own, so there are few sizes, and lone and merged calls share them.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.executable import Executable
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.calls import call
from ndwire_server.scheduler.scheduler import Scheduler

STACK_SECONDS = 0.25
"""The rows of one stack are estimated to take at most this long."""
_MOST_BYTES, _MEMORY_SHARE = 256 << 20, 8
_MOST_ROWS = 1 << 16
# What a run costs outside its plan.
_RUN_SECONDS = 1e-4
# Rows that take this many times a run's fixed cost would gain little from more beside them.
_AMORTISED = 16


def _round_down(count: float) -> int:
    return 1 << (max(int(count), 1).bit_length() - 1)


def _round_up(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Sizes(NamedTuple):
    """How many rows of one function are worth running at once."""

    most: int
    fixed_rows: float
    """The cost that a run has whatever its size, such as reading weights, in rows."""

    @property
    def enough(self) -> int:
        """From this size, two stacks side by side are about as quick as one of twice the size."""
        return min(_round_down(_AMORTISED * self.fixed_rows), self.most)

    def to_take(self, waiting: int) -> int:
        """How many of the waiting rows to run now: all, if padding is cheaper than another run."""
        if waiting >= self.most:
            return self.most
        is_cheap = _round_up(waiting) - waiting <= self.fixed_rows / 2
        return waiting if is_cheap else _round_down(waiting)


ONE_BY_ONE = Sizes(1, 0)
_SIZES = WeakKeyDictionary[Executable, dict[Hashable, Sizes]]()
"""By the positions of the rows, and the device that the calls are pinned to."""


class RowFunction(NamedTuple):
    """An executable for one row, and what all rows share."""

    identity: Hashable
    """It is equal only where the executable and the shared arguments are."""
    executable: Executable
    """No elements decide its shapes."""
    positions: tuple[int, ...]
    """The inputs that have a row for each item."""
    load: Callable[[RunContext], tuple[list[Tensor | None], RunContext]]
    """Gives the arguments, with None at `positions`, and a context that holds them."""
    computed: Callable[[float], None]
    """Is told the compute time of each run."""

    @property
    def plan(self) -> Plan:
        assert self.executable.plan
        return self.executable.plan

    def sizes(self, scheduler: Scheduler, device: str) -> Sizes | None:
        """Bounds a stack's time and memory. None means that its rows cannot be stacked."""
        executable = self.executable
        if not executable.can_stack(self.positions):
            return None
        known = _SIZES.setdefault(executable, {})
        if sizes := known.get((self.positions, device)):
            return sizes
        one, two = self.plan, executable.stacked(self.positions, 2).plan
        assert two
        backends = [each for each in scheduler.local if each.offers(device)] or scheduler.local
        speeds = [backend.estimator.nominal for backend in backends]
        speed = min(speeds, key=lambda each: each.seconds(two.cost))
        # Stacking can add cheap views, which two rows would make look costly.
        both = speed.seconds(two.cost)
        row = max(both - speed.seconds(one.cost._replace(launches=two.cost.launches)), 1e-9)
        row_bytes = sum(executable.inputs[i].nbytes for i in self.positions) + max(
            two.peak_bytes - one.peak_bytes, one.result_bytes, 1
        )
        room = min(_MOST_BYTES, scheduler.memory.limit // _MEMORY_SHARE)
        most = _round_down(min(STACK_SECONDS / row, room / row_bytes, _MOST_ROWS))
        sizes = Sizes(most, max((both + _RUN_SECONDS) / row - 2, 0))
        return known.setdefault((self.positions, device), sizes)

    def run(
        self, scheduler: Scheduler, parts: Sequence[Sequence[Array]], context: RunContext
    ) -> tuple[str, list[Array]]:
        """Runs the rows of some parts as one stack. Returns the device, and the stacked outputs.

        A part has an array for each of `positions`. Copies of the last row pad the stack, and
        their results follow the others.
        """
        count = sum(len(part[0]) for part in parts)
        size, (arguments, context) = _round_up(count), self.load(context)
        for position, *arrays in zip(self.positions, *parts, strict=True):
            if size > count:
                last = arrays[-1][-1:]
                arrays.append(np.broadcast_to(last, (size - count, *last.shape[1:])))
            stack = arrays[0]
            if len(arrays) > 1:
                stack = scheduler.memory.pool.empty((size, *stack.shape[1:]), stack.dtype)
                np.concatenate(arrays, out=stack)
            arguments[position] = Tensor(stack if size > 1 else stack[0, ...])
        executable = self.executable.stacked(self.positions, size) if size > 1 else self.executable
        context, before = context._replace(keep=False, is_stack=size > 1), context.timing.compute
        try:
            device, results = call(scheduler, executable, arguments, context)
        finally:
            self.computed(context.timing.compute - before)
        if size > 1:
            self.plan.count_items(device, count)
        outputs = [scheduler.to_host(x, context) if x.location else x.array for x in results]
        return device, outputs if size > 1 else [x[None] for x in outputs]
