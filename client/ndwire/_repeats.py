"""Small calls that a client has made before, which are then neither bound nor encoded again."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from ndwire._cache import SizedCache
from ndwire._deadline import Deadline
from ndwire._exchange import Arrays, Call, describe
from ndwire._transfers import await_memory
from ndwire._transport import Transport
from ndwire.v1 import run_pb2
from ndwire.wire import layouts
from ndwire.wire.layouts import Layout
from ndwire.wire.tensors import Array, read_tensor, spec_of

_CAPACITY = 2 << 20
_CALL_BYTES, _INPUT_BYTES = 4096, 512
_PLAIN = frozenset((bool, int, float, str, type(None)))


def signature(
    op: object, inputs: Sequence[Any], options: Sequence[Any], named: Mapping[str, Any]
) -> Hashable:
    """Equal for calls that differ only in their elements. None if that is not plain to see."""
    key: list[Hashable] = []
    for x in inputs:
        if type(x) is not np.ndarray:
            return None
        key += x.dtype, x.shape
    for value in (op, *options, *named.values()):
        items = value if isinstance(value, tuple | list) else (value,)
        if not _PLAIN.issuperset(map(type, items)):
            return None
    # As text, since 1, 1.0 and True are equal, as are 0.0 and -0.0.
    return repr((op, options, named)), *key


class Repeat:
    def __init__(self, call: Call, results: Arrays) -> None:
        specs = {name: operand.spec for name, operand in call.inputs.items()}
        self.outputs = tuple(call.outputs)
        self._request = Layout(
            describe(call).SerializeToString(deterministic=True), layouts.INPUTS, specs
        )
        self._order = list(map(call.op.input_names.index, self._request.names))
        self._results = {name: spec_of(array) for name, array in results.items()}
        self._reply = Layout(b"", layouts.OUTPUTS, self._results)

    def perform(self, inputs: Sequence[Array], transport: Transport, deadline: Deadline) -> Arrays:
        request = self._request.write(map(inputs.__getitem__, self._order))
        reply = await_memory(partial(transport.exchange, "Call", request, deadline), deadline)
        if (arrays := self._reply.read(reply)) is not None:
            return dict(zip(self._reply.names, arrays, strict=True))
        message = run_pb2.CallResponse.FromString(reply)
        head = run_pb2.CallResponse(device=message.device).SerializeToString()
        self._reply = Layout(head, layouts.OUTPUTS, self._results)
        return {name: read_tensor(message.outputs[name].tensor).copy() for name in self._results}


class Repeats(SizedCache[Hashable, Repeat | Literal[False]]):
    """By signature. False stands for a call that has been made once, and may never be again."""

    def __init__(self) -> None:
        super().__init__(_CAPACITY)

    def note(self, key: Hashable, call: Call, inputs: Sequence[Array], results: Arrays) -> None:
        # The attributes are in the key as text, and in the request.
        size = _CALL_BYTES + _INPUT_BYTES * len(inputs) + 2 * len(repr(call.attrs))
        if self.get(key) is None:
            self.put(key, False, size)
        elif (
            len(inputs) == len(call.inputs)
            and all(x.dtype.isnative for x in inputs)
            and layouts.fits(map(spec_of, inputs))
            and layouts.fits(map(spec_of, results.values()))
            and call.has_fixed_shapes()
        ):
            self.put(key, Repeat(call, results), size)
