"""Ops and gradient rules at the ends of each dtype's range, against mpmath and Python's integers.

`test_ranges_linalg.py` does the same for products, factorisations and Fourier transforms.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import ml_dtypes
import mpmath as mp
import numpy as np
import pytest

import ndwire
import ndwire.array_api as xp
from ndwire.ops import CATALOGUE, FAMILIES
from ndwire.ops.families import indexing, norms
from support.exact import assert_exact, exactly, float_ends, integer_ends, magnitudes, rounded
from support.numerics import COMPLEXES, INTEGERS, REALS, assert_same, double

FLOATS = [*REALS, *COMPLEXES]
NARROW_AND_WIDE = [dtype for dtype in INTEGERS if dtype.itemsize in (1, 8)]
# Steps of this many elements are tiled, and joined into chains.
LARGE = 1 << 17


def tiny(dtype):
    return float(ml_dtypes.finfo(dtype).tiny)


def each_of(table):
    return pytest.mark.parametrize("name", table)


class Function(NamedTuple):
    value: Callable
    slopes: tuple = ()
    """The derivative for each operand."""
    dtypes: list = FLOATS
    ulps: int = 4
    bits: int = 200
    """The reference's precision. Some of mpmath's complex formulas cancel."""


def unary(value, slope=None, **options):
    return Function(value, (slope,) if slope else (), **options)


def real(value, *slopes, **options):
    return Function(value, slopes, REALS, **options)


def fraction(x):
    return Fraction(float(x))


def whole(rounding):
    return real(lambda x: mp.mpf(rounding(fraction(x))), lambda x: 0)


def floor_divide(a, b):
    return mp.mpf(fraction(a) // fraction(b))


def truncated(a, b):
    return mp.mpf(math.trunc(fraction(a) / fraction(b)))


def expit(x):
    return 1 / (1 + mp.exp(-x))


def power(a, b):
    """A negative real base has only whole powers."""
    if isinstance(a, mp.mpc) or a > 0:
        return mp.exp(b * mp.log(a))
    return mp.exp(b * mp.log(-a)) * (-1) ** (int(b) % 2) if mp.isint(b) else mp.nan


def base_slope(a, b):
    """Left out is a base whose reciprocal overflows before a tiny exponent multiplies it."""
    return mp.nan if abs(b) < 0.5 and abs(a) < 2e-38 else b * power(a, b) / a


def log(x):
    return mp.log(x) if x > 0 else mp.nan


def unless_pole(function):
    return lambda x: mp.nan if x <= 0 and mp.isint(x) else function(x)


def root_of_unit_less_square(x):
    return mp.sqrt(1 - x) * mp.sqrt(1 + x)


FUNCTIONS = {
    "add": Function(operator.add, (lambda a, b: 1, lambda a, b: 1)),
    "subtract": Function(operator.sub, (lambda a, b: 1, lambda a, b: -1)),
    "multiply": Function(operator.mul, (lambda a, b: b, lambda a, b: a)),
    "divide": Function(operator.truediv, (lambda a, b: 1 / b, lambda a, b: -a / b**2)),
    "floor_divide": real(floor_divide),
    "remainder": real(
        lambda a, b: a - b * floor_divide(a, b),
        lambda a, b: 1,
        lambda a, b: -floor_divide(a, b),
        bits=2200,
    ),
    "floored_quotient": real(floor_divide),
    "fmod": real(
        lambda a, b: a - b * truncated(a, b),
        lambda a, b: 1,
        lambda a, b: -truncated(a, b),
        bits=2200,
    ),
    "fmax": real(max, lambda a, b: (1 + mp.sign(a - b)) / 2),
    "fmin": real(min, lambda a, b: (1 - mp.sign(a - b)) / 2),
    "logaddexp2": real(
        lambda a, b: max(a, b) + mp.log1p(mp.exp(-abs(a - b) * mp.ln2)) / mp.ln2,
        lambda a, b: expit((a - b) * mp.ln2),
    ),
    "cbrt": real(lambda x: mp.sign(x) * mp.cbrt(abs(x)), lambda x: mp.cbrt(abs(x)) ** -2 / 3),
    "exp2": real(lambda x: mp.exp(x * mp.ln2), lambda x: mp.exp(x * mp.ln2) * mp.ln2),
    "i0": real(lambda x: mp.besseli(0, x), lambda x: mp.besseli(1, x)),
    "i1": real(lambda x: mp.besseli(1, x)),
    # Subtracting 1 from the exponent rounds it, and the logarithm of the base magnifies that.
    "pow": real(power, base_slope, lambda a, b: power(a, b) * log(a), ulps=400),
    "maximum": real(max, lambda a, b: (1 + mp.sign(a - b)) / 2),
    "minimum": real(min, lambda a, b: (1 - mp.sign(a - b)) / 2),
    "hypot": real(mp.hypot, lambda a, b: a / mp.hypot(a, b), lambda a, b: b / mp.hypot(a, b)),
    "copysign": real(lambda a, b: abs(a) * mp.sign(b), lambda a, b: mp.sign(a * b)),
    "atan2": real(mp.atan2, lambda a, b: b / (a * a + b * b), lambda a, b: -a / (a * a + b * b)),
    "logaddexp": real(
        lambda a, b: max(a, b) + mp.log1p(mp.exp(-abs(a - b))),
        lambda a, b: expit(a - b),
        lambda a, b: expit(b - a),
    ),
    "negative": unary(operator.neg, lambda x: -1),
    "positive": unary(operator.pos, lambda x: 1),
    "conj": unary(mp.conj),
    "real": unary(mp.re, lambda x: 1),
    "imag": unary(mp.im),
    "abs": unary(abs, lambda x: mp.conj(mp.sign(x))),
    "sign": unary(mp.sign),
    "square": unary(lambda x: x * x, lambda x: 2 * x),
    "sqrt": unary(mp.sqrt, lambda x: 1 / (2 * mp.sqrt(x))),
    "reciprocal": unary(lambda x: 1 / x, lambda x: -1 / x**2),
    "floor": whole(math.floor),
    "ceil": whole(math.ceil),
    "trunc": whole(math.trunc),
    "round": whole(round),
    "exp": unary(mp.exp, mp.exp),
    "expm1": unary(mp.expm1, mp.exp),
    "log": unary(mp.log, lambda x: 1 / x),
    "log1p": unary(mp.log1p, lambda x: 1 / (1 + x)),
    "log2": unary(lambda x: mp.log(x, 2), lambda x: 1 / (x * mp.ln2)),
    "log10": unary(mp.log10, lambda x: 1 / (x * mp.ln10)),
    "sin": unary(mp.sin, mp.cos),
    "cos": unary(mp.cos, lambda x: -mp.sin(x)),
    "tan": unary(lambda x: mp.sin(x) / mp.cos(x), lambda x: mp.cos(x) ** -2),
    "sinh": unary(mp.sinh, mp.cosh),
    "cosh": unary(mp.cosh, mp.sinh),
    "tanh": unary(lambda x: mp.sinh(x) / mp.cosh(x), lambda x: mp.cosh(x) ** -2),
    "asin": unary(mp.asin, lambda x: 1 / root_of_unit_less_square(x), bits=2300),
    "acos": unary(mp.acos, lambda x: -1 / root_of_unit_less_square(x), bits=2300),
    "atan": unary(mp.atan, lambda x: 1 / (1 + x * x), bits=2300),
    "asinh": unary(mp.asinh, lambda x: 1 / mp.sqrt(1 + x * x), bits=2300),
    "acosh": unary(mp.acosh, lambda x: 1 / (mp.sqrt(x - 1) * mp.sqrt(x + 1)), bits=2300),
    "atanh": unary(mp.atanh, lambda x: 1 / (1 - x * x), bits=2300),
    "erf": real(mp.erf, lambda x: 2 * mp.exp(-x * x) / mp.sqrt(mp.pi)),
    "expit": real(expit, lambda x: expit(x) * expit(-x)),
    "gammaln": real(unless_pole(lambda x: mp.re(mp.loggamma(x))), unless_pole(mp.digamma)),
}
# Their gradients come from `1 ± out²`, which is right to within eps, as docs/gradients.md says.
SATURATING = ("tan", "tanh")
# Their gradients are made from their results, so those, and a divisor, must be normal numbers.
FROM_RESULT = ("divide", "hypot", "pow", "norm3", "norm1.5", "norm0.5", "norm-2")


def is_abnormal(x, dtype):
    """Whether it is subnormal or too large, in the dtype that gradients are worked out in."""
    dtype = np.dtype("float32") if dtype.itemsize == 2 else dtype
    with np.errstate(over="ignore"):
        return (abs(x) < tiny(dtype)) | (abs(x) > magnitudes(dtype)[-1])


@cache
def function_case(name, dtype):
    """The operands, the value, and the gradient of each operand for a cotangent of 1."""
    function, ends = FUNCTIONS[name], float_ends(dtype)
    operands = [x.ravel() for x in np.meshgrid(*[ends] * len(CATALOGUE[name].inputs))]
    points = list(zip(*map(exactly, operands), strict=True))
    with mp.workprec(function.bits):
        value, *slopes = (
            rounded([f(*point) for point in points], dtype)
            for f in (function.value, *function.slopes)
        )
    is_undefined = np.isnan(value)
    if name in FROM_RESULT:
        is_undefined |= is_abnormal(value, dtype)
    if name == "divide":
        is_undefined |= is_abnormal(double(operands[1]), dtype)
    return operands, value, [np.where(is_undefined, np.nan, each.conj()) for each in slopes]


def dtypes_on(on, dtypes):
    """A GPU works on bfloat16 as float32, and flushes its subnormals to zero on the way."""
    return [dtype for dtype in dtypes if on.device == "cpu" or dtype.kind != "V"]


@each_of(FUNCTIONS)
def test_elementwise_values_and_gradients(on, name):
    function = FUNCTIONS[name]
    for dtype in dtypes_on(on, function.dtypes):
        operands, value, slopes = function_case(name, dtype)
        got = on.call(name, *operands)
        assert_exact(got, value, operands, function.ulps)
        floor = 4 * float(ml_dtypes.finfo(dtype).eps) if name in SATURATING else tiny(dtype)
        gradients = on.vjp(name, *operands, cotangent=np.ones_like(got))
        for gradient, slope in zip(gradients, slopes, strict=False):
            assert_exact(gradient, slope, operands, 2 * function.ulps, floor)


@pytest.mark.parametrize("name", ["divide", "reciprocal", "sign", "log1p", "pow"])
def test_tiles_and_chains_keep_the_range(on, name):
    for dtype in FUNCTIONS[name].dtypes[-2:]:
        operands, value, _ = function_case(name, dtype)
        held = [on.put(np.resize(x, LARGE)) for x in operands]
        alone, chained = ndwire.op(name, *held).numpy(), +ndwire.op(name, *[+x for x in held])
        for got in (alone, chained.numpy()):
            assert_exact(got[: value.size], value, operands, FUNCTIONS[name].ulps)


@pytest.mark.parametrize("size", [1, 4, LARGE])
def test_a_power_of_one_half_is_not_quite_a_square_root(on, size):
    for dtype, exponent in itertools.product(REALS, [0.5, np.float16(0.5), np.float16([[0.5]])]):
        for base, want in ((-np.inf, np.inf), (-0.0, 0.0)):
            got = double((on.put(np.full(size, base, dtype)) * 1).__pow__(exponent).numpy())
            assert (got == want).all()
            assert not np.signbit(got).any()


def test_a_zero_exponent_has_no_slope_at_a_subnormal_base(on):
    base, zero = np.float64([1e-310]), np.zeros(1)
    assert on.vjp("pow", base, zero, cotangent=np.ones(1))[0] == 0


def polygamma(n, x):
    """By reflection for a negative x, where mpmath would add a term for each integer."""
    if x > 0:
        return mp.polygamma(n, x)
    if mp.isint(x):
        return mp.nan
    cycle = mp.polygamma(n, x - mp.floor(x)) + (-1) ** (n + 1) * mp.polygamma(n, mp.ceil(x) - x)
    return cycle + (-1) ** n * mp.polygamma(n, 1 - x)


@cache
def polygamma_case(n, dtype):
    ordinary = [-1e12 - 0.5, -1e15 - 0.25, -1e6 - 0.125, -17.75, -2.5, -2.25, 60, 100, 1000]
    with np.errstate(over="ignore"):
        x = np.concat([float_ends(dtype), np.array(ordinary).astype(dtype)])
    x = x[np.isfinite(x)]
    with mp.workprec(80):
        return x, rounded([polygamma(n, each) for each in exactly(x)], dtype)


@pytest.mark.parametrize("n", [0, 1, 2, 50, 169, 170])
def test_polygamma_is_right_and_prompt_far_from_zero(on, n):
    for dtype in REALS[2:]:
        x, want = polygamma_case(n, dtype)
        assert_exact(on.call("polygamma", x, n=n, timeout=30), want, [x], 64)
        if n in (0, 1, 169):
            (got,) = on.vjp("polygamma", x, cotangent=np.ones_like(x), n=n, timeout=30)
            assert_exact(got, polygamma_case(n + 1, dtype)[1], [x], 64)


def test_polygamma_at_its_poles_and_at_infinity(on):
    x = np.array([0, -3, -1e12, -1e300, -np.inf, np.inf, np.nan])
    for n, sign in ((1, 1), (2, -1)):
        want = sign * np.array([*[np.inf] * 5, 0, np.nan])
        assert_same(on.call("polygamma", x, n=n, timeout=30), want)


class Reduction(NamedTuple):
    op: str
    value: Callable
    """Of a list of mpmath's numbers. It gives one number, or a list of them."""
    attrs: dict = {}  # noqa: RUF012
    dtypes: list = FLOATS


