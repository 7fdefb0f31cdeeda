"""The requests and responses of `Call`, `Run` and `CallFunction`, to and from their bytes.

Each is a short head, which says what to do, and maps of named values. protobuf is slow to fill and
to read such maps. So they are written here as a cached prefix and the bytes of each value, which is
ordinary protobuf for any other reader. A message of a shape that came before is read the same way.
"""

import struct
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from google.protobuf.message import Message

from ndwire._cache import SizedCache
from ndwire.errors import Error
from ndwire.ops.dtypes import FLOAT64, INT64
from ndwire.ops.spec import Form, Spec
from ndwire.v1 import function_pb2, run_pb2, tensor_pb2
from ndwire.wire.chunks import field_prefix
from ndwire.wire.tensors import encode_spec, read_tensor

Head = TypeVar("Head", bound=Message)
Entry = TypeVar("Entry", tensor_pb2.Operand, tensor_pb2.Result)

Key: TypeAlias = tuple[str, str]
"""A value's role, such as "input", and its name."""

# Fields of a map's entry, of an `Operand` or a `Result`, and of a `Tensor`.
_KEY, _VALUE, _TENSOR, _SCALAR, _DATA = 1, 2, 1, 3, 3
_FLOAT_FORM, _INT_FORM = (FLOAT64, (), True), (INT64, (), True)
# The tag of `Scalar.float_value`, whose eight bytes are then read as an array's are.
_FLOAT_TAG, _pack_float = b"\x21", struct.Struct("<d").pack
# For a longer message, protobuf's share of the time is small.
_TEMPLATE_BYTES = 256 << 10
# A message's length and first bytes, which name its op, pick a few templates to try.
_START_BYTES, _ALIKE = 12, 8
_CAPACITY = 4 << 20
_ENTRY_BYTES = 512


class Outline(NamedTuple, Generic[Head]):
    """All that a message says but its values. Threads may share it, so it must not be changed."""

    head: Head
    head_bytes: bytes
    slots: tuple[Key, ...]
    forms: tuple[Form | None, ...]
    """Of each value that comes as an array. The others come as messages."""


class _Template(NamedTuple):
    """All of a message's bytes but those of its values."""

    outline: Outline[Any]
    parts: list[tuple[bytes, int, int, int, Form | None]]
    """For each value: its prefix, where that starts, where the value starts and ends, its form."""

    @property
    def size(self) -> int:
        # A parsed head takes many times its bytes.
        parts = sum(_ENTRY_BYTES + 2 * len(part[0]) for part in self.parts)
        return parts + 32 * len(self.outline.head_bytes)


def _inline_form(entry: Any) -> tuple[Form | None, int]:
    """A value's form, if it can be read as an array, and the size of its own bytes."""
    if entry.HasField("tensor"):
        array = read_tensor(entry.tensor)
        return (array.dtype, array.shape, False), array.nbytes
    if isinstance(entry, tensor_pb2.Operand) and entry.scalar.HasField("float_value"):
        return _FLOAT_FORM, FLOAT64.itemsize
    if isinstance(entry, tensor_pb2.Operand) and entry.scalar.HasField("int_value"):
        return _INT_FORM, entry.scalar.ByteSize()
    return None, entry.ByteSize()


