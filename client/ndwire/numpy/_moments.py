"""Means, variances and covariances."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, holds_anywhere, known, op
from ndwire.numpy._dispatch import implements
from ndwire.numpy._folds import UNSET, finish, is_plain, plain, reduce, to_axes, to_mask
from ndwire.ops.dtypes import FLOAT16, FLOAT64, inexact_dtype
from ndwire.ops.spec import Shape, invalid


class _ElementTypeError(TypeError):
    """A `TypeError` about elements, which NumPy would not repeat on stand-ins."""

    reason = "BAD_VALUE"


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=5)


def _axes(a: ndarray, axis: Any) -> Shape:
    """Converts `axis` as `to_axes` does, except that a 0-d array has no axis 0."""
    return to_axes(a, axis if axis is None or isinstance(axis, tuple) else (axis,))


def _count(a: ndarray, axes: Shape, mask: ndarray | None) -> Any:
    """Counts the elements that each result combines, with the reduced axes kept."""
    if mask is None:
        return math.prod(a.shape[axis] for axis in axes)
    return op("sum", mask, axis=axes, keepdims=True)


def _quotient(a: Any, axes: Shape, dtype: Any, mask: ndarray | None, divisor: Any) -> ndarray:
    """Divides a sum whose axes are kept, and gives the quotient the sum's dtype."""
    total = reduce(np.add, a, axes, dtype, ..., True, where=True if mask is None else mask)
    return as_array(total / (np.intp(divisor) if type(divisor) is int else divisor), total.dtype)


@implements(np.mean, folds=True)
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    if dtype is out is None and where is True and is_plain(a, axis):
        return plain("mean", a, axis, keepdims)
    a = as_array(a)
    axes, mask = _axes(a, axis), to_mask(where, a)
    if any(a.shape[each] == 0 for each in axes):
        _warn("Mean of empty slice")
    return finish(masked_mean(a, axes, dtype, mask), a, axes, keepdims, out)


def masked_mean(a: ndarray, axes: Shape, dtype: Any, mask: ndarray | None) -> ndarray:
    """Averages the elements that a mask selects, and keeps the reduced axes."""
    if dtype is None and mask is None:
        return as_array(op("mean", a, axis=axes, keepdims=True))
    if dtype is not None:
        return _quotient(a, axes, dtype, mask, _count(a, axes, mask))
    dtype = inexact_dtype(a.dtype)
    wide = np.float32 if dtype == FLOAT16 else dtype
    return as_array(_quotient(a, axes, wide, mask, _count(a, axes, mask)), dtype)


def masked_variance(
    a: ndarray, axes: Shape, dtype: Any, mask: ndarray | None, divisor: Any, centre: Any
) -> ndarray:
    """Sums the squared deviations that a mask selects, and divides. The reduced axes are kept."""
    if dtype is None and a.dtype.kind in "biu":
        dtype = FLOAT64
    deviations = a - (masked_mean(a, axes, dtype, mask) if centre is UNSET else centre)
    if mask is not None:
        # Squaring first would give an element that is left out a gradient of NaN.
        deviations = np.where(mask, deviations, 0)
    if deviations.dtype.kind == "c":
        squares = op("real", deviations) ** 2 + op("imag", deviations) ** 2
    else:
        squares = np.square(deviations)
    return _quotient(squares, axes, dtype, None, divisor)


def chosen_ddof(ddof: Any, correction: Any) -> Any:
    """Takes whichever is given of a variance's `ddof` and `correction`."""
    if correction is not UNSET and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    return ddof if correction is UNSET else correction


def square_root(variance: ndarray) -> ndarray:
    """Turns a variance into a standard deviation of the same dtype."""
    if variance.dtype.kind in "biu" and variance.size > 1:
        raise invalid("a standard deviation cannot be an array of integers")
    return as_array(np.sqrt(variance), variance.dtype)


def _dispersion(name: str) -> Callable[..., Any]:
    """Makes `var` or `std`."""

    def dispersion(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: Any = False,
        *,
        where: Any = True,
        mean: Any = UNSET,
        correction: Any = UNSET,
    ) -> Any:
        ddof, mean = float(chosen_ddof(ddof, correction)), UNSET if mean is None else mean
        is_usual = dtype is None and mean is UNSET and (where is True or where is UNSET)
        if is_usual and out is None and not ddof and is_plain(a, axis):
            return plain(name, a, axis, keepdims)
        a = as_array(a)
        axes, mask = _axes(a, axis), to_mask(where, a)
        freedom = _count(a, axes, mask) - ddof
        if mask is None and freedom <= 0:
            _warn("Degrees of freedom <= 0 for slice")
        if is_usual and freedom > 0 and a.size:
            found = op(name, a, axis=axes, correction=ddof)
        else:
            found = masked_variance(a, axes, dtype, mask, np.maximum(freedom, 0), mean)
            found = found if name == "var" else square_root(found)
        return finish(found, a, axes, keepdims, out)

    return dispersion


