"""Functions that the host's libraries compute an element at a time, as a few vectorised passes.

Each takes `out` as a ufunc does, and that may be one of its operands.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ndwire.ops.dtypes import FLOAT32, float_limits
from ndwire.ops.record import Step
from ndwire.wire.tensors import Array

# With fewer elements, the further calls cost more than they save.
_MIN_ELEMENTS = 1 << 12
_CACHED_ELEMENTS = 1 << 14
# Minimax fits, from the highest power. The first is `erf(x) / x - 1` in x² up to 1. The second is
# the eighth root of `1 - erf(x)` in x - 1 up to 4, where erf rounds to 1.
_ERF_NEAR = (-0.0005631353, 0.004917536, -0.0267113, 0.1128018, -0.37612325, 0.12837912)
_ERF_FAR = (
    0.00014984583,
    -0.0015706205,
    0.0028249242,
    0.018629584,
    -0.040441424,
    -0.26178005,
    0.7935802,
)

Value = TypeVar("Value")


def erf_formula(apply: Callable[..., Value], x: Value) -> Value:
    """Computes a float32 erf to within 3 ulps. `apply(name, *operands)` is NumPy's function."""

    def polynomial(coefficients: Sequence[float], t: Value) -> Value:
        total = apply("multiply", t, coefficients[0])
        for coefficient in coefficients[1:-1]:
            total = apply("multiply", apply("add", total, coefficient), t)
        return apply("add", total, coefficients[-1])

    size = apply("abs", x)
    excess = apply("multiply", size, polynomial(_ERF_NEAR, apply("multiply", size, size)))
    tail = polynomial(_ERF_FAR, apply("subtract", apply("minimum", size, 4.0), 1.0))
    for _ in range(3):
        tail = apply("multiply", tail, tail)
    near, far = apply("add", size, excess), apply("subtract", 1.0, tail)
    return apply("copysign", apply("where", apply("less", size, 1.0), near, far), x)


def _erf(x: Array, out: Array | None = None) -> Array:
    with np.nditer(
        (x, out),
        ("external_loop", "buffered"),
        (("readonly",), ("writeonly", "allocate")),
        buffersize=_CACHED_ELEMENTS,
    ) as parts:
        for source, target in parts:
            target[...] = erf_formula(lambda name, *operands: getattr(np, name)(*operands), source)
        return parts.operands[1]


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
        case "erf", (x,) if x and x.dtype == FLOAT32:
            return _erf
        case "hypot", (_, side) if side and side.size == 1:
            return _hypot_with_scalar
        case "sqrt", _ if step.out.dtype.kind == "c":
            return _complex_sqrt
    return None
