"""Kernels that combine elements along axes."""

from ndwire.ops.dtypes import COMPLEX128, FLOAT64, kind
from ndwire.ops.record import Step
from ndwire.ops.reduction import kept_shape, reduced_axes
from ndwire.wire.tensors import spec_of
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import Tile, blocks, copy, slabs


def sum_(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    spec = spec_of(x)
    axes = reduced_axes(spec, step.attrs["axis"])
    if not axes:
        return copy(device, x, step.out.dtype)
    if not x.size:
        return device.xp.zeros(step.out.shape, step.out.dtype)
    out = device.empty(kept_shape(spec, axes), step.out.dtype)
    # NumPy adds along an outer axis one row at a time, which in float32 drifts by whole percents.
    wide = {"f": FLOAT64, "c": COMPLEX128}.get(kind(out.dtype), out.dtype)
    summed = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))

    def beside(tile: Tile) -> Tile:
        return tuple(slice(None) if axis in axes else span for axis, span in enumerate(tile))

    def add_up(slab: Tile) -> None:
        source, target = x[beside(slab)], out[slab]
        for tile in blocks(target.shape, device.block_bytes // 128):
            terms, total = source[beside(tile)], device.xp.zeros(target[tile].shape, wide)
            # A view may be far larger than memory, so it goes in blocks that a cancel can stop.
            for block in blocks(summed, 2 * device.block_bytes // total.size):
                device.checkpoint()
                # Not `out=`: for a column-major input, CuPy rewrites that array's strides.
                total += device.xp.sum(terms[block], axis=axes, dtype=wide, keepdims=True)
            device.assign(target[tile], total)

    device.each(add_up, slabs(device, out.shape, x.nbytes))
    return out.reshape(step.out.shape)


KERNELS: Kernels = {"sum": sum_}
