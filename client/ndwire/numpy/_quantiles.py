"""Medians and quantiles, which either pass NaNs on or leave them out.

A quantile's place is its index among sorted elements, which may lie between two of them. Places
are computed with NumPy's functions. So that happens here if `q` and the number of elements are
known, and otherwise on the server.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ndwire.numpy import _ragged as ragged
from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._sorting import finds_any, nearest, sorting_order
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape, invalid

# From this length, partitioning a row at its middle is faster than sorting it.
_LONG_ROW = 512


class _Reduction(NamedTuple):
    """The axes of an array that a call reduces."""

    shape: Shape
    axes: Shape
    keepdims: bool

    @classmethod
    def of(cls, a: ndarray, axis: Any, keepdims: Any) -> "_Reduction":
        axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
        return cls(a.shape, axes, keepdims is not np._NoValue and bool(keepdims))

    @property
    def length(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    @property
    def result_shape(self) -> Shape:
        sizes = [1 if axis in self.axes else size for axis, size in enumerate(self.shape)]
        return tuple(n for axis, n in enumerate(sizes) if self.keepdims or axis not in self.axes)

    def rows(self, a: ndarray) -> Any:
        """Makes a matrix with a row for each element of the result."""
        kept = [axis for axis in range(a.ndim) if axis not in self.axes]
        return a.transpose((*kept, *self.axes)).reshape(math.prod(self.result_shape), self.length)

    def finish(self, columns: ndarray, leading: Shape, out: Any, casting: str) -> Any:
        """Shapes a matrix that has a column for each quantile as NumPy's result."""
        return result(columns.T.reshape((*leading, *self.result_shape)).copy(), out, casting)


def _no_elements(a: ndarray, reduction: _Reduction, out: Any) -> Any:
    """Gives the NaNs that are the mean of no elements."""
    if not reduction.length:
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=6)
    return reduction.finish(op("mean", reduction.rows(a), axis=1, keepdims=True), (), out, "unsafe")


def _present(rows: ndarray) -> Any:
    """Counts the elements of each row that are not NaN."""
    return op("count_nonzero", rows == rows, axis=1, keepdims=True)


def _pick(ordered: ndarray, places: Any, count: Any) -> Any:
    """Takes each row's elements at whole places, which are clipped to its first `count`."""
    # An integer, since a short float may round the last index up.
    indices = np.maximum(np.minimum(places.astype(np.int64), count - 1), 0)
    if indices.ndim == 1:
        return op("take", ordered, as_array(indices), axis=1)
    return op("take_along_axis", ordered, indices, axis=1)


def _spread_nans(found: ndarray, greatest: ndarray) -> Any:
    """Makes the results NaN for each row whose greatest element is NaN."""
    return np.where(np.isnan(greatest), greatest, found) if greatest.dtype.kind in "fc" else found


