"""Kernels that combine elements along axes."""

import math
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

from ndwire.ops.dtypes import BOOL, FLOAT64, Dtype, double_dtype, is_inexact, working_dtype
from ndwire.ops.families.reduction import may_leave_range, reduced_axes, reduced_count
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.direct import DirectCall, DirectCalls, when_small
from ndwire_server.kernels.folds import (
    Fold,
    Reducer,
    Reduction,
    direct_reduction,
    in_small_blocks,
    is_plain_reduction,
    run_reduction,
)
from ndwire_server.kernels.ranges import Scaled, frexp, ldexp, scaled_product, with_fallback
from ndwire_server.kernels.tiles import copy, map_rows, widened

_EMPTY_RESULTS = {"sum": 0, "mean": math.nan, "prod": 1, "all": True, "any": False}
_COMBINE = {"max": "maximum", "min": "minimum", "all": "logical_and", "any": "logical_or"}
# No tensor has as many elements as two to this power, so terms that are scaled by it sum safely.
_HEADROOM = 64
# The product of this many mantissas is still a normal double.
_MANTISSAS = 1000


def _accumulator(dtype: Dtype) -> Dtype:
    # NumPy adds along an outer axis one row at a time, which in float32 drifts by whole percents.
    return double_dtype(dtype) if is_inexact(dtype) else dtype


def _selection(device: Device, step: Step, axes: Shape) -> Reduction:
    """Chooses the arithmetic of `max`, `min`, `all` or `any`."""
    name, (x,) = step.op.name, filter(None, step.inputs)
    combine, converts = getattr(device.xp, _COMBINE[name]), x.dtype.kind == "c"
    extreme = device.reducer(name, axes)

    def select(block: DeviceArray) -> DeviceArray:
        # Not `out=`: for a column-major input, CuPy rewrites that array's strides.
        return extreme(block.astype(BOOL) if converts else block)

    return Reduction(lambda fold: fold(select, combine), copies=converts)


def _sum(device: Device, step: Step, axes: Shape) -> Reduction:
    """Chooses the arithmetic of `sum` or `mean`."""
    xp, dtype, (x,) = device.xp, _accumulator(step.out.dtype), filter(None, step.inputs)
    count = reduced_count(x, axes) if step.op.name == "mean" else 1
    total = device.reducer("sum", axes, dtype)
    pieces = in_small_blocks(device, axes)

    def plain(fold: Fold) -> DeviceArray:
        return fold(total, xp.add) / count if count > 1 else fold(total, xp.add)

    def rescaled(fold: Fold) -> DeviceArray:
        first = plain(fold)
        second = pieces(fold)(lambda block: total(ldexp(xp, block, -_HEADROOM)), xp.add)
        second = ldexp(xp, second / count if count > 1 else second, _HEADROOM)
        return xp.where(xp.isfinite(first), first, second)

    if may_leave_range("sum", x.dtype, dtype):
        return Reduction(with_fallback(device, plain, rescaled, underflow=False), copies=False)
    return Reduction(plain, copies=False)


def _scaled_prod(xp: Any, axes: Shape, block: DeviceArray) -> Scaled:
    """Multiplies a block along the axes as mantissas and exponents, so that it cannot overflow."""
    mantissa, exponent = frexp(xp, block)
    exponent = exponent.sum(axis=axes, keepdims=True)
    for axis in axes:
        while mantissa.shape[axis] > 1:
            rows = mantissa.swapaxes(0, axis)
            half = len(rows) // 2
            paired = rows[:half] * rows[half : 2 * half]
            if len(rows) % 2:
                paired[:1] *= rows[-1:]
            mantissa, more = frexp(xp, paired.swapaxes(0, axis))
            exponent = exponent + more.sum(axis=axes, keepdims=True)
    return mantissa, exponent


