import numpy
import pytest

import ndwire.numpy as np
from support.numpy_cases import assert_same_outcome, cases, check, run


@cases("""
np.polyval(v, a), np.polyval([3, 0, 1], 5), np.polyval(k, f), np.polyval(a, z[0]), np.polyval([], v)
np.polyval(np.tile(v, 700), a / 3), np.polyval(np.tile(k, 20), -1), np.polyval(np.poly1d([1, 2]), v)
np.polyadd(v, k[:3]), np.polyadd(2, f[0]), np.polysub(i[0], k), np.polysub(z[0], a[0])
np.polymul(v, k), np.polymul(k[1:], k[1:]), np.polymul(k * 0, z[0]), np.polymul(2, f[0])
np.polymul(a, v)
np.polydiv(v, k[:3]), np.polydiv(k[:2], v), np.polydiv(k, 2), np.polydiv(z[0], a[0, :2])
np.polydiv(np.convolve(k, [2, 1, 1]), [2, 1, 1]), np.polydiv([1, 0, 0, 5], [1, 0, 0])
np.polydiv(np.tile(v, 90), [3, 1, -1]), np.polydiv(k.astype("f"), np.ones(2, "f"))
np.polyder(v), np.polyder(k, 2), np.polyder(f[0], 5), np.polyder(k, 0)
np.polyint(v), np.polyint(k, 2, [1, 2]), np.polyint(f[0], 3, 1j), np.polyint(k, 0)
np.polyder(v, -1)
np.polyint(v, 3, [1, 2])
np.poly(v), np.poly(k[:5]), np.poly(f[0]), np.poly(z[0]), np.poly([1j, 2, -1j]), np.poly(s)
np.poly([2]), np.poly([])
np.poly(a)
np.roots(v), np.roots([0, 1, -3, 2, 0]), np.roots(z[0]), np.roots(f[0]), np.roots(k * 0)
np.roots([2, 0, 0]), np.roots([]), np.roots([3])
np.roots(a)
np.roots(n[0])
np.polyfit(v, k, 2), np.polyfit(a[0], s, 1), np.polyfit(f[0], f[1], 1), np.polyfit(k, v * 1j, 0)
np.polyfit(t.ravel(), t.ravel() ** 3, 2, full=True), np.polyfit(v, k, 1, w=k + 1, cov=True)
np.polyfit(a[0], s, 1, cov=True), np.polyfit(a[0], s, 2, w=a[1], cov="unscaled")
np.polyfit(v[:2], v[:2], 1, cov=True)
np.polyfit(v, a[0], 1)
np.polyfit(v, v, -1)
np.polyfit(v, v, 1, w=a)
""")
def test_polynomials(source):
    check(source)


def test_a_fit_of_too_high_a_degree_warns():
    with pytest.warns(np.exceptions.RankWarning):
        np.polyfit([1, 2], [3, 4], 3)


@cases("""
p = np.poly1d(np.polyfit(v, k, 2)); p(a), p(0.5), p.order, p.r, p[1], str(p), repr(p)
p, q = np.poly1d(k), np.poly1d(v[:3], r=True); [x.c for x in (p + q, p * q, p - 1, q**2, *(p / q))]
p = np.poly1d(k[1:]); p.deriv().c, p.integ(2).c, p(p).c, p == p, np.polyadd(p, v).c, np.roots(p)
p = np.poly1d([1, 2]); p(v), np.polyval(k, p).c, np.polymul(v, p).c, (p * v[0]).c, np.array(p)
P = np.polynomial.Polynomial; p = P.fit(v, k, 2); p(a), p.convert().coef, P(k).deriv()(v), P(v).roots()
C = np.polynomial.chebyshev; C.chebval(a, k), C.chebfit(v, k, 2), C.chebvander(v, 2), C.chebder(v)
P = np.polynomial.polynomial; P.polyval(a, v), P.polyfit(v, k, 2), P.polyfromroots(v), P.polymul(v, k)
np.polynomial.legendre.legval2d(v, v, a), np.polynomial.Hermite(v).integ()(k)
""")
def test_numpys_polynomial_classes_take_our_arrays(source):
    want = run(source, numpy)
    assert type(want) in (tuple, list)
    assert_same_outcome(run(source, np), want, remote=False)
