"""One call on the wire: small tensors inside the messages, large ones by upload and download."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ndwire._arguments import Operand
from ndwire._cargo import Cargo
from ndwire._deadline import Deadline
from ndwire._remote.values import Value
from ndwire._transfers import Transfers, await_memory
from ndwire.errors import Error, SessionLost
from ndwire.graph.builder import Graph, NeedsElements, no_sizes
from ndwire.graph.prune import prune
from ndwire.graph.request import Request, build, call_request
from ndwire.ops.attributes import Attrs
from ndwire.ops.record import Op, Step
from ndwire.ops.spec import Shape, Spec
from ndwire.v1 import run_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.attributes import write_attribute

# From this size, it pays to find out here what the server would refuse or never read.
_CHECK_BYTES = 256 << 10

Arrays = dict[str, wire.Array]


class Held(NamedTuple):
    """An operand that is on the server already."""

    value: Value
    spec: Spec


class Call(NamedTuple):
    op: Op
    inputs: Mapping[str, Operand | Held]
    attrs: Attrs
    outputs: Sequence[str]
    cotangents: Mapping[str, Operand | Held]
    wrt: Sequence[str]
    device: str

    def check(self) -> set[Spec]:
        """Runs the server's own validator here, and returns the operands that it will read."""
        arrays = {v.spec: v.array for v in self.inputs.values() if isinstance(v, Operand)}
        sizes = set()

        def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            if value not in arrays:
                raise NeedsElements
            sizes.add(value)
            return tuple(arrays[value].tolist())

        graph = Graph(read_sizes)
        try:
            outputs, gradients = build(graph, self._request())
        except NeedsElements:
            return {operand.spec for operand in (*self.inputs.values(), *self.cotangents.values())}
        return prune(graph.steps, [*outputs.values(), *gradients.values()], ())[1] | sizes

    def has_fixed_shapes(self) -> bool:
        """Whether its results' shapes follow from its operands' alone."""
        try:
            build(Graph(no_sizes), self._request())
        except Error:
            return False
        return True

    def _request(self) -> Request:
        return call_request(
            self.op,
            {name: operand.spec for name, operand in self.inputs.items()},
            self.attrs,
            self.outputs,
            {name: operand.spec for name, operand in self.cotangents.items()},
            self.wrt,
        )


def perform(call: Call, transfers: Transfers, deadline: Deadline) -> Arrays:
    """The call's gradients if it asks for any, and otherwise its outputs."""
    attempt = partial(_exchange, call, transfers, deadline)
    try:
        return await_memory(attempt, deadline)
    except SessionLost:
        # The session was for this call alone, and ops are pure, so it can start again.
        return await_memory(attempt, deadline)


def describe(call: Call) -> run_pb2.CallRequest:
    """Its request, without the operands."""
    request = run_pb2.CallRequest(op=call.op.name, outputs=call.outputs)
    for name, value in call.attrs.items():
        write_attribute(request.attributes[name], value)
    if call.wrt:
        request.gradient.wrt.extend(call.wrt)
        request.gradient.omit_outputs = True
    if call.device:
        request.options.device = call.device
    return request


def _exchange(call: Call, transfers: Transfers, deadline: Deadline) -> Arrays:
    request = describe(call)
    operands = [(v, request.gradient.cotangents[name]) for name, v in call.cotangents.items()]
    operands += [(v, request.inputs[name]) for name, v in call.inputs.items()]
    operands.sort(key=lambda pair: pair[0].spec.nbytes)
    needed = call.check() if operands and operands[-1][0].spec.nbytes > _CHECK_BYTES else None
    with Cargo(transfers, deadline) as cargo:
        for operand, message in operands:
            spec = operand.spec
            if isinstance(operand, Held):
                cargo.load(message, operand.value)
            elif needed is None or spec.weak or spec in needed:
                cargo.load(message, operand)
            else:
                message.spec.CopyFrom(wire.encode_spec(spec))
        if cargo.session_id:
            request.options.session_id = cargo.session_id
        reply = transfers.transport.unary("Call", request, run_pb2.CallResponse, deadline)
        results = reply.gradients if call.wrt else reply.outputs
        return {name: cargo.unload(results[name]) for name in results}
