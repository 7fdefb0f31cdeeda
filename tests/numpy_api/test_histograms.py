"""`bincount` and histograms."""

import numpy
import pytest

import ndwire
import ndwire.numpy as np
from support.numpy_cases import cases, check


@cases("""
np.bincount(k), np.bincount(k, v), np.bincount(k, k, 9), np.bincount(m[0]), np.bincount(k, minlength=2)
np.bincount([]), np.bincount(k[:0], minlength=3), np.bincount(k.astype("u8")), np.bincount([1, 4], [1, 2])
np.bincount(k - 1)
np.bincount(v)
np.bincount(i)
np.bincount(k, v[1:])
np.bincount(k, v * 1j)
np.bincount(k, minlength=-1)
np.histogram(a), np.histogram(f, 3), np.histogram(i, 5), np.histogram(m, 2), np.histogram(e), np.histogram(v[0])
np.histogram(n, 4, (0, 4)), np.histogram(f, 3, (-1, 1), True), np.histogram(v, k[0], (v[0], v[0] + 1))
np.histogram(n, [-2, 0, 3, 3]), np.histogram(i, np.sort(k)), np.histogram(n, [-np.inf, 0, np.inf])
np.histogram(a, [-1, 0, 2], density=True), np.histogram(a, [1]), np.histogram(a, range(3))
np.histogram(a, 3, weights=f), np.histogram(a, 3, weights=i), np.histogram(a, [0, 1, 2], weights=z)
np.histogram(n, [0, 3, 4], weights=a, density=True), np.histogram(a, 3, weights=m)
b = np.arange(9000) / 10; np.histogram(b, 900, (0, 900)), np.histogram(b.astype("f4"), 70)
np.histogram(n)
np.histogram(a, 0)
np.histogram(a, 2.5)
np.histogram(a, k)
np.histogram(a, a)
np.histogram(a, 3, (1, 0))
np.histogram(a, 3, (0, np.inf))
np.histogram(a, weights=v)
np.histogram(a, "best")
np.histogram(n, "auto")
np.histogram(a, "auto", weights=a)
np.histogram_bin_edges(a), np.histogram_bin_edges(f, 4, (0, 1)), np.histogram_bin_edges(a, [1, 2])
np.histogram2d(v, k), np.histogram2d(v, k, (2, 3), density=True), np.histogram2d(f[0], f[1], 2)
np.histogram2d(v, k, [-1, 0, 3], weights=v), np.histogram2d(v, k, [2, [0, 2, 3]], [(-1, 1), None])
np.histogram2d(v[:0], k[:0], 2), np.histogram2d(n[0], n[2], 2, [[0, 4], [0, 3]])
np.histogram2d(v, k[1:])
np.histogramdd(a.T, (2, 3, 1)), np.histogramdd(v, 3), np.histogramdd([v, k, v], 2, density=True)
np.histogramdd(i, k[[0, 2, 3, 4]], weights=k[:3]), np.histogramdd(e, 1), np.histogramdd(f, 2, [(0, 1)] * 4)
np.histogramdd(a, (2, 3))
np.histogramdd(a, 2, [(0, 1)])
np.histogramdd(a, 0)
np.histogramdd(n)
np.histogramdd(t)
""")
def test_counts(source):
    check(source)


@pytest.mark.parametrize(
    "rule", ["auto", "doane", "fd", "rice", "scott", "sqrt", "stone", "sturges"]
)
def test_estimators(rule):
    check(
        "b = np.array(numpy.random.default_rng(0).gamma(2, size=1000)); "
        "small = (b * 20 - 100).astype('i1'); "
        f"[np.histogram(x, {rule!r}) for x in (b, b.astype('f4'), small, k, k * 0, v[:2], e)], "
        f"[np.histogram_bin_edges(b, {rule!r}, ends) for ends in [(1, 3), (2, 2), (-2, -1)]]"
    )


def test_a_program_finds_edges_on_the_server():
    def run(np, x, k):
        counts = np.bincount(k, x, minlength=5), np.histogram(x, 3, (x[0], x[0] + 1))[0]
        return *counts, *np.histogram(x, 4), *np.histogram2d(x, k, 3), *np.histogram(x, 2, (0, 1))

    random = numpy.random.default_rng(0)
    program = ndwire.program(lambda x, k: run(np, x, k))
    for x in random.normal(size=30), numpy.ones(30):
        k = random.integers(5, size=30)
        for pair in zip(program(np.array(x), np.array(k)), run(numpy, x, k), strict=True):
            numpy.testing.assert_allclose(numpy.asarray(pair[0]), pair[1])
