"""Checked steps as one task: written on the server, and run on a node."""

from collections.abc import Sequence

from ndwire._cache import SizedCache
from ndwire.errors import error
from ndwire.graph.prune import prune
from ndwire.graph.size import graph_bytes
from ndwire.ops import CATALOGUE
from ndwire.ops.record import Primitive, Step
from ndwire.ops.spec import Spec
from ndwire.v1 import stream_pb2
from ndwire.wire.graphs import read_nodes, write_definition
from ndwire.wire.tensors import decode_spec
from ndwire_server.base.context import Failures, RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.executor import Executor, strided

RUN = f"{__name__}:run"

_HEADER_BYTES = 4


def describe(
    steps: Sequence[Step], inputs: Sequence[Spec], kept: Sequence[Spec], returned: Sequence[Spec]
) -> bytes:
    """The count of kept results, then a definition that lists every value, the inputs first.

    A node thus needs no elements to know a shape that the server has already worked out.
    """
    used = (value for step in steps for value in (*step.inputs, *step.outputs) if value)
    values = list(dict.fromkeys([*inputs, *used]))
    definition = write_definition(steps, values, [*kept, *returned])
    return len(kept).to_bytes(_HEADER_BYTES) + definition.SerializeToString(deterministic=True)


class _Segment:
    def __init__(self, description: bytes) -> None:
        self.kept = int.from_bytes(description[:_HEADER_BYTES])
        message = stream_pb2.DefineCommand.FromString(description[_HEADER_BYTES:])
        values = {}
        for each in message.inputs:
            spec = decode_spec(each.spec)
            values[each.name] = Spec(spec.dtype, spec.shape, each.weak)
        steps = []
        for node in read_nodes(message.graph):
            op = CATALOGUE[node.op].taking(len(node.inputs))
            assert isinstance(op, Primitive)
            inputs = tuple(map(values.get, node.inputs))
            outputs = tuple(values[name] for name in node.outputs)
            attrs = op.with_defaults(node.attrs)
            steps.append(Step(op, inputs, attrs, outputs, (True,) * len(outputs), node.label))
        self.values = list(values.values())
        self.outputs = [values[name] for name in message.outputs]
        self.steps = steps
        self.plans: dict[frozenset[Spec], Plan] = {}


_SEGMENTS: SizedCache[bytes, _Segment] = SizedCache(64 << 20)


def _read(description: bytes) -> _Segment:
    if not (segment := _SEGMENTS.get(description)):
        segment = _Segment(description)
        size = len(description) + graph_bytes(segment.steps, len(segment.values))
        _SEGMENTS.put(description, segment, size)
    return segment


def run(
    executor: Executor, description: bytes, inputs: Sequence[Tensor], context: RunContext
) -> tuple[list[Tensor | None], list[tuple[str | None, str] | None]]:
    """Each result, or else its failure."""
    segment = _read(description)
    given = dict(zip(segment.values, inputs, strict=False))
    layout = strided(given)
    if not (plan := segment.plans.get(layout)):
        steps, _ = prune(segment.steps, segment.outputs, given)
        plan = Plan(steps, set(segment.outputs), layout)
        segment.plans = {layout: plan}
    failures: Failures = {}
    results = executor.run(plan, given, context._replace(failures=failures))[1]
    if context.cancelled.is_set():
        raise error("CANCELLED", "it was cancelled")
    tensors = [results.get(value) for value in segment.outputs]
    for index, tensor in list(enumerate(tensors))[segment.kept :]:
        if tensor and tensor.location:
            tensors[index] = Tensor(executor.to_host(tensor, context))
    causes = map(failures.get, segment.outputs)
    return tensors, [(cause.reason, str(cause)) if cause else None for cause in causes]
