"""Repeats a ufunc along axes by NumPy's rules, for the ufuncs' methods and `sum` and its kin."""

import math
import operator
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ndwire._arrays import recording
from ndwire._arrays.labels import caller
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import (
    as_array,
    holds_remote,
    numeric,
    op,
    order_like,
    result,
    with_order,
)
from ndwire.numpy._registry import SERVER, Unsupported
from ndwire.numpy._scalar import scalar
from ndwire.ops import CATALOGUE
from ndwire.ops.dtypes import BOOL, Dtype
from ndwire.ops.families.ufunc_methods import ASSOCIATIVE, EXTREMES
from ndwire.ops.spec import Shape, invalid

UNSET: Any = np._NoValue
"""NumPy's default for an argument that may not be given. Libraries pass it on."""

# The ops that reduce any number of axes at once, and the kinds of loop that each is for.
_REDUCTIONS: dict[np.ufunc, dict[str, str]] = {
    np.add: {"b": "any", **dict.fromkeys("iufc", "sum")},
    np.multiply: {"b": "all", **dict.fromkeys("iufc", "prod")},
    np.maximum: dict.fromkeys("biuf", "max"),
    np.minimum: dict.fromkeys("biuf", "min"),
    np.fmax: dict.fromkeys("biu", "max"),
    np.fmin: dict.fromkeys("biu", "min"),
    np.logical_and: {"b": "all"},
    np.logical_or: {"b": "any"},
}
_SCANS: dict[np.ufunc, str] = {np.add: "cumulative_sum", np.multiply: "cumulative_prod"}


def is_set(flag: Any) -> bool:
    """Reads a flag, such as `keepdims`, that is false unless it is given."""
    return flag is not UNSET and bool(flag)


def to_axes(a: ndarray, axis: Any) -> Shape:
    """Converts a reduction's `axis` argument to axes that count from the front."""
    if axis is None:
        return tuple(range(a.ndim))
    if isinstance(axis, tuple):
        return normalize_axis_tuple(axis, a.ndim)
    if not a.ndim and operator.index(axis) in (0, -1):
        return ()
    return (normalize_axis_index(operator.index(axis), a.ndim),)


def to_mask(where: Any, a: ndarray) -> ndarray | None:
    """Converts a `where` argument to a mask of the array's shape, or None if it selects all."""
    if where is True or where is UNSET:
        return None
    mask = as_array(where, None if hasattr(where, "dtype") else BOOL)
    if mask.dtype != BOOL:
        raise TypeError("where must be boolean")
    return as_array(np.broadcast_to(mask, a.shape))


def is_plain(a: Any, axis: Any) -> bool:
    """Says whether an op takes these arguments as they are, and gives a row-major result."""
    if type(a) is not ndarray or 0 in a._shape:
        return False
    return axis is None or (type(axis) is int and len(a._shape) > 0 and not order_like(a))


def plain(name: str, a: ndarray, axis: int | None, keepdims: Any, **attrs: object) -> Any:
    """Records a reduction op for arguments that `is_plain` accepts."""
    attrs["axis"], attrs["keepdims"] = axis, keepdims is not UNSET and bool(keepdims)
    # Its callers are implementations, and `implements` has added two frames to theirs.
    value, label = a._value, caller(4)
    (value,) = recording.apply(value.session, CATALOGUE[name], (value,), attrs, label)
    return ndarray._of(value) if value.like.shape else scalar._of(value)


def finish(reduced: Any, a: ndarray, axes: Shape, keepdims: Any, out: Any) -> Any:
    """Gives a reduction of `a` its shape, and the order in memory that a's other axes have."""
    kept = [axis for axis in range(a.ndim) if is_set(keepdims) or axis not in axes]
    shape = tuple(1 if axis in axes else a.shape[axis] for axis in kept)
    array = as_array(reduced)
    if array.shape != shape:
        array = op("reshape", array, shape=shape)
    order = order_like(a)
    array = with_order(array, order and tuple(kept.index(axis) for axis in order if axis in kept))
    return array if out is ... else result(array, out, "unsafe")


@cache
def _resolve(reference: np.ufunc, given: Dtype, asked: Dtype | None, out: Dtype | None) -> Dtype:
    options: Any = {} if asked is None else {"signature": (asked, None, None)}
    loop = reference.resolve_dtypes((out, given, None), casting="unsafe", reduction=True, **options)
    if loop[0] != loop[1]:
        raise Unsupported("its operands are of different dtypes")
    return numeric(loop[0])


def running_dtype(reference: np.ufunc, a: ndarray, dtype: Any, out: Any) -> Dtype:
    """Finds the dtype in which NumPy repeats a ufunc."""
    if (reference.nin, reference.nout, reference.signature) != (2, 1, None):
        raise invalid("only an elementwise ufunc with two operands and one result can be repeated")
    asked = None if dtype is None else numeric(dtype)
    return _resolve(reference, a.dtype, asked, getattr(out, "dtype", None))