def _middles(rows: ndarray) -> Any:
    """Finds the median of each row."""
    length = rows.shape[1]
    half = length // 2
    if length < _LONG_ROW or rows.dtype.kind not in "iuf":
        ordered = op("sort", rows)
        middle, greatest = ordered[:, (length - 1) // 2 : half + 1], ordered[:, -1:]
    else:
        # NumPy partitions at one place several times faster than at two.
        parted = op("partition", rows, half)
        middle = parted[:, half : half + 1]
        greatest = op("max", parted[:, half:], axis=1, keepdims=True)
        if not length % 2:
            below = op("max", parted[:, :half], axis=1, keepdims=True)
            middle = op("concat", below, middle, axis=1)
    return _spread_nans(op("mean", middle, axis=1, keepdims=True), greatest)


@implements(np.median, folds=True)
def median(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = False, keepdims: Any = False
) -> Any:
    a = as_array(a)
    if axis is out is None and not keepdims and ragged.is_ragged(a):
        return ragged.median(a)
    reduction = _Reduction.of(a, axis, keepdims)
    if not a.size:
        return _no_elements(a, reduction, out)
    return reduction.finish(_middles(reduction.rows(a)), (), out, "unsafe")


@implements(np.nanmedian, folds=True)
def nanmedian(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = False, keepdims: Any = False
) -> Any:
    a = as_array(a)
    if a.dtype.kind not in "fc" or not a.size:
        return median(a, axis, out, keepdims=keepdims)
    reduction = _Reduction.of(a, axis, keepdims)
    rows = reduction.rows(a)
    count = _present(rows)
    middle = _pick(op("sort", rows), (count + np.array([-1, 0])) // 2, count)
    # The mean of an element and itself could overflow.
    found = np.where(count % 2, middle[:, :1], op("mean", middle, axis=1, keepdims=True))
    return reduction.finish(found, (), out, "unsafe")


def _plotting_position(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    """Makes one of Hyndman and Fan's continuous definitions, from its two constants."""
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _averaged_step(n: Any, q: Any) -> Any:
    """Follows the steps of the empirical distribution, and is halfway up at each jump."""
    place = n * q - 1
    return np.where(np.floor(place) == place, place + 0.5, np.ceil(place))


# For n elements, each method's place of the quantile q. These pick one element.
_WHOLE_PLACES: dict[str, Callable[[Any, Any], Any]] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
# These interpolate between two.
_PLACES: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: (np.floor((n - 1) * q) + np.ceil((n - 1) * q)) / 2,
    "averaged_inverted_cdf": _averaged_step,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}


def _unweighted(rows: ndarray, q: Any, method: str, dtype: Dtype, skips_nan: bool) -> Any:
    """Finds the quantiles of each row, for a vector `q`."""
    ordered = op("sort", rows)
    count: Any = _present(rows) if skips_nan else rows.shape[1]
    is_whole = method in _WHOLE_PLACES or (method == "linear" and q.dtype.kind != "f")
    q = q if q.dtype.kind == "f" else q.astype(np.float64)
    places = (_WHOLE_PLACES | _PLACES)[method](count.astype(q.dtype) if skips_nan else count, q)
    if is_whole:
        found = _pick(ordered, places, count)
    else:
        # At a whole place the other element has no share, but an infinity there still gives NaN.
        floors = np.ceil(places) - 1 if method == "averaged_inverted_cdf" else np.floor(places)
        below = _pick(ordered, floors, count)
        above = _pick(ordered, floors.astype(np.int64) + 1, count)
        # Starting from the nearer element makes the result exact at both.
        share = places - floors
        is_upper = share >= 0.5
        share = np.where(is_upper, share - 1, share).astype(dtype)
        found = np.where(is_upper, above, below) + (above - below) * share
    return found if skips_nan else _spread_nans(found, ordered[:, -1:])


def _weight_rows(weights: Any, reduction: _Reduction, has_axis: bool) -> Any:
    """Checks weights, and lays them out as the rows are. One row may stand for all."""
    weights = as_array(weights)
    if weights.shape == reduction.shape:
        return reduction.rows(weights)
    if not has_axis or weights.shape != tuple(reduction.shape[axis] for axis in reduction.axes):
        raise invalid("weights must have the shape of the array, or of the axes that are reduced")
    return weights.reshape(1, -1)


def _weighted(rows: ndarray, q: Any, weights: ndarray, skips_nan: bool) -> Any:
    """Finds the first element of each row at which the share of the weight reaches each `q`."""
    order = sorting_order(rows, stable=False)
    ordered = op("take_along_axis", rows, order)
    masses: Any = as_array(op("take_along_axis", weights, order), np.float64)
    masses = np.where(np.isnan(ordered), 0, masses) if skips_nan else masses
    running = op("cumulative_sum", masses, axis=1)
    shares = running / running[:, -1:]
    is_void = np.isnan(shares[:, -1:])
    is_fault = is_void & ~np.isnan(ordered[:, :1]) if skips_nan else is_void
    if finds_any(op("any", weights < 0) | is_fault):
        if finds_any(weights < 0):
            raise ValueError("Weights must be non-negative.")
        raise ValueError("Weights included NaN, inf or were all zero.")
    shares = shares.astype(q.dtype) if q.dtype.kind == "f" else shares
    # Not even the quantile 0 is an element without weight.
    shares = np.where(is_void | (shares == 0), -1, shares)
    # Complex numbers sort by real part first, so with the row there, one search serves all rows.
    row = op("arange", stop=len(rows))[:, None]
    places = op("searchsorted", (row + 1j * shares).reshape(-1), row + 1j * q)
    found = _pick(ordered, places - row * rows.shape[1], rows.shape[1])
    return found if skips_nan else _spread_nans(found, ordered[:, -1:])


@cache
def _result_dtype(reference: Any, dtype: Dtype, q_type: type, q_ndim: int, method: str) -> Any:
    """Asks NumPy, whose rule differs between its releases. It also checks the method."""
    q = np.zeros([1] * q_ndim, q_type) if issubclass(q_type, np.generic) else q_type()
    return reference(np.ones(1, dtype), q, method=method).dtype


def _quantile_function(reference: Any, *, whole: int, skips_nan: bool) -> Any:
    """Registers one of the four functions. `whole` is the `q` of the greatest element."""

    @implements(reference, folds=True)
    def function(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = False,
        method: Any = "linear",
        keepdims: Any = False,
        *,
        weights: Any = None,
    ) -> Any:
        a, given = as_array(a), nearest(q)
        q_type: Any = type(q) if type(q) in (int, float) else given.dtype.type
        if "c" in (a.dtype.kind, given.dtype.kind):
            raise invalid("a and q must be real")
        q = given.reshape(-1) if whole == 1 else given.reshape(-1) / whole
        if finds_any(~((q >= 0) & (q <= 1))):
            name = "Quantiles" if whole == 1 else "Percentiles"
            raise ValueError(f"{name} must be in the range [0, {whole}]")
        if weights is not None and method != "inverted_cdf":
            raise ValueError(f"Only method 'inverted_cdf' supports weights. Got: {method}.")
        reduction = _Reduction.of(a, axis, keepdims)
        if skips_nan and not a.size:
            return _no_elements(a, reduction, out)
        dtype = _result_dtype(reference, a.dtype, q_type, given.ndim, method)
        if not reduction.length:
            raise IndexError("index -1 is out of bounds for axis 0 with size 0")
        rows, skips = reduction.rows(a), skips_nan and a.dtype.kind == "f"
        if weights is None:
            found = _unweighted(rows, q, method, dtype, skips)
        else:
            found = _weighted(rows, q, _weight_rows(weights, reduction, axis is not None), skips)
        casting = "unsafe" if skips_nan else "same_kind"
        found = reduction.finish(as_array(found, dtype), given.shape, out, casting)
        # With weights, NumPy gives a 0-d array and not a scalar.
        return found if weights is None or out is not None else as_array(found)

    return function


quantile = _quantile_function(np.quantile, whole=1, skips_nan=False)
percentile = _quantile_function(np.percentile, whole=100, skips_nan=False)
nanquantile = _quantile_function(np.nanquantile, whole=1, skips_nan=True)
nanpercentile = _quantile_function(np.nanpercentile, whole=100, skips_nan=True)
