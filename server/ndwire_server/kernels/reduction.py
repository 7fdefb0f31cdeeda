"""Kernels that combine elements along axes."""

from ndwire.ops.dtypes import working_dtype
from ndwire.ops.record import Step
from ndwire.ops.reduction import kept_shape, reduced_axes
from ndwire.wire.tensors import spec_of
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import Tile, copy, dense, slabs


def sum_(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    spec = spec_of(x)
    axes = reduced_axes(spec, step.attrs["axis"])
    if not axes:
        return copy(device, x, step.out.dtype)
    dtype = working_dtype(step.out.dtype)
    totals = device.empty(kept_shape(spec, axes), dtype)

    def add_up(tile: Tile) -> None:
        whole = tuple(slice(None) if axis in axes else span for axis, span in enumerate(tile))
        device.sum(x[whole], axes, totals[tile])

    if x.size:
        device.each(add_up, slabs(device, totals.shape, x.nbytes))
    else:
        totals.fill(0)
    return dense(device, totals, step.out.dtype).reshape(step.out.shape)


KERNELS: Kernels = {"sum": sum_}
