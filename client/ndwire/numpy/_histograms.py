"""Counting integers, and counting numbers in bins."""

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._bin_widths import bin_count, spaced
from ndwire.numpy._convert import as_array, holds_remote, is_tracing, known, op
from ndwire.numpy._dispatch import implements, to_local
from ndwire.numpy._registry import Unsupported
from ndwire.numpy._sorting import extremes, finds_any, nearest
from ndwire.ops.spec import invalid


def _weights(weights: Any, shape: tuple[int, ...]) -> Any:
    """Checks the weights of a count that is kept in float64."""
    if weights is None:
        return None
    weights = as_array(weights)
    if weights.shape != shape or weights.dtype.kind == "c":
        raise invalid("there must be one real weight for each element")
    return as_array(weights, np.float64)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    is_empty_list = isinstance(x, list | tuple) and not x
    x, size = as_array(x, np.intp if is_empty_list else None), operator.index(minlength)
    if x.ndim != 1 or x.dtype.kind not in "biu" or size < 0:
        raise invalid("x must be a vector of integers, and minlength must not be negative")
    weights = _weights(weights, x.shape)
    if not x.size:
        return op("zeros", shape=[size], dtype=np.intp)
    # A traced program cannot wait for the length. The server refuses what is beyond `minlength`.
    if not (size and is_tracing() and known(x) is None):
        least, most = extremes(x).tolist()
        if least < 0:
            raise ValueError("'list' argument must have no negative elements")
        size = max(size, most + 1)
    return op("bincount", x.astype(np.uint8) if x.dtype.kind == "b" else x, weights, size=size)


def _given_edges(bins: Any) -> ndarray:
    """Checks edges that the caller has listed."""
    edges = as_array(bins)
    if edges.ndim != 1:
        raise ValueError("`bins` must be 1d, when an array")
    values = nearest(edges)
    if finds_any(values[:-1] > values[1:]):
        raise ValueError("`bins` must increase monotonically, when an array")
    return edges


def _is_traced(ends: Any) -> bool:
    """Says whether a range has an end that is not computed until a traced program runs."""
    if not is_tracing() or not holds_remote(ends):
        return False
    return any(known(x) is None for x in (ends if isinstance(ends, list | tuple) else [ends]))


def _traced_edges(ends: Any, bins: Any) -> Any:
    """Computes evenly spaced edges on the server, where a bad range cannot be refused."""
    if (count := operator.index(bins)) < 1:
        raise ValueError("`bins` must be positive, when an integer")
    first, last = (x if type(x) in (int, float) else as_array(x) for x in ends)
    margin = np.where(first == last, 0.5, 0).astype(np.result_type(first, last, 0.0))
    return spaced(first - margin, last + margin, count, op("arange", stop=count + 1))


def _edges(a: ndarray, bins: Any, ends: Any) -> Any:
    """Finds the edges for a vector. Even ones depend only on its extremes, so NumPy makes them."""
    if isinstance(bins, str):
        bins = bin_count(a, bins, to_local(ends))
    elif np.ndim(bins):
        return _given_edges(bins)
    sample = extremes(a) if ends is None and a.size else np.empty(0, a.dtype)
    if _is_traced(span := sample if ends is None else ends):
        return _traced_edges(span, bins)
    return as_array(np.histogram_bin_edges(*to_local((sample, bins, ends))))


def _vectors(a: Any, bins: Any, weights: Any) -> tuple[Any, Any]:
    """Checks and flattens the elements of a histogram, and their weights."""
    a, weights = as_array(a), None if weights is None else as_array(weights)
    if a.dtype.kind == "c":
        raise Unsupported("the elements are complex")
    if a.dtype.kind == "b":
        warnings.warn("Converting input from bool to uint8", RuntimeWarning, stacklevel=5)
        a = a.astype(np.uint8)
    if weights is not None and (weights.shape != a.shape or isinstance(bins, str)):
        raise invalid("weights must have the elements' shape, and no estimator takes them")
    return a.reshape(-1), None if weights is None else weights.reshape(-1)


def _slots(x: ndarray, edges: ndarray, are_finite: bool = False) -> Any:
    """Numbers each element's bin from 1. The slots before and after the bins hold the outliers."""
    # The last bin includes its right edge. Moving that up a little spares a pass over x.
    if are_finite and x.dtype == edges.dtype and x.dtype.char in "fd":
        edges = op("concat", edges[:-1], op("nextafter", edges[-1:], math.inf))
        return op("searchsorted", edges, x, side="right")
    return op("searchsorted", edges, x, side="right") - (x == edges[-1])


