"""The table of ufuncs, each with the op or the function that computes it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import as_array, op
from ndwire.numpy._ufunc import ufunc

# The op of the same name computes each of these.
_SAME_NAME = (
    *("add", "subtract", "multiply", "divide", "remainder", "fmod", "negative", "positive"),
    *("abs", "sign", "square", "sqrt", "cbrt", "conj", "pow", "hypot", "copysign", "nextafter"),
    *("floor", "ceil", "trunc", "gcd", "lcm", "ldexp", "frexp"),
    *("exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "logaddexp", "logaddexp2"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
    *("equal", "not_equal", "logical_and", "logical_or", "logical_xor", "logical_not"),
    *("isfinite", "isinf", "isnan", "signbit"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert", "bitwise_count"),
    *("bitwise_left_shift", "bitwise_right_shift"),
)


def by_parts(function: Callable[[ndarray], Any], z: Any) -> ndarray:
    """Applies a function to the real and to the imaginary parts of complex numbers."""
    parts = function(op("stack", op("real", z), op("imag", z), axis=-1))
    return as_array(op("reshape", parts.view(z.dtype), shape=z.shape))


def _lexical(strict: str, last: str) -> Callable[[ndarray, ndarray], Any]:
    """Makes a comparison of complex numbers, by real parts and then by imaginary ones."""

    def compare(a: ndarray, b: ndarray) -> Any:
        real, imag = ([op(part, a), op(part, b)] for part in ("real", "imag"))
        decided = op(strict, *real) & ~(np.isnan(imag[0]) | np.isnan(imag[1]))
        return decided | (op("equal", *real) & op(last, *imag))

    return compare


def _complex_extreme(keeps: np.ufunc, skips_nan: bool) -> Callable[[ndarray, ndarray], Any]:
    return lambda a, b: op("where", keeps(a, b) | np.isnan(b if skips_nan else a), a, b)


def _integer_reciprocal(x: ndarray) -> Any:
    """Truncates 1 / x. What 0 gives is the processor's choice, so NumPy is asked."""
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(x.dtype.type(0)).item()
    return op("where", x == 0, of_zero, x * (abs(x) == 1))


def _modf(x: ndarray) -> Any:
    whole = np.trunc(x)
    return np.copysign(op("where", np.isinf(x), 0, x - whole), x), whole


def _heaviside(x: ndarray, at_zero: ndarray) -> Any:
    return op("where", x == 0, at_zero, np.maximum(np.sign(x), 0))


def _spacing(x: ndarray) -> Any:
    """Finds the step to the next float away from zero. For half precision, NumPy steps upward."""
    is_half = x.dtype == np.float16
    toward = math.inf if is_half else op("where", x < 0, -math.inf, x.dtype.type(math.inf))
    step = np.nextafter(x, toward) - x
    return op("where", np.isinf(x), math.nan, step) if is_half else step


def _scaling(convert: np.ufunc) -> Callable[[ndarray], Any]:
    """Makes a conversion between units of angle, with the factor as NumPy rounds it."""

    def scale(x: ndarray) -> Any:
        return x * convert(np.promote_types(x.dtype, np.float32).type(1))

    return scale


for _name in _SAME_NAME:
    ufunc(getattr(np, _name), _name)
for _name in ("less", "less_equal", "greater", "greater_equal"):
    ufunc(getattr(np, _name), _name, c=_lexical(_name.removesuffix("_equal"), _name))
for _reference in (np.deg2rad, np.radians, np.rad2deg, np.degrees):
    ufunc(_reference, _scaling(_reference))
ufunc(np.maximum, "maximum", c=_complex_extreme(np.greater_equal, skips_nan=False))
ufunc(np.minimum, "minimum", c=_complex_extreme(np.less_equal, skips_nan=False))
ufunc(np.fmax, "fmax", c=_complex_extreme(np.greater_equal, skips_nan=True))
ufunc(np.fmin, "fmin", c=_complex_extreme(np.less_equal, skips_nan=True))
ufunc(np.floor_divide, "floored_quotient")
ufunc(np.divmod, lambda a, b: (a // b, a % b))
ufunc(np.reciprocal, "reciprocal", iu=_integer_reciprocal)
ufunc(np.float_power, "pow")
ufunc(np.fabs, "abs")
ufunc(np.rint, "round")
ufunc(np.modf, _modf)
ufunc(np.heaviside, _heaviside)
ufunc(np.spacing, _spacing)
