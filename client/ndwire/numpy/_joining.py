"""Functions that join arrays into one, and that split one into views."""

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ndwire._arrays import recording
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import apply, as_array, holds_remote, joined, numeric, result, with_order
from ndwire.numpy._dispatch import implements
from ndwire.numpy._layout import dense_strides, memory_order
from ndwire.numpy._views import atleast_1d, atleast_2d, atleast_3d, expand_dims, moveaxis
from ndwire.ops.spec import Shape, invalid

_FEW = 16
_RANKS = {np.atleast_1d: 1, np.atleast_2d: 2, np.atleast_3d: 3}


def _items(arrays: Any) -> Sequence[Any]:
    """Checks the argument that lists what to join."""
    if not hasattr(arrays, "__getitem__") or isinstance(arrays, dict):
        raise TypeError('arrays to join must be passed as a "sequence" type such as list or tuple.')
    return list(arrays)


def _joined_order(parts: Sequence[ndarray], axis: int) -> Shape | None:
    """Gives the memory order that NumPy chooses for a join, by having it join tiny models."""
    rows = tuple(range(parts[0].ndim))
    forms = {
        (tuple(min(n, 2) for n in x._shape), memory_order(x._shape, x._strides)) for x in parts
    }
    if all(order == rows for _, order in forms):
        return None
    models = [
        np.empty([shape[i] for i in order], bool).transpose(np.argsort(order))
        for shape, order in forms
    ]
    model = np.concatenate(models * 2, axis)
    return memory_order(model.shape, model.strides)


def _plainly_joined(arrays: Any, axis: Any) -> ndarray | None:
    """Joins a few row-major arrays of one dtype, which need none of NumPy's rules."""
    if type(arrays) not in (list, tuple) or not 1 < len(arrays) <= _FEW or type(axis) is not int:
        return None
    first = arrays[0]
    for x in arrays:
        if type(x) is not ndarray or x._dtype != first._dtype or not 0 <= axis < len(x._shape):
            return None
        if x._strides != dense_strides(x._shape):
            return None
    return ndarray._of(apply("concat", *[x._value for x in arrays], axis=axis))


@implements(np.concatenate)
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    is_plain = out is dtype is None and casting == "same_kind"
    if is_plain and (found := _plainly_joined(arrays, axis)) is not None:
        return found
    if type(arrays) is ndarray and arrays.ndim > 1 and len(arrays):
        axis = axis if axis is None else normalize_axis_index(axis, arrays.ndim - 1)
        arrays = [arrays if axis is None else _merged(arrays, axis)]
    if not (items := _items(arrays)) or (out is not None and dtype is not None):
        raise invalid("give some arrays, and at most one of out and dtype")
    if out is None and not holds_remote(items):
        return as_array(np.concatenate(items, axis, dtype=dtype, casting=casting))
    given = [x if type(x) in (int, float, complex) else as_array(x) for x in items]
    kinds = [x.dtype if type(x) is ndarray else x for x in given]
    dtype = np.result_type(*kinds) if dtype is None and out is None else dtype
    dtype = numeric(getattr(out, "dtype", dtype))
    if not all(np.can_cast(x, dtype, casting) for x in kinds if isinstance(x, np.dtype)):
        raise invalid("the cast is not allowed")
    parts = [as_array(x, dtype) for x in given]
    if axis is None:
        parts, axis = [x.reshape(-1) for x in parts], 0
    if not parts[0].ndim:
        raise invalid("0-d arrays have no axis to join along")
    axis = normalize_axis_index(axis, parts[0].ndim)
    return result(with_order(joined(parts, axis), _joined_order(parts, axis)), out)


def _merged(a: ndarray, axis: int) -> ndarray:
    """Joins the rows of one array along an axis of theirs."""
    shape = list(a.shape[1:])
    shape[axis] *= len(a)
    merged: ndarray = moveaxis(a, 0, axis).reshape(shape)
    return merged


