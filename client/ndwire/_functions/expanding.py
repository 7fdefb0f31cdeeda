"""Calls a published function on remote arrays, by recording the steps of its graph."""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ndwire._arrays import recording
from ndwire._arrays.definitions import Definition, define
from ndwire._arrays.operands import ValueHolder, to_source
from ndwire._arrays.session import Session
from ndwire._arrays.values import Scalar, Source, Value
from ndwire._cache import SizedCache
from ndwire._deadline import Deadline
from ndwire._functions.binding import Bound
from ndwire._functions.info import FunctionInfo
from ndwire._transforms.tracing import replay
from ndwire._transport.transport import Transport
from ndwire.errors import InvalidArgument, SessionLost
from ndwire.graph.builder import Graph, NeedsElements
from ndwire.graph.function import Node, Signature, build
from ndwire.graph.prune import prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.term import Term
from ndwire.v1 import function_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.graphs import count_nodes, read_nodes

ORIGINS: WeakKeyDictionary[Value, str] = WeakKeyDictionary()
"""What each tensor of a published function is, in words that are the same in every process."""

_CACHE_BYTES = 64 << 20
# About what a node keeps alive, with its step and its part of the definition.
_NODE_BYTES = 2 << 10
# A larger input is not taken for one whose elements decide a shape.
_MAX_FIXED_BYTES = 64 << 10


class _Checked(NamedTuple):
    """A graph whose every shape is known."""

    steps: list[Step]
    inputs: list[Spec]
    outputs: list[Spec]
    definition: Definition


class _Expansion(NamedTuple):
    """A function's graph for inputs of certain forms. Its arguments are those, then `captured`."""

    nodes: Sequence[Node]
    signature: Signature
    captured: list[Source]
    checked: _Checked | None
    """None if computed elements decide a shape, so that it has to be checked as it runs."""


