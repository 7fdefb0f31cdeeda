"""Functions of complex numbers whose formulas in the array libraries lose results that fit."""

import math
from collections.abc import Callable
from typing import Any

from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.ranges import frexp, ldexp, with_fallback


def _divide(xp: Any, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    (top, above), (bottom, below) = frexp(xp, x1), frexp(xp, x2)
    return ldexp(xp, top / bottom, above - below)


def _reciprocal(xp: Any, x: DeviceArray) -> DeviceArray:
    mantissa, exponent = frexp(xp, x)
    return ldexp(xp, xp.reciprocal(mantissa), -exponent)


def _sign(xp: Any, x: DeviceArray) -> DeviceArray:
    return xp.sign(frexp(xp, x)[0])


def _power(xp: Any, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    # A whole power is a repeated product, whose overflow gives NaN even if it is then inverted.
    plain, by_logarithm = xp.power(x1, x2), xp.exp(x2 * xp.log(x1))
    return xp.where(xp.isfinite(by_logarithm) & ~xp.isfinite(plain), by_logarithm, plain)


def _log1p(xp: Any, x: DeviceArray) -> DeviceArray:
    """Computes `log(1 + x)`, accurately near 0.

    There the real part comes from `|1 + x|² - 1`, which keeps a small x that `1 + x` loses.
    """
    real, imag = x.real + 1, x.imag
    is_near = xp.abs(x) < 0.5
    out = xp.empty(x.shape, x.dtype)
    out.real[...] = xp.log1p(x.real * (real + 1) + imag * imag) / 2
    if not is_near.all():
        # Halving keeps the magnitude of the largest numbers finite.
        size = xp.abs(x + 1)
        far = xp.log(size)
        if xp.isinf(size).any():
            far = xp.where(xp.isinf(size), xp.log(xp.hypot(real / 2, imag / 2)) + math.log(2), far)
        out.real[...] = xp.where(is_near, out.real, far)
    out.imag[...] = xp.arctan2(imag, real)
    return out


def _like_ufunc(formula: Callable[..., DeviceArray], xp: Any) -> Callable[..., DeviceArray]:
    """Gives a formula the `out` argument of a ufunc."""

    def function(*operands: DeviceArray, out: DeviceArray = None) -> DeviceArray:
        result = formula(xp, *operands)
        if out is not None:
            out[...] = result
        return result

    return function


RETRIED: dict[str, Callable[..., DeviceArray]] = {
    "divide": _divide,
    "reciprocal": _reciprocal,
    "sign": _sign,
    "power": _power,
}
"""The functions that get a second try, each with its formula for that."""


def complex_function(device: Device, name: str) -> Callable[..., DeviceArray]:
    """Looks up a device's function for complex operands, with a second try if it overflows.

    The function's `out` must not be one of its operands.
    """
    if name == "log1p":
        return _like_ufunc(_log1p, device.xp)
    plain = device.function(name)
    if name not in RETRIED:
        return plain
    if name == "sign" and device.kind != "cpu":
        # Only the result is checked there, and this formula's shows when |x| was out of range.
        plain = _like_ufunc(lambda xp, x: x / xp.abs(x), device.xp)
    return with_fallback(device, plain, _like_ufunc(RETRIED[name], device.xp), underflow=True)