def variance(row, correction=0):
    mean = mp.fsum(row) / len(row)
    return mp.fsum(mp.re((x - mean) * mp.conj(x - mean)) for x in row) / (len(row) - correction)


def norm(order):
    def value(row):
        sizes = list(map(abs, row))
        if math.isinf(order):
            return max(sizes) if order > 0 else min(sizes)
        return mp.fsum(x**order for x in sizes) ** (1 / mp.mpf(order))

    return Reduction("vector_norm", value, {"ord": order})


def log_softmax(row):
    shifted = [x - max(row) for x in row]
    # A term this small changes no digit, and its exponential is slow.
    total = mp.log(mp.fsum(mp.exp(x) for x in shifted if x > -1e4))
    return [x - total for x in shifted]


def running(combine):
    return lambda row: list(itertools.accumulate(row, combine))


REDUCTIONS = {
    "sum": Reduction("sum", mp.fsum),
    "mean": Reduction("mean", lambda row: mp.fsum(row) / len(row)),
    "prod": Reduction("prod", mp.fprod),
    "max": Reduction("max", max, dtypes=REALS),
    "min": Reduction("min", min, dtypes=REALS),
    "var": Reduction("var", variance),
    "std": Reduction("std", lambda row: mp.sqrt(variance(row))),
    "sample-std": Reduction("std", lambda row: mp.sqrt(variance(row, 1)), {"correction": 1}),
    **{f"norm{order}": norm(order) for order in (2, 1, 3, 1.5, 0.5, -2, math.inf, -math.inf)},
    "cumulative_sum": Reduction("cumulative_sum", running(operator.add)),
    "cumulative_prod": Reduction("cumulative_prod", running(operator.mul)),
    "logsumexp": Reduction("logsumexp", lambda r: max(r) - max(log_softmax(r)), dtypes=REALS),
    "log_softmax": Reduction("log_softmax", log_softmax, dtypes=REALS),
    "softmax": Reduction(
        "softmax", lambda r: [mp.exp(max(x, -1e4)) for x in log_softmax(r)], dtypes=REALS
    ),
}


