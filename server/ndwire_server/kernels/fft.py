"""Fourier transforms along one axis."""

from ndwire.ops.dtypes import complex_dtype, real_dtype
from ndwire.ops.record import Step
from ndwire_server.kernels.device import TRANSFORMS, Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import dense, map_rows


def _transform(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    name, axis, result = step.op.name, step.attrs["axis"], step.out
    if not x.size:
        return device.xp.zeros(result.shape, result.dtype)
    n = step.attrs["n"] or (x if name == "rfft" else result).shape[axis]
    dtype = real_dtype(result.dtype) if name == "rfft" else complex_dtype(result.dtype)
    transform = device.function(name)

    def apply(rows: DeviceArray) -> DeviceArray:
        return transform(dense(device, rows[..., :n], dtype), n=n, norm=step.attrs["norm"])

    return map_rows(device, device.empty(result.shape, result.dtype), x, axis, apply)


KERNELS: Kernels = dict.fromkeys(TRANSFORMS, _transform)
