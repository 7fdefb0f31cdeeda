"""Keeps intermediates within the range of floats, for results that are within it.

A kernel computes the plain way first. Only if that overflows or underflows does it try again, on
values that are scaled by powers of two, which is exact.
"""

import math
from collections.abc import Callable
from contextvars import Context
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from ndwire.ops.dtypes import INT64, float_limits
from ndwire_server.kernels.device import Device, DeviceArray

Scaled: TypeAlias = tuple[DeviceArray, DeviceArray]
"""Mantissas and int64 exponents, which stand for `mantissa * 2 ** exponent`."""

# Scaling by this many powers of two takes any double to zero or infinity.
_MAX_EXPONENT = 4096


@cache
def trapping_context(underflow: bool) -> Context:
    """Makes a context in which NumPy raises on overflow, and with `underflow` on that too.

    Entering a copy of it is several times faster than `errstate`.
    """
    context = Context()
    context.run(np.seterr, all="ignore", over="raise", under="raise" if underflow else "ignore")
    return context


def with_fallback(
    device: Device,
    plain: Callable[..., DeviceArray],
    rescaled: Callable[..., DeviceArray],
    *,
    underflow: bool,
) -> Callable[..., DeviceArray]:
    """Makes a function that calls `plain`, and then `rescaled` if that may have overflowed.

    With `underflow`, that counts too. The function holds nothing of this run, so it may be kept.
    """
    xp, context = device.xp, trapping_context(underflow)

    def by_flags(*arguments: Any, **options: Any) -> DeviceArray:
        try:
            return context.copy().run(plain, *arguments, **options)
        except FloatingPointError:
            pass
        return rescaled(*arguments, **options)

    def by_result(*arguments: Any, **options: Any) -> DeviceArray:
        result = plain(*arguments, **options)
        if underflow:
            is_valid = is_within(xp.abs(result), float(float_limits(result.dtype).tiny))
        else:
            is_valid = xp.isfinite(result).all()
        return result if is_valid else rescaled(*arguments, **options)

    # A CPU notes both faults as it computes, at no cost. A GPU has no such flags.
    return by_flags if device.kind == "cpu" else by_result


def is_within(x: DeviceArray, least: float) -> bool:
    """Says whether every element is finite, and no less than `least`."""
    if x.size == 1:
        return bool(least <= x.item() < math.inf)
    if not isinstance(x, np.ndarray):
        # Each number that is read from a GPU costs a wait.
        return bool(((x >= least) & (x < math.inf)).all())
    return not x.size or (least <= float(x.min()) and float(x.max()) < math.inf)


def larger_part(xp: Any, x: DeviceArray) -> DeviceArray:
    """Takes the magnitude of a real x, or of a complex one's larger part, which cannot overflow."""
    return xp.maximum(xp.abs(x.real), xp.abs(x.imag)) if x.dtype.kind == "c" else xp.abs(x)


def exponent_of(xp: Any, x: DeviceArray) -> DeviceArray:
    """Finds the e for which `x / 2 ** e` is from 0.5 to 1 in its larger part.

    It is 0 for 0, inf and NaN.
    """
    size = larger_part(xp, x)
    return xp.where(xp.isfinite(size), xp.frexp(size)[1], 0).astype(INT64)


def ldexp(xp: Any, x: DeviceArray, exponent: DeviceArray | int) -> DeviceArray:
    """Computes `x * 2 ** exponent`, for a real or complex x that the exponent broadcasts to."""
    if not isinstance(exponent, int):
        exponent = xp.minimum(xp.maximum(exponent, -_MAX_EXPONENT), _MAX_EXPONENT)
    if x.dtype.kind != "c":
        return xp.ldexp(x, exponent)
    out = xp.empty(x.shape, x.dtype)
    out.real[...], out.imag[...] = xp.ldexp(x.real, exponent), xp.ldexp(x.imag, exponent)
    return out


def frexp(xp: Any, x: DeviceArray) -> Scaled:
    """Splits a real or complex x into mantissas and exponents."""
    exponent = exponent_of(xp, x)
    return ldexp(xp, x, -exponent), exponent


def scaled_product(xp: Any, x1: Scaled, x2: Scaled) -> Scaled:
    """Multiplies two numbers that are split into mantissas and exponents."""
    mantissa, exponent = frexp(xp, x1[0] * x2[0])
    return mantissa, exponent + x1[1] + x2[1]
