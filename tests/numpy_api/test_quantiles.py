"""Medians, quantiles and percentiles."""

import numpy
import pytest

import ndwire
import ndwire.numpy as np
from support.numpy_cases import cases, check

METHODS = """inverted_cdf averaged_inverted_cdf closest_observation interpolated_inverted_cdf hazen
weibull linear median_unbiased normal_unbiased lower higher midpoint nearest"""


@cases("""
np.median(v), np.median(a), np.median(t, 1), np.median(t, (2, 0), keepdims=True), np.median(a, ())
np.median(i, 0), np.median(m), np.median(f, 1), np.median(z, 1), np.median(f.astype("f2"))
np.median(n), np.median(n, 1), np.median(v[0]), np.median(e), np.median(e, 0), np.median(e, 1)
b = np.sin(np.arange(3000.0)).reshape(3, -1); b[1, 5] = np.nan; np.median(b, 1), np.median(b[:, 1:], 1)
b = np.arange(1000) ** 2 % 251; np.median(b), np.median(b.astype("u1")), np.median(b > 99)
b = np.zeros(4, "f4"); np.median(a, 0, b) is b, b
np.median(a, 2)
np.median(a, (0, 0))
np.nanmedian(n), np.nanmedian(n, 0), np.nanmedian(n, 1, keepdims=True), np.nanmedian(t, (0, 1))
np.nanmedian(i, 1), np.nanmedian(f), np.nanmedian(e, 0), np.nanmedian(z), np.nanmedian(v[0])
np.nanmedian(np.array([1.7e308, np.nan]))
np.quantile(v, 0.3), np.quantile(t, [0.1, 0.9], 1), np.quantile(t, [[0.2], [1]], (0, 2), keepdims=True)
np.quantile(f, 0.3), np.quantile(f, [0.3]), np.quantile(f, np.float32(0.3)), np.percentile(f, 30)
np.quantile(i, 1), np.quantile(i, [0, 1]), np.quantile(i, 0.5, 0), np.percentile(i, 100), np.quantile(m, 1)
np.quantile(n, 0.4, 1), np.quantile(n, [0, 1], 0), np.quantile(v[0], 0.5), np.quantile(a, [])
np.percentile(a, k * 30, 1), np.quantile(a, k[2] / 3), np.quantile(e, 0.5, 1), np.quantile(f.astype("f2"), 0.4)
b = np.zeros((2, 1, 4)); np.percentile(a, [5, 95], 0, b, keepdims=True) is b, b
np.quantile(n[2], [0.6, 0.9], method="averaged_inverted_cdf"), np.nanquantile(m[:0], 0.5)
np.quantile(a, 1.5)
np.quantile(a, np.nan)
np.percentile(a, k - 1)
np.quantile(z, 0.5)
np.quantile(m, 0.5)
np.quantile(e, 0.5)
np.quantile(a, 0.5, method="best")
np.quantile(a, [[[0.5]]])
np.nanquantile(n, 0.3), np.nanpercentile(n, [10, 50], 1), np.nanquantile(n, [0.5], 0, keepdims=True)
np.nanquantile(f, 0.3, 1), np.nanpercentile(i, 30), np.nanquantile(e, [0.1, 0.2], 0), np.nanquantile(n, 0)
np.quantile(v, [0, 0.2, 0.5, 1], method="inverted_cdf", weights=k)
np.percentile(a, [0, 40, 100], 1, method="inverted_cdf", weights=[0, 1, 3, 0])
np.quantile(n, 0.5, 1, method="inverted_cdf", weights=abs(a)), np.quantile(i, 1, method="inverted_cdf", weights=m)
np.quantile(t, [0.3, 0.6], (2, 1), method="inverted_cdf", weights=abs(a.T), keepdims=True)
np.nanquantile(n, [0, 0.5, 1], 1, method="inverted_cdf", weights=abs(a))
np.quantile(v, 0.5, weights=k)
np.quantile(v, 0.5, method="inverted_cdf", weights=k - 1)
np.quantile(v, 0.5, method="inverted_cdf", weights=k * 0)
np.quantile(a, 0.5, method="inverted_cdf", weights=k)
np.quantile(a, 0.5, 0, method="inverted_cdf", weights=k)
""")
def test_quantiles(source):
    check(source)


@pytest.mark.parametrize("method", METHODS.split())
def test_methods(method):
    check(
        f"o = dict(method={method!r}); q = np.arange(41) / 40; "
        "b = np.sin(np.arange(110.0)).reshape(10, 11); c = np.where(b[:, :1] > b, np.nan, b); "
        "np.quantile(b, q, 0, **o), np.quantile(k, q, **o), np.quantile(f, 0.3, **o), "
        "np.quantile(i, 1, **o), np.nanquantile(c, q, 1, **o), np.percentile(n, 50, 1, **o)"
    )


def test_a_program_takes_q_as_an_argument():
    def run(np, x, q):
        weighted = np.quantile(x, q, method="inverted_cdf", weights=x * x)
        return np.quantile(x, q) + np.nanpercentile(x, q) + np.median(x) + weighted

    x = numpy.random.default_rng(0).normal(size=20)
    program = ndwire.program(lambda x, q: run(np, x, q))
    for q in numpy.array([[0.1, 0.5], [1, 0.33]]):
        got = program(np.array(x), np.array(q))
        numpy.testing.assert_allclose(numpy.asarray(got), run(numpy, x, q))


@pytest.mark.parametrize("length", [6, 600])
def test_the_gradient_goes_to_the_nearest_elements(length):
    x = numpy.random.default_rng(0).permutation(length).astype(float)
    place = 0.25 * (length - 1)
    want = 0.5 * (abs(x - (length - 1) / 2) < 1) + numpy.maximum(1 - abs(x - place), 0)
    gradient = ndwire.grad(lambda x: np.median(x) + np.quantile(x, 0.25))(np.array(x))
    numpy.testing.assert_allclose(numpy.asarray(gradient), want)


def test_the_gradient_by_q_is_the_slope_between_two_elements():
    gradient = ndwire.grad(lambda q: np.quantile(np.array([7.0, 0, 1]), q))(np.array(0.75))
    assert float(gradient) == pytest.approx((7 - 1) / 0.5)
