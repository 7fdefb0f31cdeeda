"""One call on the wire: small tensors inside the messages, large ones by upload and download."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ndwire._arguments import Operand
from ndwire._deadline import Deadline
from ndwire._transfers import INLINE_BYTES, Transfers, await_memory
from ndwire.errors import SessionLost
from ndwire.graph.builder import Graph, NeedsElements
from ndwire.graph.prune import prune
from ndwire.graph.request import build, call_request
from ndwire.ops.attributes import Attrs
from ndwire.ops.record import Op, Step
from ndwire.ops.spec import Shape, Spec
from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.attributes import write_attribute

# From this size, it pays to find out here what the server would refuse or never read.
_CHECK_BYTES = 256 << 10

Arrays = dict[str, wire.Array]


class Held(NamedTuple):
    """An operand that is on the server already."""

    handle: tensor_pb2.Handle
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
        request = call_request(
            self.op,
            {name: operand.spec for name, operand in self.inputs.items()},
            self.attrs,
            self.outputs,
            {name: operand.spec for name, operand in self.cotangents.items()},
            self.wrt,
        )
        sizes = set()

        def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            if value not in arrays:
                raise NeedsElements
            sizes.add(value)
            return tuple(arrays[value].tolist())

        graph = Graph(read_sizes)
        try:
            outputs, gradients = build(graph, request)
        except NeedsElements:
            return {operand.spec for operand in (*self.inputs.values(), *self.cotangents.values())}
        return prune(graph.steps, [*outputs.values(), *gradients.values()], ())[1] | sizes


def perform(call: Call, transfers: Transfers, deadline: Deadline) -> Arrays:
    """The call's gradients if it asks for any, and otherwise its outputs."""
    try:
        return await_memory(lambda: _Exchange(transfers, deadline).run(call), deadline)
    except SessionLost:
        # The session was for this call alone, and ops are pure, so it can start again.
        return await_memory(lambda: _Exchange(transfers, deadline).run(call), deadline)


class _Exchange:
    """Large tensors need a session. One is opened for this call alone, and closed after it."""

    def __init__(self, transfers: Transfers, deadline: Deadline) -> None:
        self._transfers = transfers
        self._deadline = deadline
        self._session = ""

    def run(self, call: Call) -> Arrays:
        request = run_pb2.CallRequest(op=call.op.name, outputs=call.outputs)
        for name, value in call.attrs.items():
            write_attribute(request.attributes[name], value)
        if call.wrt:
            request.gradient.wrt.extend(call.wrt)
            request.gradient.omit_outputs = True
        try:
            self._send_operands(call, request)
            request.options.device = call.device
            request.options.session_id = self._session
            reply = self._transfers.transport.unary(
                "Call", request, run_pb2.CallResponse, self._deadline
            )
            results = reply.gradients if call.wrt else reply.outputs
            return {name: self._receive(results[name]) for name in results}
        finally:
            if self._session:
                self._transfers.close_session(self._session)

    def _send_operands(self, call: Call, request: run_pb2.CallRequest) -> None:
        operands = [(v, request.gradient.cotangents[name]) for name, v in call.cotangents.items()]
        operands += [(v, request.inputs[name]) for name, v in call.inputs.items()]
        operands.sort(key=lambda pair: pair[0].spec.nbytes)
        needed = call.check() if operands and operands[-1][0].spec.nbytes > _CHECK_BYTES else None
        room = INLINE_BYTES
        uploads: dict[int, tensor_pb2.Handle] = {}
        for operand, message in operands:
            if isinstance(operand, Held):
                message.handle.CopyFrom(operand.handle)
                continue
            array, spec = operand
            if spec.weak:
                wire.write_scalar(message.scalar, array.item())
            elif needed is not None and spec not in needed:
                message.spec.CopyFrom(wire.encode_spec(spec))
            elif spec.nbytes <= room:
                room -= spec.nbytes
                wire.write_bytes(message.tensor, array)
            else:
                if id(array) not in uploads:
                    uploads[id(array)] = self._upload(array)
                message.handle.CopyFrom(uploads[id(array)])

    def _upload(self, array: wire.Array) -> tensor_pb2.Handle:
        self._session = self._session or self._transfers.open_session(self._deadline)
        return self._transfers.upload(self._session, array, self._deadline)

    def _receive(self, result: tensor_pb2.Result) -> wire.Array:
        self._session = self._session or result.held.handle.session_id
        return self._transfers.receive(result, self._deadline)
