import itertools

import numpy
import pytest

import ndwire
import ndwire.numpy
from support.numpy_cases import cases, check

UFUNCS = sorted(
    {f.__name__ for f in vars(numpy).values() if isinstance(f, numpy.ufunc)} - {"isnat"}
)
ELEMENTWISE = [name for name in UFUNCS if not getattr(numpy, name).signature]
REPEATABLE = [n for n in ELEMENTWISE if (getattr(numpy, n).nin, getattr(numpy, n).nout) == (2, 1)]
DTYPES = "?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"
MIXED = ("i8", "u8"), ("f4", "i4"), ("f2", "i1"), ("?", "f8"), ("c8", "f8"), ("u1", "i1")
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 3, 100.75, numpy.inf, -numpy.inf, numpy.nan]


def samples(dtype):
    """Lists ordinary and extreme numbers of a dtype."""
    dtype = numpy.dtype(dtype)
    if dtype.kind == "c":
        parts = 0, 1, -2.5, numpy.inf, numpy.nan
        return numpy.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    if dtype.kind == "f":
        limits = numpy.finfo(dtype)
        return numpy.array([*SPECIAL, limits.max, -limits.smallest_subnormal], dtype)
    limits = [] if dtype.kind == "b" else [numpy.iinfo(dtype).min, numpy.iinfo(dtype).max]
    return numpy.append(
        numpy.array([0, 1, -1, 2, -7, 12]).astype(dtype), numpy.array(limits, dtype)
    )


def outcomes(function, *operands):
    """Returns a ufunc's results as a list, or the kind of error that it raised."""
    try:
        with numpy.errstate(all="ignore"):
            found = function(*operands)
    except TypeError:
        return TypeError
    return list(found) if type(found) is tuple else [found]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_every_loop(name):
    reference, ours = getattr(numpy, name), getattr(ndwire.numpy, name)
    pending = []
    for dtypes in [(d,) * reference.nin for d in DTYPES] + list(MIXED) * (reference.nin - 1):
        operands = list(numpy.ix_(*[samples(d).astype("u1" if d == "?" else d) for d in dtypes]))
        operands = [x.astype(d) for x, d in zip(operands, dtypes, strict=True)]
        if name == "power" and operands[1].dtype.kind == "i":
            operands[1] = operands[1].clip(0)
        with ndwire.strict():
            got = outcomes(ours, *map(ndwire.numpy.array, operands))
        pending.append((dtypes, got, outcomes(reference, *operands)))
    for dtypes, got, want in pending:
        if TypeError in (got, want):
            assert got is want, dtypes
            continue
        for mine, theirs in zip(map(numpy.asarray, got), want, strict=True):
            if theirs.dtype.kind == "c" and name in ("divide", "power", "float_power", "expm1"):
                # The server finds some numbers that overflow into NaN in NumPy's formulas.
                mine[numpy.isnan(theirs)] = numpy.nan
            if theirs.dtype.kind in "fc":
                rtol = 4 * numpy.finfo(theirs.dtype).eps
                numpy.testing.assert_allclose(mine, theirs, rtol, err_msg=str(dtypes), strict=True)
            else:
                numpy.testing.assert_array_equal(mine, theirs, str(dtypes), strict=True)
            if theirs.dtype.kind == "f" and name not in ("fmax", "fmin", "maximum", "minimum"):
                zeros = theirs == 0
                assert (numpy.signbit(mine) == numpy.signbit(theirs))[zeros].all(), dtypes


@pytest.mark.parametrize("name", [name for name in REPEATABLE if name != "ldexp"])
def test_every_method(name):
    for x in "abs(f) + 1", "abs(i).astype('i1') + 1", "m":
        check(f"np.{name}.reduce({x}), np.{name}.accumulate({x}, 1)")
        check(f"np.{name}.reduceat({x}, [0, 3, 1], 1)")
        check(f"np.{name}.reduce({x}, None, initial=1)")
        check(f"x = {x}; np.{name}.at(x, [0, 2, 0], x[1]); x")
    check(f"np.{name}.reduce(e)")


