"""Exponentials, logarithms, and circular and hyperbolic functions."""

import math
from functools import partial

from ndwire.ops.families.elementwise import REAL, elementwise, floating, over, times
from ndwire.ops.term import Term

_function = partial(elementwise, result=floating, flops=100)


def _sqrt(x: Term) -> Term:
    return x.op("sqrt")


def _over_roots(g: Term, x: Term) -> Term:
    """Computes `g / conj(sqrt(1 - x²))`, without squaring a complex x, which could overflow."""
    if not x.is_complex:
        return g / _sqrt((1 - x) * (1 + x))
    return g / (_sqrt(1 - x) * _sqrt(1 + x)).conj()


def _over_factors(g: Term, x: Term) -> Term:
    """Computes `g / conj(1 - x²)`, without squaring a complex x, which could overflow."""
    x = x.conj()
    return g / (1 - x) / (1 + x) if x.is_complex else g / ((1 - x) * (1 + x))


def _atan_vjp(g: Term, out: Term, x: Term) -> Term:
    x = x.conj()
    return g / (x + 1j) / (x - 1j) if x.is_complex else g / (1 + x * x)


def _asinh_vjp(g: Term, out: Term, x: Term) -> Term:
    return _over_roots(g, x * 1j) if x.is_complex else g / x.op("hypot", 1)


def _logaddexp_vjp(g: Term, own: Term, other: Term, base: float | None = None) -> Term:
    """Gives one term its share of g. A term of -inf has none, even if the other is -inf too."""
    lead = own - (own > -math.inf).choose(other, 0)
    return g * (lead * math.log(base) if base else lead).op("expit")


def _over_squared_radius(x: Term, x1: Term, x2: Term) -> Term:
    radius = x1.op("hypot", x2)
    return x / radius / radius


OPS = (
    _function("exp", "e ** x.", x=times(lambda out, x: out)),
    _function("exp2", "2 ** x.", x=times(lambda out, x: out * math.log(2))),
    _function(
        "expm1", "exp(x) - 1, accurate near 0.", ufunc=False, x=times(lambda out, x: x.op("exp"))
    ),
    _function("log", "The natural logarithm.", x=over(lambda out, x: x)),
    _function("log1p", "log(1 + x), accurate near 0.", x=over(lambda out, x: 1 + x)),
    _function(
        "log2", "The base 2 logarithm.", x=lambda g, out, x: g * (1 / math.log(2)) / x.conj()
    ),
    _function(
        "log10", "The base 10 logarithm.", x=lambda g, out, x: g * (1 / math.log(10)) / x.conj()
    ),
    _function(
        "logaddexp",
        "log(exp(x1) + exp(x2)), without overflow.",
        kinds=REAL,
        x1=lambda g, out, x1, x2: _logaddexp_vjp(g, x1, x2),
        x2=lambda g, out, x1, x2: _logaddexp_vjp(g, x2, x1),
    ),
    _function(
        "logaddexp2",
        "log2(2 ** x1 + 2 ** x2), without overflow.",
        kinds=REAL,
        x1=lambda g, out, x1, x2: _logaddexp_vjp(g, x1, x2, base=2),
        x2=lambda g, out, x1, x2: _logaddexp_vjp(g, x2, x1, base=2),
    ),
    _function("sin", "The sine.", x=times(lambda out, x: x.op("cos"))),
    _function("cos", "The cosine.", x=times(lambda out, x: -x.op("sin"))),
    _function("tan", "The tangent.", x=times(lambda out, x: 1 + out * out)),
    _function("asin", "The inverse sine.", ufunc="arcsin", x=lambda g, out, x: _over_roots(g, x)),
    _function(
        "acos", "The inverse cosine.", ufunc="arccos", x=lambda g, out, x: -_over_roots(g, x)
    ),
    _function("atan", "The inverse tangent.", ufunc="arctan", x=_atan_vjp),
    _function(
        "atan2",
        "The angle of the point (x2, x1).",
        kinds=REAL,
        ufunc="arctan2",
        x1=times(lambda out, x1, x2: _over_squared_radius(x2, x1, x2)),
        x2=times(lambda out, x1, x2: -_over_squared_radius(x1, x1, x2)),
    ),
    _function("sinh", "The hyperbolic sine.", x=times(lambda out, x: x.op("cosh"))),
    _function("cosh", "The hyperbolic cosine.", x=times(lambda out, x: x.op("sinh"))),
    _function("tanh", "The hyperbolic tangent.", x=times(lambda out, x: 1 - out * out)),
    _function("asinh", "The inverse hyperbolic sine.", ufunc="arcsinh", x=_asinh_vjp),
    _function(
        "acosh",
        "The inverse hyperbolic cosine.",
        ufunc="arccosh",
        x=over(lambda out, x: _sqrt(x - 1) * _sqrt(x + 1)),
    ),
    _function(
        "atanh",
        "The inverse hyperbolic tangent.",
        ufunc="arctanh",
        x=lambda g, out, x: _over_factors(g, x),
    ),
)
