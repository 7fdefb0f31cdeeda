"""Kernels that only change how memory is indexed."""

from contextlib import suppress
from operator import itemgetter, methodcaller

from ndwire.ops.families.indexing import slices
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.direct import DirectCall, DirectCalls
from ndwire_server.kernels.tiles import copy

_LARGE_BYTES = 1 << 20


def reshape(device: Device, step: Step, x: DeviceArray, shape_tensor: None) -> DeviceArray:
    """Takes a view if the strides allow one. A large copy uses the pool, and every core."""
    if x.nbytes >= _LARGE_BYTES and device.kind == "cpu":
        with suppress(ValueError):
            return x.reshape(step.out.shape, copy=False)
        x = copy(device, x, x.dtype)
    return x.reshape(step.out.shape)


def expand_as(device: Device, step: Step, x: DeviceArray, target: None) -> DeviceArray:
    return device.xp.broadcast_to(x, step.out.shape)


def permute_dims(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return x.transpose(step.attrs["axes"])


def slice_(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    """Takes a view of a slice, or a copy of it if the compiler has asked for one."""
    view = x[*slices(step.attrs), ...]
    return view if step.op.is_view else copy(device, view, x.dtype)


def stop_gradient(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return x


def _direct_reshape(device: Device, step: Step, x: Spec, shape_tensor: Spec | None) -> DirectCall:
    is_large = x.nbytes >= _LARGE_BYTES and device.kind == "cpu"
    return DirectCall(methodcaller("reshape", step.out.shape), needs_row_major=is_large)


def _direct_permute_dims(device: Device, step: Step, x: Spec) -> DirectCall:
    return DirectCall(methodcaller("transpose", step.attrs["axes"]))


def _direct_slice(device: Device, step: Step, x: Spec) -> DirectCall | None:
    return DirectCall(itemgetter((*slices(step.attrs), ...))) if step.op.is_view else None


def _direct_stop_gradient(device: Device, step: Step, x: Spec) -> DirectCall:
    return DirectCall(lambda array: array)


KERNELS: Kernels = {
    "reshape": reshape,
    "expand_as": expand_as,
    "permute_dims": permute_dims,
    "slice": slice_,
    "stop_gradient": stop_gradient,
}
DIRECT_CALLS: DirectCalls = {
    "reshape": _direct_reshape,
    "permute_dims": _direct_permute_dims,
    "slice": _direct_slice,
    "stop_gradient": _direct_stop_gradient,
}
