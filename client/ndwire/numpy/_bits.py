"""Packing bits into bytes, and unpacking them."""

import operator
from typing import Any

import numpy as np

from ndwire.numpy._convert import as_array, op
from ndwire.numpy._dispatch import implements
from ndwire.numpy._selection import along
from ndwire.numpy._views import moveaxis
from ndwire.ops.spec import invalid

# Multiplying eight bytes that are each 0 or 1 by this gathers them in the product's top byte.
_GATHERERS = {"big": 0x8040201008040201, "little": 0x0102040810204080}


def _resized(a: Any, size: int) -> Any:
    """Cuts the last axis to a size, or extends it with zeros."""
    if size <= a.shape[-1]:
        return a[..., :size]
    zeros = op("zeros", shape=(*a.shape[:-1], size - a.shape[-1]), dtype=a.dtype)
    return op("concat", a, zeros, axis=-1)


@implements(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: Any = "big") -> Any:
    a, axis = along(a, axis)
    if a.dtype.kind not in "biu" or bitorder not in _GATHERERS:
        raise invalid("a must be integers or bools, and bitorder big or little")
    bits = moveaxis(a, axis, -1).astype(bool, copy=False).astype(np.uint8, order="C")
    shape = (*bits.shape[:-1], -(-bits.shape[-1] // 8))
    words = _resized(bits, 8 * shape[-1]).ravel().view(np.uint64)
    packed = (words * np.uint64(_GATHERERS[bitorder]) >> 56).astype(np.uint8)
    return moveaxis(packed.reshape(shape), -1, axis).copy()


@implements(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: Any = "big") -> Any:
    a, axis = along(a, axis)
    size = 8 * a.shape[axis]
    count = size if count is None else operator.index(count)
    if a.dtype != np.uint8 or count < -size:
        raise invalid("a must be bytes, and count within their bits")
    table = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder=bitorder).view(np.uint64)
    a = moveaxis(a, axis, -1)
    bits = op("take", as_array(table), a).ravel().view(np.uint8).reshape(*a.shape[:-1], size)
    return moveaxis(_resized(bits, count + size * (count < 0)), -1, axis).copy()
