"""The reductions that leave NaN out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, holds_anywhere, op, order_like, with_order
from ndwire.numpy._dispatch import implements
from ndwire.numpy._folds import UNSET, finish, reduce, to_axes, to_mask
from ndwire.numpy._moments import chosen_ddof, masked_mean, masked_variance

Function = Callable[..., Any]


def _filled(a: ndarray, number: float) -> ndarray:
    """Puts a number in place of each NaN."""
    if a.dtype.kind not in "fc":
        return a
    return with_order(op("where", op("isnan", a), number, a), order_like(a))


def _present(a: ndarray, dtype: Any, out: Any, where: Any) -> ndarray:
    """Marks the elements of a mean or a variance, whose result must be able to hold NaN."""
    for given in (dtype, getattr(out, "dtype", None)):
        if given is not None and np.dtype(given).kind not in "fc":
            raise TypeError("for inexact numbers, dtype and out must be inexact")
    numbers, mask = op("equal", a, a), to_mask(where, a)
    return as_array(numbers if mask is None else numbers & mask)


def _total(function: Function, identity: int) -> Function:
    """Makes a sum or a product in which NaN counts as the identity."""

    def total(a: Any, *args: Any, **kwargs: Any) -> Any:
        return function(_filled(as_array(a), identity), *args, **kwargs)

    return total


def _extreme(reference: np.ufunc) -> Function:
    """Makes `nanmax` or `nanmin`."""

    def extreme(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = UNSET,
        where: Any = True,
    ) -> Any:
        return reduce(reference, a, axis, None, out, keepdims, initial, where)

    return extreme


def _arg_extreme(function: Function, worst: float) -> Function:
    """Makes `nanargmax` or `nanargmin`."""

    def arg_extreme(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        a = as_array(a)
        if a.dtype.kind in "fc" and a.size and holds_anywhere(lambda x: (x != x).all(axis), a):
            raise ValueError("All-NaN slice encountered")
        return function(_filled(a, worst), axis, out, keepdims=keepdims)

    return arg_extreme


def _nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Any:
    a = as_array(a)
    if a.dtype.kind not in "fc":
        return np.mean(a, axis, dtype, out, keepdims, where=where)
    axes, mask = to_axes(a, axis), _present(a, dtype, out, where)
    return finish(masked_mean(a, axes, dtype, mask), a, axes, keepdims, out)


def _dispersion(function: Function) -> Function:
    """Makes `nanvar` from `var`, or `nanstd` from `std`."""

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
        a, ddof = as_array(a), chosen_ddof(ddof, correction)
        if a.dtype.kind not in "fc":
            return function(a, axis, dtype, out, ddof, keepdims, where=where, mean=mean)
        axes, mask = to_axes(a, axis), _present(a, dtype, out, where)
        freedom = op("sum", mask, axis=axes, keepdims=True) - ddof
        divisor = np.where(freedom > 0, freedom, math.nan)
        centre = mean if mean is UNSET else as_array(mean, a.dtype)
        found: Any = masked_variance(a, axes, dtype, mask, divisor, centre)
        return finish(found if function is np.var else np.sqrt(found), a, axes, keepdims, out)

    return dispersion


for _reference, _function in (
    (np.nansum, _total(np.sum, 0)),
    (np.nanprod, _total(np.prod, 1)),
    (np.nancumsum, _total(np.cumsum, 0)),
    (np.nancumprod, _total(np.cumprod, 1)),
    (np.nanmax, _extreme(np.fmax)),
    (np.nanmin, _extreme(np.fmin)),
    (np.nanargmax, _arg_extreme(np.argmax, -math.inf)),
    (np.nanargmin, _arg_extreme(np.argmin, math.inf)),
    (np.nanmean, _nanmean),
    (np.nanvar, _dispersion(np.var)),
    (np.nanstd, _dispersion(np.std)),
):
    implements(_reference, folds=True)(_function)