def extreme_rows(dtype):
    _, subnormal, least, small, _, _, large, third, most = magnitudes(dtype)
    rows = np.array(
        [
            *(np.array([3, 4, -1.5, 2]) * (size / 4) for size in (least * 4, small, large, third)),
            [subnormal, 2 * subnormal, -4 * subnormal, 3 * subnormal],
            [0.75 * most, 0.5 * most, -0.875 * most, 0.25 * most],
            [0.875 * most, -0.75 * most, -0.625 * most, -0.5 * most],
            [third / 4, -third / 16, least, least * 2],
            [least, least * 2, third / 4, -third / 16],
            [1.5, -2, 0.75, 3],
        ]
    )
    return (rows * (0.75 + 0.5j) if dtype.kind == "c" else rows).astype(dtype)


def slope_along(function, row, index, direction):
    """Of the sum of the real parts of the results, each with its own weight."""
    step = min(abs(row[index]), 1) * mp.mpf(2) ** -70
    moved = [*row[:index], row[index] + step * direction, *row[index + 1 :]]
    changes = np.ravel(function(moved)) - np.ravel(function(row))
    return mp.fsum(mp.re(change) / 2**place for place, change in enumerate(changes)) / step


def reduction_case(name, dtype, subnormals=True):
    """A GPU takes the subnormals of single precision for zero, so it is not given them."""
    case = every_row(name, dtype)
    kept = subnormals | (dtype.char in "dD") | (abs(case[0]).min(1) >= tiny(dtype))
    return [each[kept] for each in case]


