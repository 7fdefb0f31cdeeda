"""Functions that read or replace the elements that indices or conditions select."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ndwire.numpy._array import ndarray
from ndwire.numpy._cell import WRITING
from ndwire.numpy._convert import as_array, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._positions import as_indices, bounded, fitted, flatnonzero, is_within, mode_name
from ndwire.numpy._views import broadcast_to
from ndwire.ops.spec import broadcast_all, invalid

# With more choices than this, one gather from all of them is faster than a pass for each.
_MAX_CHAINED = 4


def along(a: Any, axis: Any) -> tuple[ndarray, int]:
    """Interprets an `axis` argument for which None, or a 0-d array, means the flat array."""
    a = as_array(a)
    if axis is None or not a.ndim:
        return a.reshape(-1), normalize_axis_index(axis or 0, 1)
    return a, normalize_axis_index(axis, a.ndim)


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
    a, axis = along(a, axis)
    return result(
        op("take", a, fitted(indices, a.shape[axis], mode, axis), axis=axis), out, "unsafe"
    )


def _key_along(arr: ndarray, indices: Any, axis: int) -> tuple[Any, ...]:
    """Makes the key that has `indices` on one axis, and every index of each other axis."""
    axis = normalize_axis_index(axis, arr.ndim)
    if not hasattr(indices, "dtype") or indices.dtype.kind not in "iu" or indices.ndim != arr.ndim:
        raise invalid("indices must be integers, with as many axes as the array")
    return tuple(
        indices
        if each == axis
        else bounded(op("arange", stop=size), size)[(..., *[None] * (arr.ndim - each - 1))]
        for each, size in enumerate(arr.shape)
    )


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    arr, axis = (as_array(arr).reshape(-1), 0) if axis is None else (as_array(arr), axis)
    return arr[_key_along(arr, indices, axis)]


def _target(a: Any) -> ndarray:
    """Checks the argument that a function changes in place."""
    if type(a) is not ndarray:
        raise invalid("only an array can be changed in place")
    if not a._writeable:
        raise ValueError("assignment destination is read-only")
    return a


@implements(np.put_along_axis, aliases=True)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if axis is not None:
        arr[_key_along(_target(arr), indices, axis)] = values
        return
    with WRITING:
        flat = _target(arr).flatten()
        put_along_axis(flat, indices, values, 0)
        arr[...] = flat.reshape(arr.shape)


def cycled(values: ndarray, size: int) -> ndarray:
    """Repeats or cuts short the flat elements of an array, which has some, to that size."""
    flat: ndarray = values.reshape(-1)
    if flat.size < size:
        flat = op("tile", flat, repetitions=[-(-size // flat.size)])
    return flat if flat.size == size else op("slice", flat, start=[0], stop=[size])


def _put_flat(a: ndarray, indices: ndarray, values: ndarray) -> None:
    """Writes values, repeated as often as needed, at flat indices that are in range."""
    with WRITING:
        new = op("index_put", a.reshape(-1), indices.reshape(-1), cycled(values, indices.size))
        a[...] = new.reshape(a.shape)


@implements(np.put, aliases=True)
def put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    values = as_array(v, _target(a).dtype)
    if values.size:
        _put_flat(a, fitted(ind, a.size, mode), values)


def _mask_for(a: ndarray, mask: Any) -> Any:
    if (mask := as_array(mask, bool)).size != a.size:
        raise invalid("the mask and the array differ in size")
    return mask.reshape(a.shape)


def _safely(values: Any, dtype: Any) -> ndarray:
    """Converts values to a dtype. Those that are an array already must lose nothing by it."""
    is_array = type(values) is ndarray or isinstance(values, np.ndarray)
    if is_array and not np.can_cast(values.dtype, dtype):
        raise invalid("the cast is not safe")
    return as_array(values, dtype)


@implements(np.putmask, aliases=True)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    mask, values = _mask_for(_target(a), mask), _safely(values, a.dtype)
    if values.size:
        shape = () if values.size == 1 else a.shape
        copyto(a, cycled(values, a.size if shape else 1).reshape(shape), where=mask)


@implements(np.place, aliases=True)
def place(arr: Any, mask: Any, vals: Any) -> None:
    mask, values = _mask_for(_target(arr), mask), _safely(vals, arr.dtype)
    if values.size == 1:
        copyto(arr, values.reshape(()), where=mask)
    elif values.size:
        _put_flat(arr, flatnonzero(mask), values)
    elif op("any", mask):
        raise ValueError("Cannot insert from an empty array!")


@implements(np.copyto, aliases=True)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    dtype = _target(dst).dtype
    if type(src) in (int, float, complex):
        np.copyto(number := np.empty((), dtype), src, casting)
        src = number
    elif not np.can_cast((src := as_array(src)).dtype, dtype, casting):
        raise invalid("the cast is not allowed")
    if where is True:
        dst[...] = src
        return
    mask = broadcast_to(_safely(where, bool), dst.shape)
    with WRITING:
        new = dst.copy()
        new[...] = src
        dst[...] = op("where", mask, new, dst)


def _operands(choices: Any) -> list[ndarray]:
    """Converts choices to arrays of their common dtype, for which Python's numbers are weak."""
    given = [x if type(x) in (int, float, complex) else as_array(x) for x in choices]
    dtype = np.result_type(*[getattr(x, "dtype", x) for x in given])
    return [as_array(x if type(x) is ndarray else np.array(x).astype(dtype), dtype) for x in given]


@implements(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    indices, count = as_indices(a), len(choices)
    if not count:
        raise invalid("there are no choices")
    if mode_name(mode) != "raise":
        indices = fitted(indices, count, mode)
    elif not is_within(indices, count):
        raise ValueError("invalid entry in choice array")
    indices = as_array(indices)
    if type(choices) is ndarray or isinstance(choices, np.ndarray):
        table = as_array(choices)
    else:
        parts = _operands(choices)
        shape = broadcast_all([x.shape for x in parts], "the choices")
        if count <= _MAX_CHAINED:
            chosen = broadcast_to(parts[0], broadcast_all([shape, indices.shape], "a and choices"))
            for index, part in enumerate(parts[1:], 1):
                chosen = op("where", op("equal", indices, index), part, chosen)
            return result(chosen.copy(), out, "unsafe")
        table = as_array([broadcast_to(x, shape) for x in parts])
    ndim = max(indices.ndim, table.ndim - 1)
    table = table[(slice(None), *[None] * (ndim + 1 - table.ndim))]
    indices = indices[(*[None] * (ndim + 1 - indices.ndim), ...)]
    return result(op("take_along_axis", table, indices, axis=0)[0, ...].copy(), out, "unsafe")


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    masks = [as_array(x) for x in condlist]
    if not masks or len(masks) != len(choicelist) or any(x.dtype != bool for x in masks):
        raise invalid("each choice needs one boolean condition")
    *choices, chosen = _operands([*choicelist, default])
    for mask, choice in zip(masks[::-1], choices[::-1], strict=True):
        chosen = op("where", mask, choice, chosen)
    return chosen


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    if np.ndim(condition) != 1:
        raise invalid("the condition must be a vector")
    return take(a, flatnonzero(condition), axis, out)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return take(arr, flatnonzero(condition))
