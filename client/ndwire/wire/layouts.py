"""Messages that differ only in their tensors' elements, written and read without protobuf.

A loop makes the same call again and again. Everything around the elements is then a few constant
runs of bytes, which are ordinary protobuf for any other reader.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from ndwire.ops.spec import Spec
from ndwire.wire.chunks import field_prefix
from ndwire.wire.tensors import Array, encode_spec

MAX_BYTES = 256 << 10
"""Of a message's elements. Beyond this, protobuf's share of the time is small."""

INPUTS, OUTPUTS = 2, 1
"""The fields `CallRequest.inputs` and `CallResponse.outputs`."""
# A map's entry, an `Operand` or a `Result`, and a `Tensor`.
_KEY, _VALUE, _TENSOR, _DATA = 1, 2, 1, 3


def _before_elements(field: int, name: str, spec: Spec) -> bytes:
    # A `TensorSpec` is a `Tensor` without its elements.
    part = encode_spec(spec).SerializeToString() + field_prefix(_DATA, spec.nbytes)
    for number in (_TENSOR, _VALUE):
        part = field_prefix(number, len(part) + spec.nbytes) + part
    key = name.encode()
    part = field_prefix(_KEY, len(key)) + key + part
    return field_prefix(field, len(part) + spec.nbytes) + part


def fits(specs: Iterable[Spec]) -> bool:
    return sum(spec.nbytes for spec in specs) <= MAX_BYTES


class Layout:
    """A message that is `head`, and then a map of tensors in order of their names."""

    def __init__(self, head: bytes, field: int, specs: Mapping[str, Spec]) -> None:
        self.names = sorted(specs)
        self._head = head
        self._parts: list[tuple[bytes, int, int, Spec]] = []
        self.size = len(head)
        for name in self.names:
            spec = specs[name]
            before = _before_elements(field, name, spec)
            start = self.size + len(before)
            self._parts.append((before, self.size, start, spec))
            self.size = start + spec.nbytes

    def write(self, arrays: Iterable[Array]) -> bytes:
        """The arrays must be of its specs."""
        pieces = [self._head]
        for part, array in zip(self._parts, arrays, strict=True):
            pieces += part[0], array.tobytes()
        return b"".join(pieces)

    def read(self, message: bytes) -> list[Array] | None:
        """New arrays, or None if the message is of another layout."""
        if len(message) != self.size or not message.startswith(self._head):
            return None
        arrays: list[Array] = []
        for before, offset, start, spec in self._parts:
            if not message.startswith(before, offset):
                return None
            arrays.append(np.ndarray(spec.shape, spec.dtype, message, start).copy())
        return arrays
