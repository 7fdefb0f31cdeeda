"""Runs one executable for many items: as a stack where its shapes allow, and else one by one."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, starmap
from typing import TypeVar, cast

import numpy as np

from ndwire.errors import Error, within
from ndwire.ops.spec import MAX_RANK
from ndwire.wire.tensors import Array
from ndwire_server.backends.interface import Outcome, Portion
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import out_of_memory
from ndwire_server.base.tensor import Tensor
from ndwire_server.scheduler.calls import call
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.storage.blobs import Blob

Result = TypeVar("Result")

TRANSIENT = (
    "CANCELLED",
    "MEMORY_BUSY",
    "DISK_FULL",
    "DISK_LIMIT",
    "DISK_FAILED",
    "NO_SUCH_MOUNT",
    "MOUNT_FAILED",
    "NO_SUCH_DEVICE",
    "DEVICE_FAILED",
    "NO_WORKERS",
    "CLUSTER_FAILED",
)
"""The reasons that say nothing about an item, which are raised instead of being its outcome."""

UNIT_RESULT_BYTES = 1 << 20
"""The results of a job's unit total about this at most, so that they fit in one reply."""


def run_portions(
    scheduler: Scheduler, portions: Sequence[Portion], context: RunContext
) -> list[list[Outcome]]:
    """The outcomes of each portion, which cover its rows in order."""
    for backend in scheduler.job_backends:
        if (outcomes := backend.run_portions(portions, context)) is not None:
            return outcomes
    return [list(_run_rows(scheduler, each, each.rows, context)) for each in portions]


def by_halves(
    items: range, attempt: Callable[[range], Result]
) -> Iterator[tuple[range, Result | Error]]:
    """Attempts all the items at once, and narrows a failure down to those that it belongs to.

    It yields ranges that cover the items in order. One that has failed is of a single item.
    """
    try:
        result: Result | Error = attempt(items)
    except MemoryError:
        result = out_of_memory()
    except Error as cause:
        # Fewer items may fit in the memory that there is.
        if cause.reason in TRANSIENT and (cause.reason != "MEMORY_BUSY" or len(items) == 1):
            raise
        result = within("", cause)
    if isinstance(result, Error) and len(items) > 1:
        yield from by_halves(items[: len(items) // 2], attempt)
        yield from by_halves(items[len(items) // 2 :], attempt)
    else:
        yield items, result


def _run_rows(
    scheduler: Scheduler, portion: Portion, rows: range, context: RunContext
) -> Iterator[Outcome]:
    executable = portion.executable
    if len(rows) > 1 and not executable.can_stack(portion.stacked):
        singles = (_run_rows(scheduler, portion, range(row, row + 1), context) for row in rows)
        outcomes = list(map(next, singles))
        has_room = executable.plan and max(spec.ndim for spec in executable.outputs) < MAX_RANK
        yield from _merged(outcomes) if has_room else outcomes
        return

    def attempt(some: range) -> Sequence[Array]:
        return _detach(_compute(scheduler, portion, some, context))

    yield from starmap(Outcome, by_halves(rows, attempt))


def _compute(
    scheduler: Scheduler, portion: Portion, rows: range, context: RunContext
) -> list[Array]:
    executable, is_stack = portion.executable, len(rows) > 1
    arguments: list[Tensor | None] = [None] * len(portion.inputs)
    loaded: list[Array] = []
    for position, _ in executable.reads:
        value = portion.inputs[position]
        array = value.load(context, loaded) if isinstance(value, Blob) else cast(Array, value)
        loaded.append(array)
        if position in portion.stacked:
            array = array[slice(rows.start, rows.stop) if is_stack else rows.start, ...]
        arguments[position] = Tensor(array)
    if not is_stack:
        return [x.array[None] for x in call(scheduler, executable, arguments, context)[1]]
    stacked = executable.stacked(portion.stacked, len(rows))
    device, results = call(scheduler, stacked, arguments, context._replace(is_stack=True))
    assert executable.plan
    executable.plan.count_items(device, len(rows))
    return [tensor.array for tensor in results]


def _detach(arrays: Sequence[Array]) -> Sequence[Array]:
    """Copies results that are small enough to share a unit with later items.

    One may be a view of a large input, whose memory those items would then wait for in vain.
    """
    is_small = sum(array.nbytes for array in arrays) <= UNIT_RESULT_BYTES
    return [array.copy() for array in arrays] if is_small else arrays


def _merged(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """Joins consecutive rows that succeeded into one outcome."""
    for failed, run in groupby(outcomes, lambda each: isinstance(each.result, Error)):
        members = list(run)
        if failed:
            yield from members
        else:
            columns = zip(*(cast(Sequence[Array], each.result) for each in members), strict=True)
            rows = range(members[0].rows.start, members[-1].rows.stop)
            yield Outcome(rows, [np.concatenate(column) for column in columns])
