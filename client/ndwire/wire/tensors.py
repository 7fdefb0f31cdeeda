"""Tensors and scalars that travel inside a message."""

import secrets
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ndwire.errors import error
from ndwire.ops.dtypes import DTYPES, FLOAT64, INT64, UINT64, Dtype, is_inexact, kind
from ndwire.ops.spec import Spec
from ndwire.v1 import tensor_pb2

Array: TypeAlias = NDArray[Any]
Number: TypeAlias = bool | int | float | complex

MAX_REPLY_BYTES = 4 << 20
"""What a gRPC client accepts by default."""
FIRST_RANDOM_ID = 2**63 + 2**62
"""The least `handle_id` that a request may ask for."""

_CODES = {dtype: tensor_pb2.Dtype.Value(f"DTYPE_{name.upper()}") for name, dtype in DTYPES.items()}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_LISTS = {"values": FLOAT64, "int_values": INT64, "uint_values": UINT64}

MIN_FOUND_BYTES = (1 << 20) + 1
"""`FindTensor` finds no smaller tensor, since sending one is as quick."""
HEAD_BYTES = 1024
"""How many of a tensor's first bytes `FindTensor` compares."""


def _native(dtype: Dtype) -> Dtype:
    return dtype if dtype.isnative else dtype.newbyteorder()


def is_supported(dtype: Dtype) -> bool:
    return _native(dtype) in _CODES


def encode_dtype(dtype: Dtype) -> tensor_pb2.Dtype.ValueType:
    return _CODES[_native(dtype)]


def decode_dtype(code: tensor_pb2.Dtype.ValueType) -> Dtype:
    if code not in _DTYPES:
        raise error("BAD_TENSOR", f"unknown dtype {code}" if code else "the dtype is not set")
    return _DTYPES[code]


def random_handle_id() -> int:
    """Picks an id for a new tensor, far above the ids that a session's commands count up from."""
    return FIRST_RANDOM_ID + secrets.randbits(62)


def spec_of(array: Array, weak: bool = False) -> Spec:
    """Returns an array's shape and its dtype in native byte order."""
    return Spec(_native(array.dtype), array.shape, weak)


def encode_spec(spec: Spec) -> tensor_pb2.TensorSpec:
    return tensor_pb2.TensorSpec(dtype=encode_dtype(spec.dtype), shape=spec.shape)


def decode_spec(message: tensor_pb2.TensorSpec) -> Spec:
    return Spec(decode_dtype(message.dtype), message.shape)


def little_endian(array: Array) -> Array:
    """Converts an array to the wire's byte order, with no copy if it has that already.

    Hosts are assumed to be little-endian.
    """
    return array.astype(_native(array.dtype), copy=False)


def write_bytes(message: tensor_pb2.Tensor, array: Array) -> None:
    """Writes an array into a message as raw bytes.

    It fills the message in place, since assigning a finished one would copy its data again.
    """
    message.dtype = encode_dtype(array.dtype)
    message.shape[:] = array.shape
    message.data = little_endian(array).tobytes()


def write_numbers(message: tensor_pb2.Tensor, array: Array) -> None:
    """Writes an array into a message as a list of numbers, which people can read."""
    message.dtype = encode_dtype(array.dtype)
    message.shape.extend(array.shape)
    flat = array.ravel()
    match kind(array.dtype):
        case "c":
            message.values.extend(flat.astype(np.complex128).view(FLOAT64).tolist())
        case "f":
            message.values.extend(flat.astype(FLOAT64).tolist())
        case "u":
            message.uint_values.extend(flat.tolist())
        case _:
            message.int_values.extend(flat.astype(INT64).tolist())


def numbers_size(spec: Spec) -> int:
    """Returns the most bytes that `write_numbers` takes for the elements."""
    return spec.size * {"c": 16, "f": 8}.get(kind(spec.dtype), 10)


def read_tensor(message: tensor_pb2.Tensor) -> Array:
    """Checks a tensor message, and returns it as an array, which may be read-only."""
    data = message.data
    lists = [name for name in _LISTS if getattr(message, name)]
    if len(lists) + bool(data) > 1:
        raise error("BAD_TENSOR", "set only one of data, values, int_values and uint_values")
    if lists:
        return _read_numbers(message, lists[0])
    spec = Spec(decode_dtype(message.dtype) if data or message.dtype else FLOAT64, message.shape)
    if spec.size and not data:
        raise error("BAD_TENSOR", f"{spec} needs its elements, in data or values")
    if len(data) != spec.nbytes:
        raise error("BAD_TENSOR", f"{spec} takes {spec.nbytes} bytes, but data has {len(data)}")
    return np.frombuffer(data, spec.dtype).reshape(spec.shape)


def _read_numbers(message: tensor_pb2.Tensor, field: str) -> Array:
    """Reads a tensor from a list of numbers, and raises if one does not fit the dtype."""
    spec = Spec(decode_dtype(message.dtype) if message.dtype else _LISTS[field], message.shape)
    numbers = np.fromiter(getattr(message, field), _LISTS[field])
    count = spec.size * (2 if spec.dtype.kind == "c" else 1)
    if len(numbers) != count:
        hint = "" if spec.ndim else "; give its shape"
        raise error(
            "BAD_TENSOR", f"{spec} takes {count} numbers, but {field} has {len(numbers)}{hint}"
        )
    if spec.dtype.kind == "c":
        numbers = numbers.astype(FLOAT64).view(np.complex128)
    with np.errstate(all="ignore"):
        array = numbers.astype(spec.dtype)
    if is_inexact(spec.dtype):
        wrong = np.isfinite(numbers) & ~np.isfinite(array)
    else:
        wrong = array != numbers
        if field == "values" and (np.abs(numbers) >= 2**53).any():
            raise error("BAD_TENSOR", "values is inexact from 2^53: use int_values or uint_values")
    if wrong.any():
        raise error("BAD_TENSOR", f"{field} has {numbers[wrong][0]}, which is no {spec.dtype}")
    return array.reshape(spec.shape)


def write_scalar(message: tensor_pb2.Scalar, value: Number) -> None:
    if isinstance(value, bool):
        message.bool_value = value
    elif isinstance(value, float):
        message.float_value = value
    elif isinstance(value, complex):
        message.complex_value.CopyFrom(tensor_pb2.Complex(real=value.real, imag=value.imag))
    elif value < 2**63:
        message.int_value = value
    else:
        message.uint_value = value


def read_scalar(message: tensor_pb2.Scalar) -> Array:
    """Returns a scalar message as a 0-d array, of the dtype that NumPy gives that number."""
    match message.WhichOneof("value"):
        case None:
            raise error("BAD_TENSOR", "the scalar has no value")
        case "complex_value":
            return np.array(complex(message.complex_value.real, message.complex_value.imag))
        case field:
            return np.array(getattr(message, field))
