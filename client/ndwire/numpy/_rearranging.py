"""Functions that repeat, shift, add or remove elements."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, holds_remote, is_tracing, known, op, with_order
from ndwire.numpy._creation import arange, array, ones
from ndwire.numpy._dispatch import implements, to_local
from ndwire.numpy._indexing import bounds
from ndwire.numpy._layout import chosen_order, to_shape
from ndwire.numpy._positions import as_indices, flatnonzero, true_positions
from ndwire.numpy._ragged import require_sized
from ndwire.numpy._selection import along, cycled
from ndwire.numpy._views import flip, moveaxis, swapaxes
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
    return op("reshape", cycled(flat, math.prod(shape)), shape=shape)


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if axis is None:
        return op("reshape", roll(a.reshape(-1), shift, 0), shape=a.shape)
    axes = normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    if np.ndim(shift) > 1:
        raise invalid("shift must be a number or a vector")
    totals = [0] * a.ndim
    for distance, each in np.broadcast(to_local(shift), axes):
        totals[each] = (totals[each] + int(distance)) % (a.shape[each] or 1)
    rolled = op("roll", a, shift=totals, axis=list(range(a.ndim))) if a.ndim else a
    return with_order(rolled, chosen_order("K", a._shape, a._strides))


@implements(np.rot90, aliases=True)
def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    m, axes = as_array(m), to_shape(axes)
    if len(axes) != 2 or not all(-m.ndim <= axis < m.ndim for axis in axes):
        raise invalid("axes must be two of the array's")
    first, second = normalize_axis_tuple(axes, m.ndim)
    turns = int(k % 4)
    flipped = flip(m, [(), second, (first, second), first][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


def _cut(a: ndarray, axis: int, key: Any) -> Any:
    return a[(*[slice(None)] * axis, key)]


def _spliced(a: ndarray, axis: int, start: int, stop: int, *new: ndarray) -> ndarray:
    """Replaces a range of an axis with other elements, or with none."""
    parts = _cut(a, axis, slice(start)), *new, _cut(a, axis, slice(stop, None))
    return with_order(op("concat", *parts, axis=axis), chosen_order("A", a._shape, a._strides))


def _with_axis(a: Any, axis: Any) -> tuple[ndarray, int]:
    a = as_array(a)
    return (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


def _places(obj: Any, size: int) -> Any:
    """Converts the indices or the mask that `insert` or `delete` takes to an array."""
    if isinstance(obj, slice):
        return arange(*obj.indices(size))
    found = as_array(obj) if holds_remote(obj) else np.asarray(obj)
    if not found.size and isinstance(obj, list | tuple | range):
        return found.astype(np.intp)
    if found.dtype.kind not in "biu" or (found.dtype == bool and found.ndim != 1):
        raise invalid("obj must be integers or a flat mask")
    return found


def _counted_from_start(index: int, size: int, last: int, axis: int) -> int:
    if not -size <= index <= last:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
    return index + size * (index < 0)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    arr, axis = _with_axis(arr, axis)
    require_sized(arr)
    size = arr.shape[axis]
    if isinstance(obj, slice) and (span := range(size)[obj]).step == 1:
        return _spliced(arr, axis, span.start, span.start + len(span))
    places = _places(obj, size)
    local = known(places)
    if places.dtype == bool:
        if places.size != size:
            raise invalid("the mask and the axis differ in size")
        return _cut(arr, axis, flatnonzero(~places))
    if local is not None and places.size == 1:
        index = _counted_from_start(local.item(), size, size - 1, axis)
        return _spliced(arr, axis, index, index + 1)
    is_kept = ones(size, bool)
    is_kept[places] = False
    if isinstance(obj, slice):
        kept = _cut(arr, axis, true_positions(is_kept, size - places.size))
        return with_order(kept, chosen_order("A", arr._shape, arr._strides))
    if local is None:
        return _cut(arr, axis, flatnonzero(is_kept))
    count = np.unique(local.astype(np.intp) % (size or 1)).size
    return _cut(arr, axis, true_positions(is_kept, size - count))


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = _with_axis(arr, axis)
    require_sized(arr)
    size = arr.shape[axis]
    places = _places(obj, size)
    places = flatnonzero(places) if places.dtype == bool else places
    if places.ndim > 1:
        raise invalid("obj has too many axes")
    if places.size == 1:
        index = _counted_from_start(places.item(), size, size, axis)
        values = array(values, arr.dtype, copy=None, ndmin=arr.ndim)
        values = values if places.ndim else moveaxis(values, 0, axis)
        new = op("empty", shape=resized(arr.shape, axis, values.shape[axis]), dtype=arr.dtype)
        new[...] = values
        return _spliced(arr, axis, index, index, new)
    if places.size and not (is_tracing() and known(places) is None):
        for index in bounds(places, size):
            _counted_from_start(index, size, size, axis)
    places = as_array(places, np.intp)
    places = op("where", places < 0, places + size, places)
    # Each new element moves on by the number of new ones that come before it.
    places = places + op("argsort", op("argsort", places))
    total = size + places.size
    is_old = op("index_put", ones(total, bool), places, False)
    new = op("empty", shape=resized(arr.shape, axis, places.size), dtype=arr.dtype)
    new[...] = values
    whole = op("empty", shape=resized(arr.shape, axis, total), dtype=arr.dtype)
    whole = op("index_put", whole, true_positions(is_old, size), arr, axis=axis)
    whole = op("index_put", whole, places, new, axis=axis)
    return with_order(whole, chosen_order("A", arr._shape, arr._strides))


@implements(np.trim_zeros, aliases=True)
def trim_zeros(filt: Any, trim: Any = "fb", axis: Any = None) -> Any:
    if not holds_remote(filt):
        return np.trim_zeros(filt, trim, axis)
    if (trim := trim.lower()) not in ("fb", "bf", "f", "b"):
        raise invalid("trim must name the front, the back or both")
    a = as_array(filt)
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim, "axis")
    if not axes:
        return filt
    key = [slice(0 if each in axes else None) for each in range(a.ndim)]
    if a.size:
        used = [op("any", a, axis=[i for i in range(a.ndim) if i != each]) for each in axes]
        margins = [op("argmax", side) for each in used for side in (each, each[::-1])]
        has_any, *counts = as_array([op("any", used[0]), *margins]).tolist()
        for each, front, back in (
            zip(axes, counts[::2], counts[1::2], strict=True) if has_any else ()
        ):
            key[each] = slice(front * ("f" in trim), a.shape[each] - back * ("b" in trim))
    return filt[key[0] if a.ndim == 1 else tuple(key)]
