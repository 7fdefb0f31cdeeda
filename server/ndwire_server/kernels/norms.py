"""Kernels that add up powers of elements: norms, variances and standard deviations."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

from ndwire.ops.dtypes import (
    FLOAT64,
    UINT64,
    Dtype,
    double_dtype,
    float_limits,
    inexact_dtype,
    is_inexact,
    real_dtype,
    working_dtype,
)
from ndwire.ops.families.reduction import degrees_of_freedom, reduced_count
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.direct import DirectCalls, when_small
from ndwire_server.kernels.folds import (
    Fold,
    Reducer,
    Reduction,
    direct_reduction,
    in_small_blocks,
    run_reduction,
    single_block,
)
from ndwire_server.kernels.ranges import exponent_of, is_within, larger_part, ldexp

# The most terms that are added in single precision: by BLAS, over many accumulators, and in one.
_DOT_TERMS, _SERIAL_TERMS = 1024, 64


def _double(x: DeviceArray) -> DeviceArray:
    return x.astype(double_dtype(x.dtype), copy=False)


def _mapped(fold: Fold, change: Callable[[DeviceArray], DeviceArray]) -> Fold:
    """Makes a fold that changes each block before it is reduced."""
    return lambda each, combine: fold(lambda block: each(change(block)), combine)


def _dots(xp: Any, rows: DeviceArray) -> DeviceArray:
    """Sums the squares of each row of a host array, by BLAS."""
    count, rest = divmod(rows.shape[-1], _DOT_TERMS)
    if rows.shape[-1] <= _DOT_TERMS:
        return xp.vecdot(rows, rows).astype(FLOAT64)
    pieces = rows[..., rest:].reshape(*rows.shape[:-1], count, _DOT_TERMS)
    total = xp.add.reduce(xp.vecdot(pieces, pieces), -1, FLOAT64)
    return total + _dots(xp, rows[..., :rest]) if rest else total


def _are_last(axes: Shape, ndim: int) -> bool:
    return min(axes, default=ndim) == ndim - len(axes)


def _sum_of_squares(device: Device, axes: Shape, ndim: int) -> Callable[[Fold], DeviceArray]:
    """Makes a function that sums a fold's squared magnitudes along the axes.

    The totals are doubles, but each short run of terms is added in its own precision.
    """
    xp, is_cpu, every = device.xp, device.kind == "cpu", list(range(ndim))
    kept = [axis for axis in every if axis not in axes]
    restore = (*[None if axis in axes else slice(None) for axis in every], ...)
    are_rows, total = _are_last(axes, ndim), device.reducer("sum", axes, FLOAT64)

    def squares(x: DeviceArray) -> DeviceArray:
        x = x if x.dtype.kind in "fc" else _double(x)
        if is_cpu and are_rows and x.size and x.flags.c_contiguous:
            rows = x.reshape(*x.shape[: len(kept)], -1)
            return _dots(xp, rows.view(real_dtype(x.dtype)) if x.dtype.kind == "c" else rows)[
                restore
            ]
        if x.dtype.kind == "c":
            return squares(x.real) + squares(x.imag)
        if not is_cpu:
            return total(x * x)
        x = x if math.prod([x.shape[axis] for axis in axes]) <= _SERIAL_TERMS else _double(x)
        return _double(xp.einsum(x, every, x, every, kept))[restore]

    return lambda fold: fold(squares, xp.add)


def _least_total(x: Spec, count: int) -> float:
    """Finds the least sum of powers that has lost nothing that matters to underflow."""
    return count * float(float_limits(working_dtype(inexact_dtype(x.dtype))).tiny)


def _scaled(xp: Any, fold: Fold, maximum: Callable[..., DeviceArray]) -> tuple[Fold, DeviceArray]:
    """Scales a fold's elements by the power of two that takes the largest below 1.

    Returns the scaled fold, and the exponent that undoes it.
    """
    peak = fold(lambda block: maximum(larger_part(xp, _double(block))), xp.maximum)
    exponent = exponent_of(xp, peak)
    return _mapped(fold, lambda block: ldexp(xp, _double(block), -exponent)), exponent


def _euclidean(device: Device, step: Step, axes: Shape) -> Reduction:
    xp, (x,) = device.xp, filter(None, step.inputs)
    squares, count = _sum_of_squares(device, axes, x.ndim), reduced_count(x, axes)
    least, pieces = _least_total(x, count), in_small_blocks(device, axes)
    maximum = device.reducer("max", axes)
    may_dot = device.kind == "cpu" and is_inexact(x.dtype) and _are_last(axes, x.ndim)

    def of_block(block: DeviceArray) -> DeviceArray:
        # BLAS reads contiguous rows where they lie, so those need not be cut up.
        return squares(
            single_block(block) if block.flags.c_contiguous else pieces(single_block(block))
        )

    def compute(fold: Fold) -> DeviceArray:
        total = fold(of_block, xp.add) if may_dot else squares(fold)
        if not count or is_within(total, least):
            return xp.sqrt(total)
        fold, exponent = _scaled(xp, pieces(fold), maximum)
        return ldexp(xp, xp.sqrt(squares(fold)), exponent)

    return Reduction(compute, copies=not may_dot)


def _norm(device: Device, step: Step, axes: Shape) -> Reduction:
    xp, order, (x,) = device.xp, step.attrs["ord"], filter(None, step.inputs)
    if order == 2:
        return _euclidean(device, step, axes)
    dtype, count = working_dtype(inexact_dtype(x.dtype)), reduced_count(x, axes)
    least = _least_total(x, count)
    total = device.reducer("sum", axes, FLOAT64)
    extreme = device.reducer("max" if order > 0 else "min", axes)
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
        is_valid = xp.isfinite(powers) & (powers >= least)
        return xp.where(is_valid, plain, xp.power(scaled, 1 / order) * scale)

    return Reduction(compute)


def _dispersion(device: Device, step: Step, axes: Shape) -> Reduction:
    """Chooses the arithmetic of `var` or `std`."""
    xp, is_std, (x,) = device.xp, step.op.name == "std", filter(None, step.inputs)
    squares, count = _sum_of_squares(device, axes, x.ndim), reduced_count(x, axes)
    divisor = degrees_of_freedom(count, step.attrs["correction"])
    total = device.reducer("sum", axes, double_dtype(x.dtype))
    minimum, maximum = device.reducer("min", axes), device.reducer("max", axes)
    first = itemgetter((*[slice(1 if axis in axes else None) for axis in range(x.ndim)], ...))
    least = _least_total(x, count)
    is_64_bit = x.dtype.kind in "iu" and x.dtype.itemsize == 8

    working = working_dtype(inexact_dtype(x.dtype))

    def squared_deviations(fold: Fold, dtype: Dtype) -> DeviceArray:
        mean = fold(total, xp.add) / count
        centre = mean.astype(dtype, copy=False)
        about_centre = squares(_mapped(fold, lambda block: block - centre))
        return (
            about_centre
            if dtype == mean.dtype
            else about_centre - count * xp.square(xp.abs(mean - centre))
        )

    def compute(fold: Fold) -> DeviceArray:
        if is_64_bit and count:
            # A double may not tell these integers apart, but their distances from the least fit.
            lowest = fold(minimum, xp.minimum)
            fold = _mapped(fold, lambda block: xp.subtract(block, lowest).astype(UINT64))
        deviations = squared_deviations(fold, working)
        if not count or is_within(deviations, least):
            return xp.sqrt(deviations / divisor) if is_std else deviations / divisor
        fold, exponent = _scaled(xp, fold, maximum)
        # The mean of equal elements may be rounded, and scaling up would make that error huge.
        origin = fold(first, lambda earlier, later: earlier)
        shifted = _mapped(fold, lambda block: block - origin)
        variance = squared_deviations(shifted, double_dtype(x.dtype)) / divisor
        return (
            ldexp(xp, xp.sqrt(variance), exponent) if is_std else ldexp(xp, variance, 2 * exponent)
        )

    return Reduction(compute)


_REDUCERS: dict[str, Reducer] = {"vector_norm": _norm, "var": _dispersion, "std": _dispersion}
KERNELS: Kernels = {name: partial(run_reduction, reducer) for name, reducer in _REDUCERS.items()}
DIRECT_CALLS: DirectCalls = {
    name: when_small(partial(direct_reduction, reducer)) for name, reducer in _REDUCERS.items()
}
