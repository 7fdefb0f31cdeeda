"""Distinct elements, membership, and arrays taken as sets."""

import math
from functools import reduce
from itertools import compress
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ndwire._arrays import recording
from ndwire.numpy import _ragged as ragged
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, is_tracing, op
from ndwire.numpy._dispatch import implements
from ndwire.numpy._sorting import extremes, merged_key, sorting_order
from ndwire.ops.spec import invalid

# `isin` compares with each member of a set that has at most this many.
_FEW_MEMBERS = 8
# From this many integers, a lookup table saves more than the round trip that sizes it.
_MANY_SOUGHT = 1 << 15
_TABLE_BYTES_PER_ELEMENT = 8
# Bisecting this many members misses the cache, unless the elements are sought in order.
_MANY_MEMBERS = 1 << 15

# NumPy does not export the classes of these named tuples.
_UniqueAll: Any = type(np.unique_all(0))
_UniqueCounts: Any = type(np.unique_counts(0))
_UniqueInverse: Any = type(np.unique_inverse(0))


def _flat(x: Any) -> Any:
    return as_array(x).reshape(-1)


def _changes(ordered: Any, equal_nan: bool) -> Any:
    """Says whether each sorted element, or row, differs from the one after it."""
    changes = ordered[:-1] != ordered[1:]
    if ordered.ndim > 1:
        return op("any", changes, axis=tuple(range(1, ordered.ndim)))
    # Only NaNs follow a NaN.
    return (
        changes & ~np.isnan(ordered[:-1]) if equal_nan and ordered.dtype.kind in "fc" else changes
    )


@implements(np.unique, folds=True)
def unique(
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    axis: Any = None,
    *,
    equal_nan: Any = True,
    sorted: Any = True,
) -> Any:
    ar = as_array(ar)
    if axis is None and recording.ragged():
        wanted = True, return_index, return_inverse, return_counts
        found = list(compress(ragged.unique(ar, equal_nan), wanted))
        return found[0] if len(found) == 1 else tuple(found)
    axis = None if axis is None else normalize_axis_index(axis, ar.ndim)
    items = _flat(ar) if axis is None else np.moveaxis(ar, axis, 0)
    count = len(items)
    if items.ndim > 1 or return_index or return_inverse:
        keys = items.reshape(count, math.prod(items.shape[1:])).T
        order = sorting_order(merged_key(keys), stable=bool(return_index))
        ordered = op("take", items, order, axis=0)
    else:
        ordered = op("sort", items)
    first = op("ones", shape=[min(count, 1)], dtype=bool)
    is_first = op("concat", first, _changes(ordered, equal_nan))
    starts = np.flatnonzero(is_first)
    values = op("take", ordered, starts, axis=0)
    found = [np.moveaxis(values, 0, axis) if axis else values]
    if return_index:
        found.append(op("take", order, starts))
    if return_inverse:
        groups = op("cumulative_sum", is_first) - 1
        inverse = op("index_put", groups, order, groups)
        found.append(inverse.reshape(ar.shape) if axis is None else inverse)
    if return_counts:
        found.append(op("diff", starts, None, count))
    return found[0] if len(found) == 1 else tuple(found)


@implements(np.unique_values)
def unique_values(x: Any, /) -> Any:
    return unique(x, equal_nan=False)


@implements(np.unique_counts)
def unique_counts(x: Any, /) -> Any:
    return _UniqueCounts(*unique(x, return_counts=True, equal_nan=False))


@implements(np.unique_inverse)
def unique_inverse(x: Any, /) -> Any:
    return _UniqueInverse(*unique(x, return_inverse=True, equal_nan=False))


@implements(np.unique_all)
def unique_all(x: Any, /) -> Any:
    found = unique(x, return_index=True, return_inverse=True, return_counts=True, equal_nan=False)
    return _UniqueAll(*found)


