import numpy as np
import scipy.special

from support.numerics import INTEGERS, REALS
from support.op_table.row import (
    BITS,
    INEXACT,
    NUMBERS,
    ORDERED,
    Row,
    distinct,
    positive,
    shaped,
    small,
)

ONE = [(2, 3)]
PAIR = [(2, 1, 3), (4, 1)]
INSIDE = [shaped((2, 3), lambda x: 0.8 * np.tanh(x.real) + x - x.real)]
APART = [distinct((2, 1, 3)), shaped((4, 1), lambda x: np.round(x) - 1.5)]
ENDLESS = np.array([-np.inf, -2, 0, 3, np.inf, np.nan])
FIXED = {"dtypes": REALS, "constant": (0, 1)}
MASK = np.array([True, False, True])


def floats(x):
    return x.astype(float) if x.dtype.kind in "biu" else x


def special(name, inputs=ONE):
    return Row(name, inputs, lambda x: getattr(scipy.special, name)(floats(x)), dtypes=ORDERED)


def normaliser(name, **attrs):
    return Row(name, [(2, 3, 4)], lambda x: getattr(scipy.special, name)(x, **attrs), attrs, REALS)


def polygamma(n):
    def reference(x):
        return scipy.special.polygamma(n, x).astype(x.dtype)

    return Row("polygamma", [distinct((2, 3))], reference, {"n": n}, REALS)


def same_name(names, inputs, **options):
    return [Row(name, inputs, getattr(np, name), **options) for name in names.split()]


ROWS = [
    *same_name("add multiply divide", PAIR),
    Row("multiply", [(), (0, 2)], np.multiply),
    Row("subtract", PAIR, np.subtract, dtypes=NUMBERS),
    *same_name("floor_divide remainder fmod", APART, dtypes=[*INTEGERS, *REALS]),
    Row("floored_quotient", APART, np.floor_divide, dtypes=[*INTEGERS, *REALS]),
    Row("floored_quotient", [ENDLESS[:, None], ENDLESS], np.floor_divide, **FIXED),
    *same_name("gcd lcm", PAIR, dtypes=INTEGERS),
    Row("bitwise_count", ONE, np.bitwise_count, dtypes=INTEGERS),
    Row("cbrt", [distinct((2, 3))], np.cbrt, dtypes=ORDERED),
    Row("ldexp", [(2, 1), np.array([3, -2, 0])], np.ldexp, dtypes=ORDERED),
    Row("ldexp", [np.array([1.5]), np.array([2**40, -(2**40), -1074])], np.ldexp, **FIXED),
    Row("frexp", [distinct((2, 3))], np.frexp, dtypes=ORDERED),
    Row("pow", [positive((2, 1, 3)), (4, 1)], np.pow, dtypes=INEXACT),
    Row("pow", [(2, 3), small((3,))], np.pow, dtypes=INTEGERS),
    Row("pow", [(2, 3), np.array([0, 2, 3], "int8")], np.pow, dtypes=INEXACT),
    *same_name("negative positive sign square", ONE, dtypes=NUMBERS),
    *same_name("abs real imag exp exp2 expm1 sin cos tan atan sinh cosh tanh asinh", ONE),
    Row("conj", ONE, lambda x: x.conj()),
    Row("reciprocal", ONE, lambda x: 1 / floats(x)),
    *same_name("sqrt log log1p log2 log10", [positive((2, 3))]),
    *same_name("asin acos atanh", INSIDE),
    Row("acosh", [shaped((2, 3), lambda x: x * x.conj() + 1.2 + x - x.real)], np.acosh),
    Row("acosh", [shaped((2, 3), lambda x: x - 3)], np.acosh, dtypes=INEXACT[-2:]),
    *same_name("maximum minimum fmax fmin", APART, dtypes=ORDERED),
    *same_name("fmax fmin", [ENDLESS[:, None], ENDLESS], **FIXED),
    *same_name("hypot copysign atan2 logaddexp logaddexp2", PAIR, dtypes=ORDERED),
    Row("nextafter", PAIR, np.nextafter, dtypes=ORDERED),
    *same_name("floor ceil trunc", [distinct((2, 3))], dtypes=ORDERED),
    Row("round", [distinct((2, 3))], np.round, dtypes=[*INTEGERS, *REALS]),
    Row("round", ONE, np.round, dtypes=INEXACT[-2:]),
    *same_name("equal not_equal", [small((2, 1, 3)), small((4, 1))]),
    *same_name("less less_equal greater greater_equal", [small((9,))] * 2, dtypes=ORDERED),
    *same_name(
        "isfinite isinf isnan", [shaped((4,), lambda x: x + np.array([0, np.inf, np.nan, 0]))]
    ),
    Row("signbit", ONE, np.signbit, dtypes=ORDERED),
    *same_name("logical_and logical_or logical_xor", [small((20,))] * 2),
    Row("logical_not", [small((20,))], np.logical_not),
    *same_name("bitwise_and bitwise_or bitwise_xor", PAIR, dtypes=BITS),
    Row("bitwise_invert", ONE, np.invert, dtypes=BITS),
    *same_name(
        "bitwise_left_shift bitwise_right_shift",
        [(2, 1), lambda rng, dtype: np.array([0, 3, 7, 8, 33, 64, -1]).astype(dtype)],
        dtypes=INTEGERS,
    ),
    Row("astype", ONE, lambda x: x.astype("complex128"), {"dtype": "complex128"}),
    Row("where", [MASK, *PAIR], np.where),
    Row("clip", [APART[0], APART[1], positive((3,))], np.clip, dtypes=ORDERED),
    special("erf"),
    special("expit"),
    special("i0"),
    special("i1"),
    special("gammaln", [distinct((2, 3))]),
    polygamma(0),
    polygamma(2),
    normaliser("softmax"),
    normaliser("softmax", axis=-1),
    normaliser("log_softmax", axis=1),
    normaliser("logsumexp", axis=(0, 2)),
    normaliser("logsumexp", axis=1, keepdims=True),
]