@cache
def every_row(name, dtype):
    function, x = REDUCTIONS[name].value, extreme_rows(dtype)
    directions = (1, 1j) if dtype.kind == "c" else (1,)
    # Enough to see the least element change beside the largest, and then by the least slope.
    with mp.workprec(3300 if dtype.char in "dD" else 520):
        rows = exactly(x)
        slopes = [
            [sum(d * slope_along(function, row, i, d) for d in directions) for i in range(4)]
            for row in rows
        ]
        return x, rounded(list(map(function, rows)), dtype), rounded(slopes, dtype)


def beside(x, results):
    """For each result, the row that it came from."""
    return [x if results.ndim == 1 else np.broadcast_to(x[:, None], (*results.shape, x.shape[1]))]


@each_of(REDUCTIONS)
def test_reductions_values_and_gradients(on, name):
    op, _, attrs, dtypes = REDUCTIONS[name]
    for dtype in dtypes_on(on, dtypes):
        x, value, slopes = reduction_case(name, dtype, on.device == "cpu")
        got = on.call(op, x, axis=1, **attrs)
        eps = float(ml_dtypes.finfo(dtype).eps)
        # The exponent 1 / 1.5 is rounded, and the logarithm of the sum magnifies that.
        ulps = 256 if name == "norm1.5" and dtype.char in "dD" else 8
        assert_exact(got, value, beside(x, got), ulps, 4 * eps * ("log" in op))
        g = np.broadcast_to(0.5 ** np.arange(4) if got.ndim > 1 else 1, got.shape).astype(got.dtype)
        (gradient,) = on.vjp(op, x, cotangent=g, axis=1, **attrs)
        # A slope that does not fit may be a difference of two infinities.
        slopes = np.where(abs(slopes) > magnitudes(dtype)[-1], np.nan, slopes)
        if name in FROM_RESULT:
            slopes[is_abnormal(value, dtype)] = np.nan
        # Deviations from a mean are known to within eps of the largest.
        floor = 4 * eps * abs(slopes).max(1, keepdims=True) if op in ("var", "std") else 0
        assert_exact(gradient, slopes, beside(x, x), 4 * ulps, np.fmax(floor, tiny(dtype)))


