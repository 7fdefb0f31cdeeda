"""The matrix product, split into tiles so that each core runs its own one-thread BLAS call."""

import math

from ndwire.ops.dtypes import FLOAT64, INT64, Dtype, is_inexact, working_dtype
from ndwire.ops.families.matmul import Factor, product_factors, repays_floats
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import dense, grid, leading_cuts, product_tile

# A part is worth a thread if it has this many multiplications, or reads this many elements.
_WORK_PER_PART = 1 << 23
_READS_PER_PART = 1 << 19


def _cuts(shape: Shape, parts: int) -> Shape:
    """Cuts the batch first, then the matrix into the squarest tiles, which read the least."""
    *batch, rows, columns = shape
    outer = leading_cuts(tuple(batch), parts)
    parts = -(-parts // math.prod(outer))
    down = min(
        (count for count in range(parts, 0, -1) if parts % count == 0),
        key=lambda count: rows / count + columns * count / parts,
    )
    return (*outer, min(down, rows), min(parts // down, columns))


def _parts(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> int:
    worth = max(out.size * a.shape[-1] // _WORK_PER_PART, (a.size + b.size) // _READS_PER_PART)
    return int(min(device.cores, worth))


def product(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> DeviceArray:
    """`out = a @ b`, for stacks of matrices of one dtype. None of them may be empty."""
    if out.ndim == 2 and 1 in out.shape and _parts(device, a, b, out) > 1:
        matrix, vector = (a, b) if out.shape[1] == 1 else (b.T, a)
        if times_vector := device.times_vector(matrix.shape, out.dtype):
            return times_vector(matrix, vector, out)
    return tiled_product(device, a, b, out)


def tiled_product(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> DeviceArray:
    """The same, always on the device's own threads."""
    parts = _parts(device, a, b, out)
    if parts <= 1:
        device.matmul(a, b, out)
        return out
    tiles = grid(out.shape, _cuts(out.shape, parts))
    device.each(lambda tile: device.matmul(*product_tile(a, b, out, tile)), tiles)
    return out


def _fits_float64(x: DeviceArray, y: DeviceArray, inner: int) -> bool:
    """Whether every partial sum of an integer product is exact in float64."""
    largest = math.prod(max(int(t.max()), -int(t.min())) for t in (x, y))
    return largest * inner <= 2**53


def _stack(device: Device, x: DeviceArray, factor: Factor, dtype: Dtype) -> DeviceArray:
    # BLAS reads a transposed matrix where it lies.
    if x.ndim < 2 or x.dtype != dtype or not x.swapaxes(-1, -2).flags.c_contiguous:
        x = dense(device, x, dtype).reshape(factor.shape)
    return x.swapaxes(-1, -2) if factor.swapped else x


def matmul(device: Device, step: Step, x: DeviceArray, y: DeviceArray) -> DeviceArray:
    left, right, batch = product_factors(x.shape, y.shape, step.out.shape, step.attrs)
    result, inner = step.out, left.columns
    if not result.size or not inner:
        return device.xp.zeros(result.shape, result.dtype)
    dtype = working_dtype(result.dtype)
    through_floats = (
        not is_inexact(dtype)
        and device.slow_integers
        and repays_floats(x.size, y.size, result.size, inner)
        and _fits_float64(x, y, inner)
    )
    if through_floats:
        dtype = FLOAT64
    a, b = _stack(device, x, left, dtype), _stack(device, y, right, dtype)
    shape = (*batch, left.rows, right.columns)
    if batch and math.prod(right.batch) == 1 and a.flags.c_contiguous:
        # One matrix serves the whole batch, so the batch's rows make one tall product.
        a, b = a.reshape(-1, inner), b.reshape(inner, right.columns)
        shape = (a.shape[0], right.columns)
    out = product(device, a, b, device.empty(shape, dtype))
    if step.attrs["alpha"] != 1:
        # As a float64 tensor, since a Python float would first be rounded to out's dtype.
        out *= device.xp.full((), step.attrs["alpha"], FLOAT64)
    if through_floats:
        # A float that is out of range does not wrap as an integer does.
        out = dense(device, out, INT64)
    return dense(device, out, result.dtype).reshape(result.shape)


KERNELS: Kernels = {"matmul": matmul}