def _total(name: str, a: ndarray, dtype: Dtype, **attrs: object) -> Any:
    """Records a sum or a product. The op widens the elements itself, with no copy."""
    return op(name, a if np.can_cast(a.dtype, dtype) else as_array(a, dtype), dtype=dtype, **attrs)


def _combined(reference: np.ufunc, a: ndarray, axes: Shape, dtype: Dtype) -> Any:
    """Reduces axes that have elements, and leaves those axes out."""
    name = _REDUCTIONS.get(reference, {}).get(dtype.kind)
    if name in ("sum", "prod"):
        return _total(name, a, dtype, axis=axes)
    if name:
        return op(name, a if name in ("any", "all") else as_array(a, dtype), axis=axes)
    a = as_array(a, dtype)
    if len(axes) != 1:
        others = [axis for axis in range(a.ndim) if axis not in axes]
        shape = [a.shape[axis] for axis in others]
        a = a.transpose(*others, *axes).reshape(*shape, math.prod(a.shape[i] for i in axes))
        axes = (len(others),)
    return op("ufunc_reduce", a, ufunc=reference.__name__, axis=axes[0])


def _identity(reference: np.ufunc, dtype: Dtype) -> Any:
    """Finds the result for no elements. If there is none, this raises NumPy's `ValueError`."""
    return reference.reduce(np.empty(0, dtype), dtype=dtype)


def _start(initial: Any, dtype: Dtype) -> ndarray:
    start = as_array(initial if holds_remote(initial) else np.array(initial, dtype), dtype)
    if start.ndim:
        raise ValueError("setting an array element with a sequence.")
    return start


def reduce(
    reference: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = UNSET,
    where: Any = True,
) -> Any:
    """Does what a ufunc's `reduce` does."""
    a = as_array(array)
    dtype = running_dtype(reference, a, dtype, out)
    axes, mask, name = to_axes(a, axis), to_mask(where, a), reference.__name__
    start = None if initial is UNSET or initial is None else _start(initial, dtype)
    is_empty = any(a.shape[each] == 0 for each in axes)
    lacks_start = initial is None or (start is None and reference.identity is None)
    if (len(axes) > 1 and name not in ASSOCIATIVE) or (lacks_start and mask is not None):
        raise invalid(f"{name} cannot reduce several axes, or take a mask without `initial`")
    if is_empty and lacks_start:
        raise ValueError(f"zero-size array to reduction operation {name} which has no identity")
    if is_empty:
        shape = [size for each, size in enumerate(a.shape) if each not in axes]
        fill = as_array(_identity(reference, dtype)) if start is None else start
        total = op("broadcast_to", fill, shape=shape)
    elif name in ASSOCIATIVE:
        terms = a
        if mask is not None:
            neutral = start if name in EXTREMES else _identity(reference, dtype).item()
            terms = op("where", mask, as_array(a, dtype), neutral)
        total = _combined(reference, terms, axes, dtype)
        total = total if start is None else SERVER[reference](start, total)
    elif mask is not None:
        raise Unsupported(f"{name} has no identity to put in place of the elements left out")
    elif start is None:
        total = _combined(reference, a, axes, dtype)
    elif axes:
        shape = [1 if each in axes else size for each, size in enumerate(a.shape)]
        first = op("broadcast_to", start, shape=shape)
        terms = op("concat", first, as_array(a, dtype), axis=axes[0])
        total = _combined(reference, terms, axes, dtype)
    else:
        total = SERVER[reference](start, as_array(a, dtype))
    return finish(total, a, axes, keepdims, out)


def accumulate(
    reference: np.ufunc, a: ndarray, axis: int, dtype: Any, out: Any, include_initial: bool = False
) -> Any:
    """Does what a ufunc's `accumulate` does. A sum or a product may start with its identity."""
    dtype = running_dtype(reference, a, dtype, out)
    axis = normalize_axis_index(operator.index(axis), a.ndim)
    if reference in _SCANS and dtype != BOOL:
        totals = _total(_SCANS[reference], a, dtype, axis=axis, include_initial=include_initial)
    else:
        terms = as_array(a, dtype)
        if include_initial:
            shape = [1 if each == axis else size for each, size in enumerate(a.shape)]
            terms = op(
                "concat", op("full", bool(reference.identity), shape=shape), terms, axis=axis
            )
        totals = op("ufunc_accumulate", terms, ufunc=reference.__name__, axis=axis)
    return result(with_order(totals, order_like(a)), None if out is ... else out, "unsafe")
