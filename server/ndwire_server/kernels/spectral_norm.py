"""Power iteration, and the weight divided by its result."""

import math
from functools import partial

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import FLOAT64, Dtype
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.matmul import product, tiled_product
from ndwire_server.kernels.tiles import dense, map_into, spans

_SEED = 0x6E647769
_TINY = float(np.finfo(FLOAT64).smallest_subnormal)
# A matrix that no cache holds, and a block of it that a core's own does.
_UNCACHED_BYTES, _BLOCK_BYTES = 32 << 20, 640 << 10
_STRIPS = 8
# Within this factor of 1, a norm's square is far from both ends of float32's range.
_SAFE = 1e10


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
    # Threads of BLAS's own would go on spinning, in the way of the passes that follow.
    multiply = tiled_product if matrix.nbytes >= _UNCACHED_BYTES else product
    return multiply(device, matrix, vector.reshape(-1, 1), out).reshape(-1)


def _normalised(device: Device, vector: DeviceArray, eps: float) -> DeviceArray:
    """`vector / (|vector| + eps)`, without squaring an entry that might overflow or vanish."""
    xp = device.xp
    wide = dense(device, vector, FLOAT64)
    peak = xp.maximum(xp.abs(wide).max(), _TINY)
    unit = wide / peak
    return dense(device, unit / (xp.sqrt(unit.dot(unit)) + eps / peak), vector.dtype)


def _suits_two_products(device: Device, matrix: DeviceArray) -> bool:
    is_large = matrix.nbytes >= _UNCACHED_BYTES and 4 * matrix[0].nbytes <= _BLOCK_BYTES
    return device.kind == "cpu" and matrix.flags.c_contiguous and is_large


def _two_products(
    device: Device, matrix: DeviceArray, vector: DeviceArray, eps: float
) -> tuple[DeviceArray, DeviceArray | None]:
    """`image = matrix @ vector`, and the transpose times that once it is normalised.

    Each block of rows serves both while it is in the cache, so memory is read once. The second is
    None if normalising afterwards might have let it overflow or vanish.
    """
    image, rows = np.empty(len(matrix), matrix.dtype), _BLOCK_BYTES // matrix[0].nbytes
    strips = spans(len(matrix), _STRIPS)
    sums = np.zeros((len(strips), len(vector)), matrix.dtype)

    def work(index: int) -> None:
        strip, part, total = matrix[strips[index]], image[strips[index]], sums[index]
        for start in range(0, len(strip), rows):
            block = strip[start : start + rows]
            total += block.dot(vector, part[start : start + rows]).dot(block)

    device.each(work, range(len(strips)))
    norm, back = np.linalg.norm(image.astype(FLOAT64)), sums.sum(0, FLOAT64)
    is_safe = _SAFE**-1 < norm < _SAFE and _SAFE**-2 < np.abs(back).max() < _SAFE**3
    return image, (back / (norm + eps)).astype(matrix.dtype) if is_safe else None


def _iterate(
    device: Device, matrix: DeviceArray, u: DeviceArray, count: int, eps: float
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """The final u and v, and `matrix @ v`."""
    sides = [(side, _suits_two_products(device, side)) for side in (matrix.T, matrix)]
    before, vector, ahead = u, u, None
    for turn in range(2 * count):
        device.checkpoint()
        side, suits = sides[turn % 2]
        if ahead is not None:
            image, ahead = ahead, None
        elif suits and turn + 1 < 2 * count:
            image, ahead = _two_products(device, side, vector, eps)
        else:
            image = _times(device, side, vector)
        before, vector = vector, _normalised(device, image, eps)
    return vector, before, image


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
    else:
        u, v, image = _iterate(device, matrix, u, attrs["power_iters"], attrs["eps"])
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
