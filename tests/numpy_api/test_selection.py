"""Finding, reading and replacing elements by index or by condition."""

from support.numpy_cases import cases, check


@cases("""
np.nonzero(m), np.nonzero(k), (t > 0).nonzero(), np.nonzero(e), np.nonzero([0, 2]), np.where(n)
np.nonzero(v[0])
np.flatnonzero(z.T), np.flatnonzero([True, False]), np.flatnonzero([0, 2.5]), np.flatnonzero(v[0])
np.argwhere(m), np.argwhere(v[0]), np.argwhere(k[1]), np.argwhere(e), a[np.nonzero(m)]
np.unravel_index(k, (2, 2)), np.unravel_index(k[0], (2, 3), "F"), np.unravel_index([5, 1], (2, 3))
np.unravel_index(5, (2, 3)), np.unravel_index(numpy.arange(4), (2, 2)), np.unravel_index(k[1], ())
np.unravel_index(k, (1, 3))
np.unravel_index(-k, (4, 3))
np.unravel_index(v, (4, 3))
np.ravel_multi_index((k, k), (4, 5)), np.ravel_multi_index((k, 1), (4, 5), order="F")
np.ravel_multi_index(i, (2, 3, 4), ("clip", "wrap", "clip")), np.ravel_multi_index((1, 2), (3, 4))
np.ravel_multi_index((k, -k), (4, 5))
np.ravel_multi_index((k,), (4, 5))
""")
def test_positions(source):
    check(source)


@cases("""
np.take(a, k), a.take([[0, -1]], 1), np.take(v, 2), np.take(a, 1, 0), np.take([1, 2], [1, 1])
np.take(v, i * 3, mode="wrap"), np.take(v, i * 3, mode="clip"), np.take(v, []), np.take(v, m)
np.take(a, k, 0)
np.take(a, [12])
np.take(e, [0], 0, mode="wrap")
np.take(a, v)
np.take(a, k, 2)
np.take(a, k, mode="other")
np.take(v, k, out=(o := np.zeros(7))) is o, o, np.take(v[0], [0, 0])
""")
def test_reading(source):
    check(source)
