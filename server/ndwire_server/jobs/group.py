"""Runs one graph for items of one form: stacked where the graph allows, and else one by one."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np

from ndwire._cache import SizedCache
from ndwire.errors import Error, error, within
from ndwire.graph.builder import Graph, NeedsElements
from ndwire.graph.prune import prune
from ndwire.graph.request import Request, build
from ndwire.graph.size import graph_bytes
from ndwire.graph.stacking import can_stack, stack
from ndwire.ops.record import Cost
from ndwire.ops.spec import MAX_RANK, Shape, Spec
from ndwire.v1 import job_pb2
from ndwire.wire.graphs import read_nodes
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.backend import one_core_seconds
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import out_of_memory
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.plan import Plan
from ndwire_server.jobs.batch import Input, description_bytes
from ndwire_server.scheduler.executor import Executor
from ndwire_server.storage.blobs import Blob

# The reasons that say nothing about an item.
PASSING = (
    "CANCELLED",
    "MEMORY_BUSY",
    "DISK_FULL",
    "DISK_LIMIT",
    "DISK_FAILED",
    "NO_SUCH_DEVICE",
    "DEVICE_FAILED",
    "NO_WORKERS",
    "CLUSTER_FAILED",
)

# A unit ends once it has this much of any of the three. So a cancel is soon obeyed, other jobs
# soon have their turn, and the results fit in one reply.
UNIT_SECONDS = 0.05
_UNIT_PEAK_BYTES = 64 << 20
UNIT_RESULT_BYTES = 1 << 20
# What the server spends on each run of a plan, and on making one.
_RUN_SECONDS = 1e-4
PLANNING_SECONDS = 2e-4
PARSED_GROWTH = 16
"""About how many times as much memory a graph takes when it is parsed as its message does."""


class Outcome(NamedTuple):
    rows: range
    result: Sequence[Array] | Error
    """Each output with a first axis for the rows, or their failure."""


def _refuse(*arguments: object) -> Shape:
    raise NeedsElements


class _Layout:
    """A graph, checked and planned for inputs of some forms. Units of one job share it."""

    def __init__(self, message: bytes, forms: tuple[tuple[str, Any], ...], is_stacked: bool):
        graph = job_pb2.JobGraph.FromString(message)
        self.specs = {name: Spec(*form) for name, form in forms}
        self.stacked = [self.specs[name] for name in graph.item_inputs] if is_stacked else []
        outputs = {str(index): name for index, name in enumerate(graph.outputs)}
        self.request = Request(read_nodes(graph.graph), self.specs, outputs, {}, ())
        self.used = list(self.specs.values())
        self.outputs: list[Spec] = []
        self.plan: Plan | None = None
        self.stacks = False
        self._last_stack: tuple[int, Plan, Sequence[Spec], Sequence[Spec]] | None = None
        builder = Graph(_refuse)
        try:
            self.outputs = list(build(builder, self.request).outputs.values())
        except NeedsElements:
            return
        steps, sources = prune(builder.steps, self.outputs, ())
        self.used = [spec for spec in self.used if spec in sources]
        self.plan = Plan(steps, set(self.outputs), ())
        self.stacks = bool(self.stacked) and can_stack(steps, self.stacked)

    def stack(self, count: int) -> tuple[Plan, Sequence[Spec], Sequence[Spec]]:
        """The plan for that many items at once, with its inputs and outputs."""
        assert self.plan
        if not (last := self._last_stack) or last[0] != count:
            steps, inputs, outputs = stack(
                self.plan.steps, self.used, self.stacked, self.outputs, count
            )
            last = self._last_stack = count, Plan(steps, set(outputs), ()), inputs, outputs
        return last[1:]


_LAYOUTS: SizedCache[Hashable, _Layout] = SizedCache(64 << 20)


def _layout(message: bytes, forms: tuple[tuple[str, Any], ...], is_stacked: bool) -> _Layout:
    key = message, forms, is_stacked
    if not (layout := _LAYOUTS.get(key)):
        layout = _Layout(*key)
        # It may come to have a second plan, for a stack.
        plans = 2 * graph_bytes(layout.plan.steps if layout.plan else (), len(forms))
        _LAYOUTS.put(key, layout, plans + PARSED_GROWTH * len(message))
    return layout


class Group:
    def __init__(
        self,
        graph: job_pb2.JobGraph,
        inputs: Sequence[Input],
        shared: Mapping[str, Input],
        is_stacked: bool,
    ) -> None:
        if len(inputs) != len(graph.item_inputs):
            takes = len(graph.item_inputs)
            raise error(
                "BAD_ARGUMENT", f"the item has {len(inputs)} inputs, but its graph takes {takes}"
            )
        self.message = graph.SerializeToString(deterministic=True)
        self.inputs, self.shared, self.is_stacked = inputs, shared, is_stacked
        self.output_count = len(graph.outputs)
        self.description_bytes = description_bytes(graph)
        named = {**shared, **dict(zip(graph.item_inputs, inputs, strict=True))}
        forms = tuple((name, each.spec.form) for name, each in named.items())
        self._layout = layout = _layout(self.message, forms, is_stacked)
        self._values = {layout.specs[name]: each.value for name, each in named.items()}
        self._plan, self._stacks, self._outputs = layout.plan, layout.stacks, layout.outputs
        self.result_bytes = sum(spec.nbytes for spec in self._outputs)
        """Of one item, or 0 if that is not known."""

    @property
    def memory_bytes(self) -> int:
        """What one item needs, as far as that is known."""
        return (self._plan.peak_bytes if self._plan else 0) + sum(
            x.nbytes for x in self._layout.used
        )

    def cost(self, items: int) -> Cost:
        if not self._plan:
            return Cost()
        flops, double_flops, moved, launches, _ = self._plan.cost
        launches *= 1 if self._stacks else items
        return Cost(flops * items, double_flops * items, moved * items, launches)

    def share(self, unit_seconds: float) -> float:
        """The part of a unit that one of its items takes."""
        if not self._plan:
            return 1.0
        cost = self._plan.cost._replace(launches=0) if self._stacks else self._plan.cost
        loaded = sum(each.spec.nbytes for each in self.inputs)
        return max(
            (one_core_seconds(cost) + _RUN_SECONDS * (not self._stacks)) / unit_seconds,
            (self._plan.peak_bytes + loaded) / _UNIT_PEAK_BYTES,
            sum(spec.nbytes + 64 * (not self._stacks) for spec in self._outputs)
            / UNIT_RESULT_BYTES,
        )

    def run(self, executor: Executor, rows: range, context: RunContext) -> Iterator[Outcome]:
        """A failure of several rows is narrowed down, by halves, to those that it belongs to."""
        if len(rows) > 1 and not self._stacks:
            outcomes = [next(self.run(executor, range(row, row + 1), context)) for row in rows]
            has_room = self._plan and max(spec.ndim for spec in self._outputs) < MAX_RANK
            yield from _merged(outcomes) if has_room else outcomes
            return
        try:
            result: Sequence[Array] | Error = _detach(self._compute(executor, rows, context))
        except MemoryError:
            result = out_of_memory()
        except Error as cause:
            # Fewer rows may fit in the memory that there is.
            if cause.reason in PASSING and (cause.reason != "MEMORY_BUSY" or len(rows) == 1):
                raise
            result = within("", cause)
        if isinstance(result, Error) and len(rows) > 1:
            yield from self.run(executor, rows[: len(rows) // 2], context)
            yield from self.run(executor, rows[len(rows) // 2 :], context)
        else:
            yield Outcome(rows, result)

    def _compute(self, executor: Executor, rows: range, context: RunContext) -> list[Array]:
        tensors: dict[Spec, Tensor] = {}
        for spec in self._layout.used:
            value = self._values[spec]
            array = (
                value.load(context, [each.array for each in tensors.values()])
                if isinstance(value, Blob)
                else value
            )
            picked = slice(rows.start, rows.stop) if len(rows) > 1 else rows.start
            tensors[spec] = Tensor(array[picked, ...] if spec in self._layout.stacked else array)
        if self._plan is None:
            found = executor.execute(self._layout.request, tensors, context).tensors
            return [tensor.array[None] for tensor in found]
        if len(rows) == 1:
            results = executor.run(self._plan, tensors, context)[1]
            return [results[spec].array[None] for spec in self._outputs]
        plan, inputs, outputs = self._layout.stack(len(rows))
        given = dict(zip(inputs, tensors.values(), strict=True))
        results = executor.run(plan, given, context)[1]
        return [results[spec].array for spec in outputs]


def _detach(arrays: Sequence[Array]) -> Sequence[Array]:
    """Copies results that are small enough to share a unit with later items.

    One may be a view of a large input, whose memory those items would then wait for in vain.
    """
    is_small = sum(array.nbytes for array in arrays) <= UNIT_RESULT_BYTES
    return [array.copy() for array in arrays] if is_small else arrays


class Portion(NamedTuple):
    """The items of a group that are in one unit."""

    group: Group
    rows: range


def run_all(
    executor: Executor, portions: Sequence[Portion], context: RunContext
) -> list[list[Outcome]]:
    return [list(group.run(executor, rows, context)) for group, rows in portions]


def _merged(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """Consecutive rows that succeeded, as one."""
    for failed, run in groupby(outcomes, lambda each: isinstance(each.result, Error)):
        members = list(run)
        if failed:
            yield from members
        else:
            columns = zip(*(cast(Sequence[Array], each.result) for each in members), strict=True)
            rows = range(members[0].rows.start, members[-1].rows.stop)
            yield Outcome(rows, [np.concatenate(column) for column in columns])
