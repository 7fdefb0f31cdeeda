"""Kernels that treat a tensor as its row-major memory."""

import math
from collections.abc import Callable
from functools import lru_cache
from operator import methodcaller

from ndwire.errors import error
from ndwire.ops.families.strided import reach
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.direct import DirectCall, DirectCalls, when_small
from ndwire_server.kernels.indexing import fill, writable
from ndwire_server.kernels.tiles import copy, dense

_MAX_DIRECT_ELEMENTS = 1 << 16


@lru_cache(4096)
def _geometry(size: int, itemsize: int, shape: Shape, strides: Shape) -> tuple[int, int, Shape]:
    """Gives the start and the end of a window's valid offsets, and its strides in bytes."""
    low, high = reach(shape, strides)
    # An axis of size 1 may have been given any stride, even one that overflows.
    pairs = zip(shape, strides, strict=True)
    return (
        -low,
        size - high,
        tuple(n * itemsize * (each > 1 and 0 not in shape) for each, n in pairs),
    )


def _window(device: Device, step: Step) -> Callable[..., DeviceArray]:
    """Makes the `f(x, offset)` that checks a step's window, and views it in a row-major x."""
    x, shape, view = step.inputs[0], step.attrs["shape"], device.function("strided_view")
    assert x
    dtype, itemsize, is_empty = x.dtype, x.dtype.itemsize, 0 in shape
    least, end, strides = _geometry(x.size, itemsize, shape, step.attrs["strides"])

    def window(array: DeviceArray, offset: DeviceArray = None) -> DeviceArray:
        first = 0 if offset is None or is_empty else offset.item()
        if not (least <= first < end or is_empty):
            raise error("BAD_VALUE", f"at the offset {first}, the window is out of range for {x}")
        return view(shape, dtype, array, first * itemsize, strides)

    return window


def as_strided(device: Device, step: Step, x: DeviceArray, offset: DeviceArray) -> DeviceArray:
    """Takes a view of a window, or a copy of it if the compiler has asked for one."""
    offset = device.quickest_to_read(step.inputs[1], offset)
    view = _window(device, step)(dense(device, x, x.dtype), offset)
    return view if step.op.is_view else copy(device, view, x.dtype)


def strided_put(
    device: Device, step: Step, x: DeviceArray, values: DeviceArray, offset: DeviceArray
) -> DeviceArray:
    out = writable(device, step, x, x.dtype)
    offset = device.quickest_to_read(step.inputs[2], offset)
    fill(device, step, _window(device, step)(out, offset), values)
    return out


def bitcast(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    flat = dense(device, x, x.dtype).reshape(-1)
    return flat.view(step.out.dtype) if x.size else device.empty((0,), step.out.dtype)


def copy_(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return copy(device, x, x.dtype)


def _reads_offset_from_gpu(device: Device, offset: Spec | None) -> bool:
    """Says whether a direct call would wait for an offset that the kernel may find on the host."""
    return offset is not None and device.kind != "cpu"


def _direct_as_strided(
    device: Device, step: Step, x: Spec, offset: Spec | None
) -> DirectCall | None:
    if _reads_offset_from_gpu(device, offset):
        return None
    window = _window(device, step)
    if step.op.is_view:
        return DirectCall(window, needs_row_major=True)
    if step.out.size > _MAX_DIRECT_ELEMENTS:
        return None
    return DirectCall(lambda *arrays: window(*arrays).copy(), needs_row_major=True)


def _direct_strided_put(
    device: Device, step: Step, x: Spec, values: Spec, offset: Spec | None
) -> DirectCall | None:
    is_small = math.prod(step.attrs["shape"]) <= _MAX_DIRECT_ELEMENTS
    if not (is_small and step.attrs.get("overwrite") and values.dtype == x.dtype):
        return None
    if _reads_offset_from_gpu(device, offset):
        return None
    window = _window(device, step)

    def put(array: DeviceArray, new: DeviceArray, first: DeviceArray = None) -> DeviceArray:
        window(array, first)[...] = new
        return array

    return DirectCall(put, needs_row_major=True)


@when_small
def _direct_copy(device: Device, step: Step, x: Spec) -> DirectCall:
    return DirectCall(methodcaller("copy"))


KERNELS: Kernels = {
    "as_strided": as_strided,
    "strided_put": strided_put,
    "bitcast": bitcast,
    "copy": copy_,
}
DIRECT_CALLS: DirectCalls = {
    "as_strided": _direct_as_strided,
    "strided_put": _direct_strided_put,
    "copy": _direct_copy,
}
