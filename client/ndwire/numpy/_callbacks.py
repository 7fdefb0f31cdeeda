"""Functions that apply one of the program's own functions to parts of an array."""

from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import holds_remote
from ndwire.numpy._creation import array, asanyarray, asarray, zeros_like
from ndwire.numpy._dispatch import falling_back, implements, to_local, to_remote
from ndwire.numpy._registry import SERVER
from ndwire.numpy._views import expand_dims, moveaxis


@implements(np.apply_along_axis, calls_back=True)
def apply_along_axis(func1d: Any, axis: int, arr: Any, *args: Any, **kwargs: Any) -> Any:
    if type(arr := asanyarray(arr)) is not ndarray:
        return np.apply_along_axis(func1d, axis, arr, *args, **kwargs)
    axis = normalize_axis_index(axis, arr.ndim)
    vectors = moveaxis(arr, axis, -1)
    if 0 in (outer := vectors.shape[:-1]):
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    found = []
    for index in np.ndindex(outer):
        each = func1d(vectors[(*index, ...)], *args, **kwargs)
        # The function may return the same array each time.
        found.append(each.copy() if isinstance(each, ndarray) else each)
    first = asarray(found[0])
    whole = array(found, first.dtype).reshape((*outer, *first.shape))
    return moveaxis(whole, range(len(outer), whole.ndim), range(axis, axis + first.ndim))


@implements(np.apply_over_axes, calls_back=True)
def apply_over_axes(func: Any, a: Any, axes: Any) -> Any:
    a = asarray(a)
    for axis in map(int, axes if np.ndim(axes) else [axes]):
        axis += a.ndim * (axis < 0)
        reduced = func(a, axis)
        if a.ndim - reduced.ndim not in (0, 1):
            raise ValueError("function is not returning an array of the correct shape")
        a = reduced if reduced.ndim == a.ndim else expand_dims(reduced, axis)
    return a


@implements(np.piecewise, calls_back=True)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    if type(x := asanyarray(x)) is not ndarray:
        return np.piecewise(x, to_local(condlist), funclist, *args, **kw)
    is_single = np.isscalar(condlist) or (x.ndim and not isinstance(condlist[0], list | ndarray))
    masks = [asarray(each, bool) for each in ([condlist] if is_single else condlist)]
    if len(funclist) == len(masks) + 1:
        masks.append(~array(masks).any(axis=0))
    elif len(funclist) != (count := len(masks)):
        raise ValueError(
            f"with {count} condition(s), either {count} or {count + 1} functions are expected"
        )
    pieced = zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            pieced[mask] = piece
            continue
        # Indices are counted once, and a mask at each use.
        key = mask.nonzero() if mask.ndim and mask.shape == x.shape else mask
        if (chosen := x[key]).size:
            pieced[key] = piece(chosen, *args, **kw)
    return pieced


class vectorize(np.vectorize):
    """Maps a Python function over elements. That has to run here, so its arrays are downloaded."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not callable(self.pyfunc):
            # As a decorator with options, it is first called with the function.
            return super().__call__(*args, **kwargs)
        has_arrays = any(holds_remote(x) and np.ndim(x) for x in (*args, *kwargs.values()))
        why = "it calls a Python function on each element"
        with falling_back("numpy.vectorize", why, args, kwargs) if has_arrays else nullcontext():
            return to_remote(super().__call__(*to_local(args), **to_local(kwargs)))


SERVER[np.vectorize] = vectorize
