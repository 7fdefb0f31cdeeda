"""One call of a published function on local arrays."""

from collections.abc import Hashable
from functools import partial

from ndwire._arguments import Operand
from ndwire._cache import SizedCache
from ndwire._deadline import Deadline
from ndwire._functions.binding import Bound
from ndwire._request_operands import RequestOperands
from ndwire._transport.retry import WHILE_MEMORY_IS_BUSY, Transient, retry
from ndwire._transport.transfers import INLINE_BYTES, Transfers
from ndwire.v1 import function_pb2, run_pb2, tensor_pb2
from ndwire.wire.codec import FUNCTION_REQUEST, Codec
from ndwire.wire.tensors import Array, spec_of

_RESPONSE = Codec(function_pb2.CallFunctionResponse, tensor_pb2.Result, {"output": "outputs"})
# A session is for one call alone, so a call that loses it can start again.
_BUDGET = WHILE_MEMORY_IS_BUSY | {Transient.SESSION_LOST: 1}
_HEADS: SizedCache[Hashable, bytes] = SizedCache(1 << 20)


def call(
    transfers: Transfers, name: str, version: int, bound: Bound, deadline: Deadline
) -> tuple[int, dict[str, Array]]:
    """Calls a version, or the newest for 0. Returns the one that ran, and its outputs by name."""
    key = name, version, () if bound.asked is None else bound.outputs, bound.device
    head = _HEADS.get(key) or _head(*key)
    return retry(partial(_exchange, transfers, head, bound.inputs, deadline), _BUDGET, deadline)


def _head(name: str, version: int, outputs: tuple[str, ...], device: str) -> bytes:
    """Serialises a request without its inputs, and keeps that."""
    request = function_pb2.CallFunctionRequest(name=name, version=version, outputs=outputs)
    if device:
        request.options.device = device
    head = request.SerializeToString(deterministic=True)
    _HEADS.put((name, version, outputs, device), head, 512 + 16 * len(head))
    return head


def _exchange(
    transfers: Transfers, head: bytes, inputs: dict[str, Array], deadline: Deadline
) -> tuple[int, dict[str, Array]]:
    with RequestOperands(transfers, deadline) as operands:
        values: list[tuple[tuple[str, str], object]]
        if sum([x.nbytes for x in inputs.values()]) <= INLINE_BYTES:
            values = [(("input", name), x) for name, x in inputs.items()]
        else:
            # The smallest go inline first, so that the fewest need an upload.
            ordered = sorted(inputs.items(), key=lambda pair: pair[1].nbytes)
            values = [(("input", n), operands.pack(Operand(x, spec_of(x)))) for n, x in ordered]
            # Messages that are joined are merged.
            options = run_pb2.RunOptions(session_id=operands.session_id)
            head += function_pb2.CallFunctionRequest(options=options).SerializeToString()
        if probe := transfers.transport.probe:
            options = run_pb2.RunOptions(profile=probe.tag(omit_labels=True))
            head += function_pb2.CallFunctionRequest(options=options).SerializeToString()
        reply = transfers.transport.exchange(
            "CallFunction", FUNCTION_REQUEST.encode(head, values), deadline
        )
        outline, results = _RESPONSE.decode(reply)
        arrays = {}
        for (_, name), form, result in zip(outline.slots, outline.forms, results, strict=True):
            arrays[name] = result if form else operands.receive(result)
        return outline.head.version, arrays