@pytest.mark.parametrize(
    "name", ["sum", "mean", "prod", "var", "std", "norm2", "norm3", "cumulative_prod"]
)
def test_reductions_keep_the_range_in_tiles_and_along_any_axis(on, name):
    op, _, attrs, _ = REDUCTIONS[name]
    for dtype in map(np.dtype, ("float32", "float64", "complex128")):
        x, value, _ = reduction_case(name, dtype, on.device == "cpu")
        many = np.tile(x, (LARGE // x.size + 1, 1))
        for got in (on.call(op, many, axis=1, **attrs), on.call(op, many.T, axis=0, **attrs).T):
            assert_exact(got[-len(x) :], value, beside(x, value), 8)


def test_one_long_row_keeps_its_range_from_block_to_block(on):
    count = 3 * LARGE
    signs = np.repeat([1.0, -1.0], count // 2)
    for op, x, want in (
        ("sum", np.append(signs * 2.0**1020, 2.0**1000), 2.0**1000),
        ("mean", np.full(count, 2.0**1023), 2.0**1023),
        ("prod", np.append(2**signs, 3), 3),
        ("prod", np.append(2**-signs, 3).astype("float32"), 3),
        ("prod", np.append(2 ** abs(signs), 0), 0),
        ("std", signs * 2.0**1023, 2.0**1023),
        ("var", np.full(count, 1e300), 0),
        ("vector_norm", np.full(4 * LARGE * 2, 2.0**-700), 2.0**-690),
    ):
        assert on.call(op, x) == want, op
    heights = np.cumsum(signs).astype(int)
    with np.errstate(over="ignore"):
        assert_same(on.call("cumulative_sum", signs * 2.0**1020), heights * 2.0**1020)
        assert (on.call("cumulative_prod", 2**signs) == np.ldexp(1.0, heights)).all()


def test_a_jobs_stacked_items_keep_the_range(client):
    for name in ("std", "var", "norm2", "mean", "prod"):
        x, value, _ = reduction_case(name, np.dtype("float64"))
        job = client.jobs.submit(REDUCTIONS[name].op, list(x))
        got = np.array([item.value for item in job.results()])
        assert_exact(got, value, [x], 8)


def test_norms_of_remote_arrays_whose_squares_do_not_fit(on):
    for dtype, scale in (("f2", 1e3), ("f4", 1e19), ("f4", 1e-30), ("f8", 1e200), ("f8", 1e-200)):
        x = (np.array([[3, 4]]) * scale).astype(dtype)
        for f in (xp.linalg.vector_norm, lambda x: xp.linalg.matrix_norm(x)):
            value, gradient = ndwire.value_and_grad(f)(on.put(x))
            assert_exact(value.numpy()[None], np.array([5 * scale]), [x])
            assert_exact(gradient.numpy(), np.array([[0.6, 0.8]]), [x])


def test_a_negative_whole_power_of_a_large_complex_number_is_not_nan(on):
    for dtype in COMPLEXES:
        x = float_ends(dtype)
        want = rounded([each**-3 for each in exactly(x)], dtype)
        assert_exact(on.call("pow", x, -3), want, [x], 1000, tiny(dtype))


def test_differences_of_half_precision_round_once(on):
    assert on.call("diff", np.float16([-60000, 20000, 60000]), n=2) == -40000


def unless_zero(function):
    return lambda a, b: function(a, b) if b else 0


def shift(function):
    """Any count from 64 up, or below 0, shifts every bit out."""
    return lambda a, b: function(a, b if 0 <= b < 64 else 64)


INTEGER_FUNCTIONS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "maximum": max,
    "minimum": min,
    "divide": lambda a, b: a / b if b else math.nan,
    "floor_divide": unless_zero(operator.floordiv),
    "remainder": unless_zero(operator.mod),
    "fmod": unless_zero(lambda a, b: a - b * math.trunc(Fraction(a, b))),
    "gcd": math.gcd,
    "bitwise_count": int.bit_count,
    "bitwise_left_shift": shift(operator.lshift),
    "bitwise_right_shift": shift(operator.rshift),
    "logical_and": lambda a, b: bool(a and b),
    "logical_or": lambda a, b: bool(a or b),
    "logical_xor": lambda a, b: bool(a) != bool(b),
    "negative": operator.neg,
    "abs": abs,
    "square": lambda x: x * x,
    "bitwise_invert": operator.invert,
    "logical_not": operator.not_,
    "sign": lambda x: (x > 0) - (x < 0),
    "signbit": lambda x: x < 0,
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), int),
}


