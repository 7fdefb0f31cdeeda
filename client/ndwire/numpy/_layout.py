"""Stride arithmetic: where a view's elements lie in its memory, by NumPy's rules.

Offsets and strides count elements, not bytes. An order lists axes from the outermost in memory to
the innermost.
"""

import operator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ndwire._arrays.windows import basic_index as basic_index
from ndwire._arrays.windows import dense_strides as dense_strides
from ndwire.ops.spec import Shape

_BYTE = np.zeros(1, np.uint8)


@lru_cache(4096)
def is_contiguous(shape: Shape, strides: Shape, order: Shape | None = None) -> bool:
    """Says whether a view has no gaps, and its axes lie in that order, or row-major."""
    pairs = zip(shape, strides, dense_strides(shape, order), strict=True)
    return 0 in shape or all(size == 1 or stride == dense for size, stride, dense in pairs)


def column_major(ndim: int) -> Shape:
    return tuple(range(ndim - 1, -1, -1))


@lru_cache(4096)
def memory_order(shape: Shape, strides: Shape) -> Shape:
    """Gives the order that a view's axes lie in, which NumPy's "K" keeps in a copy."""
    if is_contiguous(shape, strides):
        return tuple(range(len(shape)))
    if is_contiguous(shape, strides, column_major(len(shape))):
        return column_major(len(shape))
    return tuple(sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])))


def chosen_order(letter: str | None, shape: Shape, strides: Shape) -> Shape:
    """Interprets an `order` argument, for a copy of a view."""
    rows, columns = tuple(range(len(shape))), column_major(len(shape))
    if letter is None or letter in ("K", "k"):
        return memory_order(shape, strides)
    if letter in ("A", "a"):
        is_fortran = is_contiguous(shape, strides, columns) and not is_contiguous(shape, strides)
        return columns if is_fortran else rows
    # NumPy checks the letter.
    return rows if np.empty((2, 2), order=letter).flags.c_contiguous else columns  # type: ignore[call-overload]


@lru_cache(4096)
def result_order(*views: tuple[Shape, Shape]) -> Shape:
    """Gives the order in which NumPy lays out an elementwise result of these shapes and strides."""
    # These stand-ins point outside their memory, so they must be neither read nor printed.
    strides = (
        np.nditer(
            [
                *(as_strided(_BYTE, [min(n, 2) for n in shape], steps) for shape, steps in views),
                None,
            ],
            flags=["zerosize_ok"],
        )
        .operands[-1]
        .strides
    )
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


@lru_cache(4096)
def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Gives a view's strides in another row-major shape, or None if that needs a copy."""
    if is_contiguous(shape, strides):
        return dense_strides(new_shape)
    try:
        return as_strided(_BYTE, shape, strides).reshape(new_shape, copy=False).strides
    except ValueError:
        return None


def to_shape(shape: Any) -> Shape:
    """Converts a shape argument, which is an integer or a sequence of them, to a tuple."""
    if isinstance(shape, tuple | list) or np.ndim(shape):
        return tuple(map(operator.index, shape))
    return (operator.index(shape),)