def _prod(device: Device, step: Step, axes: Shape) -> Reduction:
    xp, dtype, pieces = device.xp, _accumulator(step.out.dtype), in_small_blocks(device, axes)
    product = device.reducer("prod", axes, dtype)

    def plain(fold: Fold) -> DeviceArray:
        return fold(product, xp.multiply)

    def rescaled(fold: Fold) -> DeviceArray:
        scaled = pieces(fold)(
            lambda block: _scaled_prod(xp, axes, block.astype(dtype)), partial(scaled_product, xp)
        )
        return ldexp(xp, *scaled)

    if is_inexact(dtype):
        return Reduction(with_fallback(device, plain, rescaled, underflow=True), copies=False)
    return Reduction(plain, copies=False)


_REDUCERS: dict[str, Reducer] = {
    **dict.fromkeys(_COMBINE, _selection),
    "sum": _sum,
    "mean": _sum,
    "prod": _prod,
}


def _is_count(device: Device, step: Step, x: Spec) -> bool:
    """Says whether a step sums all of a host mask."""
    return step.op.name == "sum" and x.dtype == BOOL and step.out.size == 1 and device.kind == "cpu"


def _count(xp: Any, out: Spec, mask: DeviceArray) -> DeviceArray:
    """Counts many elements in an instruction, where a sum would convert each of them."""
    return xp.array(xp.count_nonzero(mask)).astype(out.dtype).reshape(out.shape)


