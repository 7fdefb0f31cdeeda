"""Windows: parts of a row-major value, each given by an offset, a shape and strides in elements.

The offset is an operand and not an attribute, so one graph serves every turn of a loop over rows.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from ndwire._arrays.recording import prepare, record
from ndwire._arrays.values import Input, Scalar, Value
from ndwire._cache import SizedCache
from ndwire.graph.builder import Call
from ndwire.ops import find_primitive
from ndwire.ops.spec import Shape

_AS_STRIDED, _STRIDED_PUT = find_primitive("as_strided"), find_primitive("strided_put")

# This is quicker to look in than the cache that `prepare` has.
_CALLS: SizedCache[Hashable, Call] = SizedCache(1 << 14)


def read_window(x: Value, offset: Value | int, shape: Shape, strides: Shape, label: str) -> Value:
    """Records the reading of a window on x."""
    key = x.like.form, shape, strides, type(offset) is Value and offset.like.form
    if not (call := _CALLS.get(key)):
        call = prepare(_AS_STRIDED, (x, offset), {"shape": shape, "strides": strides})
        _CALLS.put(key, call, 1)
    return record(x.session, call, (x, offset), label)[0]


def write_window(
    x: Value, offset: Value | int, shape: Shape, strides: Shape, new: Input, label: str
) -> Value:
    """Records the making of a value that is x with a window replaced."""
    form = new.like.form if type(new) is Value or type(new) is Scalar else type(new)
    key = x.like.form, shape, strides, type(offset) is Value and offset.like.form, form
    if not (call := _CALLS.get(key)):
        call = prepare(_STRIDED_PUT, (x, new, offset), {"shape": shape, "strides": strides})
        _CALLS.put(key, call, 1)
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
