"""Passes over the bits of floats, which CuPy's flushing of float32 subnormals cannot touch."""

from typing import Any

from ndwire.ops.dtypes import BFLOAT16
from ndwire_server.backends.cuda.launching import map_elements
from ndwire_server.kernels.device import DeviceArray

# A subnormal is its mantissa times 2**-149. The sign is a factor, so that -0 keeps it.
_WIDENED = (
    "({0} & 0x7F800000u) ? (double)__uint_as_float({0})"
    f" : (double)({{0}} & 0x007FFFFFu) * (({{0}} >> 31) ? -{2.0**-149!r} : {2.0**-149!r})"
)
# By a float's size: the type of its bits, and the bits of its infinity and its usual NaN.
_LAYOUTS = {
    4: ("unsigned", "0x7F800000u", "0x7FC00000u"),
    8: ("unsigned long long", "0x7FF0000000000000ull", "0x7FF8000000000000ull"),
}


def widen(xp: Any, x: DeviceArray, out: DeviceArray) -> None:
    """Converts bfloat16, float32 or complex64 to double precision, and keeps subnormals."""
    is_half = x.dtype == BFLOAT16
    expression = _WIDENED.format("((unsigned)x << 16)" if is_half else "x")
    source = x if x.shape == out.shape else xp.broadcast_to(x, out.shape)
    bits = "unsigned short" if is_half else "unsigned"
    map_elements(xp, "widen", expression, source, out, In=bits, Out="double")


def with_one_nan(xp: Any, x: DeviceArray) -> DeviceArray:
    """Copies float32 or float64 to a row-major array, in which every NaN is the same positive one.

    A radix sort goes by the bits, so it would put a NaN with its sign bit set first.
    """
    bits, infinity, nan = _LAYOUTS[x.itemsize]
    expression = f"(x << 1 >> 1) > {infinity} ? {nan} : x"
    out = xp.empty(x.shape, x.dtype)
    return map_elements(xp, "with_one_nan", expression, x, out, In=bits, Out=bits)
