"""Stride arithmetic: where a view's elements lie in its memory, by NumPy's rules.

Offsets and strides count elements, not bytes. An order lists axes from the outermost in memory to
the innermost.
"""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ndwire.ops.spec import Shape

_BYTE = np.zeros(1, np.uint8)


@lru_cache(4096)
def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """Gives the strides of an array without gaps, whose axes lie in that order, or row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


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


def basic_index(
    shape: Shape, strides: Shape, items: Sequence[Any]
) -> tuple[int, Shape, Shape] | None:
    """Applies integers, slices, None and `...` to a view. Returns None for any other key.

    The result is how far the first element moves, and the new shape and strides. A key that is out
    of range also gives None.
    """
    moved = axis = 0
    sizes: Shape = ()
    steps: Shape = ()
    has_ellipsis, ndim = False, len(shape)
    for item in items:
        kind = type(item)
        if kind is int:
            if axis >= ndim or not -shape[axis] <= item < shape[axis]:
                return None
            moved += item % shape[axis] * strides[axis]
            axis += 1
        elif kind is slice:
            if axis >= ndim:
                return None
            start, stop, step = item.indices(shape[axis])
            size = stop - start if step == 1 and start < stop else len(range(start, stop, step))
            moved += start * strides[axis] if size else 0
            sizes += (size,)
            steps += (strides[axis] * step if size > 1 else strides[axis],)
            axis += 1
        elif item is None:
            sizes += (1,)
            steps += (0,)
        elif item is ... and not has_ellipsis:
            has_ellipsis = True
            skipped = ndim - sum(each is not None and each is not ... for each in items)
            if skipped < 0:
                return None
            sizes += shape[axis : axis + skipped]
            steps += strides[axis : axis + skipped]
            axis += skipped
        else:
            return None
    return moved, sizes + shape[axis:], steps + strides[axis:]


def to_shape(shape: Any) -> Shape:
    """Converts a shape argument, which is an integer or a sequence of them, to a tuple."""
    if isinstance(shape, tuple | list) or np.ndim(shape):
        return tuple(map(operator.index, shape))
    return (operator.index(shape),)
