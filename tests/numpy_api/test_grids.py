"""Evenly spaced numbers, and grids of coordinates."""

import numpy
import pytest

import ndwire.numpy
from support.numpy_cases import cases, check


@cases("""
np.linspace(0, 1), np.linspace(0, 1, 5, False, True), np.linspace(-3, 9, 2000, dtype=int)
np.linspace(v[0], v[1], 4, retstep=True), np.linspace(f[0], 2, 3, axis=1), np.linspace(k, z[0, 0], 3)
np.linspace(v[0], 1, 1, retstep=True), np.linspace(v, 1, 0), np.linspace(k[0], 9, 4, dtype="i1")
np.linspace(v[0], 1, -1)
np.linspace(0, 1, 2.5)
np.logspace(0, 2, 3), np.logspace(v[0], 2, 4, base=2), np.logspace(0, 1, 3, base=k + 1, axis=-1)
np.geomspace(1, 8, 4), np.geomspace(k + 1, 99, 3, axis=1), np.geomspace(z[0], 1j, 4), np.geomspace(-1, -9, 2000, False)
np.geomspace(k, 1)
np.meshgrid(v, k[:3]), np.meshgrid(v, [1, 2], a, indexing="ij"), np.meshgrid(v, k, sparse=True), np.meshgrid(v)
x, y = np.meshgrid(v, k); x[0] = 0; p, q = np.meshgrid(v, k, copy=False); v[0] = 1; x, p, np.meshgrid()
np.meshgrid(v, indexing="x")
np.indices((2, 3)), np.indices((2, 1, 2), float, True), np.indices(()), np.indices((0, 2))
np.fromfunction(lambda p, q, c: p * c + q, (2, 3), c=2), np.fromfunction(lambda p: p, (3,), dtype=int)
np.ix_([0, 1], k, []), a[np.ix_([True, False, True], m[0])]
np.ix_(i)
np.mgrid[:3], np.mgrid[0:1:4j], np.mgrid[:2, 1:7:2], np.mgrid[-1:1:3j, 0:1:0.3], np.mgrid[: k[0], 2:3:1j]
np.ogrid[:2, 0:1:3j], np.ogrid[1:4], np.mgrid[(slice(2),)]
np.r_[v, 0, 1:4, [7]], np.r_[f[0], 1.5], np.r_[0:1:3j, v[0]], np.r_["1", a, i], np.r_[k], np.r_[True, m[0]]
np.r_["0,2", v, k], np.r_["0,2,0", v, 1:3], np.r_["1,3,1", v, k], np.r_["-1,3,-2", v, k]
np.c_[v, k], np.c_[a, 0:3], np.c_[a[:1], 0, 0], np.c_[v]
np.r_[v, "0"]
np.r_[v, a]
""")
def test_grids(source):
    check(source)


@pytest.mark.parametrize("ends", [(0, 1), (-0.1, 7e9), (numpy.float32(0.1), 3)])
def test_a_long_linspace_has_the_same_bits(ends):
    got = ndwire.numpy.linspace(*ends, 3001).numpy()
    numpy.testing.assert_array_equal(got, numpy.linspace(*ends, 3001), strict=True)