@implements(np.stack)
def stack(
    arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    if type(arrays) is ndarray and arrays.ndim and len(arrays):
        parts = [moveaxis(arrays, 0, normalize_axis_index(axis, arrays.ndim))]
    elif out is None and not holds_remote(items := _items(arrays)):
        return as_array(np.stack(items, axis, dtype=dtype, casting=casting))
    else:
        parts = [as_array(x) for x in _items(arrays)]
        if len({x.shape for x in parts}) != 1:
            raise invalid("the arrays must be of one shape")
        parts = [expand_dims(x, operator.index(axis)) for x in parts]
    return concatenate(parts, axis, out, dtype=dtype, casting=casting)


def _padded_parts(arrays: Any, add_axes: Any, reference: Any) -> list[Any]:
    """Gives each array enough axes. A local one stays local, so all may travel in one upload."""
    return [
        x
        if type(x) is ndarray and len(x._shape) >= _RANKS[reference]
        else add_axes(x)
        if holds_remote(x)
        else reference(x)
        for x in _items(arrays)
    ]


# NumPy is dropping the alias.
@implements(np.vstack, getattr(np, "row_stack", np.vstack))
def vstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    if type(tup) is ndarray and tup.ndim > 1:
        parts = tup[:, None] if tup.ndim == 2 else tup
    else:
        parts = _padded_parts(tup, atleast_2d, np.atleast_2d)
    return concatenate(parts, 0, dtype=dtype, casting=casting)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    is_array = type(tup) is ndarray and tup.ndim > 1
    parts = tup if is_array else _padded_parts(tup, atleast_1d, np.atleast_1d)
    axis = int(len(parts) > 0 and parts[0].ndim > 1)
    return concatenate(parts, axis, dtype=dtype, casting=casting)


@implements(np.dstack)
def dstack(tup: Any) -> Any:
    return concatenate(_padded_parts(tup, atleast_3d, np.atleast_3d), 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Any:
    parts = _padded_parts(tup, atleast_1d, np.atleast_1d)
    return concatenate([x[:, None] if x.ndim == 1 else x for x in parts], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate([x if holds_remote(x) else np.asarray(x) for x in (arr, values)], axis)


def _leaves(nested: Any, depth: int = 0) -> list[tuple[int, Any]]:
    """Lists the arrays in nested lists, each with how deep it lies."""
    if type(nested) is tuple or (type(nested) is list and not nested):
        raise invalid("blocks are arranged by lists that are not empty")
    if type(nested) is not list:
        return [(depth, nested)]
    return [leaf for item in nested for leaf in _leaves(item, depth + 1)]


@implements(np.block)
def block(arrays: Any) -> Any:
    depths, leaves = zip(*_leaves(arrays), strict=True)
    if len(set(depths)) > 1:
        raise invalid("the lists differ in depth")
    if not holds_remote(leaves):
        return as_array(np.block(arrays))
    ndim = max(depths[0], *map(np.ndim, leaves))

    def join(nested: Any, axis: int) -> Any:
        if axis:
            return concatenate([join(item, axis + 1) for item in nested], axis)
        return as_array(nested)[(*[None] * (ndim - np.ndim(nested)), ...)]

    return join(arrays, -depths[0]) if depths[0] else as_array(arrays).copy()


@implements(np.unstack, aliases=True)
def unstack(x: Any, /, *, axis: int = 0) -> Any:
    if not (x := as_array(x)).ndim:
        raise invalid("x needs an axis")
    moved = moveaxis(x, axis, 0)
    if recording.ragged():
        recording.require_sized_axis(moved._value, 0)
    return tuple(moved[i] for i in range(len(moved)))


def _is_count(indices_or_sections: Any) -> bool:
    return not np.ndim(indices_or_sections)


@implements(np.array_split, aliases=True)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    size = (ary := as_array(ary)).shape[axis]
    if _is_count(indices_or_sections):
        if (count := int(indices_or_sections)) <= 0:
            raise ValueError("number sections must be larger than 0.")
        each, spare = divmod(size, count)
        edges = [0, *accumulate(each + (i < spare) for i in range(count))]
    else:
        edges = [0, *indices_or_sections, size]
    before = [slice(None)] * (axis % ary.ndim)
    return [ary[(*before, slice(start, stop))] for start, stop in pairwise(edges)]


@implements(np.split, aliases=True)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    ary = as_array(ary)
    if _is_count(indices_or_sections) and ary.shape[axis] % indices_or_sections:
        raise ValueError("array split does not result in an equal division")
    return array_split(ary, indices_or_sections, axis)


def _split_along(reference: Any, axis: int, least_ndim: int) -> None:
    @implements(reference, aliases=True)
    def function(ary: Any, indices_or_sections: Any) -> Any:
        if (ary := as_array(ary)).ndim < least_ndim:
            raise invalid("the array has too few axes")
        return split(ary, indices_or_sections, min(axis, ary.ndim - 1))


_split_along(np.vsplit, axis=0, least_ndim=2)
_split_along(np.hsplit, axis=1, least_ndim=1)
_split_along(np.dsplit, axis=2, least_ndim=3)
