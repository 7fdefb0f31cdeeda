"""Functions that give a view of an array's memory, or a copy where NumPy's do."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib import stride_tricks
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op
from ndwire.numpy._dispatch import implements
from ndwire.numpy._layout import (
    dense_strides,
    is_contiguous,
    reshaped_strides,
    result_order,
    to_shape,
)
from ndwire.numpy._ragged import require_sized
from ndwire.numpy._registry import Unsupported
from ndwire.numpy._scalar import scalar
from ndwire.ops.families.strided import reach
from ndwire.ops.spec import Shape, invalid, padded
from ndwire.wire.tensors import is_supported


def _permuted(a: ndarray, axes: Any) -> ndarray:
    return a._view(tuple([a._shape[i] for i in axes]), tuple([a._strides[i] for i in axes]))


def _like(original: Any, view: ndarray) -> Any:
    """Keeps a scalar a scalar, as NumPy's functions that call its methods do."""
    return (
        view[()]
        if not view._shape and (type(original) is scalar or isinstance(original, np.generic))
        else view
    )


def _is_fortran(order: Any, a: ndarray) -> bool:
    if order in ("A", "a"):
        return a.flags.fnc
    return order != "C" and not np.empty((2, 2), order=order).flags.c_contiguous


@implements(np.reshape, aliases=True)
def reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    x, sizes = as_array(a), to_shape(shape)
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        sizes = np.broadcast_to(False, x.shape).reshape(sizes).shape
    if order in ("K", "k"):
        raise invalid("the order cannot be K")
    if _is_fortran(order, x):
        return _like(a, transpose(reshape(transpose(x), sizes[::-1], copy=copy)))
    strides = None if copy else reshaped_strides(x._shape, x._strides, sizes)
    if strides is not None:
        return _like(a, x._view(sizes, strides))
    if copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return _like(a, op("reshape", x, shape=sizes))


@implements(np.ravel, aliases=True)
def ravel(a: Any, order: Any = "C") -> Any:
    x = as_array(a)
    if order in ("K", "k"):
        x = _permuted(x, result_order((x._shape, x._strides)))
    elif _is_fortran(order, x):
        x = transpose(x)
    return reshape(x, x.size, copy=not is_contiguous(x._shape, x._strides) or None)


@implements(np.transpose, aliases=True)
def transpose(a: Any, axes: Any = None) -> Any:
    x = as_array(a)
    if axes is None:
        return _like(a, x._view(x._shape[::-1], x._strides[::-1]))
    if len(axes := to_shape(axes)) != x.ndim:
        raise ValueError("axes don't match array")
    return _like(a, _permuted(x, normalize_axis_tuple(axes, x.ndim)))


@implements(np.matrix_transpose, aliases=True)
def matrix_transpose(x: Any, /) -> Any:
    if (x := as_array(x)).ndim < 2:
        raise invalid("x needs two axes")
    return swapaxes(x, -1, -2)


@implements(np.swapaxes, aliases=True)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    axes = list(range((a := as_array(a)).ndim))
    first = normalize_axis_index(axis1, a.ndim, "axis1")
    second = normalize_axis_index(axis2, a.ndim, "axis2")
    axes[first], axes[second] = second, first
    return _permuted(a, axes)


@implements(np.moveaxis, aliases=True)
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    a = as_array(a)
    moved = normalize_axis_tuple(source, a.ndim, "source")
    places = normalize_axis_tuple(destination, a.ndim, "destination")
    if len(moved) != len(places):
        raise invalid("source and destination differ in length")
    placed, rest = (
        dict(zip(places, moved, strict=True)),
        (i for i in range(a.ndim) if i not in moved),
    )
    return _permuted(a, [placed[i] if i in placed else next(rest) for i in range(a.ndim)])


@implements(np.rollaxis, aliases=True)
def rollaxis(a: Any, axis: int, start: int = 0) -> Any:
    a = as_array(a)
    axis = normalize_axis_index(axis, a.ndim)
    if not -a.ndim <= start <= a.ndim:
        raise invalid("start is out of range")
    start += a.ndim * (start < 0)
    return moveaxis(a, axis, start - (axis < start))


