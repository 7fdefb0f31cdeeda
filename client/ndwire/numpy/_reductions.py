"""Sums, products, extremes and tests along axes, and their running forms."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ndwire.numpy._convert import as_array, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._folds import UNSET, accumulate, is_plain, is_set, plain, reduce, to_axes
from ndwire.ops.dtypes import BOOL
from ndwire.ops.spec import invalid

Function = Callable[..., Any]


def _total(name: str, reference: np.ufunc) -> Function:
    """Makes `sum` or `prod`."""

    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = UNSET,
        where: Any = True,
    ) -> Any:
        if dtype is out is None and initial is UNSET and where is True and is_plain(a, axis):
            return plain(name, a, axis, keepdims)
        return reduce(reference, a, axis, dtype, out, keepdims, initial, where)

    return total


def _extreme(name: str, reference: np.ufunc) -> Function:
    """Makes `max` or `min`."""

    def extreme(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = UNSET,
        where: Any = True,
    ) -> Any:
        has_options = out is not None or initial is not UNSET or where is not True
        if not has_options and is_plain(a, axis) and a._dtype.kind != "c":
            return plain(name, a, axis, keepdims)
        return reduce(reference, a, axis, None, out, keepdims, initial, where)

    return extreme


def _test(name: str, reference: np.ufunc) -> Function:
    """Makes `any` or `all`."""

    def test(
        a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
    ) -> Any:
        if out is None and where is True and is_plain(a, axis):
            return plain(name, a, axis, keepdims)
        return reduce(reference, a, axis, BOOL, out, keepdims, where=where)

    return test


def _arg_extreme(name: str, reference: np.ufunc) -> Function:
    """Makes `argmax` or `argmin`."""

    def arg_extreme(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        if out is None and is_plain(a, axis) and a._dtype.kind != "c":
            return plain(name, a, axis, keepdims)
        a, search = as_array(a), name
        axes = to_axes(a, None if axis is None else operator.index(axis))
        if any(a.shape[each] == 0 for each in axes):
            raise ValueError(f"attempt to get {name} of an empty sequence")
        if out is not None and not np.can_cast(getattr(out, "dtype", object), np.intp):
            raise TypeError("out must be an array of integers")
        if a.dtype.kind == "c":
            a, search = (
                as_array((a == reduce(reference, a, axes, keepdims=True)) | (a != a)),
                "argmax",
            )
        axis = axes[0] if len(axes) == 1 else None
        return result(op(search, a, axis=axis, keepdims=is_set(keepdims)), out, "unsafe")

    return arg_extreme


def _running(name: str, reference: np.ufunc) -> Function:
    """Makes `cumsum` or `cumprod`."""

    def running(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        a = as_array(a)
        if a.ndim != 1 and (axis is None or not a.ndim):
            a = op("reshape", a, shape=[a.size])
        if dtype is out is None and is_plain(a, axis):
            return op(name, a, axis=axis)
        return accumulate(reference, a, 0 if axis is None else axis, dtype, out)

    return running


def _cumulative(reference: np.ufunc) -> Function:
    """Makes `cumulative_sum` or `cumulative_prod`."""

    def cumulative(
        x: Any,
        /,
        *,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        include_initial: bool = False,
    ) -> Any:
        x = as_array(np.atleast_1d(as_array(x)))
        if axis is None and x.ndim > 1:
            raise invalid("axis is required for more than one dimension")
        return accumulate(reference, x, axis or 0, dtype, out, bool(include_initial))

    return cumulative


for _reference, _function in (
    (np.sum, _total("sum", np.add)),
    (np.prod, _total("prod", np.multiply)),
    (np.max, _extreme("max", np.maximum)),
    (np.amax, _extreme("max", np.maximum)),
    (np.min, _extreme("min", np.minimum)),
    (np.amin, _extreme("min", np.minimum)),
    (np.any, _test("any", np.logical_or)),
    (np.all, _test("all", np.logical_and)),
    (np.argmax, _arg_extreme("argmax", np.maximum)),
    (np.argmin, _arg_extreme("argmin", np.minimum)),
    (np.cumsum, _running("cumulative_sum", np.add)),
    (np.cumprod, _running("cumulative_prod", np.multiply)),
    (np.cumulative_sum, _cumulative(np.add)),
    (np.cumulative_prod, _cumulative(np.multiply)),
):
    implements(_reference, folds=True)(_function)


@implements(np.ptp, folds=True)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    a = as_array(a)
    largest = reduce(np.maximum, a, axis, None, out, keepdims)
    return np.subtract(largest, reduce(np.minimum, a, axis, keepdims=keepdims), out)


@implements(np.count_nonzero, folds=True)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(as_array(as_array(a), BOOL), axis, keepdims=keepdims)
