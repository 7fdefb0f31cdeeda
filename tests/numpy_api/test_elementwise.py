import pytest

from support.numpy_cases import cases, check

INPUTS = (
    "a * 3",
    "f",
    "z",
    "i",
    "m",
    "n",
    "-n",
    "e",
    "v[0]",
    "i.astype('i1')",
    "abs(i).astype('u2')",
)


@pytest.mark.parametrize(
    "name",
    [
        *("nan_to_num", "isposinf", "isneginf", "iscomplex", "isreal", "real_if_close", "angle"),
        *("sinc", "i0", "unwrap", "fix", "round", "emath.sqrt", "emath.log", "emath.log2"),
        *("emath.log10", "emath.arccos", "emath.arcsin", "emath.arctanh"),
    ],
)
def test_every_input(name):
    for x in INPUTS:
        check(f"np.{name}({x})")


@cases("""
np.isclose(a, f), np.isclose(a, a + 1e-7), np.isclose(n, n), np.isclose(n, n, equal_nan=True)
np.isclose(i, 1), np.isclose(1, i), np.isclose(m, m), np.isclose(z, z[0], 1), np.isclose(v[0], 0.1)
np.isclose(k.astype('u1'), k.astype('u1') + 1, atol=1), np.isclose(a, 0, atol=abs(v[:4])), np.isclose(m, True)
np.isclose(a, v)
np.allclose(a, a), np.allclose(a, f), np.allclose(e, 1), np.allclose(1, 1.0), np.allclose(v, v.tolist())
np.array_equal(a, a), np.array_equal(a, v), np.array_equal(n, n), np.array_equal(n, n, True)
np.array_equal(k, k.tolist()), np.array_equal(k, None), np.array_equal(k, [[1], [1, 2]])
np.array_equiv(a * 0, [0] * 4), np.array_equiv(a, v), np.array_equiv(a, a[0])
np.nan_to_num(n, nan=1, posinf=2, neginf=3), np.nan_to_num(n * 1j), np.nan_to_num(n, nan=v[:4]), n
np.nan_to_num(n, copy=False) is n, n
np.nan_to_num(n.astype('f4'), nan=numpy.float64(2)), np.nan_to_num(n.astype('f2'))
x = numpy.array([numpy.nan]); np.nan_to_num(x, copy=False); x.tolist()
np.isposinf(n, np.zeros((3, 4), int))
np.real_if_close(a + 1e-15j), np.real_if_close(a + 1e-3j, 0.1), np.angle(z, True), np.angle(z[0, 0])
np.unwrap(t * 5, axis=1), np.unwrap(v * 9, 5), np.unwrap(i, period=4), np.unwrap(i, period=5), np.unwrap(i, period=4.0)
np.emath.power(a, 0.5), np.emath.power(k + 1, -2), np.emath.power(i, 2), np.emath.logn(2, a), np.emath.sqrt(-1)
np.nansum(n, 1, where=m), np.nanmean(n, 0, 'f4', where=m), np.nanmax(n, 1, initial=0, where=m)
np.nanvar(n, 0, ddof=1), np.nanstd(n, 0, where=m), np.nanvar(n, 1, mean=np.nanmean(n, 1, keepdims=True))
np.nanargmax(n, 0), np.nanmean(n, 0, out=np.zeros(4)), np.nancumsum(n, 1, 'f4'), np.nansum(a=n)
np.nanmean(n, dtype=int)
""")
def test_arguments(source):
    check(source)
