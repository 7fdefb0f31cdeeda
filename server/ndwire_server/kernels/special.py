"""The gamma family, where the libraries' functions are wrong or take unbounded time."""

import math
import sys
from collections.abc import Callable
from typing import Any

from ndwire.ops.dtypes import FLOAT64
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.tiles import dense

# The libraries' zeta function adds a term for each integer between a negative argument and zero.
_REFLECTED_BELOW = -16
# A smaller value of that function has lost some of its terms to underflow.
_LEAST_ZETA = 1e-290
_SUMMED_TERMS = 64
# The Bernoulli numbers B2, B4 and so on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def gammaln(
    xp: Any, library: Callable[..., DeviceArray], x: DeviceArray, out: DeviceArray = None
) -> DeviceArray:
    """Calls the library's `gammaln`, and corrects it for subnormal doubles.

    For those, the library takes a reciprocal that overflows.
    """
    sizes = xp.abs(x)
    result = library(x, out=out)
    if x.size and not sizes.min() >= sys.float_info.min:
        result = xp.asarray(result)
        result[...] = xp.where(sizes < sys.float_info.min, -xp.log(sizes), result)
    return result


def _series(xp: Any, x: DeviceArray, n: int) -> DeviceArray:
    """Computes `n! * zeta(n + 1, x)` for a large x, by the Euler-Maclaurin formula."""
    head = sum(xp.exp(-(n + 1) * xp.log1p(k / x)) for k in range(_SUMMED_TERMS))
    rest = x + _SUMMED_TERMS
    tail = 1 / n + 0.5 / rest
    for k, number in enumerate(_BERNOULLI, 1):
        weight = number * math.comb(n + 2 * k - 1, n) / (2 * k)
        tail = tail + weight * xp.power(rest, -2.0 * k)
    total = head / x + tail * xp.exp(-n * xp.log1p(_SUMMED_TERMS / x))
    half_power = xp.power(x, -n / 2)
    return float(math.factorial(n)) * half_power * total * half_power


def _zeta(device: Device, x: DeviceArray, n: int) -> DeviceArray:
    """Computes `n! * zeta(n + 1, x)`, even where the second factor alone underflows."""
    xp = device.xp
    zeta = device.function("zeta")(n + 1.0, x)
    result, is_lost = zeta * float(math.factorial(n)), (zeta < _LEAST_ZETA) & (x > 1)
    return xp.where(is_lost, _series(xp, x, n), result) if is_lost.any() else result


def _reflected(device: Device, x: DeviceArray, n: int) -> DeviceArray:
    """Computes `n! * zeta(n + 1, x)` for a negative x, by reflection.

    It takes the sum over all integers, less the terms that come before x.
    """
    xp, zeta, sign = device.xp, device.function("zeta"), (-1) ** (n + 1)
    above, below = x - xp.floor(x), xp.ceil(x) - x
    whole = zeta(n + 1.0, above) + sign * zeta(n + 1.0, below)
    result = whole * float(math.factorial(n)) - sign * _zeta(device, 1 - x, n)
    return xp.where(xp.floor(x) == x, math.inf, result)


def polygamma(device: Device, x: DeviceArray, *, n: int) -> DeviceArray:
    if not n:
        return device.function("digamma")(x)
    xp, x = device.xp, dense(device, x, FLOAT64)
    # Halfway between two poles their terms may cancel, which only the reflection does exactly.
    is_reflected = (x < _REFLECTED_BELOW) | ((x < 0) & (x - xp.floor(x) == 0.5))
    if is_reflected.any():
        direct = _zeta(device, xp.where(is_reflected, 1.0, x), n)
        result = xp.where(is_reflected, _reflected(device, -xp.abs(x), n), direct)
    else:
        result = _zeta(device, x, n)
    return result if n % 2 else -result
