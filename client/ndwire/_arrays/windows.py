"""Windows: parts of a row-major value, each given by an offset, a shape and strides in elements.

The offset is an operand and not an attribute, so one graph serves every turn of a loop over rows.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from ndwire._arrays.recording import record
from ndwire._arrays.values import NUMBER_FORMS, Input, Value, form_of
from ndwire.graph.builder import Call, check_call, no_sizes
from ndwire.ops import find_primitive
from ndwire.ops.spec import Shape, Spec

_AS_STRIDED, _STRIDED_PUT = find_primitive("as_strided"), find_primitive("strided_put")


@lru_cache(1 << 14)
def window_call(
    x: Spec, shape: Shape, strides: Shape, new: Spec | None = None, offset: Spec = NUMBER_FORMS[int]
) -> Call:
    """Gives the call that reads a window on x, or that writes `new` to it, for such forms."""
    op, inputs = (_STRIDED_PUT, (x, new, offset)) if new else (_AS_STRIDED, (x, offset))
    return check_call(op, inputs, {"shape": shape, "strides": strides}, no_sizes)


def read_window(x: Value, offset: Input, shape: Shape, strides: Shape, label: str) -> Value:
    """Records the reading of a window on x."""
    call = window_call(x.like, shape, strides, None, form_of(offset))
    return record(x.session, call, (x, offset), label)[0]


def write_window(
    x: Value, offset: Input, shape: Shape, strides: Shape, new: Input, label: str
) -> Value:
    """Records the making of a value that is x with a window replaced."""
    call = window_call(x.like, shape, strides, form_of(new), form_of(offset))
    return record(x.session, call, (x, new, offset), label)[0]


@lru_cache(4096)
def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """Gives the strides of an array without gaps, whose axes lie in that order, or row-major."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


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
        if kind is slice and axis < ndim:
            stride = strides[axis]
            start, stop, step = item.indices(shape[axis])
            size = stop - start if step == 1 and start < stop else len(range(start, stop, step))
            if size:
                moved += start * stride
            sizes += (size,)
            steps += (stride * step if size > 1 else stride,)
            axis += 1
        elif kind is int and axis < ndim and -shape[axis] <= item < shape[axis]:
            moved += item % shape[axis] * strides[axis]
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
    if axis == ndim:
        return moved, sizes, steps
    return moved, sizes + shape[axis:], steps + strides[axis:]
