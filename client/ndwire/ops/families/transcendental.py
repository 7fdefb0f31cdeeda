"""Exponentials, logarithms, and circular and hyperbolic functions."""

import math
from functools import partial

from ndwire.ops.families.elementwise import REAL, elementwise, floating, over, times
from ndwire.ops.term import Term

_function = partial(elementwise, result=floating, flops=100)


def _sqrt(x: Term) -> Term:
    return x.op("sqrt")


def _over_squared_radius(x: Term, x1: Term, x2: Term) -> Term:
    radius = x1.op("hypot", x2)
    return x / radius / radius


OPS = (
    _function("exp", "e ** x.", x=times(lambda out, x: out)),
    _function("expm1", "exp(x) - 1, accurate near 0.", x=times(lambda out, x: x.op("exp"))),
    _function("log", "The natural logarithm.", x=over(lambda out, x: x)),
    _function("log1p", "log(1 + x), accurate near 0.", x=over(lambda out, x: 1 + x)),
    _function("log2", "The base 2 logarithm.", x=over(lambda out, x: x * math.log(2))),
    _function("log10", "The base 10 logarithm.", x=over(lambda out, x: x * math.log(10))),
    _function(
        "logaddexp",
        "log(exp(x1) + exp(x2)), without overflow.",
        kinds=REAL,
        x1=times(lambda out, x1, x2: (x1 - x2).op("expit")),
        x2=times(lambda out, x1, x2: (x2 - x1).op("expit")),
    ),
    _function("sin", "The sine.", x=times(lambda out, x: x.op("cos"))),
    _function("cos", "The cosine.", x=times(lambda out, x: -x.op("sin"))),
    _function("tan", "The tangent.", x=times(lambda out, x: 1 + out * out)),
    _function("asin", "The inverse sine.", x=over(lambda out, x: _sqrt((1 - x) * (1 + x)))),
    _function("acos", "The inverse cosine.", x=over(lambda out, x: -_sqrt((1 - x) * (1 + x)))),
    _function("atan", "The inverse tangent.", x=over(lambda out, x: 1 + x * x)),
    _function(
        "atan2",
        "The angle of the point (x2, x1).",
        kinds=REAL,
        x1=times(lambda out, x1, x2: _over_squared_radius(x2, x1, x2)),
        x2=times(lambda out, x1, x2: -_over_squared_radius(x1, x1, x2)),
    ),
    _function("sinh", "The hyperbolic sine.", x=times(lambda out, x: x.op("cosh"))),
    _function("cosh", "The hyperbolic cosine.", x=times(lambda out, x: x.op("sinh"))),
    _function("tanh", "The hyperbolic tangent.", x=times(lambda out, x: 1 - out * out)),
    _function("asinh", "The inverse hyperbolic sine.", x=over(lambda out, x: _sqrt(1 + x * x))),
    _function(
        "acosh",
        "The inverse hyperbolic cosine.",
        x=over(lambda out, x: _sqrt(x - 1) * _sqrt(x + 1)),
    ),
    _function("atanh", "The inverse hyperbolic tangent.", x=over(lambda out, x: (1 - x) * (1 + x))),
)
