"""The bodies of an infer request and its response: JSON, and binary tensors after it."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ndwire.errors import Error, error, quote
from ndwire.ops.dtypes import FLOAT64, INT64, UINT64, is_inexact, kind
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.rpc.inference import tensors
from ndwire_server.rpc.inference.service import Inference

JSON_LENGTH = "Inference-Header-Content-Length"
"""The header that says where the JSON ends, in a body that has binary tensors."""

_KINDS = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "an integer",
    bool: "a boolean",
}
# JSON has no such numbers. These strings are what protobuf's JSON uses, and NumPy reads them.
_NOT_FINITE = "NaN", "Infinity", "-Infinity"
# The most that Python's objects take for each of these characters, in bytes.
_OBJECT_BYTES = {b",": 64, b"[": 96, b"{": 256, b'"': 48}
_MAX_NUMBER_BYTES = 26
# Numbers are written this many at a time, since other threads wait meanwhile.
_PIECE = 1 << 14

T = TypeVar("T")


class Request(NamedTuple):
    """An infer request, and how it wants its response."""

    inference: Inference
    id: str
    is_binary: Mapping[str, bool]
    """For the outputs that it names."""
    others_are_binary: bool

    def wants_binary(self, name: str) -> bool:
        return self.is_binary.get(name, self.others_are_binary)


def _malformed(message: str) -> Error:
    return error("BAD_MESSAGE", message)


def _field(holder: Any, key: str, kind: type[T], default: T | None = None) -> T:
    """Returns an object's field, which must be there unless it has a default."""
    if type(holder) is not dict:
        raise _malformed(f"expected an object with {quote(key)}, not {quote(holder)}")
    value = default if holder.get(key) is None else holder[key]
    if type(value) is not kind:
        fault = "is missing" if value is None else f"must be {_KINDS[kind]}, not {quote(value)}"
        raise _malformed(f"{quote(key)} {fault}")
    return value


def split(body: bytes, json_length: str | None) -> tuple[bytes, memoryview]:
    """Cuts a body into its JSON and its binary tensors."""
    if json_length is None:
        return body, memoryview(b"")
    if not json_length.isdecimal() or float(json_length) > len(body):
        raise _malformed(f"{JSON_LENGTH} is {quote(json_length)}, for a body of {len(body)} bytes")
    end = int(float(json_length))
    return body[:end], memoryview(body)[end:]


def parsing_bytes(text: bytes) -> int:
    """Bounds the memory that JSON takes once it is parsed, which is many times its length."""
    return 2 * len(text) + sum(text.count(mark) * size for mark, size in _OBJECT_BYTES.items())


def read(text: bytes, binary: memoryview) -> Request:
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise _malformed(f"the request is not JSON: {cause}") from None
    inputs: dict[str, Array] = {}
    for each in _field(message, "inputs", list):
        with tensors.reading(name := _field(each, "name", str), inputs):
            inputs[name], binary = _read_input(each, binary)
    if binary:
        raise _malformed(f"{len(binary)} bytes after the JSON belong to no input")
    parameters = _field(message, "parameters", dict, {})
    is_binary, by_default = {}, _field(parameters, "binary_data_output", bool, False)
    for each in _field(message, "outputs", list, []):
        tensors.check_parameters(own := _field(each, "parameters", dict, {}))
        is_binary[_field(each, "name", str)] = _field(own, "binary_data", bool, by_default)
    inference = Inference(inputs, list(is_binary), _field(parameters, "timeout", int, 0))
    return Request(inference, _field(message, "id", str, ""), is_binary, by_default)


