"""Arithmetic and rounding."""

from ndwire.ops.dtypes import float_limits, inexact_dtype, real_dtype
from ndwire.ops.families.elementwise import (
    INTEGER,
    NUMERIC,
    REAL,
    elementwise,
    flat,
    floating,
    over,
    times,
)
from ndwire.ops.record import passthrough
from ndwire.ops.term import Term

_WRAPS = "Integers wrap on overflow."
_ZERO_DIVISOR = "An integer divisor of zero gives 0."
_TIES = "NaN in either gives NaN. Equal operands share the gradient."


def _base_derivative(out: Term, x1: Term, x2: Term) -> Term:
    """Differentiates `x1 ** x2` with respect to x1."""
    # Otherwise an exponent of 0 would give 0 * inf, for a base with no finite reciprocal. A scalar
    # exponent stays one, which is far faster.
    tiny = float(float_limits(out.dtype).tiny)
    constant = x2.equal(0) if x2.weak else x2.equal(0) & (abs(x1) < tiny)
    return x2 * x1 ** constant.choose(0, x2 - 1)


def _sign_vjp(g: Term, out: Term, x: Term) -> Term:
    if not x.is_complex:
        return g.zeros()
    return x.equal(0).choose(0, (g - out * (out.conj() * g).real) / abs(x).nonzero_or_one())


def _extremum_vjp(g: Term, loses: Term, x1: Term, x2: Term) -> Term:
    """Gives an operand of `maximum` or `minimum` all of g, half in a tie, or 0 where it `loses`."""
    return loses.choose(0, x1.equal(x2).choose(g * 0.5, g))


def _skipping_vjp(g: Term, out: Term, own: Term, other: Term) -> Term:
    """Gives an operand of `fmax` or `fmin` all of g if it is the result, and half in a tie."""
    return _extremum_vjp(g, own.op("not_equal", out), own, other)