def wrapped(numbers, dtype):
    if dtype.kind in "bf":
        return np.array(numbers, dtype)
    return np.array([number % 2**64 for number in numbers], "uint64").astype(dtype)


@each_of(INTEGER_FUNCTIONS)
def test_integers_of_any_two_dtypes_are_exact_or_wrap(on, name):
    function, count = INTEGER_FUNCTIONS[name], len(CATALOGUE[name].inputs)
    for dtypes in itertools.product(NARROW_AND_WIDE, repeat=count):
        operands = [x.ravel() for x in np.meshgrid(*map(integer_ends, dtypes))]
        # As in NumPy, uint64 and a signed dtype meet as float64, unless they are compared.
        meet_as_floats = np.result_type(*dtypes).kind == "f"
        if meet_as_floats and name.startswith(
            ("bitwise", "floor_divide", "remainder", "fmod", "gcd")
        ):
            continue
        got = on.call(name, *operands)
        want = wrapped(list(map(function, *(x.tolist() for x in operands))), got.dtype)
        if got.dtype.kind == "f":
            floor = 2**12 * (meet_as_floats and name in ("add", "subtract"))
            assert_exact(got, want, operands, floor=floor)
        else:
            assert_same(got, want)


def test_integer_powers_wrap_promptly_for_any_exponent(on):
    for dtype in INTEGERS:
        ends = integer_ends(dtype)
        bases, exponents = (x.ravel() for x in np.meshgrid(ends, ends[ends >= 0]))
        want = [pow(a, b, 2**64) for a, b in zip(bases.tolist(), exponents.tolist(), strict=True)]
        assert_same(on.call("pow", bases, exponents), wrapped(want, dtype))


