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


@cases("""
np.take_along_axis(a, i % 4, 1), np.take_along_axis(a, i[:1] % 3, 0), np.take_along_axis(a, k, None)
np.take_along_axis(a, i * 9, 1)
np.take_along_axis(a, k, 1)
np.take_along_axis(a, a, 1)
np.choose(i % 3, [a, 0, s[0]]), np.choose(k, s[0]), np.choose(k[:4], s), np.choose(m, [f, 1.0])
np.choose(i, [a, 1, 2, f, i, 5], mode="wrap"), (i * 2).choose([1, 2], mode="clip"), np.choose(k[0], v)
np.choose([[0], [1]], a), np.choose(1, [a, f]), np.choose(k * 0, [5]), np.choose(m, (1, 2), np.zeros((3, 4), int))
np.choose(k, [1, 2])
np.choose(-k, s[0])
np.choose(v, [1, 2])
np.select([a > 1, a > 0], [f, 2]), np.select([m], [i], np.nan), np.select([True, m[0]], [a, -a], a)
np.select([i], [a])
np.select([m, m], [a])
np.compress([0, 1], a, 0), np.compress(v > 0, a), a.compress(m[0], axis=1), np.extract(i, a)
np.compress([0, 0, 0, 1], a, 0)
np.compress(m, a)
np.piecewise(a, [a < 0, a >= 1], [-1, lambda x: x * x, np.exp]), np.piecewise(k, [k > 9], [abs, 1.5])
np.piecewise(v, v > 0, [lambda x, c: x * c], 3), np.piecewise(2.5, [False, True], [-1, lambda x: -x])
np.piecewise(v, [v > 0], [1, 2, 3])
""")
def test_choosing(source):
    check(source)


@cases("""
np.put(a, [0, 5, -1], [1, 2]); a.T.put(k, v); np.put(k, 9, 7.5, "clip"); np.put(v, i, 0, "wrap"); a, k, v
np.put(v, [], []); np.put(v, [1], []); v
np.put(v, [7], 1)
np.put([1, 2], 0, 1)
np.put_along_axis(a, i[:, :1] % 4, 9, 1); np.put_along_axis(s, k[:2], v[:2], None); a, s
np.putmask(a, m, v); np.putmask(s.T, s > 0, 0); np.putmask(k, k > 1, [7, 8]); a, s, k
np.putmask(k, k > 1, v)
np.putmask(a, m[0], 1)
np.place(a, m, [1, 2]); np.place(s.T, s > 0, 0); np.place(v, v > 9, []); np.place(f, i, -f[0]); a, s, v, f
np.place(a, m, [])
np.copyto(a, s[0]); np.copyto(f, a.T[::-1].T, where=m); np.copyto(k, 2.5, "unsafe", [True]); a, f, k
np.copyto(v[1:], v[:-1], where=k[1:] > 0); np.copyto(i, 3); v, i
np.copyto(k, v)
np.copyto(k, 1.5)
np.copyto(k.astype("i1"), 300)
np.copyto(a, v)
np.copyto(a, 1, where=i)
np.copyto(np.broadcast_to(v, (2, 7)), 1)
b = numpy.zeros(7); np.copyto(b, v); np.put(b, k, 1); b.tolist()
""")
def test_writing(source):
    check(source)