def _reduce(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    name, (spec,) = step.op.name, filter(None, step.inputs)
    if not reduced_axes(spec, step.attrs["axis"]):
        return copy(device, x, step.out.dtype)
    if not x.size:
        value = device.xp.full((), _EMPTY_RESULTS.get(name, 0))
        return copy(device, device.xp.broadcast_to(value, step.out.shape), step.out.dtype)
    if _is_count(device, step, spec):
        return _count(device.xp, step.out, x)
    return run_reduction(_REDUCERS[name], device, step, x)


def _arg_extreme(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    axis, find = step.attrs["axis"], device.function(step.op.name)
    if axis is None:
        x, axis = x.reshape(-1), 0
    shape = list(x.shape)
    shape[axis] = 1
    out = device.empty(tuple(shape), step.out.dtype)
    map_rows(device, out, x, axis, lambda rows: find(widened(device, rows), axis=-1, keepdims=True))
    return out.reshape(step.out.shape)


def _rescaled_cumsum(device: Device, rows: DeviceArray, dtype: Dtype) -> DeviceArray:
    """Computes running sums, and takes each one that overflows from a sum of scaled terms.

    The totals before that are the plain ones, so small terms among them lose nothing.
    """
    xp, out = device.xp, copy(device, rows, dtype)
    plain = scaled = xp.zeros((), dtype)
    for start in range(0, rows.shape[-1], device.block_bytes // 64):
        device.checkpoint()
        part = out[..., start : start + device.block_bytes // 64]
        first = xp.cumsum(part, axis=-1) + plain
        second = xp.cumsum(ldexp(xp, part, -_HEADROOM), axis=-1) + scaled
        part[...] = xp.where(xp.isfinite(first), first, ldexp(xp, second, _HEADROOM))
        plain, scaled = first[..., -1:], second[..., -1:]
    return out


def _rescaled_cumprod(device: Device, rows: DeviceArray, dtype: Dtype) -> DeviceArray:
    """Computes running products as mantissas and exponents, so that none overflows on the way."""
    xp, out = device.xp, copy(device, rows, dtype)
    before: Scaled | None = None
    for start in range(0, rows.shape[-1], _MANTISSAS):
        device.checkpoint()
        part = out[..., start : start + _MANTISSAS]
        mantissa, exponent = frexp(xp, part)
        mantissa, exponent = xp.cumprod(mantissa, axis=-1), xp.cumsum(exponent, axis=-1)
        if before:
            mantissa, exponent = mantissa * before[0], exponent + before[1]
        part[...] = ldexp(xp, mantissa, exponent)
        last, more = frexp(xp, mantissa[..., -1:])
        before = last, exponent[..., -1:] + more
    return out


def _cumulative(name: str, initial: int, device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    axis = (step.attrs["axis"] or 0) % x.ndim
    dtype = _accumulator(working_dtype(step.out.dtype))
    out = totals = device.empty(step.out.shape, step.out.dtype)
    if step.attrs["include_initial"]:
        before = (slice(None),) * axis
        device.assign(out[*before, :1], device.xp.full((), initial))
        totals = out[*before, 1:]

    def plain(rows: DeviceArray) -> DeviceArray:
        rows = rows if rows.dtype == dtype else copy(device, rows, dtype)
        return getattr(device.xp, name)(rows, axis=-1, dtype=dtype)

    scan: Callable[[DeviceArray], DeviceArray] = plain
    is_product = name == "cumprod"
    if may_leave_range("prod" if is_product else "sum", x.dtype, dtype):
        rescaled = partial(_rescaled_cumprod if is_product else _rescaled_cumsum, device)
        scan = with_fallback(device, plain, partial(rescaled, dtype=dtype), underflow=is_product)
    map_rows(device, totals, x, axis, scan)
    return out


@when_small
def _direct_extreme(device: Device, step: Step, x: Spec) -> DirectCall | None:
    if not is_plain_reduction(step, x):
        return None
    xp, axes = device.xp, reduced_axes(x, step.attrs["axis"])
    extreme = methodcaller(step.op.name, axis=axes, keepdims=step.attrs["keepdims"])
    return DirectCall(lambda array: xp.asarray(extreme(array)))


@when_small
def _direct_sum(device: Device, step: Step, x: Spec) -> DirectCall | None:
    """Calls the library's sum for `sum` or `mean`, and the full arithmetic only if that overflows.

    These are so common and so short that a few more Python calls would show.
    """
    if _is_count(device, step, x):
        return DirectCall(partial(_count, device.xp, step.out))
    if not (full := direct_reduction(_sum, device, step, x)):
        return None
    xp, dtype, axes = device.xp, step.out.dtype, reduced_axes(x, step.attrs["axis"])
    options = {"axis": axes, "dtype": FLOAT64, "keepdims": step.attrs["keepdims"]}
    is_cpu, count = device.kind == "cpu", reduced_count(x, axes) if step.op.name == "mean" else 1
    total = partial(xp.add.reduce, **options) if is_cpu else methodcaller("sum", **options)

    def plain(array: DeviceArray) -> DeviceArray:
        return xp.asarray(total(array) / count if count > 1 else total(array), dtype)

    if dtype == FLOAT64:
        return DirectCall(with_fallback(device, plain, full.function, underflow=False))
    return DirectCall(plain)


@when_small
def _direct_any_or_all(device: Device, step: Step, x: Spec) -> DirectCall | None:
    if device.kind != "cpu":
        return None
    xp, axes = device.xp, reduced_axes(x, step.attrs["axis"])
    test = methodcaller(step.op.name, axis=axes, keepdims=step.attrs["keepdims"])
    # NumPy pays for each run along the innermost axis, so the longer end goes there.
    order = "F" if x.shape[:1] > x.shape[-1:] else "C"
    return DirectCall(lambda array: xp.asarray(test(array.astype(BOOL, order)), order="C"))


KERNELS: Kernels = {
    **dict.fromkeys(_REDUCERS, _reduce),
    "argmax": _arg_extreme,
    "argmin": _arg_extreme,
    "cumulative_sum": partial(_cumulative, "cumsum", 0),
    "cumulative_prod": partial(_cumulative, "cumprod", 1),
}
DIRECT_CALLS: DirectCalls = {
    **dict.fromkeys(("max", "min"), _direct_extreme),
    **dict.fromkeys(("sum", "mean"), _direct_sum),
    **dict.fromkeys(("any", "all"), _direct_any_or_all),
    "prod": when_small(partial(direct_reduction, _prod)),
}
