"""Differences, derivatives, integrals and interpolation of sampled functions."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._ragged import require_sized
from ndwire.numpy._views import broadcast_to
from ndwire.ops.spec import invalid, resized

_UNSET: Any = object()


def _cut(x: ndarray, axis: int, start: int | None, stop: int | None) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def _along(vector: ndarray, axis: int, ndim: int) -> Any:
    """Lays a vector along one axis, so that it broadcasts along the others."""
    return vector.reshape(resized((1,) * ndim, axis, vector.size))


def _as_operand(x: Any) -> Any:
    """Converts an array-like. A Python number stays one, and so takes the other operand's dtype."""
    return x if type(x) in (int, float, complex) else as_array(x)


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = _UNSET, append: Any = _UNSET) -> Any:
    x: Any = as_array(a)
    if n == 0:
        return x
    if n < 0 or not x.ndim:
        raise invalid("n must not be negative, and a needs an axis")
    axis = normalize_axis_index(axis, x.ndim)
    parts = [as_array(part) for part in (prepend, x, append) if part is not _UNSET]
    if len(parts) > 1:
        edge = resized(x.shape, axis, 1)
        x = np.concatenate([p if p.ndim else broadcast_to(p, edge) for p in parts], axis)
    difference = operator.ne if x.dtype.kind == "b" else operator.sub
    for _ in range(min(n, x.shape[axis] + 1)):
        x = difference(_cut(x, axis, 1, None), _cut(x, axis, None, -1))
    return x


def _even_derivative(f: ndarray, axis: int, step: Any, order: int) -> list[Any]:
    """Gives the derivative at the first sample, at the inner ones and at the last, for one step."""
    inner = (_cut(f, axis, 2, None) - _cut(f, axis, None, -2)) / (2.0 * step)
    f0, f1, f2 = (_cut(f, axis, i, i + 1) for i in range(3))
    e0, e1, e2 = (_cut(f, axis, ~i, -i or None) for i in range(3))
    if order == 1:
        return [(f1 - f0) / step, inner, (e0 - e1) / step]
    first = -1.5 / step * f0 + 2.0 / step * f1 - 0.5 / step * f2
    return [first, inner, 0.5 / step * e2 - 2.0 / step * e1 + 1.5 / step * e0]


def _uneven_derivative(f: ndarray, axis: int, steps: ndarray, order: int) -> list[Any]:
    """Does the same for a step between each two samples, by a parabola through each three."""
    is_even = op("all", steps == steps[:1])
    steps = _along(steps, axis, f.ndim)

    def triples(start: int | None, stop: int | None) -> list[Any]:
        samples = [_cut(f, axis, i, i - 2 or None) for i in range(3)]
        gaps = [_cut(steps, axis, i, i - 1 or None) for i in range(2)]
        return [_cut(x, axis, start, stop) for x in (*samples, *gaps)]

    f0, f1, f2, p, q = triples(None, None)
    # Even steps give the middle sample no part, even if it is NaN.
    middle = op("where", is_even, 0, (q - p) / (p * q) * f1)
    inner = -q / (p * (p + q)) * f0 + middle + p / (q * (p + q)) * f2
    if order == 1:
        first = diff(_cut(f, axis, None, 2), axis=axis) / _cut(steps, axis, None, 1)
        last = diff(_cut(f, axis, -2, None), axis=axis) / _cut(steps, axis, -1, None)
        return [first, inner, last]
    f0, f1, f2, p, q = triples(None, 1)
    first = -(2 * p + q) / (p * (p + q)) * f0 + (p + q) / (p * q) * f1 - p / (q * (p + q)) * f2
    f0, f1, f2, p, q = triples(-1, None)
    last = q / (p * (p + q)) * f0 - (p + q) / (p * q) * f1 + (2 * q + p) / (q * (p + q)) * f2
    return [first, inner, last]


def _derivative(f: ndarray, axis: int, spacing: Any, order: int) -> Any:
    if f.shape[axis] <= order:
        raise invalid("an axis needs more samples than edge_order")
    if not getattr(spacing, "ndim", 0):
        parts = _even_derivative(f, axis, spacing, order)
    elif spacing.shape == (f.shape[axis],):
        steps = diff(as_array(spacing, float) if spacing.dtype.kind in "iu" else spacing)
        parts = _uneven_derivative(f, axis, steps, order)
    else:
        raise invalid("coordinates must be a vector as long as their axis")
    return op("concat", *[as_array(part, f.dtype) for part in parts], axis=axis)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f, spacings = as_array(f), list(map(_as_operand, varargs or [1.0]))
    require_sized(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise invalid("give one spacing or one for each axis, and an edge_order of 1 or 2")
    if f.dtype.kind in "iu":
        f = as_array(f, float)
    found = [_derivative(f, *each, edge_order) for each in zip(axes, spacings, strict=True)]
    return found[0] if len(found) == 1 else tuple(found)


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = as_array(y)
    index = range(y.ndim)[axis]
    if x is None:
        widths = _as_operand(dx)
    elif (x := as_array(x)).ndim == 1:
        widths = _along(diff(x), index, y.ndim)
    else:
        widths = diff(x, axis=axis)
    return (widths * (_cut(y, index, 1, None) + _cut(y, index, None, -1)) / 2.0).sum(axis)


def _one_period(xp: ndarray, fp: ndarray, period: Any) -> tuple[Any, Any]:
    """Sorts periodic samples into one period, and adds the nearest one beyond each end."""
    xp = xp % period
    order = op("argsort", xp)
    xp, fp = op("take", xp, order), op("take", fp, order)
    return op("concat", xp[-1:] - period, xp, xp[:1] + period), op("concat", fp[-1:], fp, fp[:1])


@implements(np.interp)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    x, xp, fp = as_array(x), as_array(xp), as_array(fp)
    if "c" in (x.dtype.kind, xp.dtype.kind) or xp.ndim != 1 or xp.shape != fp.shape or period == 0:
        raise invalid("x and xp must be real, xp and fp vectors of one length, and period not 0")
    dtype = np.dtype(complex if fp.dtype.kind == "c" else float)
    x, xp, fp = as_array(x, float), as_array(xp, float), as_array(fp, dtype)
    if not x.size:
        return x.astype(dtype)
    if period is not None:
        x, left, right = x % abs(period), None, None
        xp, fp = _one_period(xp, fp, abs(period))
    if dtype.kind == "c":
        y = op("empty", shape=x.shape, dtype=dtype)
        y.real, y.imag = op("interp", x, xp, fp.real), op("interp", x, xp, fp.imag)
    else:
        y = op("interp", x, xp, fp)
    if left is not None:
        y = op("where", x < xp[0], as_array(left, dtype), y)
    if right is not None:
        y = op("where", x > xp[-1], as_array(right, dtype), y)
    return result(y)
