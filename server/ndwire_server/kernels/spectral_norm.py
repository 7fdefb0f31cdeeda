"""Power iteration, and the weight divided by its result."""

import math
from functools import partial

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import FLOAT64, Dtype
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.matmul import product
from ndwire_server.kernels.tiles import dense, map_into

_SEED = 0x6E647769
_TINY = float(np.finfo(FLOAT64).smallest_subnormal)


def _start(device: Device, size: int) -> DeviceArray:
    # RandomState, because NumPy promises that its stream never changes.
    vector = np.random.RandomState(_SEED).standard_normal(size)
    return device.from_host(vector / np.linalg.norm(vector))


def _matrix(device: Device, weight: DeviceArray, dim: int, dtype: Dtype) -> DeviceArray:
    height = weight.shape[dim]
    if dim == weight.ndim - 1:
        return dense(device, weight, dtype).reshape(-1, height).T
    return dense(device, device.xp.moveaxis(weight, dim, 0), dtype).reshape(height, -1)


def _times(device: Device, matrix: DeviceArray, vector: DeviceArray) -> DeviceArray:
    out = device.empty((len(matrix), 1), matrix.dtype)
    return product(device, matrix, vector.reshape(-1, 1), out).reshape(-1)


def _normalised(device: Device, vector: DeviceArray, eps: float) -> DeviceArray:
    """`vector / (|vector| + eps)`, without squaring an entry that might overflow or vanish."""
    xp = device.xp
    wide = dense(device, vector, FLOAT64)
    peak = xp.maximum(xp.abs(wide).max(), _TINY)
    unit = wide / peak
    return dense(device, unit / (xp.sqrt(unit.dot(unit)) + eps / peak), vector.dtype)


def spectral_norm(
    device: Device, step: Step, weight: DeviceArray, u: DeviceArray, v: DeviceArray
) -> tuple[DeviceArray, ...]:
    xp, attrs = device.xp, step.attrs
    dtype = step.outputs[3].dtype
    matrix = _matrix(device, weight, attrs["dim"] % weight.ndim, dtype)
    u = dense(device, _start(device, len(matrix)) if u is None else u, dtype)
    if not attrs["power_iters"]:
        v = dense(device, v, dtype)
        image = _times(device, matrix, v)
    for _ in range(attrs["power_iters"]):
        device.checkpoint()
        v = _normalised(device, _times(device, matrix.T, u), attrs["eps"])
        image = _times(device, matrix, v)
        u = _normalised(device, image, attrs["eps"])
    sigma = xp.asarray((u * image).sum())
    value = float(sigma)
    if not value or not math.isfinite(value):
        raise error(
            "BAD_VALUE",
            f"sigma is {value}: check weight, u and v for NaN, inf, overflow or nothing but zeros",
        )
    del matrix
    out = None
    if step.wanted[0]:
        out = device.empty(weight.shape, weight.dtype)
        # A half-precision weight is divided in float32, and rounded once.
        divide = partial(xp.divide, dtype=dtype, casting="unsafe")
        map_into(device, out, lambda into, part: divide(part, sigma, out=into), weight)
    return out, u, v, sigma


KERNELS: Kernels = {"spectral_norm": spectral_norm}
