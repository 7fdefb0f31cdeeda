"""Stand-ins for the CuPy functions whose results differ from NumPy's. Each takes `cupy` first."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np

from ndwire.ops.dtypes import UINT64, working_dtype
from ndwire_server.backends.cuda.bits import with_one_nan, xorshift_multiply
from ndwire_server.backends.cuda.convolution import convolve
from ndwire_server.backends.cuda.launching import C_TYPES, map_elements
from ndwire_server.backends.cuda.reductions import arg_extreme
from ndwire_server.kernels.device import DeviceArray


def _like_ufunc(formula: Callable[..., DeviceArray]) -> Callable[..., DeviceArray]:
    """Gives a formula the `out` argument of a ufunc."""

    @wraps(formula)
    def function(xp: Any, *operands: DeviceArray, out: DeviceArray = None) -> DeviceArray:
        result = formula(xp, *operands)
        if out is not None:
            xp.copyto(out, result)
        return result

    return function


def _in_one_launch(
    name: str,
    formulas: dict[str, str],
    xp: Any,
    x1: DeviceArray,
    x2: DeviceArray,
    out: DeviceArray = None,
) -> DeviceArray:
    """Computes a function of two real arrays, by the formula for their kind of dtype."""
    dtype = np.promote_types(*[working_dtype(x.dtype) for x in (x1, x2)])
    result = out
    # A thread may write only where no other reads.
    if out is None or out.dtype != dtype or any(_overlaps(out, x) for x in (x1, x2)):
        result = xp.empty(np.broadcast_shapes(x1.shape, x2.shape), dtype)
    operands, c_type = [x.astype(dtype, copy=False) for x in (x1, x2)], C_TYPES[dtype.name]
    map_elements(xp, name, formulas[dtype.kind], result, *operands, In=c_type, Out=c_type)
    if out is None:
        return result.astype(x1.dtype, copy=False) if x1.dtype == x2.dtype else result
    if result is not out:
        xp.copyto(out, result, casting="unsafe")
    return out


def _overlaps(out: DeviceArray, x: DeviceArray) -> bool:
    return x is not out and x.data.mem is out.data.mem


# Division by 0, and of the least integer by -1, is undefined in C++. CuPy's formulas for floats go
# through `floor(x / y)`, which gives 10 for `1 // 0.1`, and its `fmod` rounds large integers.
_REMAINDER = {
    "u": "out = y ? x % y : 0;",
    "i": "out = y == 0 || y == -1 ? 0 : x % y; if (out && (out < 0) != (y < 0)) out += y;",
    "f": """out = fmod(x, y);
    out = copysign(out != 0 && (out < 0) != (y < 0) ? out + y : out, y);""",
}
_FLOOR_DIVIDE = {
    "u": "out = y ? x / y : 0;",
    "i": """if (y == 0 || y == -1) out = y ? (Out)(0ull - x) : (Out)0;
    else out = x / y - (x % y && (x < 0) != (y < 0));""",
    "f": """const In rest = fmod(x, y), plain = x / y;
    out = rint((x - rest) / y);
    if (rest != 0 && (rest < 0) != (y < 0)) out -= 1;
    out = y == 0 ? plain : copysign(out, plain);""",
}
# The array API standard has `inf // 2` as inf, where NumPy has NaN.
_STANDARD_FLOOR_DIVIDE = _FLOOR_DIVIDE | {
    "f": _FLOOR_DIVIDE["f"] + " if (isinf(x) || isinf(y)) out = plain;"
}
_FMOD = {
    "u": _REMAINDER["u"],
    "i": "out = y == 0 || y == -1 ? 0 : x % y;",
    "f": "out = fmod(x, y);",
}


def _logaddexp2(xp: Any, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    # CuPy's takes `log2(1 + y)`, which loses a small y.
    rest = xp.log1p(xp.exp2(-xp.abs(x1 - x2))) / math.log(2)
    return xp.where(x1 == x2, x1 + 1, xp.maximum(x1, x2) + rest)


def _bitwise_count(xp: Any, x: DeviceArray) -> DeviceArray:
    # Not every release of CuPy 14 has it. Neighbouring counts are added, in ever wider fields.
    bits = xp.abs(x).astype(f"u{x.dtype.itemsize}").astype(UINT64)
    for width in (1, 2, 4, 8, 16, 32):
        mask = (2**64 - 1) // (2**width + 1)
        bits = (bits & mask) + ((bits >> width) & mask)
    return bits.astype("uint8")


def _spacing(xp: Any, x: DeviceArray) -> DeviceArray:
    # CuPy has none. NumPy steps away from zero, except in half precision, where it steps up.
    up = xp.full((), math.inf, x.dtype)
    gap = xp.nextafter(x, up if x.dtype.itemsize == 2 else xp.where(x < 0, -up, up)) - x
    return xp.where(xp.isinf(x), up - up, gap)


def _shift(name: str, xp: Any, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    # A count outside the width is undefined in C++, so the last bit is shifted out by itself.
    shift, last = getattr(xp, name), 8 * x1.dtype.itemsize - 1
    inside = (x2 >= 0) & (x2 <= last)
    return xp.where(inside, shift(x1, x2 & last), shift(shift(x1, last), 1))


def _expm1(xp: Any, x: DeviceArray) -> DeviceArray:
    if x.dtype.kind != "c":
        return xp.expm1(x)
    # CuPy's is `exp(z) - 1`, which loses a small z.
    out = xp.exp(x)
    xp.copyto(out.real, xp.expm1(x.real) * xp.cos(x.imag) - 2 * xp.square(xp.sin(x.imag / 2)))
    return out


def _argsort(xp: Any, x: DeviceArray) -> DeviceArray:
    # CuPy sorts several rows by comparisons, which put NaN last, and a vector faster, by radix.
    if x.size != x.shape[-1]:
        return xp.argsort(x, axis=-1)
    keys = with_one_nan(xp, x) if x.dtype.kind == "f" else x
    return xp.argsort(keys.reshape(-1), axis=-1).reshape(x.shape)


def _sort(xp: Any, x: DeviceArray) -> DeviceArray:
    is_vector = x.size == x.shape[-1]
    out = with_one_nan(xp, x) if is_vector and x.dtype.kind == "f" else x.copy()
    (out.reshape(-1) if is_vector else out).sort(axis=-1)
    return out


def _put(xp: Any, out: DeviceArray, indices: DeviceArray, values: DeviceArray) -> None:
    # Any of a repeated index's values might win, so each is replaced by the last.
    last = xp.zeros(len(out), UINT64)
    xp.maximum.at(last, indices, xp.arange(len(indices), dtype=UINT64))
    out[indices] = values[last[indices]]


def _irfft(xp: Any, x: DeviceArray, n: int, norm: str) -> DeviceArray:
    # These imaginary parts cannot come from a real signal. NumPy ignores them, and cuFFT may not.
    x = x.copy()
    x.imag[..., 0] = 0
    x.imag[..., (n + 1) // 2 :] = 0
    return xp.fft.irfft(x, n=n, norm=norm)


def _strided_view(
    xp: Any, shape: Sequence[int], dtype: Any, x: DeviceArray, offset: int, strides: Sequence[int]
) -> DeviceArray:
    first = x.reshape(-1)[offset // dtype.itemsize :]
    return xp.lib.stride_tricks.as_strided(first, shape, strides)


OVERRIDES: dict[str, Callable[..., DeviceArray]] = {
    "remainder": partial(_in_one_launch, "floored_remainder", _REMAINDER),
    "floor_divide": partial(_in_one_launch, "floor_divide", _FLOOR_DIVIDE),
    "standard_floor_divide": partial(_in_one_launch, "floor_divide", _STANDARD_FLOOR_DIVIDE),
    "fmod": partial(_in_one_launch, "truncated_remainder", _FMOD),
    "logaddexp2": _like_ufunc(_logaddexp2),
    "bitwise_count": _like_ufunc(_bitwise_count),
    "spacing": _spacing,
    "left_shift": _like_ufunc(partial(_shift, "left_shift")),
    "right_shift": _like_ufunc(partial(_shift, "right_shift")),
    "expm1": _expm1,
    "argmax": partial(arg_extreme, "argmax"),
    "argmin": partial(arg_extreme, "argmin"),
    "argsort": _argsort,
    "quick_argsort": _argsort,
    "sort": _sort,
    # CuPy's own misplace NaN, and sort anyway unless the index is among the first 512.
    "partition": lambda xp, x, kth: _sort(xp, x),
    "argpartition": lambda xp, x, kth: _argsort(xp, x),
    "put": _put,
    "xorshift_multiply": xorshift_multiply,
    "convolve_into": convolve,
    "irfft": _irfft,
    "strided_view": _strided_view,
}
