"""Sorting, partitioning, and searching what is sorted."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import (
    as_array,
    is_tracing,
    known,
    op,
    result,
    with_order,
)
from ndwire.numpy._dispatch import implements
from ndwire.numpy._layout import memory_order
from ndwire.ops.spec import invalid

# `lexsort` sorts once for each key up to this many. More are first merged into one.
_MAX_CHAINED_KEYS = 8
_KEY_BITS = 63


def nearest(x: Any) -> Any:
    """Gives an argument as a NumPy array if its elements are known here, and otherwise as ours."""
    if (local := known(x)) is None or local.dtype.kind not in "biufc":
        return as_array(x)
    return local


def finds_any(faults: Any) -> bool:
    """Says whether a check has found any fault. A traced program cannot know, so it goes on."""
    if (local := known(faults)) is not None:
        return bool(local.any())
    return not is_tracing() and bool(op("any", faults))


def extremes(x: ndarray, axis: int | None = None) -> Any:
    """Stacks the least and the greatest elements, in a NumPy array if they are known here."""
    if (local := known(x)) is not None:
        return np.stack([local.min(axis), local.max(axis)])
    return op("stack", op("min", x, axis=axis), op("max", x, axis=axis))


def _with_axis(a: Any, axis: Any) -> tuple[ndarray, int]:
    """Checks an axis, and flattens the array for None."""
    return (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))


def _is_stable(kind: Any, order: Any, stable: Any) -> bool:
    """Says whether a sort's options ask for a stable one. NumPy checks them."""
    np.empty(0).sort(kind=kind, order=order, stable=stable)
    return bool(stable) or (kind is not None and kind[:1].lower() in ("m", "s", b"m", b"s"))


def sorting_order(x: ndarray, *, stable: bool, axis: int = -1) -> Any:
    """Finds the indices that sort along an axis. It is faster if ties may come in any order."""
    return op("argsort", x, axis=axis, algorithm=None if stable else "quicksort")


def _inverted(x: Any, descending: Any, kind: Any) -> Any:
    """Turns the order of numbers round for a descending sort, in which NaN still comes last."""
    if descending is not None and kind is not None:
        raise ValueError("a sort takes either kind or descending, but not both")
    if not descending:
        return x
    return -x if x.dtype.kind in "fc" else ~x


@implements(np.sort, folds=True)
def sort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: Any = None,
) -> Any:
    a, axis = _with_axis(as_array(a), axis)
    _is_stable(kind, order, stable)
    ordered = op("sort", _inverted(a, descending, kind), axis=axis)
    return with_order(_inverted(ordered, descending, kind), memory_order(a._shape, a._strides))


@implements(np.argsort, folds=True)
def argsort(
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: Any = None,
    *,
    stable: Any = None,
    descending: Any = None,
) -> Any:
    a, axis = _with_axis(np.atleast_1d(as_array(a)), axis)
    keys = _inverted(a, descending, kind)
    return sorting_order(keys, stable=_is_stable(kind, order, stable), axis=axis)


@implements(np.sort_complex)
def sort_complex(a: Any) -> Any:
    a = as_array(a)
    return sort(a).astype(np.sort_complex(np.empty(0, a.dtype)).dtype, copy=False)


def _differ(x: Any, y: Any) -> Any:
    """Says where a sort tells two elements apart, which it does not for two NaNs."""
    if x.dtype.kind == "c":
        return _differ(x.real, y.real) | _differ(x.imag, y.imag)
    return (x != y) & ((x == x) | (y == y)) if x.dtype.kind == "f" else x != y


def _ranks(x: ndarray) -> Any:
    """Replaces each element with the number of distinct lesser ones along the last axis."""
    order = sorting_order(x, stable=False)
    ordered = op("take_along_axis", x, order)
    steps = _differ(ordered[..., 1:], ordered[..., :-1])
    ranks = op("cumulative_sum", steps, axis=-1, include_initial=True).reshape(-1)
    starts = op("arange", stop=x.size, step=x.shape[-1]).reshape(*x.shape[:-1], 1)
    return op("index_put", ranks, (order + starts).reshape(-1), ranks).reshape(x.shape)