def _totals(slots: ndarray, weights: Any, size: int) -> Any:
    """Adds up the weights in each slot, in their own dtype."""
    if weights.dtype.kind == "c":
        real, imag = (_totals(slots, part, size) for part in (weights.real, weights.imag))
        totals = real.astype(weights.dtype)
        totals.imag = imag
        return totals
    terms = weights.astype(np.uint8) if weights.dtype.kind == "b" else weights
    return as_array(op("bincount", slots, terms, size=size), weights.dtype)


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    return _edges(_vectors(a, bins, weights)[0], bins, range)


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    a, weights = _vectors(a, bins, weights)
    edges = _edges(a, bins, range)
    if len(edges) < 2:
        counts = op("zeros", shape=[0], dtype=np.intp if weights is None else weights.dtype)
    elif weights is not None:
        counts = _totals(_slots(a, edges, not np.ndim(bins)), weights, len(edges) + 1)[1:-1].copy()
    elif np.ndim(bins):
        # Sorting the elements is faster than bisecting uneven edges for each of them.
        ordered = op("sort", a)
        starts = op("searchsorted", ordered, edges[:-1])
        counts = op("diff", starts, None, op("searchsorted", ordered, edges[-1:], side="right"))
    else:
        counts = op("bincount", _slots(a, edges, True), size=len(edges) + 1)[1:-1].copy()
    if density:
        counts = counts / as_array(op("diff", edges), np.float64) / op("sum", counts)
    return counts, edges


def _grid(coordinates: ndarray, bins: Sequence[Any], ranges: Sequence[Any]) -> list[Any]:
    """Finds the edges for each row of coordinates, with one round trip for all their extremes."""
    samples: Any = np.empty((0, len(coordinates)), coordinates.dtype)
    pairs = list(zip(bins, ranges, strict=True))
    if coordinates.size and any(ends is None and not np.ndim(count) for count, ends in pairs):
        samples = extremes(coordinates, axis=1)
        samples = samples if is_tracing() else to_local(samples)
    grid = []
    for axis, (count, ends) in enumerate(pairs):
        sample = samples[: 0 if ends is not None else None, axis]
        if np.ndim(count):
            grid.append(_given_edges(count))
        elif _is_traced(span := sample if ends is None else ends):
            grid.append(_traced_edges(span, count))
        else:
            grid.append(as_array(np.histogramdd(*to_local(([sample], [count], [ends])))[1][0]))
    return grid


def _has_length(x: Any) -> bool:
    return isinstance(x, Sequence) or bool(np.ndim(x))


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    # A matrix has a row for each point, and a list has an item for each axis.
    is_points = getattr(sample, "ndim", None) == 2
    coordinates: Any = as_array(sample).T if is_points else np.atleast_2d(as_array(sample))
    if coordinates.dtype.kind == "c":
        raise Unsupported("the points are complex")
    ndim = len(coordinates)
    bins = bins if _has_length(bins) else [bins] * ndim
    ranges = [None] * ndim if range is None else range
    if coordinates.ndim != 2 or not 0 < ndim == len(bins) == len(ranges):
        raise invalid("bins and range must have an item for each axis of the points")
    weights = _weights(weights, coordinates.shape[1:])
    grid = _grid(coordinates, list(bins), list(ranges))
    shape = [len(edges) + 1 for edges in grid]
    flat = _slots(coordinates[0], grid[0])
    for row, edges in zip(coordinates[1:], grid[1:], strict=True):
        flat = flat * (len(edges) + 1) + _slots(row, edges)
    counts = op("bincount", flat, weights, size=math.prod(shape)).reshape(shape)
    counts = counts[(slice(1, -1),) * ndim].astype(np.float64)
    if density:
        total = op("sum", counts)
        for axis, edges in enumerate(grid):
            counts = counts / op("diff", edges).reshape(-1, *[1] * (ndim - 1 - axis))
        counts = counts / total
    return counts, grid


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if len(x) != len(y):
        raise ValueError("x and y must have the same length.")
    if _has_length(bins) and len(bins) not in (1, 2):
        bins = [as_array(bins)] * 2
    counts, grid = histogramdd([as_array(x), as_array(y)], bins, range, density, weights)
    return counts, *grid
