"""Power iteration, and the weight divided by its result."""

import math
from functools import partial

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import FLOAT32, FLOAT64, Dtype
from ndwire.ops.record import Step
from ndwire.wire.tensors import Array
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.exponents import rescale
from ndwire_server.kernels.matmul import product, tiled_product
from ndwire_server.kernels.sweeps import UNCACHED_BYTES, Sweeps
from ndwire_server.kernels.tiles import copy, dense, map_into

_SEED = 0x6E647769
_TINY = float(np.finfo(FLOAT64).smallest_subnormal)
# Within this factor of 1, a norm's square is far from both ends of float32's range.
_SAFE = 1e10


def _start(device: Device, size: int) -> DeviceArray:
    """Makes the fixed pseudo-random unit vector that the iteration starts from by default."""
    # RandomState, because NumPy promises that its stream never changes.
    vector = np.random.RandomState(_SEED).standard_normal(size)
    return device.from_host(vector / np.linalg.norm(vector))


def _matrix(device: Device, weight: DeviceArray, dim: int, dtype: Dtype) -> DeviceArray:
    """Flattens the weight to a matrix whose rows lie along `dim`."""
    height = weight.shape[dim]
    if dim == weight.ndim - 1:
        return dense(device, weight, dtype).reshape(-1, height).T
    return dense(device, device.xp.moveaxis(weight, dim, 0), dtype).reshape(height, -1)


def _times(device: Device, matrix: DeviceArray, vector: DeviceArray) -> DeviceArray:
    out = device.empty((len(matrix), 1), matrix.dtype)
    # Threads of BLAS's own would go on spinning, in the way of the passes that follow.
    multiply = tiled_product if matrix.nbytes >= UNCACHED_BYTES else product
    return multiply(device, matrix, vector.reshape(-1, 1), out).reshape(-1)


def _normalised(device: Device, vector: DeviceArray, eps: float) -> DeviceArray:
    """Computes `vector / (|vector| + eps)`, with no square that might overflow or underflow."""
    xp = device.xp
    if (unit := device.normalised(vector, eps)) is not None:
        return unit
    if vector.dtype != FLOAT64:
        # The square of every float32 is within float64's range.
        wide = vector.astype(FLOAT64)
        wide /= xp.sqrt(wide.dot(wide)) + eps
        return wide.astype(vector.dtype)
    peak = xp.maximum(xp.abs(vector).max(), _TINY)
    unit = vector / peak
    return unit / (xp.sqrt(unit.dot(unit)) + eps / peak)


def _near_unit(device: Device, vector: DeviceArray) -> tuple[DeviceArray, int]:
    """Scales a given vector by `2**shift` to a length near 1, and returns it with the shift.

    Its product with the weight is then in range whenever the weight's norm is.
    """
    if vector.dtype not in (FLOAT32, FLOAT64):
        vector = copy(device, vector, FLOAT64)
    if 2.0**-8 < float(vector.dot(vector)) < 1.01:
        return vector, 0
    shift = -math.frexp(device.xp.abs(vector).max())[1] - len(vector).bit_length() // 2
    return rescale(device, vector.copy(), shift), shift


def _next_image(image: Array, back: Array, eps: float) -> Array | None:
    """Rescales `back` as if `image` had been normalised before the product that made it.

    Returns None if that product may have overflowed or underflowed.
    """
    wide = image.astype(FLOAT64)
    norm = math.sqrt(wide.dot(wide))
    is_safe = _SAFE**-1 < norm < _SAFE - eps and _SAFE**-2 < np.abs(back).max() < _SAFE**3
    return back / (norm + eps) if is_safe else None


def _iterate(
    device: Device,
    matrix: DeviceArray,
    sweeps: Sweeps | None,
    u: DeviceArray,
    count: int,
    eps: float,
    shift: int,
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Runs `count` power iterations, and returns the final u and v, and `matrix @ v`.

    The first u has been multiplied by `2**shift`.
    """
    before, vector, ahead = u, u, None
    for turn in range(2 * count):
        device.checkpoint()
        is_transposed = turn % 2 == 0
        floor = float(np.ldexp(eps, shift)) if shift and not turn else eps
        if ahead is not None:
            image, ahead = ahead, None
        elif not sweeps:
            image = _times(device, matrix.T if is_transposed else matrix, vector)
        elif is_transposed == matrix.flags.c_contiguous:
            image = sweeps.transpose_times(vector)
        elif turn + 1 == 2 * count:
            image = sweeps.times(vector)
        else:
            image, back = sweeps.both(vector)
            ahead = _next_image(image, back, floor)
        before, vector = vector, _normalised(device, image, floor)
    return vector, before, image


def spectral_norm(
    device: Device, step: Step, weight: DeviceArray, u: DeviceArray, v: DeviceArray
) -> tuple[DeviceArray, ...]:
    xp, attrs = device.xp, step.attrs
    dtype = step.outputs[3].dtype
    matrix = _matrix(device, weight, attrs["dim"] % weight.ndim, dtype)
    stored = matrix if matrix.flags.c_contiguous else matrix.T
    sweeps = Sweeps(device, stored) if Sweeps.applies_to(device, stored) else None
    if attrs["power_iters"]:
        start, shift = (_start(device, len(matrix)), 0) if u is None else _near_unit(device, u)
        start = dense(device, start, dtype)
        u, v, image = _iterate(
            device, matrix, sweeps, start, attrs["power_iters"], attrs["eps"], shift
        )
        sigma = xp.asarray((u * image).sum())
    else:
        u, v = copy(device, u, dtype), copy(device, v, dtype)
        (left, left_shift), (right, right_shift) = _near_unit(device, u), _near_unit(device, v)
        sigma = xp.asarray((left * _times(device, matrix, right)).sum())
        if shift := left_shift + right_shift:
            rescale(device, sigma, -shift)
    value = float(sigma)
    if not value or not math.isfinite(value):
        raise error(
            "BAD_VALUE",
            f"sigma is {value}: check weight, u and v for NaN, inf, overflow or nothing but zeros",
        )
    # A matrix that is a copy of the weight goes before the result is allocated.
    if sweeps and not (weight.flags.c_contiguous and np.may_share_memory(stored, weight)):
        sweeps = None
    del matrix, stored
    if not step.wanted[0]:
        return None, u, v, sigma
    out = device.empty(weight.shape, weight.dtype)
    if sweeps:
        sweeps.divide(value, out)
    else:
        # A half-precision weight is divided in float32, and rounded once.
        divide = partial(xp.divide, dtype=dtype, casting="unsafe")
        map_into(device, out, lambda into, part: divide(part, sigma, out=into), weight)
    return out, u, v, sigma


KERNELS: Kernels = {"spectral_norm": spectral_norm}