@implements(np.flip, aliases=True)
def flip(m: Any, axis: Any = None) -> Any:
    m = as_array(m)
    if axis is None:
        return m[(slice(None, None, -1),) * len(m._shape)]
    axes = normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if i in axes else 1) for i in range(m.ndim))]


@implements(np.flipud, aliases=True)
def flipud(m: Any) -> Any:
    if (m := as_array(m)).ndim < 1:
        raise invalid("m needs an axis")
    return m[::-1]


@implements(np.fliplr, aliases=True)
def fliplr(m: Any) -> Any:
    if (m := as_array(m)).ndim < 2:
        raise invalid("m needs two axes")
    return m[:, ::-1]


@implements(np.squeeze, aliases=True)
def squeeze(a: Any, axis: Any = None) -> Any:
    x = as_array(a)
    if axis is None or (not x.ndim and axis in (0, -1)):
        require_sized(x)
        dropped = tuple(i for i, size in enumerate(x.shape) if size == 1)
    else:
        dropped = normalize_axis_tuple(axis, x.ndim)
    if any(x.shape[i] != 1 for i in dropped):
        raise invalid("an axis is not of size 1")
    return (
        _like(a, _permuted(x, [i for i in range(x.ndim) if i not in dropped]))
        if dropped or x is not a
        else x
    )


@implements(np.expand_dims, aliases=True)
def expand_dims(a: Any, axis: Any) -> Any:
    a, axes = as_array(a), to_shape(axis)
    added = normalize_axis_tuple(axes, ndim := a.ndim + len(axes))
    return a[(*[None if i in added else slice(None) for i in range(ndim)], ...)]


def _at_least(reference: Any, *keys: Any) -> Any:
    """Implements a function that adds axes, from the key for an array of each smaller rank."""

    @implements(reference, aliases=True)
    def function(*arys: Any) -> Any:
        views = [x[keys[x.ndim]] if x.ndim < len(keys) else x for x in map(as_array, arys)]
        return views[0] if len(views) == 1 else tuple(views)

    return function


atleast_1d = _at_least(np.atleast_1d, None)
atleast_2d = _at_least(np.atleast_2d, (None, None), None)
atleast_3d = _at_least(np.atleast_3d, (None, None, None), (None, ..., None), (..., None))


def _stretched(a: ndarray, shape: Shape, writeable: bool) -> ndarray:
    sizes, steps = padded(a._shape, len(shape)), (0,) * (len(shape) - a.ndim) + a._strides
    fits = a.ndim <= len(shape) and all(
        n in (1, want) for n, want in zip(sizes, shape, strict=True)
    )
    if not fits or min(shape, default=0) < 0:
        raise invalid(f"{a.shape} does not broadcast to {shape}")
    strides = tuple(0 if size == 1 else step for size, step in zip(sizes, steps, strict=True))
    return a._view(shape, strides, writeable=writeable)


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    return _stretched(as_array(array), to_shape(shape), writeable=False)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    arrays = list(map(as_array, args))
    require_sized(*arrays)
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    return tuple(x if x.shape == shape else _stretched(x, shape, writeable=True) for x in arrays)


@implements(np.diagonal, aliases=True)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    if (a := as_array(a)).ndim < 2:
        raise invalid("a needs two axes")
    offset = operator.index(offset)
    a = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    shape, strides = (*a._shape[:-2], min(a._shape[-2:])), (*a._strides[:-2], sum(a._strides[-2:]))
    return a._view(shape, strides, writeable=False)


@implements(np.real, aliases=True, folds=True)
def real(val: Any) -> Any:
    return (val if type(val) is scalar else as_array(val)).real


@implements(np.imag, aliases=True, folds=True)
def imag(val: Any) -> Any:
    return (val if type(val) is scalar else as_array(val)).imag


