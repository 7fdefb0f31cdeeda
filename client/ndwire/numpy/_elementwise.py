"""Functions of each element that are not ufuncs."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, as_operand, op, order_like, result, with_order
from ndwire.numpy._dispatch import implements
from ndwire.ops.dtypes import inexact_dtype
from ndwire.ops.spec import invalid


@implements(np.nan_to_num, folds=True)
def nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if not copy and type(x) is not ndarray and isinstance(x, np.ndarray):
        return np.nan_to_num(x, copy, nan, posinf, neginf)
    a = as_array(x).copy("K") if copy else as_array(x)
    if a.dtype.kind in "fc":
        largest = float(np.finfo(a.dtype).max)
        highest, lowest = (
            largest if posinf is None else posinf,
            -largest if neginf is None else neginf,
        )
        for part in (a.real, a.imag) if a.dtype.kind == "c" else (a,):
            finite = np.where(part == math.inf, highest, np.where(part == -math.inf, lowest, part))
            part[...] = np.where(np.isnan(part), nan, finite)
    return result(a)


@implements(np.real_if_close, folds=True)
def real_if_close(a: Any, tol: Any = 100) -> Any:
    a = as_array(a)
    if a.dtype.kind != "c":
        return a
    limit = tol * np.finfo(a.dtype).eps if tol > 1 else tol
    return a.real if (abs(a.imag) < limit).all() else a


@implements(np.angle, folds=True)
def angle(z: Any, deg: bool = False) -> Any:
    z = as_operand(z)
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / math.pi) if deg else radians


@implements(np.sinc, folds=True)
def sinc(x: Any) -> Any:
    phase = as_array(x) * math.pi
    is_zero = phase == 0
    # Dividing 0 by 0 would spoil the gradient, even though that quotient is not chosen.
    phase = np.where(is_zero, 1, phase)
    return result(np.where(is_zero, 1, np.sin(phase) / phase))


@implements(np.i0, folds=True)
def i0(x: Any) -> Any:
    x = as_array(x)
    if x.dtype.kind == "c":
        raise invalid("i0 takes no complex numbers")
    return with_order(op("i0", as_array(x, inexact_dtype(x.dtype))), order_like(x))


@implements(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = math.tau) -> Any:
    p = as_array(p)
    if not p.ndim:
        raise invalid("p needs at least one dimension")
    later = (*[slice(None)] * normalize_axis_index(axis, p.ndim), slice(1, None))
    jumps = op("diff", p, axis=axis)
    dtype = np.result_type(jumps.dtype, getattr(period, "dtype", period))
    half = period // 2 if dtype.kind in "iu" else period / 2
    wrapped = (jumps + half) % period - half
    # A jump of just half a period could go either way, so it keeps its direction.
    wrapped = np.where((wrapped == -half) & (jumps > 0) & (2 * half == period), half, wrapped)
    is_small = abs(jumps) < (period / 2 if discont is None else discont)
    unwrapped = p.astype(dtype)
    unwrapped[later] = p[later] + np.where(is_small, 0, wrapped - jumps).cumsum(axis)
    return unwrapped
