"""Kernels that combine elements along axes."""

import math
from functools import partial, reduce

from ndwire.ops.dtypes import BOOL, Dtype, double_dtype, is_half, is_inexact, working_dtype
from ndwire.ops.families.reduction import reduced_axes, reduced_shape
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import Tile, blocks, copy, map_rows, slabs, widened

# For each op, the reduction of one block, and what combines the results of two.
_STAGES = {
    "sum": ("sum", "add"),
    "mean": ("sum", "add"),
    "prod": ("prod", "multiply"),
    "max": ("max", "maximum"),
    "min": ("min", "minimum"),
    "all": ("all", "logical_and"),
    "any": ("any", "logical_or"),
}
_OF_NOTHING = {"sum": 0, "mean": math.nan, "prod": 1, "all": True, "any": False}
_SMALL = 1 << 14


def _accumulator(dtype: Dtype) -> Dtype:
    # NumPy adds along an outer axis one row at a time, which in float32 drifts by whole percents.
    return double_dtype(dtype) if is_inexact(dtype) else dtype


def _reduce_block(device: Device, step: Step, x: DeviceArray, axes: Shape) -> DeviceArray:
    name = _STAGES[step.op.name][0]
    x = copy(device, x, BOOL) if x.dtype.kind == "c" and step.out.dtype == BOOL else x
    options = {"dtype": _accumulator(step.out.dtype)} if name in ("sum", "prod") else {}
    # Not `out=`: for a column-major input, CuPy rewrites that array's strides.
    return getattr(widened(device, x), name)(axis=axes, keepdims=True, **options)


def _reduce(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    name, (spec,) = step.op.name, filter(None, step.inputs)
    axes = reduced_axes(spec, step.attrs["axis"])
    if not axes:
        return copy(device, x, step.out.dtype)
    if not x.size:
        value = device.xp.full((), _OF_NOTHING.get(name, 0))
        return copy(device, device.xp.broadcast_to(value, step.out.shape), step.out.dtype)
    out = device.empty(reduced_shape(spec, axes), step.out.dtype)
    reduced = tuple([size if axis in axes else 1 for axis, size in enumerate(x.shape)])
    combine = getattr(device.xp, _STAGES[name][1])
    # A block of half precision is copied, and any other is only read.
    limit = device.block_bytes // 8 if is_half(x.dtype) else 2 * device.block_bytes

    def finish(target: DeviceArray, total: DeviceArray) -> None:
        device.assign(target, total / math.prod(reduced) if name == "mean" else total)

    def beside(tile: Tile) -> Tile:
        return tuple(slice(None) if axis in axes else span for axis, span in enumerate(tile))

    def partial_result(terms: DeviceArray, block: Tile) -> DeviceArray:
        device.checkpoint()
        return _reduce_block(device, step, terms[block], axes)

    def work(slab: Tile) -> None:
        source, target = x[beside(slab)], out[slab]
        for tile in blocks(target.shape, device.block_bytes // 128):
            # A view may be far larger than memory, so it goes in blocks that a cancel can stop.
            parts = blocks(reduced, limit // target[tile].size)
            totals = map(partial(partial_result, source[beside(tile)]), parts)
            finish(target[tile], reduce(combine, totals))

    if x.size < _SMALL:
        finish(out, _reduce_block(device, step, x, axes))
    else:
        device.each(work, slabs(device, out.shape, x.nbytes))
    return out.reshape(step.out.shape)


def _position(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    axis, find = step.attrs["axis"], device.function(step.op.name)
    if axis is None:
        x, axis = x.reshape(-1), 0
    shape = list(x.shape)
    shape[axis] = 1
    out = device.empty(tuple(shape), step.out.dtype)
    map_rows(device, out, x, axis, lambda rows: find(widened(device, rows), axis=-1, keepdims=True))
    return out.reshape(step.out.shape)


def _running(name: str, initial: int, device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    axis = (step.attrs["axis"] or 0) % x.ndim
    dtype = _accumulator(working_dtype(step.out.dtype))
    out = totals = device.empty(step.out.shape, step.out.dtype)
    if step.attrs["include_initial"]:
        before = (slice(None),) * axis
        device.assign(out[*before, :1], device.xp.full((), initial))
        totals = out[*before, 1:]

    def scan(rows: DeviceArray) -> DeviceArray:
        return getattr(device.xp, name)(copy(device, rows, dtype), axis=-1, dtype=dtype)

    map_rows(device, totals, x, axis, scan)
    return out


KERNELS: Kernels = {
    **dict.fromkeys(_STAGES, _reduce),
    "argmax": _position,
    "argmin": _position,
    "cumulative_sum": partial(_running, "cumsum", 0),
    "cumulative_prod": partial(_running, "cumprod", 1),
}
