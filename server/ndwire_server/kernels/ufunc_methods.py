"""Kernels that repeat a ufunc. NumPy's ufuncs have methods for that, and `scans.py` is a GPU's."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import Dtype, working_dtype
from ndwire.ops.families.ufunc_methods import EXTREMES, loop_dtypes
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, resized
from ndwire_server.kernels import scans
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.folds import Reduction, run_reduction
from ndwire_server.kernels.indexing import checked_indices, flat_targets, narrowed, region, writable
from ndwire_server.kernels.tiles import copy, map_rows

# The most elements that `reduceat` combines between two checkpoints, unless x has more.
_SPAN_WORK = 1 << 24
_ATOMIC_DTYPES = ("int32", "int64", "uint32", "uint64", "float32", "float64")


@contextmanager
def _refusing_negative_powers(step: Step) -> Iterator[None]:
    try:
        yield
    except ValueError:
        if step.attrs["ufunc"] != "power" or step.out.dtype.kind not in "biu":
            raise
        raise error("BAD_VALUE", "an integer has no negative power") from None


def _working_dtype(step: Step, dtype: Dtype) -> Dtype:
    # The next float is the one thing that float32 cannot work out for half precision.
    return dtype if step.attrs["ufunc"] in ("nextafter", "spacing") else working_dtype(dtype)


def _along_axis(
    device: Device, step: Step, x: DeviceArray, size: int, apply: Callable[..., DeviceArray]
) -> DeviceArray:
    """Makes a step's output from `apply(rows)`, which gives `size` results for each row."""
    axis, dtype = step.attrs["axis"] % x.ndim, _working_dtype(step, step.out.dtype)

    def converted(rows: DeviceArray) -> DeviceArray:
        return apply(rows if rows.dtype == dtype else copy(device, rows, dtype))

    out = device.empty(resized(x.shape, axis, size), step.out.dtype)
    with _refusing_negative_powers(step):
        return map_rows(device, out, x, axis, converted).reshape(step.out.shape)


def _extreme(device: Device, step: Step, axes: Shape) -> Reduction:
    """Chooses the arithmetic of an extreme on the host, which may take blocks in memory's order."""
    ufunc = getattr(np, step.attrs["ufunc"])
    select = partial(ufunc.reduce, axis=axes, keepdims=True)
    return Reduction(lambda fold: fold(select, ufunc), copies=False)


def ufunc_reduce(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    name = step.attrs["ufunc"]
    if device.kind == "cpu" and name in EXTREMES:
        return run_reduction(_extreme, device, step, x)

    def reduce(rows: DeviceArray) -> DeviceArray:
        if device.kind != "cpu":
            return scans.reduce(device, name, rows)
        return getattr(np, name).reduce(rows, -1, rows.dtype, keepdims=True)

    return _along_axis(device, step, x, 1, reduce)


def ufunc_accumulate(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    name = step.attrs["ufunc"]

    def accumulate(rows: DeviceArray) -> DeviceArray:
        if device.kind != "cpu":
            return scans.accumulate(device, name, rows)
        return getattr(np, name).accumulate(rows, -1, rows.dtype)

    return _along_axis(device, step, x, x.shape[step.attrs["axis"]], accumulate)


def _host_reduceat(
    device: Device, ufunc: Any, rows: DeviceArray, starts: DeviceArray, lengths: DeviceArray
) -> DeviceArray:
    """Reduces spans, a few at a time if they overlap so much that they would take long."""
    limit = max(_SPAN_WORK * rows.shape[-1] // rows.size, rows.shape[-1])
    if lengths.sum() <= 2 * limit:
        return ufunc.reduceat(rows, starts, -1, rows.dtype)
    out = np.empty((*rows.shape[:-1], len(starts)), rows.dtype)
    cuts = np.flatnonzero(np.diff(lengths.cumsum() // limit)) + 1
    for first, stop in pairwise([0, *cuts, len(starts)]):
        device.checkpoint()
        # The next index ends the last of these spans.
        results = ufunc.reduceat(rows, starts[first : stop + 1], -1, rows.dtype)
        out[..., first:stop] = results[..., : stop - first]
    return out


def ufunc_reduceat(device: Device, step: Step, x: DeviceArray, indices: DeviceArray) -> DeviceArray:
    xp, name, size = device.xp, step.attrs["ufunc"], x.shape[step.attrs["axis"]]
    known = device.quickest_to_read(step.inputs[1], indices)
    if indices.size and (least := int(known.min())) < 0:
        raise error("BAD_VALUE", f"the index {least} is out of range for an axis of size {size}")
    starts = checked_indices(device, indices, size, step.inputs[1])
    lengths = size - starts
    lengths[:-1] = xp.maximum(starts[1:] - starts[:-1], 1)

    def reduce(rows: DeviceArray) -> DeviceArray:
        if device.kind == "cpu":
            return _host_reduceat(device, getattr(np, name), rows, starts, lengths)
        return scans.reduce_spans(device, name, rows.swapaxes(0, -1), starts, lengths).swapaxes(
            0, -1
        )

    return _along_axis(device, step, x, len(starts), reduce)


def ufunc_at(
    device: Device, step: Step, x: DeviceArray, indices: DeviceArray, values: DeviceArray
) -> DeviceArray:
    name, axis = step.attrs["ufunc"], step.attrs["axis"] % x.ndim
    positions = checked_indices(device, indices, x.shape[axis], step.inputs[1])
    out = writable(device, step, x, _working_dtype(step, x.dtype))
    if not (out.size and positions.size):
        return narrowed(device, step, x, out)
    shape = math.prod(x.shape[:axis]), len(positions), math.prod(x.shape[axis + 1 :])
    operands = []
    if values is not None:
        # NumPy is many times faster if it has nothing to convert.
        dtype = _working_dtype(step, loop_dtypes(name, out.dtype, values.dtype)[1])
        values = values if values.dtype == dtype else copy(device, values, dtype)
        operands.append(region(device, x, indices, values, axis).reshape(shape))
    is_atomic = name == "add" and out.dtype == values.dtype and out.dtype.name in _ATOMIC_DTYPES
    with _refusing_negative_powers(step):
        if device.kind == "cpu" or is_atomic:
            at = getattr(device.xp, name).at
            for tile, targets in flat_targets(device, shape, positions, x.shape[axis]):
                at(out.reshape(-1), targets, *[each[tile].reshape(-1) for each in operands])
        else:
            rows = out.reshape(shape[0], -1, shape[2]).swapaxes(0, 1)
            scans.at(device, name, rows, positions, *[each.swapaxes(0, 1) for each in operands])
    return narrowed(device, step, x, out)


KERNELS: Kernels = {
    "ufunc_reduce": ufunc_reduce,
    "ufunc_accumulate": ufunc_accumulate,
    "ufunc_reduceat": ufunc_reduceat,
    "ufunc_at": ufunc_at,
}
