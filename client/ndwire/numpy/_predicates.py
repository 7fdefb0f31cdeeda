"""Tests of whether numbers are close, equal, infinite or real."""

import math
from typing import Any

import numpy as np

from ndwire.numpy._convert import as_array, as_operand, is_tracing, op, result
from ndwire.numpy._dispatch import implements
from ndwire.numpy._ragged import require_sized
from ndwire.numpy._registry import NotNumeric
from ndwire.ops.spec import invalid


def _weak_or_array(x: Any) -> Any:
    return x if type(x) in (bool, int, float, complex) else as_operand(x)


def _all(truths: Any) -> Any:
    """Gives a Python bool. A traced program, which cannot wait for one, gets a scalar."""
    truth = truths.all() if truths.ndim else truths
    return truth if is_tracing() else bool(truth)


@implements(np.isclose, folds=True)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b, rtol, atol = map(_weak_or_array, (a, b, rtol, atol))
    # A difference of integers could wrap.
    if type(b) in (bool, int) or (hasattr(b, "dtype") and b.dtype.kind in "biu"):
        b = b * 1.0
    is_close = (a == b) | (np.isfinite(b) & (abs(a - b) <= rtol * abs(b) + atol))
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


@implements(np.allclose, folds=True)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _all(isclose(a, b, rtol, atol, equal_nan))


def _comparable(a1: Any, a2: Any) -> tuple[Any, Any]:
    """Converts two arguments. NumPy judges one that is no array, such as a ragged list."""
    try:
        return as_operand(a1), as_operand(a2)
    except ValueError:
        raise NotNumeric from None


@implements(np.array_equal, folds=True)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = _comparable(a1, a2)
    require_sized(a, b)
    if a.shape != b.shape:
        return False
    return _all((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b)


@implements(np.array_equiv, folds=True)
def array_equiv(a1: Any, a2: Any) -> Any:
    a, b = _comparable(a1, a2)
    require_sized(a, b)
    sizes = zip(reversed(a.shape), reversed(b.shape), strict=False)
    return all(m == n or 1 in (m, n) for m, n in sizes) and _all(a == b)


def _equals_infinity(x: Any, infinity: float, out: Any) -> Any:
    x = as_operand(x)
    if x.dtype.kind == "c":
        raise invalid("a complex infinity has no sign")
    return np.equal(x, infinity, out)


@implements(np.isposinf, folds=True)
def isposinf(x: Any, out: Any = None) -> Any:
    return _equals_infinity(x, math.inf, out)


@implements(np.isneginf, folds=True)
def isneginf(x: Any, out: Any = None) -> Any:
    return _equals_infinity(x, -math.inf, out)


@implements(np.iscomplex, folds=True)
def iscomplex(x: Any) -> Any:
    x = as_array(x)
    return x.imag != 0 if x.dtype.kind == "c" else result(op("zeros_like", x, dtype=bool))


@implements(np.isreal, folds=True)
def isreal(x: Any) -> Any:
    return ~iscomplex(x)