def test_integers_of_any_two_dtypes_are_found_and_clipped_exactly(on):
    for first, second in itertools.product(NARROW_AND_WIDE, repeat=2):
        x, others = integer_ends(first), integer_ends(second)
        for sought in (others, *others[[0, -1]].tolist()):
            for side, find in (("left", bisect.bisect_left), ("right", bisect.bisect_right)):
                want = [find(x.tolist(), each) for each in np.ravel(sought).tolist()]
                assert on.call("searchsorted", x, sought, side=side).ravel().tolist() == want
        assert on.call("isin", others, x).tolist() == [n in x.tolist() for n in others.tolist()]
        low, high = others[[1, -2]].tolist()
        want = [min(max(n, low), high) for n in x.tolist()]
        assert on.call("clip", x, others[1], others[-2]).tolist() == want


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_reductions_of_integers(on, dtype):
    x = integer_ends(dtype)
    numbers, total = x.tolist(), np.dtype(f"{dtype.kind}8")
    for op, combine in (("sum", operator.add), ("prod", operator.mul)):
        want = wrapped(running(combine)(numbers[::-1]), total)
        assert_same(on.call(f"cumulative_{op}", x[::-1]), want)
        assert_same(on.call(op, x), want[-1])
    assert_same(on.call("diff", x), wrapped(list(map(operator.sub, numbers[1:], numbers)), dtype))
    with mp.workprec(200):
        for part in (x, x[-2:], x[:2]):
            row = list(map(mp.mpf, part.tolist()))
            for name in ("var", "std", "norm2", "norm1"):
                op, value, attrs, _ = REDUCTIONS[name]
                assert on.call(op, part, **attrs) == pytest.approx(float(value(row)), rel=1e-15)


@pytest.mark.parametrize("dtype", [*INTEGERS, *REALS[::2], REALS[-1]], ids=str)
def test_the_ends_of_a_range_are_ordered_and_told_apart(on, dtype):
    ordered = integer_ends(dtype) if dtype in INTEGERS else np.sort(float_ends(dtype))
    order = np.random.default_rng(0).permutation(len(ordered))
    x, ranks = ordered[order], np.argsort(order)
    assert_same(on.call("sort", x), ordered)
    assert_same(on.call("argsort", x, descending=True), ranks[::-1])
    assert_same(on.call("top_k", x, k=2).indices, ranks[:-3:-1])
    assert on.call("partition", x, 1)[1] == ordered[1]
    assert on.call("argpartition", x, -2)[-2] == ranks[-2]
    assert (on.call("argmin", x), on.call("argmax", x)) == (ranks[0], ranks[-1])
    if on.device == "cpu" or dtype != "float32":
        assert on.call("count_nonzero", x) == sum(map(bool, x.tolist()))
        assert (on.call("all", x), on.call("any", x)) == (all(x.tolist()), True)
    assert_same(on.call("unique_values", np.tile(x, 2)), ordered)


