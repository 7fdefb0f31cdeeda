"""The requests and responses of `Call` and `Run`, to and from their bytes.

Each is a short head, which says what to do, and maps of named values. protobuf is slow to fill and
to read such maps. So they are written here as a cached prefix and the bytes of each value, which is
ordinary protobuf for any other reader. A message of a layout that came before is read the same way.
"""

from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import Message

from ndwire._cache import SizedCache
from ndwire.errors import Error
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape, Spec
from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire.chunks import field_prefix
from ndwire.wire.tensors import Array, encode_spec, little_endian, read_tensor

Head = TypeVar("Head", bound=Message)
Entry = TypeVar("Entry", tensor_pb2.Operand, tensor_pb2.Result)

Slot: TypeAlias = tuple[str, str]
"""A value's role, such as "input", and its name."""
_Form: TypeAlias = tuple[Dtype, Shape] | None
"""The dtype and shape of an inline tensor. None stands for any other `Operand` or `Result`."""

# Fields of a map's entry, of an `Operand` or a `Result`, and of a `Tensor`.
_KEY, _VALUE, _TENSOR, _DATA = 1, 2, 1, 3
# For a longer message, protobuf's share of the time is small.
_LAYOUT_BYTES = 256 << 10
# A message's length and first bytes, which name its op, pick a few layouts to try.
_START_BYTES, _ALIKE = 12, 8
_CAPACITY = 4 << 20
_ENTRY_BYTES = 512


class Decoded(NamedTuple, Generic[Head, Entry]):
    head: Head
    """The message without its values. Other threads may share it, so it must not be changed."""
    head_bytes: bytes
    slots: tuple[Slot, ...]
    values: list[Array | Entry]
    """An inline tensor may come as a new array, or still be in its message."""


class _Layout(NamedTuple):
    """All of a message but its values' bytes."""

    head: Any
    head_bytes: bytes
    slots: tuple[Slot, ...]
    parts: list[tuple[bytes, int, int, int, _Form]]
    """For each value: its prefix, where that starts, where the value starts and ends, its form."""

    @property
    def size(self) -> int:
        # A parsed message takes many times its bytes.
        return 32 * len(self.head_bytes) + sum(_ENTRY_BYTES + 2 * len(p[0]) for p in self.parts)

    def matches(self, message: bytes) -> bool:
        """The message must be of its length."""
        for part in self.parts:
            if not message.startswith(part[0], part[1]):
                return False
        return message.startswith(self.head_bytes)


