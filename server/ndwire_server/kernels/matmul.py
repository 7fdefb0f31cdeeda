"""The matrix product, split into tiles so that each core runs its own one-thread BLAS call."""

import math
from itertools import combinations

import numpy as np

from ndwire.ops.dtypes import (
    FLOAT16,
    FLOAT64,
    INT64,
    Dtype,
    double_dtype,
    is_half,
    is_inexact,
    working_dtype,
)
from ndwire.ops.families.matmul import Factor, prefers_float_product, product_factors
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.direct import DirectCall, DirectCalls, is_small
from ndwire_server.kernels.exponents import all_finite, has_huge, has_tiny
from ndwire_server.kernels.ranges import trapping_context
from ndwire_server.kernels.sweeps import Sweeps
from ndwire_server.kernels.tiles import (
    blocks,
    copy,
    dense,
    grid,
    leading_cuts,
    product_tile,
    spans,
    widened,
)

# A part is worth a thread if it has this many multiplications, or reads this many elements.
_WORK_PER_PART = 1 << 23
_READS_PER_PART = 1 << 19
# Up to this alpha, a product that underflowed costs the result no more than four bits.
_MAGNIFYING = 16
# Looking for overflow costs little in a result this small, or beside sums this long.
_CHECKED_ELEMENTS = 1 << 16
_CHECKED_TERMS = 128
_MAX_DIRECT_MULTIPLICATIONS = 1 << 22
_RANGES = {char: (float(np.finfo(char).tiny), float(np.finfo(char).max)) for char in "fd"}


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
    """Decides how many threads a product is worth."""
    worth = max(out.size * a.shape[-1] // _WORK_PER_PART, (a.size + b.size) // _READS_PER_PART)
    return int(min(device.cores, worth))


def product(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> DeviceArray:
    """Computes `out = a @ b`, for stacks of matrices of one dtype. None of them may be empty."""
    if out.ndim == 2 and 1 in out.shape and _parts(device, a, b, out) > 1:
        matrix, vector = (a, b) if out.shape[1] == 1 else (b.T, a)
        if times_vector := device.times_vector(matrix.shape, out.dtype):
            return times_vector(matrix, vector, out)
    return tiled_product(device, a, b, out)


def tiled_product(device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> DeviceArray:
    """Computes `out = a @ b` in tiles on the device's own threads, and never on those of BLAS."""
    parts = _parts(device, a, b, out)
    if parts <= 1:
        device.matmul(a, b, out)
        return out
    if a.ndim == b.ndim == 2 and a.__array_interface__ == b.T.__array_interface__:
        return _gram(device, a, out, parts)
    tiles = grid(out.shape, _cuts(out.shape, parts))
    device.each(lambda tile: device.matmul(*product_tile(a, b, out, tile)), tiles)
    return out


def _gram(device: Device, a: DeviceArray, out: DeviceArray, parts: int) -> DeviceArray:
    """Computes `out = a @ a.T` from one triangle, so in half the time, and exactly symmetric."""

    def work(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        device.matmul(a[rows], a[columns].T, out[tile])
        if rows != columns:
            out[columns, rows] = out[tile].T

    # NumPy does a tile on the diagonal in half the time, so those go last.
    bands = spans(len(a), min(math.isqrt(2 * parts), len(a)))
    device.each(work, [*combinations(bands, 2), *zip(bands, bands, strict=True)])
    return out


def _fits_float64(x: DeviceArray, y: DeviceArray, inner: int) -> bool:
    """Says whether every partial sum of an integer product is exact in float64."""
    largest = math.prod(max(int(t.max()), -int(t.min())) for t in (x, y))
    return largest * inner <= 2**53


def _stack(device: Device, x: DeviceArray, factor: Factor, dtype: Dtype) -> DeviceArray:
    """Converts an operand to a stack of matrices that BLAS can read."""
    # BLAS reads a transposed matrix where it lies.
    if x.ndim < 2 or x.dtype != dtype or not x.swapaxes(-1, -2).flags.c_contiguous:
        x = dense(device, x, dtype).reshape(factor.shape)
    return x.swapaxes(-1, -2) if factor.swapped else x


def _apply_alpha(
    device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray, alpha: float
) -> None:
    """Multiplies `out = a @ b` by alpha, and recomputes what only alpha brings into range."""
    xp = device.xp
    tiny, largest = _RANGES[out.dtype.char.lower()]
    # A Python float is rounded to out's dtype, which only a power of two is sure to survive.
    is_exact = math.frexp(alpha)[0] == 0.5 and tiny < alpha < largest
    factor = alpha if is_exact else xp.full((), alpha, FLOAT64)
    shrinks, magnifies = 0 < abs(alpha) < 1, _MAGNIFYING < abs(alpha) < math.inf
    if a.dtype == FLOAT16:
        # No sum of such products comes near either end of float32's range.
        shrinks = magnifies = False
    threshold, suspect = min(abs(alpha) * tiny, largest), []

    def is_lost(part: DeviceArray) -> DeviceArray:
        return xp.logical_not(xp.isfinite(part)) if shrinks else xp.abs(part) < threshold

    for tile in blocks(out.shape, device.block_bytes // 32):
        part = out[tile]
        part *= factor
        if (
            not all_finite(device, part)
            if shrinks
            else magnifies and xp.count_nonzero(is_lost(part))
        ):
            suspect.append(tile)
    # Zeros and NaN are ordinary, and only an operand that is far from 1 gives them another cause.
    has_extreme, limit = (has_huge, largest**0.375) if shrinks else (has_tiny, tiny**0.5)
    if not suspect or not any(has_extreme(device, widened(device, x), limit) for x in (a, b)):
        return
    for tile in suspect:
        rows, columns, part = product_tile(a, b, out, tile)
        again = _prescaled_product(device, rows, columns, part.shape, alpha)
        device.assign(part, xp.where(is_lost(part) & xp.isfinite(again), again, part))


def _recovers_overflow(device: Device, dtype: Dtype) -> bool:
    """Says whether an overflow in this dtype is worth looking for and recomputing.

    A wider dtype must be able to hold the terms, and looking must need no wait for a GPU.
    """
    return device.kind == "cpu" and dtype.char in "fF"


def _recover_overflow(
    device: Device, a: DeviceArray, b: DeviceArray, out: DeviceArray
) -> DeviceArray:
    """Recomputes in double precision the elements of `out = a @ b` whose terms overflowed."""
    if all_finite(device, out):
        return out
    xp, limit = device.xp, _RANGES["f"][1] ** 0.375
    if has_huge(device, a, limit) or has_huge(device, b, limit):
        for tile in blocks(out.shape, device.block_bytes // 32):
            rows, columns, part = product_tile(a, b, out, tile)
            if not (is_valid := xp.isfinite(part)).all():
                again = _prescaled_product(device, rows, columns, part.shape, 1.0)
                device.assign(part, xp.where(is_valid, part, again))
    return out


def _prescaled_product(
    device: Device, a: DeviceArray, b: DeviceArray, shape: Shape, alpha: float
) -> DeviceArray:
    """Computes `alpha * (a @ b)` in doubles, with alpha's exponent split between a and b."""
    xp, dtype, inner = device.xp, double_dtype(a.dtype), a.shape[-1]
    fraction, exponent = math.frexp(alpha)
    total, term = xp.zeros(shape, dtype), device.empty(shape, dtype)
    panel = max(device.block_bytes // 32 * inner // max(a.size, b.size), 1)
    for start in range(0, inner, panel):
        device.checkpoint()
        left = copy(device, a[..., start : start + panel], dtype)
        right = copy(device, b[..., start : start + panel, :], dtype)
        left *= fraction * 2.0 ** (exponent // 2)
        right *= 2.0 ** (exponent - exponent // 2)
        device.matmul(left, right, term)
        total += term
    return total


def matmul(device: Device, step: Step, x: DeviceArray, y: DeviceArray) -> DeviceArray:
    left, right, batch = product_factors(x.shape, y.shape, step.out.shape, step.attrs)
    result, inner = step.out, left.columns
    if not result.size or not inner:
        return device.xp.zeros(result.shape, result.dtype)
    dtype = working_dtype(result.dtype)
    through_floats = (
        not is_inexact(dtype)
        and device.slow_integers
        and prefers_float_product(x.size, y.size, result.size, inner)
        and _fits_float64(x, y, inner)
    )
    if through_floats:
        dtype = FLOAT64
    operands = dtype
    if dtype != result.dtype and is_half(result.dtype) and device.multiplies_halves(result.dtype):
        operands = result.dtype
        # The sums stay in float32 until alpha has been applied.
        dtype = operands if step.attrs["alpha"] == 1 else dtype
    a, b = _stack(device, x, left, operands), _stack(device, y, right, operands)
    shape = (*batch, left.rows, right.columns)
    if batch and math.prod(right.batch) == 1 and a.flags.c_contiguous:
        # One matrix serves the whole batch, so the batch's rows make one tall product.
        a, b = a.reshape(-1, inner), b.reshape(inner, right.columns)
        shape = (a.shape[0], right.columns)
    out = product(device, a, b, device.empty(shape, dtype))
    if step.attrs["alpha"] != 1:
        _apply_alpha(device, a, b, out, step.attrs["alpha"])
    elif _recovers_overflow(device, dtype) and (
        out.size <= _CHECKED_ELEMENTS or inner >= _CHECKED_TERMS or shape[-2:] == (1, 1)
    ):
        _recover_overflow(device, a, b, out)
    if through_floats:
        # A float that is out of range does not wrap as an integer does.
        out = dense(device, out, INT64)
    return dense(device, out, result.dtype).reshape(result.shape)


def normal_product(
    device: Device, step: Step, matrix: DeviceArray, x: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """Computes `image = matrix @ x` and `image @ matrix`."""
    if Sweeps.applies_to(device, matrix):
        image, back = Sweeps(device, matrix).both(x)
        # The usual kernel recovers from an overflow.
        if device.xp.isfinite(back).all():
            return image, back
    image = matmul(device, step.attrs["first"], matrix, x)
    return image, matmul(device, step.attrs["second"], image, matrix)


def _direct_small_product(device: Device, step: Step, x: Spec, y: Spec) -> DirectCall | None:
    """Calls the library's `matmul`, for small operands of one float dtype and no `alpha`."""
    xp, attrs, out = device.xp, step.attrs, step.out
    is_plain = x.dtype == y.dtype and is_inexact(x.dtype) and attrs["alpha"] == 1
    if not is_plain or not x.size * y.size:
        return None
    swap_x, swap_y = attrs["transpose_x"] and x.ndim > 1, attrs["transpose_y"] and y.ndim > 1
    if out.size * x.shape[-2 if swap_x else -1] > _MAX_DIRECT_MULTIPLICATIONS:
        return None

    def swapped(a: DeviceArray, b: DeviceArray) -> DeviceArray:
        return xp.matmul(a.swapaxes(-1, -2) if swap_x else a, b.swapaxes(-1, -2) if swap_y else b)

    def of_vectors(a: DeviceArray, b: DeviceArray) -> DeviceArray:
        return xp.asarray(a.dot(b))

    plain = swapped if swap_x or swap_y else xp.matmul if out.ndim else of_vectors
    if not _recovers_overflow(device, out.dtype):
        return DirectCall(plain)

    trapping, wide = trapping_context(False).copy, double_dtype(out.dtype)

    # `with_fallback` passes on any arguments, which would add a third to the smallest products.
    def checked(a: DeviceArray, b: DeviceArray) -> DeviceArray:
        try:
            return trapping().run(plain, a, b)
        except FloatingPointError:
            narrow, again = plain(a, b), plain(a.astype(wide), b.astype(wide))
            return xp.where(xp.isfinite(narrow), narrow, again.astype(out.dtype))

    return DirectCall(checked)


def _direct_row_times_matrix(device: Device, step: Step, x: Spec, y: Spec) -> DirectCall | None:
    """Multiplies one row by a large matrix in a single BLAS call, as a language model does."""
    xp, out = device.xp, step.out
    is_plain = x.dtype == y.dtype and step.attrs["alpha"] == 1 and not step.attrs["transpose_y"]
    if not is_plain or is_half(x.dtype) or y.ndim != 2 or (x.size, out.size) != y.shape:
        return None
    multiply = device.times_vector(y.shape[::-1], out.dtype)
    if not multiply:
        return None
    recovers = _recovers_overflow(device, out.dtype)

    def times_matrix(a: DeviceArray, b: DeviceArray) -> DeviceArray:
        result = multiply(b.T, a, xp.empty(out.shape, out.dtype))
        if recovers:
            _recover_overflow(device, a.reshape(1, -1), b, result.reshape(1, -1))
        return result

    return DirectCall(times_matrix)


def _direct_matmul(device: Device, step: Step, x: Spec, y: Spec) -> DirectCall | None:
    choose = _direct_small_product if is_small(step) else _direct_row_times_matrix
    return choose(device, step, x, y)


KERNELS: Kernels = {"matmul": matmul}
DIRECT_CALLS: DirectCalls = {"matmul": _direct_matmul}
