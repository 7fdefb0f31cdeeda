"""A graph that is checked once and run many times, in which a failure spares what it can."""

from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby

from ndwire.errors import Error, within
from ndwire.graph.builder import Graph, no_sizes
from ndwire.graph.prune import operands, prune
from ndwire.graph.request import Node, Request, build
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.executor import Executor, strided

_OF_ONE_STEP = ("MEMORY_LIMIT", "MEMORY_BUSY", "ITERATION_LIMIT")


class Program:
    def __init__(
        self, nodes: Sequence[Node], inputs: Mapping[str, Spec], outputs: Sequence[str]
    ) -> None:
        graph = Graph(no_sizes)
        request = Request(nodes, inputs, {name: name for name in outputs}, {}, ())
        values = build(graph, request).outputs
        self.inputs = list(inputs.values())
        self.outputs = [values[name] for name in outputs]
        self._steps, self._sources = prune(graph.steps, self.outputs, ())
        # These are all of one size, so their count bounds their memory.
        self._plan = lru_cache(4)(partial(Plan, self._steps, set(self.outputs)))
        self.plan = self._plan(frozenset())
        """The one for row-major inputs."""

    def run(self, executor: Executor, known: dict[Spec, Tensor], context: RunContext) -> Tensors:
        """The outputs that could be computed. Each of the others is in `context.failures`.

        `known` holds the inputs. It is used up, so that an input can go after its last use.
        """
        for value in known.keys() - self._sources:
            del known[value]
        plan = self._plan(strided(known))
        if plan.cpu_only and executor.has_gpu:
            # Only the ops that need the CPU are sent there.
            parts = [list(part) for _, part in groupby(self._steps, lambda step: step.op.cpu_only)]
        elif (results := _attempt(executor, plan, known, context)) is not None:
            return results
        else:
            parts = _halves(self._steps)
        return self._run_parts(executor, deque(parts), known, context)

    def _run_parts(
        self,
        executor: Executor,
        parts: deque[list[Step]],
        known: dict[Spec, Tensor],
        context: RunContext,
    ) -> Tensors:
        """Steps that do not fit in memory together run in halves, so one huge step fails alone."""
        assert context.failures is not None
        last_use = {v: index for index, step in enumerate(self._steps) for v in operands(step)}
        last_use |= dict.fromkeys(self.outputs, len(self._steps))
        done = 0
        while parts:
            part = parts.popleft()
            end = done + len(part)
            targets = {v for step in part for v in step.outputs if last_use.get(v, -1) >= end}
            if not _run_part(executor, part, targets, known, context):
                parts.extendleft(reversed(_halves(part)))
                continue
            done = end
            for value in (v for step in part for v in operands(step) if v and last_use[v] < end):
                known.pop(value, None)
            if any(context.failures[v].reason == "MEMORY_BUSY" for v in targets if v not in known):
                # A run has one wait for memory, not one for each of its steps.
                context = context._replace(wait_seconds=0)
        return known


def _halves(steps: list[Step]) -> list[list[Step]]:
    return [steps[: len(steps) // 2], steps[len(steps) // 2 :]]


def _run_part(
    executor: Executor,
    part: list[Step],
    targets: set[Spec],
    known: dict[Spec, Tensor],
    context: RunContext,
) -> bool:
    """Adds the targets to `known`, or to the failures. False means that it should be split."""
    steps, sources = prune(part, targets, ())
    given = {value: known[value] for value in sources if value in known}
    results = _attempt(executor, Plan(steps, targets, strided(given)), given, context)
    known.update(results or {})
    return results is not None


def _attempt(
    executor: Executor, plan: Plan, inputs: Tensors, context: RunContext
) -> Tensors | None:
    """The plan's results, or None if it was refused for a reason that fewer steps may escape."""
    assert context.failures is not None
    steps = plan.steps
    try:
        # Halves may fit at once, so only a single step waits for memory.
        now = (
            context._replace(wait_seconds=0) if len(steps) > 1 and context.wait_seconds else context
        )
        return executor.run(plan, inputs, now)[1]
    except Error as cause:
        if cause.reason in _OF_ONE_STEP and len(steps) > 1:
            return None
        # An input that had failed already is the better explanation.
        earlier = (context.failures.get(v) for step in steps for v in step.inputs if v)
        label = steps[0].label if len(steps) == 1 else ""
        failure = next(filter(None, earlier), None) or within(label, cause)
        context.failures.update({v: failure for v in plan.targets if v not in context.failures})
        return {}
