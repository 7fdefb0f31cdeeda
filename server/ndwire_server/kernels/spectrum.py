"""The singular values of a stack of matrices in double precision: cheap bounds, or exact."""

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import COMPLEX128, FLOAT64, Dtype, is_half, real_dtype
from ndwire.ops.families.matrix_rank import gram_strips
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.exponents import all_finite, rescale
from ndwire_server.kernels.tiles import copy, spans

_EPS = float(np.finfo(FLOAT64).eps)
# Between these powers of two, neither a Gram matrix nor its rounding error leaves float64's range.
_LOWEST, _HIGHEST = -100, 450
_WORK_PER_STRIP = 1 << 24


def _peaks(device: Device, stack: DeviceArray) -> DeviceArray:
    """Finds the largest real or imaginary magnitude in each row-major matrix, or NaN."""
    parts = stack.reshape(len(stack), -1).view(real_dtype(stack.dtype))
    return device.xp.maximum(parts.max(axis=1), -parts.min(axis=1))


def require_finite(device: Device, stack: DeviceArray) -> None:
    """Raises `BAD_VALUE` if a row-major stack holds NaN or inf."""
    if stack.dtype.kind in "biu" or (not is_half(stack.dtype) and all_finite(device, stack)):
        return
    flat = stack.reshape(-1)
    block = device.block_bytes // 8
    for start in range(0, len(flat), block):
        finite = device.xp.isfinite(flat[start : start + block])
        if not finite.all():
            value = flat[start + int(finite.argmin())].item()
            raise error("BAD_VALUE", f"x must be finite, but it holds {value}")


def scaling(device: Device, stack: DeviceArray) -> DeviceArray:
    """Finds the power of two that brings each matrix into a safe range: 0 if it is in one.

    A huge matrix is brought down no further than needed, since its small entries would underflow.
    """
    xp = device.xp
    if real_dtype(stack.dtype) != FLOAT64:
        return xp.zeros(len(stack), np.int32)
    exponent = xp.frexp(_peaks(device, stack))[1]
    shift = xp.where(exponent < _LOWEST, -exponent, xp.minimum(_HIGHEST - exponent, 0))
    return shift.astype(np.int32)


def _double(stack: DeviceArray) -> Dtype:
    return COMPLEX128 if stack.dtype.kind == "c" else FLOAT64


def _scale(device: Device, stack: DeviceArray, shift: DeviceArray) -> DeviceArray:
    """Scales a row-major double-precision stack in place."""
    return rescale(device, stack, shift.reshape(-1, 1, 1)) if shift.any() else stack


def _gram(device: Device, stack: DeviceArray, shift: DeviceArray) -> DeviceArray:
    """Computes each scaled matrix's smaller Gram matrix, summed over blocks of its long side."""
    xp = device.xp
    count, rows, columns = stack.shape
    tall = rows > columns
    short, long = sorted((rows, columns))
    dtype = _double(stack)
    as_is = stack.dtype == dtype and not shift.any()
    block = max(device.block_bytes // (count * short * dtype.itemsize), 512)
    worth = count * short * short * long // _WORK_PER_STRIP
    strips = spans(long, max(min(device.cores, gram_strips(short, long), worth), 1))
    sums: list[DeviceArray] = [None] * len(strips)

    def add_up(index: int) -> None:
        for start in range(strips[index].start, strips[index].stop, block):
            device.checkpoint()
            span = slice(start, min(start + block, strips[index].stop))
            part = stack[:, span] if tall else stack[:, :, span]
            if not as_is:
                converted = device.empty(part.shape, dtype)
                device.assign(converted, part)
                part = _scale(device, converted, shift)
            adjoint = (xp.conjugate(part) if dtype.kind == "c" else part).swapaxes(1, 2)
            term = xp.matmul(adjoint, part) if tall else xp.matmul(part, adjoint)
            if sums[index] is None:
                sums[index] = term
            else:
                sums[index] += term

    device.each(add_up, range(len(strips)))
    for term in sums[1:]:
        sums[0] += term
    return sums[0]


def bounds(
    device: Device, stack: DeviceArray, shift: DeviceArray, rtol: float
) -> tuple[DeviceArray, DeviceArray]:
    """Computes a lower and an upper bound on each singular value of each scaled matrix.

    They are loose, and far cheaper, for a matrix whose values can all be shown to pass `rtol`.
    """
    xp = device.xp
    gram = _gram(device, stack, shift)
    # The trace is the squared Frobenius norm. Dividing by it keeps any solver well in range.
    trace = gram.diagonal(0, 1, 2).real.sum(axis=1).reshape(-1, 1)
    gram /= xp.where(trace > 0, trace, 1.0).reshape(-1, 1, 1)
    # Rounding in the long sums, and a margin for the solver's own on the smallest matrices.
    slack = (2 * max(stack.shape[1:]) + 32) * _EPS
    if not (0 < rtol < 1 and device.can_prove_definite(gram.shape)):
        return _around(device, device.eigenvalues(gram), slack, trace)
    # No eigenvalue passes the Frobenius norm. The margins cover the rounding of these lines.
    flat = gram.reshape(len(gram), 1, -1).view(FLOAT64)
    ceiling = 1.01 * xp.sqrt(xp.matmul(flat, flat.swapaxes(1, 2))).reshape(-1, 1)
    floor = 1.01 * rtol**2 * ceiling + slack
    is_proven = device.eigenvalues_exceed(gram, (floor + 3 * slack).reshape(-1))
    if not is_proven.any():
        return _around(device, device.eigenvalues(gram), slack, trace)
    low, high = (xp.sqrt(each * trace).repeat(gram.shape[1], 1) for each in (floor, ceiling))
    if len(rest := xp.flatnonzero(~is_proven)):
        low[rest], high[rest] = _around(device, device.eigenvalues(gram[rest]), slack, trace[rest])
    return low, high


def _around(
    device: Device, squares: DeviceArray, slack: float, trace: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """Turns the eigenvalues of normalised Gram matrices into bounds on the singular values."""
    xp = device.xp
    return xp.sqrt(xp.maximum(squares - slack, 0) * trace), xp.sqrt((squares + slack) * trace)


def exact(device: Device, stack: DeviceArray, shift: DeviceArray) -> DeviceArray:
    """Computes the singular values of each scaled matrix, by an SVD."""
    wide = stack.swapaxes(1, 2) if stack.shape[1] > stack.shape[2] else stack
    return device.singular_values(_scale(device, copy(device, wide, _double(stack)), shift))


def keep_triangle(device: Device, stack: DeviceArray, upper: bool = False) -> None:
    """Clears what a solver for Hermitian matrices ignores, so that it cannot decide the scale."""
    xp = device.xp
    index = xp.arange(stack.shape[1])
    rows, columns = index.reshape(-1, 1), index.reshape(1, -1)
    xp.copyto(stack, 0, where=rows > columns if upper else rows < columns)
    if stack.dtype.kind == "c":
        xp.copyto(stack.imag, 0, where=rows == columns)


def hermitian(device: Device, stack: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Computes absolute eigenvalues from each scaled lower triangle. Also returns the shifts."""
    work = copy(device, stack, _double(stack))
    keep_triangle(device, work)
    shift = scaling(device, work)
    return device.xp.abs(device.eigenvalues(_scale(device, work, shift))), shift