def _read_input(message: dict[str, Any], binary: memoryview) -> tuple[Array, memoryview]:
    """Returns an input, and the binary data that is left for those after it."""
    shape = _field(message, "shape", list)
    if any(type(size) is not int for size in shape):
        raise _malformed(f"'shape' must have integers, not {quote(shape)}")
    spec = tensors.spec_of(_field(message, "datatype", str), shape)
    tensors.check_parameters(parameters := _field(message, "parameters", dict, {}))
    if ("binary_data_size" in parameters) == (message.get("data") is not None):
        raise _malformed("give either 'data' or the parameter 'binary_data_size'")
    if "binary_data_size" not in parameters:
        return _read_data(message["data"], spec), binary
    size = _field(parameters, "binary_data_size", int)
    if not 0 <= size <= len(binary):
        raise _malformed(f"it has {size} bytes, but {len(binary)} are left after {JSON_LENGTH}")
    # A copy, since the elements may not be aligned where they are.
    return tensors.from_bytes(bytes(binary[:size]), spec), binary[size:]


def _read_data(data: Any, spec: Spec) -> Array:
    """Reads a tensor's `data`, which is flat or is nested as its shape is."""
    flat = data if type(data) is list else [data]
    if flat and type(flat[0]) is list:
        flat = [data]
        for size in spec.shape:
            if any(type(row) is not list or len(row) != size for row in flat):
                raise error("BAD_TENSOR", f"'data' is neither flat nor nested as {spec} is")
            flat = [each for row in flat for each in row]
    # NumPy would read "1" and true as numbers, and cut 1.5 to an integer.
    allowed = {"f": {int, float}, "b": {bool, int}}.get(kind(spec.dtype), {int})
    if not set(map(type, flat)) <= allowed:
        for each in flat:
            if type(each) not in allowed and not _is_number(each, spec):
                raise error("BAD_TENSOR", f"it has {quote(each)}, which is no {spec.dtype}")
    try:
        widest = {"f": FLOAT64, "u": UINT64}.get(kind(spec.dtype), INT64)
        return tensors.from_numbers(np.fromiter(flat, widest, len(flat)), spec)
    except OverflowError:
        raise error("BAD_TENSOR", f"it has a number outside the range of {spec.dtype}") from None


def _is_number(value: object, spec: Spec) -> bool:
    """Whether a value of another JSON type still stands for one element exactly."""
    if is_inexact(spec.dtype):
        return isinstance(value, str) and value in _NOT_FINITE
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def writing_bytes(request: Request, outputs: Mapping[str, Array]) -> int:
    """Bounds the memory that `write` takes."""
    return 2 * sum(
        array.nbytes if request.wants_binary(name) else array.size * _MAX_NUMBER_BYTES
        for name, array in outputs.items()
    )


def write(
    head: dict[str, str], request: Request, outputs: Mapping[str, Array]
) -> tuple[bytes, int | None]:
    """Returns a response's body, and the length of its JSON if binary tensors follow that."""
    text = [_open(head | ({"id": request.id} if request.id else {})), b'"outputs":[']
    binary = []
    for index, (name, array) in enumerate(outputs.items()):
        form = {"name": name, "datatype": tensors.DATATYPES[array.dtype], "shape": array.shape}
        text += b"," * bool(index), _open(form)
        if request.wants_binary(name):
            text.append(b'"parameters":{"binary_data_size":%d}}' % array.nbytes)
            binary.append(array.tobytes())
        else:
            text += b'"data":[', *_numbers(array.ravel()), b"]}"
    text.append(b"]}")
    return b"".join(text + binary), sum(map(len, text)) if binary else None


def _dump(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _open(fields: Mapping[str, object]) -> bytes:
    """Writes the start of an object, to which more fields are added."""
    return _dump(fields)[:-1] + b","


def _numbers(flat: Array) -> Iterator[bytes]:
    """Writes elements in pieces, with commas between them."""
    for start in range(0, flat.size, _PIECE):
        piece = flat[start : start + _PIECE]
        if is_inexact(flat.dtype) and not np.isfinite(piece := piece.astype(FLOAT64)).all():
            floats, piece = piece, piece.astype(object)
            for word in _NOT_FINITE:
                piece[np.isnan(floats) if word == "NaN" else floats == float(word)] = word
        yield b"," * bool(start) + _dump(piece.tolist())[1:-1]