implements(np.var, folds=True)(_dispersion("var"))
implements(np.std, folds=True)(_dispersion("std"))


def _aligned(weights: ndarray, a: ndarray, axes: Shape | None) -> Any:
    """Makes weights that lie along the averaged axes broadcast against the array."""
    if weights.shape == a.shape:
        return weights
    if axes is None or weights.shape != tuple(a.shape[axis] for axis in axes):
        raise invalid("the weights must have the array's shape, or that of the averaged axes")
    shape = [size if axis in axes else 1 for axis, size in enumerate(a.shape)]
    return weights.transpose(np.argsort(axes).tolist()).reshape(shape)


@implements(np.average, folds=True)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False
) -> Any:
    a = as_array(a)
    axes = None if axis is None else normalize_axis_tuple(axis, a.ndim, "axis")
    if weights is None:
        found = mean(a, axes, keepdims=keepdims)
        scale = found.dtype.type(a.size / found.size)
    else:
        weights = _aligned(as_array(weights), a, axes)
        dtype = np.result_type(a.dtype, weights.dtype, *[FLOAT64] * (a.dtype.kind in "biu"))
        scale = weights.sum(axes, dtype, keepdims=keepdims)
        # Weights that are known here are summed here, to spare a round trip.
        local = known(weights)
        if holds_anywhere(lambda x: x == 0, scale if local is None else local.sum(axes, dtype)):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        found = np.multiply(a, weights, dtype=dtype).sum(axes, keepdims=keepdims) / scale
    if returned and found.shape:
        scale = op("broadcast_to", as_array(scale), shape=found.shape)
    return (found, scale) if returned else found


def _variables(m: ndarray, rowvar: bool, dtype: Any, may_be_row: bool) -> ndarray:
    """Lays observations out with a variable in each row."""
    rows = as_array(np.atleast_2d(as_array(m, dtype)))
    return rows if rowvar or may_be_row else as_array(rows.T)


def _observation_weights(weights: Any, name: str, count: int) -> ndarray:
    """Converts and checks the `fweights` or `aweights` of `cov`."""
    given = as_array(weights)
    if (
        name == "fweights"
        and given.dtype.kind == "f"
        and holds_anywhere(lambda x: x % 1 != 0, given)
    ):
        raise _ElementTypeError("fweights must be integer")
    if given.ndim > 1:
        raise RuntimeError(f"cannot handle multidimensional {name}")
    if given.shape[0] != count:
        raise RuntimeError(f"incompatible numbers of samples and {name}")
    if holds_anywhere(lambda x: x < 0, given):
        raise ValueError(f"{name} cannot be negative")
    return as_array(given, FLOAT64)


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    given = [as_array(x) for x in (m, y) if x is not None]
    if ddof is not None and ddof != int(ddof):
        raise ValueError("ddof must be integer")
    if any(x.ndim > 2 for x in given):
        raise invalid("m and y can have at most 2 dimensions")
    dtype = np.result_type(FLOAT64, *[x.dtype for x in given]) if dtype is None else dtype
    x = _variables(given[0], rowvar, dtype, given[0].ndim == 1)
    if not len(x):
        return op("zeros", shape=(0, 0), dtype=FLOAT64)
    for other in given[1:]:
        x = op("concat", x, _variables(other, rowvar, dtype, other.ndim < 2 or len(other) == 1))
    ddof, count = int(not bias) if ddof is None else ddof, x.shape[1]
    weights: Any = None
    reliabilities = None
    if fweights is not None:
        weights = _observation_weights(fweights, "fweights", count)
    if aweights is not None:
        reliabilities = _observation_weights(aweights, "aweights", count)
        weights = reliabilities if weights is None else weights * reliabilities
    centre = average(x, 1, weights, keepdims=True)
    x = as_array(np.subtract(x, centre, out=x.copy()) if centre.dtype != x.dtype else x - centre)
    total = count if weights is None else weights.sum()
    lost = ddof if reliabilities is None else ddof * (reliabilities * weights).sum() / total
    if weights is None and total <= lost:
        _warn("Degrees of freedom <= 0 for slice")
    products = x @ (x if weights is None else x * weights).T.conj()
    scaled = products * np.divide(1.0, np.maximum(total - lost, 0))
    return op("reshape", as_array(scaled, products.dtype), shape=products.shape * (len(x) > 1))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(c.diagonal().real)
    c = c / deviations[:, None] / deviations
    for part in (c.real, c.imag) if c.dtype.kind == "c" else (c,):
        part.clip(-1, 1, out=part)
    return c
