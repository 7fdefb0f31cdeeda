"""Kernels that add up powers of elements: norms, variances and standard deviations."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any

from ndwire.ops.dtypes import (
    FLOAT64,
    UINT64,
    double_dtype,
    float_limits,
    inexact_dtype,
    working_dtype,
)
from ndwire.ops.families.reduction import degrees_of_freedom, reduced_count
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.folds import Fold, Reducer, Reduction, run_reduction
from ndwire_server.kernels.ranges import exponent_of, is_within, larger_part, ldexp

_TINY = float(float_limits(FLOAT64).tiny)


def _double(x: DeviceArray) -> DeviceArray:
    return x.astype(double_dtype(x.dtype), copy=False)


def _mapped(fold: Fold, change: Callable[[DeviceArray], DeviceArray]) -> Fold:
    """The same pass over elements that are changed first."""
    return lambda each, combine: fold(lambda block: each(change(block)), combine)


def _sum_of_squares(device: Device, axes: Shape, ndim: int) -> Callable[[Fold], DeviceArray]:
    """In double precision, which holds the square of any narrower number."""
    xp, is_cpu, every = device.xp, device.kind == "cpu", list(range(ndim))
    kept = [axis for axis in every if axis not in axes]
    restore = (*[None if axis in axes else slice(None) for axis in every], ...)

    def squares(x: DeviceArray) -> DeviceArray:
        if x.dtype.kind == "c":
            return squares(x.real) + squares(x.imag)
        if is_cpu:
            # It makes no array of the squares, which CuPy's would.
            return xp.einsum(x, every, x, every, kept)[restore]
        return (x * x).sum(axis=axes, keepdims=True)

    return lambda fold: fold(lambda block: squares(_double(block)), xp.add)


def _scaled(xp: Any, fold: Fold, axes: Shape) -> tuple[Fold, DeviceArray]:
    """The elements over the power of two that takes the largest below 1, and its exponent."""
    peak = fold(lambda block: larger_part(xp, block).max(axis=axes, keepdims=True), xp.maximum)
    exponent = exponent_of(xp, peak)
    return _mapped(fold, lambda block: ldexp(xp, block, -exponent)), exponent


def _euclidean(device: Device, step: Step, axes: Shape) -> Reduction:
    xp, (x,) = device.xp, filter(None, step.inputs)
    squares, count = _sum_of_squares(device, axes, x.ndim), reduced_count(x, axes)
    is_safe = x.dtype != double_dtype(x.dtype) or not count

    def compute(fold: Fold) -> DeviceArray:
        total = squares(fold)
        if is_safe or is_within(total, count * _TINY):
            return xp.sqrt(total)
        fold, exponent = _scaled(xp, fold, axes)
        return ldexp(xp, xp.sqrt(squares(fold)), exponent)

    return Reduction(compute)


def _norm(device: Device, step: Step, axes: Shape) -> Reduction:
    xp, order, (x,) = device.xp, step.attrs["ord"], filter(None, step.inputs)
    if order == 2:
        return _euclidean(device, step, axes)
    dtype, count = working_dtype(inexact_dtype(x.dtype)), reduced_count(x, axes)
    least = count * float(float_limits(dtype).tiny)
    total = methodcaller("sum", axis=axes, keepdims=True, dtype=FLOAT64)
    extreme = methodcaller("max" if order > 0 else "min", axis=axes, keepdims=True)
    combine = xp.maximum if order > 0 else xp.minimum

    def compute(fold: Fold) -> DeviceArray:
        if not order:
            return fold(lambda block: total(block != 0), xp.add)
        sizes = _mapped(fold, lambda block: xp.abs(block.astype(dtype, copy=False)))
        if order == 1 or (order > 0 and not count):
            return sizes(total, xp.add)
        if math.isinf(order):
            return sizes(extreme, combine)
        powers = sizes(lambda block: total(xp.power(block, order)), xp.add)
        plain = xp.power(powers, 1 / order)
        if not count or is_within(powers, least):
            return plain
        sizes = _mapped(fold, lambda block: xp.abs(_double(block)))
        peak = sizes(extreme, combine)
        scale = xp.where(xp.isfinite(peak) & (peak != 0), peak, 1.0)
        scaled = sizes(lambda block: total(xp.power(block / scale, order)), xp.add)
        is_sound = xp.isfinite(powers) & (powers >= least)
        return xp.where(is_sound, plain, xp.power(scaled, 1 / order) * scale)

    return Reduction(compute)


def _spread(device: Device, step: Step, axes: Shape) -> Reduction:
    xp, is_std, (x,) = device.xp, step.op.name == "std", filter(None, step.inputs)
    squares, count = _sum_of_squares(device, axes, x.ndim), reduced_count(x, axes)
    divisor = degrees_of_freedom(count, step.attrs["correction"])
    total = methodcaller("sum", axis=axes, keepdims=True, dtype=double_dtype(x.dtype))
    first = itemgetter((*[slice(1 if axis in axes else None) for axis in range(x.ndim)], ...))
    is_safe = x.dtype != double_dtype(x.dtype) or not count
    is_long = x.dtype.kind in "iu" and x.dtype.itemsize == 8

    def squared_deviations(fold: Fold) -> DeviceArray:
        mean = fold(total, xp.add) / count
        return squares(_mapped(fold, lambda block: block - mean))

    def compute(fold: Fold) -> DeviceArray:
        if is_long and count:
            # A double may not tell these integers apart, but their distances from the least fit.
            least = fold(methodcaller("min", axis=axes, keepdims=True), xp.minimum)
            fold = _mapped(fold, lambda block: xp.subtract(block, least).astype(UINT64))
        deviations = squared_deviations(fold)
        if is_safe or is_within(deviations, count * _TINY):
            return xp.sqrt(deviations / divisor) if is_std else deviations / divisor
        fold, exponent = _scaled(xp, fold, axes)
        # The mean of equal elements may be rounded, and scaling up would make that error huge.
        origin = fold(first, lambda earlier, later: earlier)
        variance = squared_deviations(_mapped(fold, lambda block: block - origin)) / divisor
        return (
            ldexp(xp, xp.sqrt(variance), exponent) if is_std else ldexp(xp, variance, 2 * exponent)
        )

    return Reduction(compute)


REDUCERS: dict[str, Reducer] = {"vector_norm": _norm, "var": _spread, "std": _spread}
KERNELS: Kernels = {name: partial(run_reduction, reducer) for name, reducer in REDUCERS.items()}
