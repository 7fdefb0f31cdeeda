"""Fourier transforms along one axis."""

import numpy as np

from ndwire.ops.dtypes import complex_dtype, real_dtype
from ndwire.ops.record import Step
from ndwire_server.kernels.device import TRANSFORMS, Device, DeviceArray, Kernels
from ndwire_server.kernels.exponents import all_finite, rescale
from ndwire_server.kernels.tiles import dense, map_rows


def _transform(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    name, axis, result = step.op.name, step.attrs["axis"], step.out
    if not x.size:
        return device.xp.zeros(result.shape, result.dtype)
    n = step.attrs["n"] or (x if name == "rfft" else result).shape[axis]
    dtype = real_dtype(result.dtype) if name == "rfft" else complex_dtype(result.dtype)
    transform = device.function(name)

    def apply(rows: DeviceArray) -> DeviceArray:
        signals = dense(device, rows[..., :n], dtype)
        out = transform(signals, n=n, norm=step.attrs["norm"])
        if all_finite(device, out):
            return out
        # The sums come before the division by n, and a convolution's may grow by n twice over.
        room = 2 * n.bit_length() + 2
        is_finite = device.xp.isfinite(out).all(axis=-1, keepdims=True)
        shift = device.xp.where(is_finite, 0, room).astype(np.int32)
        del out
        out = transform(rescale(device, signals.copy(), -shift), n=n, norm=step.attrs["norm"])
        return rescale(device, out, shift)

    return map_rows(device, device.empty(result.shape, result.dtype), x, axis, apply)


KERNELS: Kernels = dict.fromkeys(TRANSFORMS, _transform)
