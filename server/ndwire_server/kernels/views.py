"""Kernels that only change how memory is indexed."""

from ndwire.ops.families.indexing import slices
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import copy


def reshape(device: Device, step: Step, x: DeviceArray, shape_tensor: None) -> DeviceArray:
    return x.reshape(step.out.shape)


def expand_as(device: Device, step: Step, x: DeviceArray, target: None) -> DeviceArray:
    return device.xp.broadcast_to(x, step.out.shape)


def permute_dims(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return x.transpose(step.attrs["axes"])


def slice_(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    """A view, unless the plan has asked for a copy."""
    view = x[*slices(step.attrs), ...]
    return view if step.op.is_view else copy(device, view, x.dtype)


def stop_gradient(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return x


KERNELS: Kernels = {
    "reshape": reshape,
    "expand_as": expand_as,
    "permute_dims": permute_dims,
    "slice": slice_,
    "stop_gradient": stop_gradient,
}