def test_weights_are_counted_in_64_bits(on):
    bins = np.zeros(2, int)
    assert on.call("bincount", bins, np.array([2**62, -1]), size=1) == 2**62 - 1
    assert on.call("bincount", bins, np.full(2, 2.0**127, "float32"), size=1) == 2.0**128


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_evenly_spaced_integers_are_exact(on, dtype):
    least, most = integer_ends(dtype)[[0, -1]].tolist()
    for start, stop in ((0, most), (least, most), (most, least), (most - 5, most)):
        for num, endpoint in ((2, True), (7, True), (7, False)):
            want = [start + i * (stop - start) // (num - endpoint) for i in range(num)]
            device = on.put(0).device
            got = xp.linspace(start, stop, num, dtype=dtype, endpoint=endpoint, device=device)
            assert got.numpy().tolist() == want
    got = on.call("linspace", least, most, num=LARGE + 2, dtype=dtype)
    assert got[-3:].tolist() == [
        least + (LARGE + i) * (most - least) // (LARGE + 1) for i in (-1, 0, 1)
    ]
    for span in (range(most - 2, most + 1), range(least, most, most // 3)):
        got = on.call("arange", start=span.start, stop=span.stop, step=span.step, dtype=dtype)
        assert got.tolist() == list(span)
    drawn = on.call("random_integers", 0, shape=64, low=most - 1, high=most + 1, dtype=dtype)
    assert set(drawn.tolist()) == {most - 1, most}


def test_evenly_spaced_floats_span_the_range(on):
    most, fractions = 2.0**1023 * 1.5, np.array([-1, -0.5, 0, 0.5, 1])
    assert_same(on.call("linspace", -most, most, num=5), most * fractions)
    assert_same(on.call("linspace", -most * 1j, most * 1j, num=5), most * 1j * fractions)
    assert_same(on.call("arange", start=-most, stop=most, step=most / 2), most * fractions[:-1])
    assert on.call("linspace", 0, 2.0**-1073, num=9)[4] == 2.0**-1074
    assert on.call("arange", stop=1e-300, step=1e300).tolist() == [0]
    ends = np.array(-most), np.array(most)
    assert on.vjp("linspace", *ends, cotangent=np.arange(5.0), num=5) == (2.5, 7.5)


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_uniform_floats_span_the_range(on, dtype):
    most, device = magnitudes(dtype)[-1] / 1.25, on.put(0).device
    unit = double(xp.random.uniform(32, seed=1, dtype=dtype, device=device).numpy())
    for low, high in ((-most, most), (on.put(dtype.type(-most)), on.put(dtype.type(most)))):
        got = xp.random.uniform(32, seed=1, low=low, high=high, dtype=dtype, device=device).numpy()
        eps = float(ml_dtypes.finfo(dtype).eps)
        assert_exact(got, (2 * unit - 1) * most, [unit], floor=4 * eps * most)


SWEPT = {
    *FUNCTIONS,
    *INTEGER_FUNCTIONS,
    *(each.op for each in REDUCTIONS.values()),
    *("polygamma", "matrix_norm", "diff", "searchsorted", "isin", "clip", "sort", "argsort"),
    *("argmin", "argmax", "count_nonzero", "all", "any", "unique_values", "linspace", "arange"),
    *("random_integers", "random_uniform", "top_k", "partition", "argpartition", "bincount"),
}
EXCUSED = {
    "They move or repeat elements, and compute nothing from them": {
        *(op.name for op in (*FAMILIES["Shapes"], *indexing.OPS)),
        *("where", "tril", "triu", "constant", "full", "full_like"),
    },
    "They are one conversion or one test of an element's bits, with no intermediate": {
        *("astype", "nextafter", "isfinite", "isinf", "isnan", "ldexp", "frexp"),
    },
    "They overflow just where NumPy does, since they stand for its ufuncs and their methods": {
        *("lcm", "ufunc_reduce", "ufunc_accumulate", "ufunc_reduceat", "ufunc_at"),
    },
    "They are the formulas that networks are trained with, and overflow where those do": {
        op.name for op in FAMILIES["Neural networks"]
    },
    "It is NumPy's formula, and test_interp.py checks its ends": {"interp"},
    "Their results do not depend on any element's size": {
        *("zeros", "zeros_like", "ones", "ones_like", "empty", "empty_like", "eye"),
        *("random_normal", "random_permutation"),
    },
    "They are further outputs of the steps of unique_values": {
        *("unique_counts", "unique_inverse", "unique_all"),
    },
}


def test_every_op_is_swept_or_excused():
    elsewhere = ("Products", "Linear algebra", "Fourier transforms", "Control flow")
    ops = {op.name for family in FAMILIES.keys() - elsewhere for op in FAMILIES[family]}
    excused = set().union(*EXCUSED.values())
    assert ops | {op.name for op in norms.OPS} == SWEPT | excused
    assert not SWEPT & excused
