"""Passes over the bits of numbers, which CuPy's flushing of float32 subnormals cannot touch."""

from collections.abc import Sequence
from typing import Any

from ndwire.ops.dtypes import BFLOAT16
from ndwire_server.backends.cuda.launching import C_TYPES, map_elements
from ndwire_server.kernels.device import DeviceArray

# A subnormal is its mantissa times 2**-149. The sign is a factor, so that -0 keeps it.
_WIDEN = f"""const unsigned bits = sizeof(In) == 2 ? (unsigned)x << 16 : x;
    const double unit = bits >> 31 ? -{2.0**-149!r} : {2.0**-149!r};
    out = bits & 0x7F800000u ? (double)__uint_as_float(bits) : (bits & 0x007FFFFFu) * unit;"""
# By a float's size: the type of its bits, and the bits of its infinity and its usual NaN.
_LAYOUTS = {
    4: ("unsigned", "0x7F800000u", "0x7FC00000u"),
    8: ("unsigned long long", "0x7FF0000000000000ull", "0x7FF8000000000000ull"),
}


def widen(xp: Any, x: DeviceArray, out: DeviceArray) -> None:
    """Converts bfloat16, float32 or complex64 to double precision, and keeps subnormals."""
    bits = "unsigned short" if x.dtype == BFLOAT16 else "unsigned"
    map_elements(xp, "widen", _WIDEN, out, x, In=bits, Out="double")


def with_one_nan(xp: Any, x: DeviceArray) -> DeviceArray:
    """Copies float32 or float64 to a row-major array, in which every NaN is the same positive one.

    A radix sort goes by the bits, so it would put a NaN with its sign bit set first.
    """
    bits, infinity, nan = _LAYOUTS[x.itemsize]
    formula = f"out = (x << 1 >> 1) > {infinity} ? {nan} : x;"
    out = xp.empty(x.shape, x.dtype)
    return map_elements(xp, "with_one_nan", formula, out, x, In=bits, Out=bits)


def xorshift_multiply(
    xp: Any, words: DeviceArray, rounds: Sequence[tuple[int, int]]
) -> DeviceArray:
    """Applies a hash's rounds, each a shift and a multiplier, to uint64 words in place."""
    steps = "".join(f"x = (x ^ x >> {shift}) * {multiplier}ull; " for shift, multiplier in rounds)
    word = C_TYPES["uint64"]
    return map_elements(xp, "hash", f"{steps}out = x;", words, words, In=word, Out=word)
