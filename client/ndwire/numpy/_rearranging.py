"""Functions that repeat, shift, add or remove elements."""

import math
from typing import Any

import numpy as np

from ndwire.numpy._convert import as_array, known, op
from ndwire.numpy._dispatch import implements
from ndwire.numpy._layout import to_shape
from ndwire.numpy._positions import as_indices
from ndwire.numpy._selection import along
from ndwire.ops.spec import invalid, resized


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    (a, axis), counts = along(a, axis), as_indices(repeats)
    size = a.shape[axis]
    if counts.ndim > 1 or counts.size not in (1, size):
        raise invalid("give one count, or one for each element")
    if counts.size == 1:
        least = int(counts.item())
        total = least * size
    elif (local := known(counts)) is not None or not size:
        least, total = (int(local.min()), int(local.sum())) if size else (0, 0)
    else:
        least, total = op("stack", op("min", counts), op("sum", counts)).tolist()
    if least < 0:
        raise ValueError("repeats may not contain negative values.")
    if counts.size == 1 or not size:
        spread = op("expand_dims", a, axis=[axis + 1])
        spread = op("broadcast_to", spread, shape=resized(a.shape, axis, size, least))
        return op("reshape", spread, shape=resized(a.shape, axis, total))
    # A position's source is the number of runs that end at or before it.
    ends = op("bincount", op("cumulative_sum", as_array(counts)), size=total + 1)
    return op("take", a, op("cumulative_sum", ends[:total]), axis=axis)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    return op("tile", as_array(A), repetitions=to_shape(reps))


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    flat, shape = as_array(a).reshape(-1), to_shape(new_shape)
    if min(shape, default=0) < 0:
        raise invalid("a size is negative")
    if not flat.size:
        return op("zeros", shape=shape, dtype=flat.dtype)
    size = math.prod(shape)
    return op("reshape", tile(flat, -(-size // flat.size))[:size], shape=shape)