class Codec(Generic[Head, Entry]):
    """Encodes and decodes one type of message.

    `maps` gives the dotted path of the map for each role.
    """

    def __init__(self, head: type[Head], entry: type[Entry], maps: Mapping[str, str]) -> None:
        self._head = head
        self._entry: type[Entry] = entry
        self._paths = {role: maps[role].split(".") for role in sorted(maps)}
        self._prefixes = SizedCache[Hashable, bytes](_CAPACITY)
        self._templates = SizedCache[tuple[int, bytes], tuple[_Template, ...]](_CAPACITY)

    def encode(self, head: bytes, values: list[tuple[Key, Any]]) -> bytes:
        """Joins a serialised head and values: native arrays, floats, int64 ints or entries."""
        values.sort()
        pieces = [head]
        form: Form | None
        for slot, value in values:
            if type(value) is float:
                data, form = _pack_float(value), _FLOAT_FORM
            elif type(value) is int:
                data, form = tensor_pb2.Scalar(int_value=value).SerializeToString(), _INT_FORM
            elif type(value) is self._entry:
                data, form = value.SerializeToString(), None
            else:
                data, form = value.tobytes(), (value.dtype, value.shape, False)
            key = slot, form, len(data)
            pieces += self._prefixes.get(key) or self._prefix(*key), data
        return b"".join(pieces)

    def decode(self, message: bytes) -> tuple[Outline[Head], list[Any]]:
        """The outline, and for each of its slots a new array or an entry, as its form says."""
        key = len(message), message[:_START_BYTES]
        templates: tuple[_Template, ...] | None = self._templates.get(key)
        for template in templates or ():
            if (values := self._read(template, message)) is not None:
                return template.outline, values
        head, entries = self._parse(message)
        head_bytes = head.SerializeToString(deterministic=True)
        if templates is None and len(message) <= _TEMPLATE_BYTES:
            # Its like may never come again, so it is only noted.
            self._templates.put(key, (), _ENTRY_BYTES)
        elif templates is not None and (found := self._template(message, head_bytes, entries)):
            alike = (found, *(templates or ()))[:_ALIKE]
            self._templates.put(key, alike, sum(each.size for each in alike))
        outline = Outline(head, head_bytes, tuple(entries), (None,) * len(entries))
        return outline, list(entries.values())

    def _read(self, template: _Template, message: bytes) -> list[Any] | None:
        """The values of a message of the template's length, or None if it does not fit."""
        if not message.startswith(template.outline.head_bytes):
            return None
        values: list[Any] = []
        for prefix, offset, start, end, form in template.parts:
            if not message.startswith(prefix, offset):
                return None
            if form is _INT_FORM:
                scalar = tensor_pb2.Scalar.FromString(message[start:end])
                if not scalar.HasField("int_value"):
                    return None
                values.append(np.array(scalar.int_value, INT64))
            elif form:
                values.append(np.ndarray(form[1], form[0], message, start).copy())
            else:
                values.append(self._entry.FromString(message[start:end]))
        return values

    def _parse(self, message: bytes) -> tuple[Head, dict[Key, Entry]]:
        """The head, and the entries in the order that `encode` gives them."""
        head, entries = self._head.FromString(message), {}
        for role, (*parents, field) in self._paths.items():
            holder: Any = head
            for parent in parents:
                holder = getattr(holder, parent)
            if found := getattr(holder, field):
                entries.update({(role, name): found[name] for name in sorted(found)})
                holder.ClearField(field)
        return head, entries

    def _template(
        self, message: bytes, head_bytes: bytes, entries: Mapping[Key, Entry]
    ) -> _Template | None:
        """The message's template, or None if its writer ordered or packed its fields otherwise."""
        parts, end = [], len(head_bytes)
        if not message.startswith(head_bytes):
            return None
        with suppress(Error):
            for slot, entry in entries.items():
                form, size = _inline_form(entry)
                prefix = self._prefixes.get((slot, form, size)) or self._prefix(slot, form, size)
                if not message.startswith(prefix, end):
                    return None
                parts.append((prefix, end, start := end + len(prefix), end := start + size, form))
            if end == len(message):
                # The first parse's head would keep that message's elements alive.
                head, forms = self._head.FromString(head_bytes), tuple(part[-1] for part in parts)
                outline = Outline(
                    head=head, head_bytes=head_bytes, slots=tuple(entries), forms=forms
                )
                return _Template(outline, parts)
        return None

    def _prefix(self, slot: Key, form: Form | None, size: int) -> bytes:
        """Builds and caches the bytes that come before a value's own `size` bytes."""
        prefix, name = b"", slot[1].encode()
        if form == _FLOAT_FORM:
            prefix = field_prefix(_SCALAR, len(_FLOAT_TAG) + size) + _FLOAT_TAG
        elif form == _INT_FORM:
            prefix = field_prefix(_SCALAR, size)
        elif form:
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
FUNCTION_REQUEST = Codec(function_pb2.CallFunctionRequest, tensor_pb2.Operand, _OPERANDS)
RESPONSE = Codec(
    run_pb2.CallResponse, tensor_pb2.Result, {"output": "outputs", "gradient": "gradients"}
)
"""A `RunResponse` and a `CallFunctionResponse` have the same fields."""