class Codec(Generic[Head, Entry]):
    """For one type of message. `maps` gives the dotted path of the map for each role."""

    def __init__(self, head: type[Head], entry: type[Entry], maps: Mapping[str, str]) -> None:
        self._head = head
        self._entry: type[Entry] = entry
        self._paths = {role: maps[role].split(".") for role in sorted(maps)}
        self._prefixes = SizedCache[Hashable, bytes](_CAPACITY)
        self._layouts = SizedCache[tuple[int, bytes], tuple[_Layout, ...]](_CAPACITY)

    def encode(self, head: bytes, values: Iterable[tuple[Slot, Array | Entry]]) -> bytes:
        """Joins a serialised head and the values, of which each array goes inline."""
        pieces = [head]
        for slot, value in sorted(values):
            if isinstance(value, Message):
                data, form = value.SerializeToString(), None
            else:
                array = value if value.dtype.isnative else little_endian(value)
                data, form = array.tobytes(), (array.dtype, array.shape)
            key = slot, form, len(data)
            pieces += self._prefixes.get(key) or self._prefix(*key), data
        return b"".join(pieces)

    def decode(self, message: bytes) -> Decoded[Head, Entry]:
        key = len(message), message[:_START_BYTES]
        layouts: tuple[_Layout, ...] | None = self._layouts.get(key)
        for layout in layouts or ():
            if layout.matches(message):
                values = [
                    np.ndarray(form[1], form[0], message, start).copy()
                    if form
                    else self._entry.FromString(message[start:end])
                    for _, _, start, end, form in layout.parts
                ]
                return Decoded(layout.head, layout.head_bytes, layout.slots, values)
        head, entries = self._parse(message)
        head_bytes = head.SerializeToString(deterministic=True)
        if layouts is None and len(message) <= _LAYOUT_BYTES:
            # Its like may never come again, so it is only noted.
            self._layouts.put(key, (), _ENTRY_BYTES)
        elif layouts is not None and (found := self._layout(message, head_bytes, entries)):
            alike = (found, *layouts)[:_ALIKE]
            self._layouts.put(key, alike, sum(each.size for each in alike))
        return Decoded(head, head_bytes, tuple(entries), list(entries.values()))

    def _parse(self, message: bytes) -> tuple[Head, dict[Slot, Entry]]:
        """The head, and the values in the order that `encode` gives them."""
        head, entries = self._head.FromString(message), {}
        for role, (*parents, field) in self._paths.items():
            holder: Any = head
            for parent in parents:
                holder = getattr(holder, parent)
            if found := getattr(holder, field):
                entries.update({(role, name): found[name] for name in sorted(found)})
                holder.ClearField(field)
        return head, entries

    def _layout(
        self, message: bytes, head_bytes: bytes, entries: Mapping[Slot, Entry]
    ) -> _Layout | None:
        """The message's layout, or None if its writer ordered or packed its fields otherwise."""
        parts, end = [], len(head_bytes)
        if not message.startswith(head_bytes):
            return None
        with suppress(Error):
            for slot, entry in entries.items():
                array = read_tensor(entry.tensor) if entry.HasField("tensor") else None
                form = None if array is None else (array.dtype, array.shape)
                size = entry.ByteSize() if array is None else array.nbytes
                prefix = self._prefixes.get((slot, form, size)) or self._prefix(slot, form, size)
                parts.append((prefix, end, start := end + len(prefix), end := start + size, form))
            # The first parse's head would keep that message's elements alive.
            layout = _Layout(self._head.FromString(head_bytes), head_bytes, tuple(entries), parts)
            if end == len(message) and layout.matches(message):
                return layout
        return None

    def _prefix(self, slot: Slot, form: _Form, size: int) -> bytes:
        """All that comes before a value's `size` bytes."""
        prefix, name = b"", slot[1].encode()
        if form:
            # A `TensorSpec` is a `Tensor` without its elements.
            prefix = encode_spec(Spec(*form)).SerializeToString() + field_prefix(_DATA, size)
            prefix = field_prefix(_TENSOR, len(prefix) + size) + prefix
        prefix = field_prefix(_VALUE, len(prefix) + size) + prefix
        prefix = field_prefix(_KEY, len(name)) + name + prefix
        for number in reversed(self._field_numbers(slot[0])):
            prefix = field_prefix(number, len(prefix) + size) + prefix
        self._prefixes.put((slot, form, size), prefix, _ENTRY_BYTES + 2 * len(prefix))
        return prefix

    def _field_numbers(self, role: str) -> list[int]:
        numbers: list[int] = []
        descriptor: Any = self._head.DESCRIPTOR
        for name in self._paths[role]:
            field = descriptor.fields_by_name[name]
            numbers, descriptor = [*numbers, field.number], field.message_type
        return numbers


_OPERANDS = {"input": "inputs", "cotangent": "gradient.cotangents"}
CALL_REQUEST = Codec(run_pb2.CallRequest, tensor_pb2.Operand, _OPERANDS)
RUN_REQUEST = Codec(run_pb2.RunRequest, tensor_pb2.Operand, _OPERANDS)
RESPONSE = Codec(
    run_pb2.CallResponse, tensor_pb2.Result, {"output": "outputs", "gradient": "gradients"}
)
"""A `RunResponse` has the same fields."""