def merged_key(keys: Any) -> Any:
    """Merges a stack of keys into one that sorts alike along the last axis. The first counts most.

    Each round packs the ranks of several keys into one integer, so many keys take few rounds.
    """
    if not keys.size:
        return op("zeros", shape=keys.shape[1:], dtype=np.int64)
    bits = keys.shape[-1].bit_length()
    while len(keys) > 1:
        width = min(max(_KEY_BITS // bits, 2), len(keys))
        count, rest = math.ceil(len(keys) / width), keys.shape[1:]
        padding = op("zeros", shape=(count * width - len(keys), *rest), dtype=np.int64)
        digits = op("concat", _ranks(keys), padding).reshape(count, width, *rest)
        shifts = bits * np.arange(width)[::-1].reshape(-1, *[1] * len(rest))
        keys = op("sum", digits << shifts, axis=1)
    return keys[0]


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Any:
    if not len(keys):
        raise invalid("there must be a key")
    is_stacked = not isinstance(keys, list | tuple)
    keys = as_array(keys) if is_stacked else [as_array(key) for key in keys]
    shape = keys[0].shape
    if not is_stacked and any(key.shape != shape for key in keys):
        raise ValueError("all keys need to be the same shape")
    if not shape and axis in (0, -1):
        return np.intp(0)
    axis = normalize_axis_index(axis, len(shape))
    if len(keys) > _MAX_CHAINED_KEYS and (is_stacked or len({key.dtype for key in keys}) == 1):
        merged = merged_key(np.moveaxis(as_array(keys)[::-1], axis + 1, -1))
        keys = [np.moveaxis(merged, -1, axis)]
    order = sorting_order(keys[0], stable=True, axis=axis)
    for key in keys[1:]:
        moves = sorting_order(op("take_along_axis", key, order, axis=axis), stable=True, axis=axis)
        order = op("take_along_axis", order, moves, axis=axis)
    return order


def _partition(name: str, a: ndarray, kth: Any, axis: int, kind: Any, order: Any) -> Any:
    np.empty(1).partition(0, kind=kind, order=order)
    kth, length = nearest(kth), a.shape[axis]
    if kth.dtype.kind not in "iu" or kth.ndim > 1:
        raise invalid("kth must be an integer, or a vector of them")
    if a.size and finds_any((kth < -length) | (kth >= length)):
        raise ValueError(f"kth(={kth}) out of bounds ({length})")
    return op(name, a, as_array(kth), axis=axis)


@implements(np.partition)
def partition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None
) -> Any:
    a, axis = _with_axis(as_array(a), axis)
    return with_order(
        _partition("partition", a, kth, axis, kind, order), memory_order(a._shape, a._strides)
    )


@implements(np.argpartition)
def argpartition(
    a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None
) -> Any:
    a, axis = _with_axis(np.atleast_1d(as_array(a)), axis)
    return _partition("argpartition", a, kth, axis, kind, order)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    operands = [as_array(x) for x in (a, v, *([] if sorter is None else [sorter]))]
    np.empty(0).searchsorted(0, side)
    return result(op("searchsorted", *operands, side=side))


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    x, bins = as_array(x), as_array(bins)
    if "c" in (x.dtype.kind, bins.dtype.kind) or bins.ndim != 1:
        raise invalid("x must be real, and bins a real vector")
    side, edges = "left" if right else "right", nearest(bins)
    if len(bins) < 2:
        return searchsorted(bins, x, side)
    # NaN is the greatest, so edges that start with it can only fall.
    falls = np.isnan(edges[0]) | (edges[:-1] > edges[1:]).any()
    if finds_any(falls & (edges[:-1] < edges[1:])):
        raise ValueError("bins must be monotonically increasing or decreasing")
    if type(edges) is ndarray:
        places = searchsorted(np.where(falls, bins[::-1], bins), x, side)
        return result(np.where(falls, len(bins) - places, places))
    return len(bins) - searchsorted(bins[::-1], x, side) if falls else searchsorted(bins, x, side)
