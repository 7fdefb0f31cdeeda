"""A graph that is checked once and run many times, in which a failure spares what it can."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from itertools import groupby

from ndwire.errors import Error, within
from ndwire.graph.builder import Graph, no_sizes
from ndwire.graph.prune import operands, prune
from ndwire.graph.request import Node, Request, build
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.runtime.executor import Executor, strided
from ndwire_server.workers.interface import Tensor, Tensors, Terms
from ndwire_server.workers.plan import Plan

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
        self._plan = lru_cache(4)(partial(Plan, self._steps, set(self.outputs)))
        self.plan = self._plan(frozenset())
        """The one for row-major inputs."""

    def run(self, executor: Executor, inputs: Tensors, terms: Terms) -> Tensors:
        """The outputs that could be computed. Each of the others is in `terms.failures`."""
        inputs = {value: tensor for value, tensor in inputs.items() if value in self._sources}
        plan = self._plan(strided(inputs))
        if plan.cpu_only and executor.has_gpu:
            # Only the ops that need the CPU are sent there.
            parts = [list(part) for _, part in groupby(self._steps, lambda step: step.op.cpu_only)]
            return _run_parts(executor, parts, plan.targets, inputs, terms)
        return _run(executor, self._steps, plan, inputs, terms)


def _run(
    executor: Executor, steps: Sequence[Step], plan: Plan, inputs: Tensors, terms: Terms
) -> Tensors:
    """Steps that do not fit in memory together are run in halves, so one huge step fails alone."""
    assert terms.failures is not None
    try:
        # Halves may fit at once, so only a single step waits for memory.
        now = terms._replace(patience=0) if len(steps) > 1 and terms.patience else terms
        return executor.run(plan, inputs, now)[1]
    except Error as cause:
        if cause.reason not in _OF_ONE_STEP or len(steps) < 2:
            # An input that had failed already is the better explanation.
            earlier = (terms.failures.get(v) for step in steps for v in step.inputs if v)
            label = steps[0].label if len(steps) == 1 else ""
            failure = next(filter(None, earlier), None) or within(label, cause)
            terms.failures.update({v: failure for v in plan.targets if v not in terms.failures})
            return {}
    middle = len(steps) // 2
    return _run_parts(executor, [steps[:middle], steps[middle:]], plan.targets, inputs, terms)


def _run_parts(
    executor: Executor,
    parts: Sequence[Sequence[Step]],
    results: Collection[Spec],
    inputs: Tensors,
    terms: Terms,
) -> Tensors:
    last_use = {v: i for i, part in enumerate(parts) for step in part for v in operands(step)}
    last_use |= dict.fromkeys(results, len(parts))
    known: dict[Spec, Tensor] = dict(inputs)
    for index, part in enumerate(parts):
        targets = {v for step in part for v in step.outputs if last_use.get(v, -1) > index}
        steps, sources = prune(part, targets, ())
        given = {value: known[value] for value in sources if value in known}
        known |= _run(executor, steps, Plan(steps, targets, strided(given)), given, terms)
        known = {value: each for value, each in known.items() if last_use.get(value, -1) > index}
    return known