class Expander:
    """Applies one version of a function in one session, and remembers the graphs that it needed."""

    def __init__(self, transport: Transport, session: Session, info: FunctionInfo) -> None:
        self.session, self.info = session, info
        self._transport = transport
        self._tensors: dict[str, Value] = {}
        """Those that all of its graphs share."""
        self._fixed = SizedCache[Hashable, tuple[str, ...]](1 << 20)
        """For the forms of a call, the inputs whose elements decide its graph."""
        self._expansions = SizedCache[Hashable, _Expansion](_CACHE_BYTES)

    def apply(self, bound: Bound, deadline: Deadline) -> list[Value]:
        """Records a call, and returns the outputs that it asks for."""
        session, inputs = self.session, dict(sorted(bound.inputs.items()))
        sources: list[Source] = [to_source(session, x, name) for name, x in inputs.items()]
        for source in sources:
            assert isinstance(source, Value)
            recording.check_usable(source, session)
        found = self._find(inputs, bound.outputs, deadline)
        sources += found.captured
        if not (graph := found.checked):
            recorder = recording.Recorder(session)
            specs = [recorder.term(source).value for source in sources]
            results = build(recorder, found.nodes, found.signature, specs)  # type: ignore[arg-type]
            return [recorder.value(Term(recorder, spec)) for spec in results]
        if recording.current.trace or session.gradient_tapes:
            return replay(graph, session, sources)
        return session.run(graph.definition, sources, graph.outputs, bound.device, is_own=False)

    def _find(
        self, inputs: Mapping[str, Any], outputs: tuple[str, ...], deadline: Deadline
    ) -> _Expansion:
        forms = outputs, *[(name, x.shape) for name, x in inputs.items()]

        def key(fixed: Sequence[str]) -> Hashable:
            return forms, *[(n, _elements(inputs[n], deadline).tobytes()) for n in fixed]

        fixed = self._fixed.get(forms)
        if fixed is not None and (known := self._expansions.get(key(fixed))):
            return known
        reply = self._ask(inputs, fixed or (), deadline)
        found = self._read(reply, inputs, outputs)
        fixed = tuple(name for name in reply.fixed_inputs if name in inputs)
        self._fixed.put(forms, fixed, 256 * (1 + len(inputs)))
        constants = sum(wire.decode_spec(reply.tensors[n].spec).nbytes for n in reply.constants)
        size = _NODE_BYTES * (16 + count_nodes(reply.graph)) + constants
        self._expansions.put(key(fixed), found, size)
        return found

    def _ask(
        self, inputs: Mapping[str, Any], fixed: Sequence[str], deadline: Deadline
    ) -> function_pb2.ExpandFunctionResponse:
        """Asks for the graph. Remote inputs are waited for only if their shapes are not enough."""
        small = [n for n, x in inputs.items() if x.size * x.dtype.itemsize <= _MAX_FIXED_BYTES]
        first = {*fixed, *(n for n in small if not isinstance(inputs[n], ValueHolder))}
        try:
            return self._request(inputs, first, deadline)
        except InvalidArgument:
            second = first | {name for name in small if not _is_traced(inputs[name])}
            if second == first:
                raise
        return self._request(inputs, second, deadline)

    def _request(
        self, inputs: Mapping[str, Any], whole: set[str], deadline: Deadline
    ) -> function_pb2.ExpandFunctionResponse:
        probe = self._transport.probe
        request = function_pb2.ExpandFunctionRequest(
            name=self.info.name,
            version=self.info.version,
            session_id=self.session.stream.session_id,
            profile=probe.tag(omit_labels=True) if probe else None,
        )
        for name, x in inputs.items():
            if name in whole:
                wire.write_bytes(request.inputs[name].tensor, _elements(x, deadline))
            else:
                request.inputs[name].spec.CopyFrom(wire.encode_spec(Spec(x.dtype, x.shape)))
        reply = function_pb2.ExpandFunctionResponse
        try:
            return self._transport.unary("ExpandFunction", request, reply, deadline)
        except SessionLost:
            if self.session.transfers.transport is self._transport:
                raise
            self.session.require_alive()
            # Another client's session will do only if it has the same server and tenant.
            raise InvalidArgument(
                "the function and its inputs belong to different clients; get the function from "
                "the client that made the arrays"
            ) from None

    def _read(
        self,
        reply: function_pb2.ExpandFunctionResponse,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
    ) -> _Expansion:
        info, captured, constants = self.info, dict[str, Source](), set(reply.constants)
        for name, held in sorted(reply.tensors.items()):
            value = self.session.adopt(wire.decode_spec(held.spec), held.handle.id)
            ORIGINS[value] = repr((info.name, info.version, name))
            captured[name] = value if name in constants else self._tensors.setdefault(name, value)
        for name in sorted(reply.scalars):
            number = wire.read_scalar(reply.scalars[name])
            captured[name] = Scalar(number.item(), number.dtype)
        results = dict(zip((port.name for port in info.outputs), reply.outputs, strict=True))
        signature = Signature((*inputs, *captured), tuple(map(results.__getitem__, outputs)))
        specs = [Spec(x.dtype, x.shape) for x in inputs.values()]
        specs += [copy(source.spec) for source in captured.values()]
        nodes = read_nodes(reply.graph)
        return _Expansion(
            nodes, signature, list(captured.values()), _check(nodes, signature, specs)
        )


def _check(nodes: Sequence[Node], signature: Signature, inputs: list[Spec]) -> _Checked | None:
    def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
        raise NeedsElements

    graph = Graph(read_sizes)
    try:
        outputs = build(graph, nodes, signature, inputs)
    except NeedsElements:
        return None
    steps = prune(graph.steps, outputs, ())[0]
    return _Checked(steps, inputs, outputs, define(steps, inputs, outputs))


def _is_traced(x: Any) -> bool:
    return isinstance(x, ValueHolder) and isinstance(x._value.tape, recording.Trace)


def _elements(x: Any, deadline: Deadline) -> wire.Array:
    return recording.read([x._value], deadline)[0] if isinstance(x, ValueHolder) else x