OPS = (
    elementwise("add", "x1 + x2.", _WRAPS, x1=passthrough, x2=passthrough),
    elementwise(
        "subtract",
        "x1 - x2.",
        _WRAPS,
        kinds=NUMERIC,
        x1=passthrough,
        x2=lambda g, *_: -g,
    ),
    elementwise(
        "multiply",
        "x1 * x2.",
        _WRAPS,
        x1=times(lambda out, x1, x2: x2),
        x2=times(lambda out, x1, x2: x1),
    ),
    elementwise(
        "divide",
        "x1 / x2.",
        "Integers and bool give float64. A zero divisor gives inf or NaN.",
        result=inexact_dtype,
        rereads_complex_operands=True,
        x1=over(lambda out, x1, x2: x2),
        x2=lambda g, out, x1, x2: -(g / x2.conj() * out.conj()),
    ),
    elementwise(
        "floor_divide",
        "x1 // x2.",
        f"As in Python, except that with an infinite operand it is `x1 / x2`. {_ZERO_DIVISOR}",
        kinds="iuf",
        flops=100,
        ufunc=False,
        x1=flat,
        x2=flat,
    ),
    elementwise(
        "floored_quotient",
        "x1 // x2, as in Python and NumPy for infinite operands too.",
        f"An infinite x1 gives NaN, and an infinite x2 gives 0 or -1. {_ZERO_DIVISOR}",
        kinds="iuf",
        flops=100,
        ufunc="floor_divide",
        x1=flat,
        x2=flat,
    ),
    elementwise(
        "fmod",
        "The remainder of x1 / x2, with the sign of x1.",
        _ZERO_DIVISOR,
        kinds="iuf",
        flops=100,
        x1=passthrough,
        x2=times(lambda out, x1, x2: ((out - x1) / x2).op("round")),
    ),
    elementwise("gcd", "The greatest common divisor.", kinds=INTEGER, flops=400, x1=None, x2=None),
    elementwise(
        "lcm", "The least common multiple.", _WRAPS, kinds=INTEGER, flops=400, x1=None, x2=None
    ),
    elementwise(
        "remainder",
        "x1 % x2, with the sign of x2.",
        _ZERO_DIVISOR,
        kinds="iuf",
        flops=100,
        x1=passthrough,
        x2=times(lambda out, x1, x2: -(x1 // x2)),
    ),
    elementwise(
        "pow",
        "x1 ** x2.",
        f"{_WRAPS} An integer to a negative integer power is an error.",
        kinds=NUMERIC,
        flops=200,
        ufunc=False,
        rereads_complex_operands=True,
        x1=times(_base_derivative),
        x2=times(lambda out, x1, x2: out * x1.astype(out.dtype).nonzero_or_one().op("log")),
    ),
    elementwise("negative", "-x.", _WRAPS, kinds=NUMERIC, x=lambda g, *_: -g),
    elementwise("positive", "+x.", kinds=NUMERIC, x=passthrough),
    elementwise(
        "abs",
        "The magnitude.",
        "The gradient at 0 is 0.",
        result=real_dtype,
        x=lambda g, out, x: g * x.op("sign"),
    ),
    elementwise(
        "sign", "x / |x|, or 0 at 0.", kinds=NUMERIC, rereads_complex_operands=True, x=_sign_vjp
    ),
    elementwise(
        "square",
        "x * x.",
        _WRAPS,
        kinds=NUMERIC,
        x=lambda g, out, x: g * x.conj() * 2,
    ),
    elementwise(
        "sqrt",
        "The square root.",
        result=floating,
        x=over(lambda out, x: 2 * out),
    ),
    elementwise(
        "cbrt",
        "The cube root.",
        kinds=REAL,
        result=floating,
        flops=100,
        x=over(lambda out, x: 3 * out * out),
    ),
    elementwise(
        "reciprocal",
        "1 / x.",
        "Integers and bool give float64.",
        result=inexact_dtype,
        rereads_complex_operands=True,
        x=lambda g, out, x: -(g * out.conj()) * out.conj(),
    ),
    elementwise(
        "maximum",
        "The larger of x1 and x2.",
        _TIES,
        kinds=REAL,
        x1=lambda g, out, x1, x2: _extremum_vjp(g, x1 < x2, x1, x2),
        x2=lambda g, out, x1, x2: _extremum_vjp(g, x2 < x1, x1, x2),
    ),
    elementwise(
        "minimum",
        "The smaller of x1 and x2.",
        _TIES,
        kinds=REAL,
        x1=lambda g, out, x1, x2: _extremum_vjp(g, x1 > x2, x1, x2),
        x2=lambda g, out, x1, x2: _extremum_vjp(g, x2 > x1, x1, x2),
    ),
    *(
        elementwise(
            name,
            f"The {which} of x1 and x2, or the one that is not NaN.",
            "Equal operands share the gradient.",
            kinds=REAL,
            x1=_skipping_vjp,
            x2=lambda g, out, x1, x2: _skipping_vjp(g, out, x2, x1),
        )
        for name, which in (("fmax", "larger"), ("fmin", "smaller"))
    ),
    elementwise(
        "hypot",
        "sqrt(x1² + x2²), without overflow.",
        kinds=REAL,
        result=floating,
        flops=100,
        x1=times(lambda out, x1, x2: x1 / out.nonzero_or_one()),
        x2=times(lambda out, x1, x2: x2 / out.nonzero_or_one()),
    ),
    elementwise(
        "copysign",
        "The magnitude of x1 with the sign of x2.",
        kinds=REAL,
        result=floating,
        x1=times(lambda out, x1, x2: x1.op("sign") * out.op("sign")),
        x2=flat,
    ),
    elementwise(
        "nextafter",
        "The next float after x1 toward x2.",
        kinds=REAL,
        result=floating,
        x1=passthrough,
        x2=flat,
    ),
    elementwise("floor", "Rounds down.", kinds=REAL, ufunc=False, x=flat),
    elementwise("ceil", "Rounds up.", kinds=REAL, ufunc=False, x=flat),
    elementwise("trunc", "Rounds toward zero.", kinds=REAL, ufunc=False, x=flat),
    elementwise(
        "round", "Rounds to the nearest integer, and ties to the even one.", ufunc=False, x=flat
    ),
)
