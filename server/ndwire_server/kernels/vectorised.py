"""Functions that the host's libraries compute an element at a time, as a few vectorised passes.

Each takes `out` as a ufunc does, and that may be one of its operands.
"""

import math
from collections.abc import Callable

import numpy as np

from ndwire.ops.dtypes import float_limits
from ndwire.ops.record import Step
from ndwire.wire.tensors import Array

# With fewer elements, the further calls cost more than they save.
_MIN_ELEMENTS = 1 << 12


def _expit(x: Array, out: Array | None = None) -> Array:
    out = np.negative(x, out=out)
    np.exp(out, out=out)
    out += 1
    return np.divide(1, out, out=out)


def _hypot_with_scalar(x1: Array, x2: Array, out: Array | None = None) -> Array:
    limits, side = float_limits(x1.dtype), abs(x2.flat[0])
    # Beside the square of such a side, one that underflows does not matter.
    if not math.sqrt(limits.tiny / limits.eps) < side < math.inf:
        return np.hypot(x1, x2, out=out)
    squares = np.square(x1).reshape(np.broadcast_shapes(x1.shape, x2.shape))
    squares += side * side
    if squares.max() < math.inf:
        return np.sqrt(squares, out=squares if out is None else out)
    return np.positive(np.where(squares < math.inf, np.sqrt(squares), np.hypot(x1, x2)), out=out)


def _complex_sqrt(x: Array, out: Array | None = None) -> Array:
    limits, larger = float_limits(x.dtype), np.abs(x)
    is_extreme = ~((larger > 4 * limits.tiny) & (larger < limits.max / 4))
    extremes, is_left = np.sqrt(x[is_extreme]), x.real < 0
    larger += np.abs(x.real)
    larger *= 0.5
    np.sqrt(larger, out=larger)
    smaller = x.imag / (2 * larger)
    if is_left.any():
        larger, smaller = (
            np.where(is_left, np.abs(smaller), larger),
            np.where(is_left, np.copysign(larger, smaller), smaller),
        )
    out = np.empty(x.shape, x.dtype) if out is None else out
    out.real[...], out.imag[...] = larger, smaller
    out[is_extreme] = extremes
    return out


def vectorised(step: Step) -> Callable[..., Array] | None:
    """Picks a host function for a step that beats the library's, or returns None if it has none."""
    if step.out.size < _MIN_ELEMENTS:
        return None
    match step.op.name, step.inputs:
        case "expit", _:
            return _expit
        case "hypot", (_, side) if side and side.size == 1:
            return _hypot_with_scalar
        case "sqrt", _ if step.out.dtype.kind == "c":
            return _complex_sqrt
    return None