@cases("""
divmod(a, 0.3), divmod(7, i), divmod(v[0], 2), np.modf(v[0]), np.frexp(v[0]), np.ldexp(f, 3)
o = np.zeros((2, 3, 4)); np.divmod(a, 2, o[0], o[1]); np.modf(a, out=(None, o[1])), o
np.heaviside(a, 0.5), np.float_power(i, -2), np.float_power(2, f), np.ldexp(2, k), np.gcd(i, 6)
z < 0, z >= z[0], np.maximum(z, 0), np.fmin(z, 1j), np.deg2rad(i), np.degrees(v[0])
np.vecdot(a, a), np.vecdot(z, z[0]), np.vecdot(z[0], z), np.vecdot(v, v), np.vecdot(m, m), np.vecdot(i, f)
np.vecdot(a, z, axis=0), np.vecdot(a, a, keepdims=True), np.vecdot(t, t, axis=1, keepdims=True)
np.vecdot(a, a.T, axes=[0, 1]), np.vecdot(v, v, axis=0), np.vecdot(a, a, axes=[0, 0], keepdims=True)
o = np.zeros((1, 4)); np.vecdot(a, a, o, axis=0, keepdims=True) is o, o
np.vecdot(a, v)
np.vecdot(a, a[:, :1])
np.vecdot(v, v[0])
np.vecdot(a, a, axis=2)
np.matvec(s, a), np.matvec(t, s[0]), np.matvec(t, s[:2]), np.matvec(m, m), np.matvec(z, z)
np.vecmat(z, s), np.vecmat(z[0], s), np.vecmat(v[:3], t), np.vecmat(a.T[:2], t), np.vecmat(e, s)
np.matvec(v, v)
np.matvec(s, a, axis=0)
np.matmul(a, a, axes=[(1, 0), (0, 1), (0, 1)]), np.matmul(t, t, axes=[(0, 2), (2, 0), (2, 0)])
np.matmul(a, v[:3], axes=[(1, 0), 0, 0]), np.matvec(a, v[:3], axes=[(1, 0), 0, 0])
np.matmul(a, s, axes=[(0, 1), (0, 1)])
np.matmul(a, s, out=np.zeros((3, 4), 'f4')), np.matmul(i, i.T, dtype='f4'), m @ m.T
""")
def test_calls(source):
    check(source)


@cases("""
np.add.reduce(t, (0, 2), keepdims=True), np.add.reduce([1, 2]), np.add.reduce(v, out=...)
numpy.add.reduce(a, out=np.zeros(4)), numpy.maximum.accumulate(v), np.add.reduce(v[0])
np.logaddexp.reduce(a, 1, where=m), np.bitwise_and.reduce(i, where=m), np.gcd.reduce(i, None, where=m)
np.fmax.reduce(n, 1), np.minimum.reduce(z), np.subtract.reduce(a, 1, initial=3), np.hypot.reduce(t, (2, 0))
np.subtract.reduce(a, (), initial=1), np.subtract.reduce(a, ()), np.subtract.reduce(e, initial=1)
np.subtract.reduce(a, where=m)
np.sin.reduce(a)
np.matmul.reduce(s)
np.add.accumulate(a, None)
np.add.accumulate(v[0])
np.add.accumulate(v, None), np.maximum.accumulate(e), np.multiply.accumulate(i, 1, float)
np.minimum.accumulate(a, out=a) is a, a
np.add.reduceat(v, k), np.add.reduceat(a, []), np.maximum.reduceat(a, [1], out=np.zeros((1, 4)))
np.add.reduceat(v, k + 4)
np.add.reduceat(v, [-1])
np.add.reduceat(v, v)
np.add.reduceat(v, [[0]])
np.add.at(v, k, 1), np.multiply.at(v, k - 2, v), np.negative.at(v, [0, 0, 1]), v
np.add.at(s, (k, k[::-1]), v); np.maximum.at(s, (1, k), 2); s
np.add.at(t, (slice(None), [0, 0]), 1); np.add.at(t, (..., k), v); np.add.at(t, ([0, 0], [1, 1]), s[:2]); t
np.add.at(a, m, 1); np.add.at(a, 1, 2); np.add.at(a, (0, 0), 3); np.subtract.at(a, slice(1, None), v[:4]); a
np.add.at(a.T[::2], [1, 1], 5); np.add.at(a, [], 1); np.add.at(a, [[0, 1], [1, 1]], 1); a
np.add.at(i, [0, 0], 1.5); numpy.add.at(i, k[1], 1); np.add.at(i, 2, 0.5); i
x = numpy.zeros(4); np.add.at(x, k, v); x.tolist()
np.add.at(a, k, 1)
np.add.at(a, ([0, 1], [0, 1, 2]), 1)
np.add.at(v, v, 1)
np.add.at(v, k, a)
np.add.at(v, k)
np.add.at([1, 2], [0], 1)
np.multiply.outer(v, k)
""")
def test_methods(source):
    check(source)


@cases("""
c = numpy.complex128(1 + 2j); [(c * z, f * c, z.astype("F") + c, k == c, c * c) for _ in "ab"]
[(np.multiply(z, z, z), np.add(k, 1, out=k), np.add(k, k, v), np.less(a, 1, m)) for _ in "ab"]
""")
def test_repeated_calls_with_complex_numbers_and_out(source):
    check(source)
