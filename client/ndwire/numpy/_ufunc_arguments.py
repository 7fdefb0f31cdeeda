"""Converts the operands of a ufunc, and applies its `order`, `out` and `where` to a result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndwire._arrays.operands import ValueHolder, is_plain_number
from ndwire._arrays.session import Session
from ndwire._arrays.values import Input, Value
from ndwire.numpy._array import ndarray
from ndwire.numpy._cell import number_source
from ndwire.numpy._convert import as_array, op, order_like
from ndwire.numpy._operators import PLAIN
from ndwire.numpy._registry import NotNumeric
from ndwire.numpy._scalar import scalar
from ndwire.ops.dtypes import BOOL, Dtype
from ndwire.ops.spec import broadcast_all, invalid
from ndwire.wire.tensors import is_supported

_WEAK = frozenset({int, float, complex})
_WEAK_TYPES = {"i": int, "u": int, "f": float, "c": complex}


def to_operand(x: Any) -> Any:
    """Converts an operand to a Python number, a NumPy scalar or something remote."""
    if type(x) in PLAIN or isinstance(x, ValueHolder):
        return x
    if isinstance(x, np.generic | bool | int | float | complex):
        number = np.asarray(x)[()]
        if not is_supported(np.asarray(x).dtype):
            raise NotNumeric
        return number
    return as_array(x)


def is_remote(x: Any) -> bool:
    """Says whether an operand's elements have to be taken from the server."""
    return x._known is None if type(x) is scalar else isinstance(x, ValueHolder)


def kinds_of(operands: Sequence[Any]) -> tuple[Any, ...]:
    """Gives each operand's dtype, or its type if it is a weak Python number."""
    kinds: tuple[Any, ...] = ()
    for x in operands:
        kind = type(x)
        if kind is ndarray:
            kinds += (x._dtype,)
        elif kind in _WEAK:
            kinds += (kind,)
        elif kind is not scalar and isinstance(x, ValueHolder) and x._value.like.weak:
            kinds += (_WEAK_TYPES.get(x.dtype.kind, BOOL),)
        else:
            kinds += (x.dtype,)
    return kinds


def session_of(operands: Sequence[Any]) -> Session:
    return next(x._session for x in operands if type(x) is scalar)


def is_beyond(x: Any, dtype: Dtype) -> bool:
    """Says whether x is a Python integer that is out of an integer dtype's range."""
    if type(x) is not int or dtype.kind not in "iu":
        return False
    bits = 8 * dtype.itemsize
    return not (0 <= x < 1 << bits if dtype.kind == "u" else -1 << bits <= 2 * x < 1 << bits)


def weak_operand(x: Any, dtype: Dtype) -> Input:
    """Makes the weak operand for a known number, which an op will convert to the dtype."""
    if type(x) in _WEAK and (dtype.kind not in "biu" or type(x) is int) and dtype.kind != "b":
        return x if is_plain_number(x) else number_source(dtype.type(x))
    number: Any = np.asarray(x._known if type(x) is scalar else x).astype(dtype)[()]
    return number.item() if type(number) in (np.float64, np.complex128) else number_source(number)


def result_axes(letter: Any, value: Value, operands: Sequence[Any]) -> Any:
    """Gives the memory order of a result, for the `order` argument."""
    arrays = [x for x in operands if type(x) is ndarray]
    if letter in ("K", "k", None):
        return order_like(*arrays) if all(x.ndim <= value.like.ndim for x in arrays) else None
    if letter in ("A", "a"):
        letter = "F" if all(x.flags.f_contiguous for x in arrays) else "C"
    return tuple(range(value.like.ndim))[
        :: 1 if np.empty((2, 2), order=letter).flags.contiguous else -1
    ]


def deliver(value: Value, out: Any, where: Any, order: Any, signature: str | None) -> Any:
    """Puts one result in its `out`, or in a new array, wherever `where` is true."""
    new = ndarray._of(value, None if signature else order)
    mask = None if where is True else as_array(where, None if hasattr(where, "dtype") else BOOL)
    if mask is not None and (mask.dtype != BOOL or signature):
        raise TypeError("where must be boolean")
    if out is None:
        return new if mask is None else op("where", mask, new, new.dtype.type(0).item())
    shapes = [out.shape, new.shape, *([] if mask is None else [mask.shape])]
    if broadcast_all(shapes, "out and the operands") != out.shape:
        raise invalid("the result does not fit in out")
    if type(out) is not ndarray:
        np.copyto(out, np.asarray(new), "unsafe", True if mask is None else np.asarray(mask))
    elif not out._writeable:
        raise ValueError("output array is read-only")
    else:
        new = as_array(new, out.dtype)
        out._value = (new if mask is None else op("where", mask, new, out))._value
    return out
