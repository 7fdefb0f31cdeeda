import pytest

from support.numpy_cases import cases, check


@pytest.mark.parametrize("name", ["convolve", "correlate"])
@cases("""
[F(v[:p], k[:q], mode) for p in (1, 4, 5) for q in (2, 4, 7) for mode in ("full", "same", "valid")]
F(z[0], z[1, :2]), F(z[0, :2], z[1], "same"), F(k, i[0]), F(m[0], m[1], 2), F(f[0], [1, 2])
F(n[0], v, "full"), F(v, n[2], "full"), F(k.astype("int8") * 40, k.astype("int8"))
F(2, v)
F(v, [])
F(a, v)
F(v, v, "half")
""")
def test_convolution(name, source):
    check(f"F = np.{name}; {source}")


@cases("""
[F(M) for F in (np.hanning, np.hamming, np.blackman, np.bartlett) for M in (-1, 0, 1, 5, 12, 6.0)]
np.kaiser(12, 14), np.kaiser(1, 2), np.kaiser(0, 2), np.kaiser(k[0], v[0]), np.hanning(k[0])
""")
def test_windows(source):
    check(source)


@cases("""
np.diff(v), np.diff(t, 2, 1), np.diff(m), np.diff(k.astype("uint8")), np.diff(z, 9), np.diff(e)
np.diff(f, prepend=0), np.diff(i, axis=0, prepend=a, append=1), np.diff(v, 0), np.diff([1, 4])
np.diff(v, -1)
np.diff(v[0])
np.diff(a, axis=2)
np.diff(a, prepend=v)
np.gradient(v), np.gradient(t), np.gradient(i, 2), np.gradient(f, 0.5, v[0]), np.gradient(z, axis=1)
np.gradient(a, 0.3, edge_order=2), np.gradient(k.astype("uint8")), np.gradient(v[:2], k[:2])
np.gradient(v, np.cumsum(k + 1)), np.gradient(f, v[:3], [0, 1, 3, 7], edge_order=2)
np.gradient(t, v[:4], 2, axis=(-1, 0)), np.gradient(n[0], np.arange(4)), np.gradient(n[0], v[:4])
np.gradient(t, edge_order=2)
np.gradient(a, 1, 2, 3)
np.gradient(a, v, axis=0)
np.gradient(v, edge_order=3)
np.gradient(m)
np.trapezoid(v), np.trapezoid(i, dx=2, axis=0), np.trapezoid(f, v[:4]), np.trapezoid(t, a)
np.trapezoid(f), np.trapezoid(z, a, axis=0), np.trapezoid(e, axis=0), np.trapezoid([1, 2], [3, 5])
np.trapezoid(v, a[0])
np.trapezoid(v, axis=1)
np.interp(t, [-1, 0, 2], v[:3]), np.interp(0.5, [0, 1], k[:2]), np.interp(f, [0], [2])
np.interp(a, [-1, 0, 0, 1], z[0], left=1j), np.interp(i, [0, 1], [3, 4], np.nan, v[0])
np.interp(n, [0, 1.5, 3, 5], n[2]), np.interp(i, [0, 1, 2, 3], n[0]), np.interp(e, [0], [1])
np.interp(i * 100, [190, -190, 350, -350], a[0], period=-360), np.interp(1, v, v * 1j, period=1)
np.interp(v, v, a[0])
np.interp(v, [], [])
np.interp(z, v, v)
np.interp(v, v, v, period=0)
""")
def test_calculus(source):
    check(source)
