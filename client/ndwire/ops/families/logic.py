"""Comparisons, tests, and logical and bitwise ops. None has a gradient."""

from functools import partial

from ndwire.ops.dtypes import BOOL, DTYPES
from ndwire.ops.families.elementwise import INTEGER, REAL, elementwise

_test = partial(elementwise, result=lambda dtype: BOOL)
_bitwise = partial(elementwise, kinds="biu")
_EXACT = "Integers are compared exactly, whatever their dtypes."
_SHIFT = "A count that is negative, or not less than the width, shifts every bit out."

OPS = (
    _test("equal", "x1 == x2.", _EXACT, x1=None, x2=None),
    _test("not_equal", "x1 != x2.", _EXACT, x1=None, x2=None),
    _test("less", "x1 < x2.", _EXACT, kinds=REAL, x1=None, x2=None),
    _test("less_equal", "x1 <= x2.", _EXACT, kinds=REAL, x1=None, x2=None),
    _test("greater", "x1 > x2.", _EXACT, kinds=REAL, x1=None, x2=None),
    _test("greater_equal", "x1 >= x2.", _EXACT, kinds=REAL, x1=None, x2=None),
    _test("isfinite", "Whether x is neither infinite nor NaN.", x=None),
    _test("isinf", "Whether x is infinite.", x=None),
    _test("isnan", "Whether x is NaN.", x=None),
    _test("signbit", "Whether the sign bit of x is set.", kinds=REAL, x=None),
    _test("logical_and", "Whether both are non-zero.", x1=None, x2=None),
    _test("logical_or", "Whether either is non-zero.", x1=None, x2=None),
    _test("logical_xor", "Whether just one is non-zero.", x1=None, x2=None),
    _test("logical_not", "Whether x is zero.", x=None),
    _bitwise("bitwise_and", "x1 & x2.", x1=None, x2=None),
    _bitwise("bitwise_or", "The bits that are set in either.", x1=None, x2=None),
    _bitwise("bitwise_xor", "x1 ^ x2.", x1=None, x2=None),
    _bitwise("bitwise_invert", "~x.", ufunc="invert", x=None),
    elementwise(
        "bitwise_count",
        "The number of bits that are set in |x|, as uint8.",
        kinds=INTEGER,
        result=lambda dtype: DTYPES["uint8"],
        x=None,
    ),
    _bitwise(
        "bitwise_left_shift",
        "x1 << x2.",
        _SHIFT,
        kinds=INTEGER,
        ufunc="left_shift",
        x1=None,
        x2=None,
    ),
    _bitwise(
        "bitwise_right_shift",
        "x1 >> x2.",
        _SHIFT,
        kinds=INTEGER,
        ufunc="right_shift",
        x1=None,
        x2=None,
    ),
)
