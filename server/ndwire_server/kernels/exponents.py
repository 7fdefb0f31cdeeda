"""Detects values near the ends of a float's range, and scales them exactly, by powers of two."""

import math
import sys
from collections.abc import Iterable

import numpy as np

from ndwire.ops.dtypes import real_dtype
from ndwire_server.kernels.device import Bounds, Device, DeviceArray
from ndwire_server.kernels.tiles import blocks

ZERO_EXPONENT = -(1 << 20)
"""The exponent of 0. No shift brings it near that of another number."""


def sum_of_squares(x: DeviceArray) -> float:
    """Sums the squared magnitudes of a single- or double-precision array.

    With BLAS, this is the fastest way to see every element.
    """
    parts = x.reshape(-1)
    if x.dtype.kind == "c":
        parts = parts.view(real_dtype(x.dtype))
    return float(parts.dot(parts))


def all_finite(device: Device, x: DeviceArray) -> bool:
    """Says whether a row-major array of single or double precision has no NaN or inf."""
    if device.screen:
        return device.screen(Bounds(x, -sys.float_info.max, math.inf))
    return math.isfinite(sum_of_squares(x)) or all(
        device.xp.isfinite(part).all() for part in _parts(device, x)
    )


def has_tiny(device: Device, x: DeviceArray, limit: float) -> bool:
    """Says whether an element other than 0 has a magnitude below the limit."""
    xp = device.xp
    for part in _parts(device, x):
        count = xp.count_nonzero(xp.abs(part) < limit)
        if count and count > xp.count_nonzero(part == 0):
            return True
    return False


def has_huge(device: Device, x: DeviceArray, limit: float) -> bool:
    """Says whether a finite element has a magnitude above the limit."""
    xp = device.xp
    return any(((xp.abs(part) > limit) & xp.isfinite(part)).any() for part in _parts(device, x))


def _parts(device: Device, x: DeviceArray) -> Iterable[DeviceArray]:
    limit = device.block_bytes // 64
    return (x,) if x.size <= limit else (x[tile] for tile in blocks(x.shape, limit))


def exponents_of(device: Device, x: DeviceArray) -> DeviceArray:
    """Finds each element's binary exponent. A complex one has that of its larger part."""
    xp = device.xp
    sizes = xp.maximum(xp.abs(x.real), xp.abs(x.imag)) if x.dtype.kind == "c" else x
    return xp.where(sizes == 0, ZERO_EXPONENT, xp.frexp(sizes)[1]).astype(np.int32, copy=False)


def shift_into(device: Device, exponents: DeviceArray, low: int, high: int) -> DeviceArray:
    """Finds the least shift that brings each exponent into a range. That of 0 is not shifted."""
    xp = device.xp
    shift = xp.minimum(xp.maximum(exponents, low), high) - exponents
    return xp.where(exponents > ZERO_EXPONENT // 2, shift, 0).astype(np.int32, copy=False)


def rescale(device: Device, x: DeviceArray, shift: DeviceArray) -> DeviceArray:
    """Multiplies x by `2**shift`, in place. The power itself need not be in range."""
    for part in (x.real, x.imag) if x.dtype.kind == "c" else (x,):
        device.xp.ldexp(part, shift, out=part)
    return x
