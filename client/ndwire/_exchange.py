"""One call on the wire: small tensors inside the messages, large ones by upload and download."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ndwire._arguments import Operand, to_operand
from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.values import Value
from ndwire._cache import SizedCache
from ndwire._deadline import Deadline
from ndwire._request_operands import RequestOperands, sendable
from ndwire._transport.retry import WHILE_MEMORY_IS_BUSY, Transient, retry
from ndwire._transport.transfers import Transfers
from ndwire.graph.builder import Graph, NeedsElements
from ndwire.graph.function import Signature, build, single_op
from ndwire.graph.prune import prune
from ndwire.ops.attributes import Attrs
from ndwire.ops.dtypes import DTYPES
from ndwire.ops.record import Op, Reads, Step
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
_NATIVE, _INT64 = frozenset(DTYPES.values()), range(-(2**63), 2**63)

Arrays: TypeAlias = dict[str, wire.Array]


class _Held(NamedTuple):
    """An operand that is on the server already."""

    value: Value
    spec: Spec


Operands: TypeAlias = dict[codec.Key, Any]
"""Each is an array or a number that the codec takes as it is, or an `Operand`, or is `_Held`."""


def to_operands(op: Op, role: str, given: Mapping[str, Any], deadline: Deadline) -> Operands:
    """Converts the values that are not None. Remote arrays are waited for, and go by handle."""
    operands: Operands = {}
    for name, x in given.items():
        kind = type(x)
        is_number = kind is float or (kind is int and x in _INT64)
        if is_number or (kind is np.ndarray and x.dtype in _NATIVE):
            operands[role, name] = x
        elif x is not None:
            if isinstance(x, ValueHolder) and (role, name) in _size_slots(op):
                x = np.asarray(x)
            what = name if role == "input" else f"the {role} of {name}"
            found = sendable(x, f"{op.name}: {what}", deadline)
            operands[role, name] = (
                found if isinstance(found, Operand) else _Held(found, Spec(x.dtype, x.shape))
            )
    return operands


def _size_slots(op: Op) -> list[codec.Key]:
    return [("input", port.name) for port in op.inputs if port.reads is Reads.SIZES]


def with_spec(operand: Any) -> Operand | _Held:
    return operand if isinstance(operand, Operand | _Held) else to_operand(operand, "an operand")


class Call(NamedTuple):
    """One op with its arguments bound, ready to send."""

    op: Op
    operands: Operands
    attrs: Attrs
    outputs: tuple[str, ...]
    wrt: tuple[str, ...]
    device: str

    def check(self) -> set[codec.Key]:
        """Runs the server's own validator here, and returns the operands that it will read."""
        operands = {slot: with_spec(x) for slot, x in self.operands.items()}
        arrays = {x.spec: x.array for x in operands.values() if isinstance(x, Operand)}
        sizes = set()

        def read_sizes(steps: Sequence[Step], value: Spec) -> Shape:
            if value not in arrays:
                raise NeedsElements
            sizes.add(value)
            return tuple(arrays[value].tolist())

        inputs, cotangents = (
            {name: x.spec for (role, name), x in operands.items() if role == wanted}
            for wanted in ("input", "cotangent")
        )
        ports = Signature(
            inputs=tuple(inputs), outputs=self.outputs, cotangents=tuple(cotangents), wrt=self.wrt
        )
        graph, (node, signature) = Graph(read_sizes), single_op(self.op, self.attrs, ports)
        try:
            results = build(graph, [node], signature, [*inputs.values(), *cotangents.values()])
        except NeedsElements:
            return set(operands)
        read = prune(graph.steps, results, ())[1] | sizes
        return {slot for slot, x in operands.items() if x.spec in read}


def perform(call: Call, transfers: Transfers, deadline: Deadline) -> Arrays:
    """Sends a call, with retries. Returns its gradients if it asks for any, or its outputs."""
    return retry(partial(_exchange, call, transfers, deadline), _BUDGET, deadline)


def _exchange(call: Call, transfers: Transfers, deadline: Deadline) -> Arrays:
    op, operands, attrs, outputs, wrt, device = call
    # As text, since 1, 1.0 and True are equal, as are 0.0 and -0.0.
    key = op.name, repr(attrs) if attrs else "", outputs, wrt, device
    head = _HEADS.get(key) or _head(call, key)
    with RequestOperands(transfers, deadline) as request_operands:
        values = list(operands.items()) if _are_inline(operands) else _pack(call, request_operands)
        if request_operands.session_id:
            # Messages that are joined are merged.
            options = run_pb2.RunOptions(session_id=request_operands.session_id)
            head += run_pb2.CallRequest(options=options).SerializeToString()
        if probe := transfers.transport.probe:
            options = run_pb2.RunOptions(profile=probe.tag())
            head += run_pb2.CallRequest(options=options).SerializeToString()
        request = codec.CALL_REQUEST.encode(head, values)
        reply = transfers.transport.exchange("Call", request, deadline)
        outline, results = codec.RESPONSE.decode(reply)
        arrays = {}
        for (_, name), form, result in zip(outline.slots, outline.forms, results, strict=True):
            arrays[name] = result if form else request_operands.receive(result)
        return arrays


def _head(call: Call, key: Hashable) -> bytes:
    """Serialises its request without the operands, and keeps that under the key."""
    request = run_pb2.CallRequest(op=call.op.name, outputs=call.outputs)
    for name, value in call.attrs.items():
        write_attribute(request.attributes[name], value)
    if call.wrt:
        request.gradient.wrt.extend(call.wrt)
        request.gradient.omit_outputs = True
    if call.device:
        request.options.device = call.device
    head = request.SerializeToString(deterministic=True)
    _HEADS.put(key, head, 512 + 16 * len(head))
    return head


def _are_inline(operands: Operands) -> bool:
    """Whether they can all go in the request as they are."""
    size = 0
    for x in operands.values():
        if type(x) is np.ndarray:
            size += x.nbytes
        elif type(x) not in (float, int):
            return False
    return size <= _CHECK_BYTES


def _pack(call: Call, request_operands: RequestOperands) -> list[tuple[codec.Key, Any]]:
    """Turns operands into the request's values.

    Large ones are uploaded, unless the op reads only their shapes.
    """
    operands = [(slot, with_spec(x)) for slot, x in call.operands.items()]
    # The smallest go inline first, so that the fewest need an upload.
    operands.sort(key=lambda pair: pair[1].spec.nbytes)
    needed = call.check() if operands[-1][1].spec.nbytes > _CHECK_BYTES else call.operands
    values: list[tuple[codec.Key, Any]] = []
    for slot, x in operands:
        if isinstance(x, _Held):
            values.append((slot, request_operands.pack(x.value)))
        elif x.spec.weak or slot in needed:
            values.append((slot, request_operands.pack(x)))
        else:
            values.append((slot, tensor_pb2.Operand(spec=wire.encode_spec(x.spec))))
    return values