@implements(stride_tricks.as_strided, aliases=True)
def as_strided(
    x: Any,
    shape: Any = None,
    strides: Any = None,
    subok: bool = False,
    writeable: bool = True,
    *,
    check_bounds: Any = None,
) -> Any:
    x = as_array(x)
    shape = x.shape if shape is None else to_shape(shape)
    if strides is None and x.flags.c_contiguous:
        strides = [stride * x.itemsize for stride in dense_strides(shape)]
    steps = x.strides if strides is None else to_shape(strides)
    if len(steps) != len(shape):
        raise ValueError("mismatch in length of strides and shape")
    if any(step % x.itemsize for step in steps):
        raise Unsupported("a stride is no whole number of elements")
    view = x._view(shape, tuple(step // x.itemsize for step in steps), writeable=writeable)
    # There is nothing to see outside the memory, so this does not depend on `check_bounds`.
    low, high = reach(view._shape, view._strides)
    size = x._cell._value.spec.nbytes // x.itemsize
    if view.size and type(x._offset) is int and not -low <= x._offset < size - high:
        raise ValueError("these strides reach outside the array's memory")
    return view


@implements(stride_tricks.sliding_window_view, aliases=True)
def sliding_window_view(
    x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False, writeable: bool = False
) -> Any:
    x, window = as_array(x), to_shape(window_shape)
    shape = stride_tricks.sliding_window_view(np.broadcast_to(False, x.shape), window, axis).shape
    axes = (
        range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    )
    return x._view(shape, (*x._strides, *(x._strides[i] for i in axes)), writeable=writeable)


@implements(np.ndarray.view, converts=True)
def _view(a: ndarray, dtype: Any = None, type: Any = None) -> Any:
    if dtype is ndarray or dtype is np.ndarray:
        dtype = None
    view = a._view(a._shape, a._strides)
    if type not in (None, ndarray, np.ndarray) or hasattr(dtype, "__array_finalize__"):
        raise Unsupported("a subclass's view is of a local copy")
    if dtype is None or (dtype := np.dtype(dtype)) == a.dtype:
        return view
    if not (dtype.isnative and is_supported(dtype)):
        raise Unsupported(f"a view as {dtype} is of a local copy")
    old, new = a.itemsize, dtype.itemsize
    shape, strides = list(a._shape), [stride * old for stride in a._strides]
    if old != new:
        if not shape or (shape[-1] > 1 and a.size and strides[-1] != old) or shape[-1] * old % new:
            raise ValueError(f"the last axis must be contiguous, and a whole number of {dtype}")
        shape[-1], strides[-1] = shape[-1] * old // new, new
    # An axis of one element never takes its step.
    strides = [
        step if size > 1 else step - step % new for size, step in zip(shape, strides, strict=True)
    ]
    # Any offset suits a dtype that divides the old one, so a traced offset need not be read.
    start = a._offset * old if old % new else 0
    if any(each % new for each in (*strides, start, a._cell._value.spec.nbytes)):
        raise Unsupported(f"the view is not aligned for {dtype}")
    view._shape, view._strides = tuple(shape), tuple(stride // new for stride in strides)
    view._offset, view._dtype = a._offset * old // new, dtype
    return view


@implements(np.ndarray.byteswap, converts=True)
def _byteswap(a: ndarray, inplace: bool = False) -> Any:
    width = a.itemsize // (2 if a.dtype.kind == "c" else 1)
    swapped = a.flatten().view(np.uint8).reshape(-1, width)[:, ::-1].flatten().view(a.dtype)
    if inplace:
        a[...] = swapped.reshape(a.shape)
    return a if inplace else swapped.reshape(a.shape)


@implements(np.ndarray.resize, converts=True)
def _resize(a: ndarray, *new_shape: Any, refcheck: bool = True) -> None:
    shape = to_shape(new_shape[0] if len(new_shape) == 1 else new_shape or a.shape)
    if not a.flags.forc:
        raise ValueError("resize only works on single-segment arrays")
    order, size = "F" if a.flags.fnc else "C", math.prod(shape)
    flat = ravel(a, order)
    if size != a.size:
        if a.base is not None:
            raise ValueError("cannot resize this array: it does not own its data")
        padding = op("zeros", shape=[max(size - a.size, 0)], dtype=a.dtype)
        flat = op("concat", flat[:size], padding)
    new = reshape(flat, shape, order)
    a._cell, a._offset, a._shape, a._strides = new._cell, new._offset, new._shape, new._strides
