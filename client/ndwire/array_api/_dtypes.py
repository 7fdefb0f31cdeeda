"""The dtypes, which are NumPy's, and questions about them. None of these needs a server."""

import builtins
from typing import Any, NamedTuple, cast

import numpy as np

from ndwire._arrays.array import RemoteArray
from ndwire.errors import quote
from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import DTYPES, Dtype, float_limits, promote, real_dtype
from ndwire.ops.dtypes import kind as letter_of
from ndwire.ops.spec import invalid, require_kind

__all__ = [
    "bfloat16",
    "bool",
    "can_cast",
    "complex64",
    "complex128",
    "finfo",
    "float16",
    "float32",
    "float64",
    "iinfo",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "result_type",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]

bool = DTYPES["bool"]
int8 = DTYPES["int8"]
int16 = DTYPES["int16"]
int32 = DTYPES["int32"]
int64 = DTYPES["int64"]
uint8 = DTYPES["uint8"]
uint16 = DTYPES["uint16"]
uint32 = DTYPES["uint32"]
uint64 = DTYPES["uint64"]
float16 = DTYPES["float16"]
bfloat16 = DTYPES["bfloat16"]
float32 = DTYPES["float32"]
float64 = DTYPES["float64"]
complex64 = DTYPES["complex64"]
complex128 = DTYPES["complex128"]

_DTYPE = Attribute("the dtype", "dtype", "")
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class _FloatInfo(NamedTuple):
    """The result of `finfo`."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: Dtype


class _IntegerInfo(NamedTuple):
    """The result of `iinfo`."""

    bits: int
    max: int
    min: int
    dtype: Dtype


def _dtype(value: Any) -> Dtype:
    """Returns the dtype that a value names, or an array's dtype."""
    given = value.dtype if isinstance(value, RemoteArray | np.ndarray) else value
    return cast(Dtype, _DTYPE.coerce(given))


def can_cast(from_: Any, to: Any, /) -> builtins.bool:
    """Returns whether type promotion can turn the dtype `from_` into `to`."""
    return result_type(_dtype(from_), to) == _dtype(to)


def finfo(type: Any, /) -> _FloatInfo:
    """Returns the limits of a float dtype, or of a complex one's parts."""
    require_kind("the dtype", dtype := real_dtype(_dtype(type)), "f")
    info = float_limits(dtype)
    return _FloatInfo(
        bits=info.bits,
        eps=float(info.eps),
        max=float(info.max),
        min=float(info.min),
        smallest_normal=float(info.smallest_normal),
        dtype=dtype,
    )


def iinfo(type: Any, /) -> _IntegerInfo:
    """Returns the limits of an integer dtype."""
    require_kind("the dtype", dtype := _dtype(type), "iu")
    info = np.iinfo(dtype)
    return _IntegerInfo(bits=info.bits, max=info.max, min=info.min, dtype=dtype)


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Returns whether a dtype is of a kind, such as "real floating".

    `kind` may also be a dtype, or a tuple of kinds and dtypes of which any may match.
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return builtins.bool(np.dtype(dtype) == _dtype(kind))
    if kind not in _KINDS:
        raise invalid(f"kind must be one of {', '.join(_KINDS)}, not {quote(kind)}")
    return letter_of(np.dtype(dtype)) in _KINDS[kind]


def result_type(*arrays_and_dtypes: Any) -> Dtype:
    """Returns the dtype that arrays, dtypes and Python numbers promote to."""
    if not arrays_and_dtypes:
        raise invalid("result_type needs at least one array or dtype")
    return promote(*dict.fromkeys(map(_operand, arrays_and_dtypes)))


def _operand(value: Any) -> tuple[Dtype, builtins.bool]:
    """Returns a value's dtype, and whether it is weakly typed."""
    if type(value) in (builtins.bool, int, float, complex):
        return np.dtype(type(value)), True
    if isinstance(value, np.generic):
        return _dtype(value.dtype), False
    return _dtype(value), isinstance(value, RemoteArray) and value._value.spec.weak