def _looked_up(sought: ndarray, members: ndarray) -> Any:
    """Tests integers for membership in a table, or gives None if that would be too large."""
    least, most = extremes(members).tolist()
    span = most - least + 1
    if span > _TABLE_BYTES_PER_ELEMENT * (sought.size + members.size):
        return None
    table = op("zeros", shape=[span + 1], dtype=bool)
    table = op("index_put", table, as_array(members, np.int64) - least, True)
    # As unsigned, whatever is outside the span is too large, and goes to the spare last entry.
    offsets = as_array(as_array(sought, np.int64) - least, np.uint64)
    return op("take", table, np.minimum(offsets, span))


def _searched(sought: ndarray, members: ndarray) -> Any:
    """Tests for membership by bisecting the sorted members."""
    if members.size < _MANY_MEMBERS:
        return op("isin", sought, members)
    order = sorting_order(_flat(sought), stable=False)
    found = op("isin", op("take", sought, order), members)
    return op("index_put", found, order, found).reshape(sought.shape)


@implements(np.isin)
def isin(
    element: Any,
    test_elements: Any,
    assume_unique: Any = False,
    invert: Any = False,
    *,
    kind: Any = None,
) -> Any:
    sought, members = as_array(element), _flat(test_elements)
    if kind is not None:
        np.isin(np.empty(0, sought.dtype), np.empty(0, members.dtype), kind=kind)
    are_integers = np.can_cast(sought.dtype, np.int64) and np.can_cast(members.dtype, np.int64)
    found = None
    if 0 < members.size <= _FEW_MEMBERS:
        matches = [op("equal", sought, members[i]) for i in range(members.size)]
        found = reduce(lambda x, y: op("logical_or", x, y), matches)
    elif are_integers and members.size and sought.size >= _MANY_SOUGHT and not is_tracing():
        found = _looked_up(sought, members)
    if found is None:
        found = _searched(sought, members)
    return op("logical_not", found) if invert else found


def _as_set(x: Any, assume_unique: Any) -> Any:
    return _flat(x) if assume_unique else unique(x)


@implements(np.union1d)
def union1d(ar1: Any, ar2: Any) -> Any:
    return unique(op("concat", _flat(ar1), _flat(ar2)))


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any, assume_unique: Any = False, return_indices: Any = False) -> Any:
    first, second = _flat(ar1), _flat(ar2)
    if not return_indices:
        ordered = op("sort", op("concat", *[_as_set(x, assume_unique) for x in (first, second)]))
        return ordered[:-1][ordered[:-1] == ordered[1:]]
    # A stable sort puts each value's places in the first array just before those in the second.
    joined = op("concat", first, second)
    order = sorting_order(joined, stable=True)
    ordered, is_second = op("take", joined, order), order >= first.size
    meets = np.flatnonzero((ordered[:-1] == ordered[1:]) & ~is_second[:-1] & is_second[1:])
    values = op("take", ordered, meets)
    in_first = op("take", order, op("searchsorted", ordered, values))
    return values, in_first, op("take", order, meets + 1) - first.size


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    values = _as_set(ar1, assume_unique)
    return values[isin(values, ar2, invert=True)]


@implements(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    ordered = op("sort", op("concat", _as_set(ar1, assume_unique), _as_set(ar2, assume_unique)))
    if not ordered.size:
        return ordered
    end = op("ones", shape=[1], dtype=bool)
    borders = op("concat", end, _changes(ordered, equal_nan=False), end)
    return ordered[borders[:-1] & borders[1:]]


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    flat = _flat(ary)

    def extra(given: Any) -> list[ndarray]:
        if given is None:
            return []
        if not np.can_cast((given := _flat(given)).dtype, flat.dtype, "same_kind"):
            raise invalid("to_begin and to_end must be of the array's kind")
        return [as_array(given, flat.dtype)]

    parts = [*extra(to_begin), flat[1:] - flat[:-1], *extra(to_end)]
    return op("concat", *parts) if len(parts) > 1 else parts[0]
