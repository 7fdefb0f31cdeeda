"""The table of ufuncs, each with the op or the function that computes it."""

from typing import Any

import numpy as np

from ndwire.numpy._array import ndarray
from ndwire.numpy._convert import op
from ndwire.numpy._ufunc import ufunc

# The op of the same name computes each of these.
_SAME_NAME = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "negative", "positive"),
    *("abs", "sign", "square", "sqrt", "reciprocal", "conj", "pow", "hypot", "copysign"),
    *("nextafter", "maximum", "minimum", "floor", "ceil", "trunc"),
    *("exp", "expm1", "log", "log1p", "log2", "log10", "logaddexp"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
    *("isfinite", "isinf", "isnan", "signbit"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert"),
    *("bitwise_left_shift", "bitwise_right_shift"),
)


def _any_product(a: ndarray, b: ndarray) -> Any:
    return op("matmul", a.astype(np.float32), b.astype(np.float32)) > 0


for _name in _SAME_NAME:
    ufunc(getattr(np, _name), _name)
ufunc(np.rint, "round")
ufunc(np.matmul, "matmul", b=_any_product)
