"""The dtypes that tensors may have, and how they combine."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Dtype: TypeAlias = np.dtype[Any]

BOOL: Dtype = np.dtype("bool")
BFLOAT16: Dtype = np.dtype(ml_dtypes.bfloat16)
FLOAT16: Dtype = np.dtype("float16")
FLOAT32: Dtype = np.dtype("float32")
FLOAT64: Dtype = np.dtype("float64")
COMPLEX128: Dtype = np.dtype("complex128")
INT64: Dtype = np.dtype("int64")
UINT64: Dtype = np.dtype("uint64")

DTYPES: dict[str, Dtype] = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
}
_RANKS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}


def kind(dtype: Dtype) -> str:
    """Classifies a dtype by NumPy's kind letter, but with "f" and not "V" for bfloat16."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_inexact(dtype: Dtype) -> bool:
    """Says whether a dtype is a float or a complex one."""
    return dtype.kind in "fcV"


def is_half(dtype: Dtype) -> bool:
    """Says whether a dtype is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind in "fV"


def working_dtype(dtype: Dtype) -> Dtype:
    """Widens half precision to float32, in which it is multiplied, summed and factored."""
    return FLOAT32 if is_half(dtype) else dtype


def real_dtype(dtype: Dtype) -> Dtype:
    """Maps a complex dtype to that of its parts, and leaves any other as it is."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def complex_dtype(dtype: Dtype) -> Dtype:
    """Picks the complex dtype for values of this one. Integers and bool get complex128."""
    return np.result_type(working_dtype(inexact_dtype(dtype)), np.complex64)


def inexact_dtype(dtype: Dtype) -> Dtype:
    """Maps integers and bool to float64, and leaves any other dtype as it is."""
    return dtype if is_inexact(dtype) else FLOAT64


def double_dtype(dtype: Dtype) -> Dtype:
    """Picks complex128 for a complex dtype, and float64 for any other."""
    return COMPLEX128 if dtype.kind == "c" else FLOAT64


def float_limits(dtype: Dtype) -> "np.finfo[Any]":
    """Looks up a float's range and precision, as `np.finfo` does, but for bfloat16 too."""
    limits: Callable[[Dtype], np.finfo[Any]] = ml_dtypes.finfo
    return limits(dtype)


def outranks(dtype: Dtype, other: Dtype) -> bool:
    """Says whether a dtype is of a higher kind, in the order bool, integer, float, complex."""
    return _RANKS[kind(dtype)] > _RANKS[kind(other)]


@lru_cache(1024)
def promote(*operands: tuple[Dtype, bool]) -> Dtype:
    """Finds the dtype that operands combine to, by NumPy 2's rules extended to bfloat16.

    Each operand is a dtype, and whether it is that of a weak Python scalar.
    """
    strong = [dtype for dtype, is_weak in operands if not is_weak]
    weak = [dtype for dtype, is_weak in operands if is_weak]
    if not strong:
        return np.result_type(*weak)
    stand_ins = [FLOAT16 if dtype == BFLOAT16 else dtype for dtype in strong]
    result = np.result_type(*stand_ins, *(dtype.type(0).item() for dtype in weak))
    if result == FLOAT16 and BFLOAT16 in strong:
        return FLOAT32 if FLOAT16 in strong else BFLOAT16
    return result
