"""Inverses, determinants and solutions by Gaussian elimination, for double-precision stacks.

LAPACK's LU factorisation does not scale its input. Near the ends of the range it overflows, or its
multipliers vanish, and the result is often finite but wrong. So an `extreme` stack, one with such
elements, is equilibrated first, in place: its rows and columns are scaled by powers of two.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.exponents import all_finite, exponents_of, rescale, shift_into

MODERATE = 200
"""Elements with exponents up to this, of either sign, need no scaling."""
# Each round halves the exponents that are out of range, and they start below 2**12.
_ROUNDS = 8
_LOG_2 = math.log(2)
_LOG_RANGE = 700


class _Scales(NamedTuple):
    """The powers of two that each row and each column was multiplied by."""

    rows: DeviceArray
    columns: DeviceArray

    @property
    def of_inverse(self) -> DeviceArray:
        return (self.rows + self.columns).swapaxes(1, 2)

    @property
    def of_determinant(self) -> DeviceArray:
        return -(self.rows.sum(axis=(1, 2)) + self.columns.sum(axis=(1, 2)))


def _equilibrate(device: Device, stack: DeviceArray) -> _Scales:
    """Scales a stack's rows and columns into a safe range, in place, and returns the scales.

    This is Ruiz's iteration, on the exponents alone, so that nothing underflows on the way.
    """
    xp, exponents = device.xp, exponents_of(device, stack)
    count, size, _ = stack.shape
    scales = _Scales(xp.zeros((count, size, 1), np.int32), xp.zeros((count, 1, size), np.int32))
    for _ in range(_ROUNDS):
        wanted = [shift_into(device, exponents.max(axis, keepdims=True), 0, 0) for axis in (2, 1)]
        steps = [xp.where(xp.abs(shift) > MODERATE, shift // 2, 0) for shift in wanted]
        if not any(step.any() for step in steps):
            break
        for total, step in zip(scales, steps, strict=True):
            total += step
            exponents += step
    rescale(device, stack, scales.rows + scales.columns)
    return scales


def adjoint(device: Device, stack: DeviceArray) -> DeviceArray:
    """Conjugates and transposes each matrix of a stack."""
    return (device.xp.conjugate(stack) if stack.dtype.kind == "c" else stack).swapaxes(1, 2)


def inv(device: Device, stack: DeviceArray, extreme: bool) -> Sequence[DeviceArray]:
    scales = extreme and _equilibrate(device, stack)
    (inverse,) = device.factor("inv", stack)
    return [rescale(device, inverse, scales.of_inverse) if scales else inverse]


def slogdet(device: Device, stack: DeviceArray, extreme: bool) -> Sequence[DeviceArray]:
    scales = extreme and _equilibrate(device, stack)
    sign, logarithm = device.factor("slogdet", stack)
    return sign, logarithm + scales.of_determinant * _LOG_2 if scales else logarithm


def det(device: Device, stack: DeviceArray, extreme: bool) -> Sequence[DeviceArray]:
    sign, logarithm = slogdet(device, stack, extreme)
    return [sign * device.xp.exp(logarithm)]


def solve(device: Device, stack: DeviceArray, values: DeviceArray, extreme: bool) -> DeviceArray:
    """Solves `stack @ out = values`, and overwrites neither operand."""
    if not extreme:
        return device.factor("solve", stack, values)[0]
    xp, stack = device.xp, stack.copy()
    scales = _equilibrate(device, stack)
    peaks = (exponents_of(device, values) + scales.rows).max(axis=1, keepdims=True)

    def attempt(highest: int) -> tuple[DeviceArray, DeviceArray]:
        """Solves with the right sides scaled below `2**highest`, and marks the finite results."""
        shift = shift_into(device, peaks, 0, highest)
        (out,) = device.factor("solve", stack, rescale(device, values.copy(), scales.rows + shift))
        is_finite = xp.isfinite(out).all(axis=1, keepdims=True)
        return rescale(device, out, scales.columns.swapaxes(1, 2) - shift), is_finite

    # Room for growth costs a right side its smallest elements, so it is made only if it is needed.
    out, is_finite = attempt(1024)
    return out if is_finite.all() else xp.where(is_finite, out, attempt(512)[0])


def adjugate(device: Device, stack: DeviceArray, extreme: bool) -> Sequence[DeviceArray]:
    """Computes `det * inv`, with the determinant as a logarithm, since it may be out of range."""
    xp = device.xp
    scales = extreme and _equilibrate(device, stack)
    sign, logarithm = device.factor("slogdet", stack)
    inverse = _inverse_or_nan(device, stack, sign)
    if not all_finite(device, inverse):
        is_finite, is_solved = (xp.isfinite(each).all(axis=(1, 2)) for each in (stack, inverse))
        if len(rest := xp.flatnonzero(is_finite > is_solved)):
            sign[rest], logarithm[rest], inverse[rest] = _singular_adjugate(device, stack[rest])
    elif not scales and not xp.count_nonzero(xp.abs(logarithm) > _LOG_RANGE):
        inverse *= (sign * xp.exp(logarithm))[:, None, None]
        return [inverse]
    power = xp.ceil(xp.where(xp.isfinite(logarithm), logarithm, 0.0) / _LOG_2)
    inverse *= (sign * xp.exp(logarithm - power * _LOG_2))[:, None, None]
    shift = power[:, None, None]
    if scales:
        shift = shift + scales.of_determinant[:, None, None] + scales.of_inverse
    return [rescale(device, inverse, shift.astype(np.int32))]


def _inverse_or_nan(device: Device, stack: DeviceArray, signs: DeviceArray) -> DeviceArray:
    """Inverts the nonsingular matrices of a stack, and gives NaN for the others.

    One singular matrix would make the solver fail for them all.
    """
    xp = device.xp
    if xp.count_nonzero(signs) == len(signs):
        with suppress(np.linalg.LinAlgError):
            return device.factor("inv", stack)[0]
    inverse = xp.full(stack.shape, math.nan, stack.dtype)
    if len(nonsingular := xp.flatnonzero(signs)):
        with suppress(np.linalg.LinAlgError):
            inverse[nonsingular] = device.factor("inv", stack[nonsingular])[0]
    return inverse


def _singular_adjugate(device: Device, stack: DeviceArray) -> Sequence[DeviceArray]:
    """Computes adjugates through the SVD, each as a sign, a logarithm and a matrix to multiply.

    With x = U S Vh, the adjugate is det(U Vh) V adj(S) Uh, which holds at any rank.
    """
    xp = device.xp
    u, s, vh = device.factor("svd", stack, full_matrices=False)
    index = xp.arange(s.shape[1])
    others = xp.where(index[:, None] == index, 0.0, xp.log(s)[:, None]).sum(axis=2)
    largest = others[:, -1:]
    ratios = xp.exp(others - xp.where(xp.isfinite(largest), largest, 0.0))
    sign = device.factor("slogdet", xp.matmul(u, vh))[0]
    return sign, largest[:, 0], xp.matmul(adjoint(device, vh) * ratios[:, None], adjoint(device, u))
