"""One call on the wire: small tensors inside the messages, large ones by upload and download."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ndwire._arguments import Operand
from ndwire._cache import SizedCache
from ndwire._cargo import Cargo
from ndwire._deadline import Deadline
from ndwire._remote.values import Value
from ndwire._transport.retry import WHILE_MEMORY_IS_BUSY, Transient, retry
from ndwire._transport.transfers import Transfers
from ndwire.graph.builder import Graph, NeedsElements
from ndwire.graph.prune import prune
from ndwire.graph.request import Request, build, call_request
from ndwire.ops.attributes import Attrs
from ndwire.ops.record import Op, Step
from ndwire.ops.spec import Shape, Spec
from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire import codec
from ndwire.wire import tensors as wire
from ndwire.wire.attributes import write_attribute

# From this size, it pays to find out here what the server would refuse or never read.
_CHECK_BYTES = 256 << 10
# A session is for one call alone, and ops are pure, so a call that loses it can start again.
_BUDGET = WHILE_MEMORY_IS_BUSY | {Transient.SESSION_LOST: 1}
_HEADS: SizedCache[Hashable, bytes] = SizedCache(1 << 20)

Arrays = dict[str, wire.Array]


class Held(NamedTuple):
    """An operand that is on the server already."""

    value: Value
    spec: Spec


class Call(NamedTuple):
    op: Op
    inputs: Mapping[str, Operand | Held]
    attrs: Attrs
    outputs: tuple[str, ...]
    cotangents: Mapping[str, Operand | Held]
    wrt: tuple[str, ...]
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
    return retry(partial(_exchange, call, transfers, deadline), _BUDGET, deadline)


def _head(call: Call) -> bytes:
    """Its serialised request, without the operands."""
    # As text, since 1, 1.0 and True are equal, as are 0.0 and -0.0.
    attrs = repr(call.attrs) if call.attrs else ""
    key = call.op.name, attrs, call.outputs, call.wrt, call.device
    if head := _HEADS.get(key):
        return head
    request = run_pb2.CallRequest(op=call.op.name, outputs=call.outputs)
    for name, value in call.attrs.items():
        write_attribute(request.attributes[name], value)
    if call.wrt:
        request.gradient.wrt.extend(call.wrt)
        request.gradient.omit_outputs = True
    if call.device:
        request.options.device = call.device
    head = request.SerializeToString(deterministic=True)
    _HEADS.put(key, head, 512 + len(attrs) + 8 * len(head))
    return head


def _exchange(call: Call, transfers: Transfers, deadline: Deadline) -> Arrays:
    operands = [(x.spec.nbytes, ("input", name), x) for name, x in call.inputs.items()]
    if call.cotangents:
        operands += [(x.spec.nbytes, ("cotangent", name), x) for name, x in call.cotangents.items()]
    # The smallest go inline first, so that the fewest need an upload.
    operands.sort()
    needed = call.check() if operands and operands[-1][0] > _CHECK_BYTES else None
    with Cargo(transfers, deadline) as cargo:
        values: list[tuple[codec.Slot, wire.Array | tensor_pb2.Operand]] = []
        for _, slot, x in operands:
            if isinstance(x, Held):
                values.append((slot, cargo.pack(x.value)))
            elif needed is None or x.spec.weak or x.spec in needed:
                values.append((slot, cargo.pack(x)))
            else:
                values.append((slot, tensor_pb2.Operand(spec=wire.encode_spec(x.spec))))
        head = _head(call)
        if cargo.session_id:
            # Messages that are joined are merged.
            options = run_pb2.RunOptions(session_id=cargo.session_id)
            head += run_pb2.CallRequest(options=options).SerializeToString()
        request = codec.CALL_REQUEST.encode(head, values)
        reply = codec.RESPONSE.decode(transfers.transport.exchange("Call", request, deadline))
        return {
            name: cargo.unload(x) for (_, name), x in zip(reply.slots, reply.values, strict=True)
        }
