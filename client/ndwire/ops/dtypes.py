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
    """NumPy's kind letter, but "f" for bfloat16, which NumPy files under "V"."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_inexact(dtype: Dtype) -> bool:
    return dtype.kind in "fcV"


def is_half(dtype: Dtype) -> bool:
    return dtype.itemsize == 2 and dtype.kind in "fV"


def working_dtype(dtype: Dtype) -> Dtype:
    """The dtype in which values of this one are multiplied, summed and factored."""
    return FLOAT32 if is_half(dtype) else dtype


def real_dtype(dtype: Dtype) -> Dtype:
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def complex_dtype(dtype: Dtype) -> Dtype:
    return np.result_type(working_dtype(inexact_dtype(dtype)), np.complex64)


def inexact_dtype(dtype: Dtype) -> Dtype:
    """The dtype itself, or float64 for integers and bool."""
    return dtype if is_inexact(dtype) else FLOAT64


def double_dtype(dtype: Dtype) -> Dtype:
    return COMPLEX128 if dtype.kind == "c" else FLOAT64


def float_limits(dtype: Dtype) -> "np.finfo[Any]":
    """Like `np.finfo`, which does not know bfloat16."""
    limits: Callable[[Dtype], np.finfo[Any]] = ml_dtypes.finfo
    return limits(dtype)


def outranks(dtype: Dtype, other: Dtype) -> bool:
    """Whether it is of a higher kind, in the order bool, integer, float, complex."""
    return _RANKS[kind(dtype)] > _RANKS[kind(other)]


@lru_cache(1024)
def promote(*operands: tuple[Dtype, bool]) -> Dtype:
    """NumPy 2's result type, extended to bfloat16. Each operand also says if it is weak."""
    strong = [dtype for dtype, is_weak in operands if not is_weak]
    weak = [dtype for dtype, is_weak in operands if is_weak]
    if not strong:
        return np.result_type(*weak)
    stand_ins = [FLOAT16 if dtype == BFLOAT16 else dtype for dtype in strong]
    result = np.result_type(*stand_ins, *(dtype.type(0).item() for dtype in weak))
    if result == FLOAT16 and BFLOAT16 in strong:
        return FLOAT32 if FLOAT16 in strong else BFLOAT16
    return result
