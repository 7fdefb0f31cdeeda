"""Repeating, shifting, adding and removing elements."""

from support.numpy_cases import cases, check


@cases("""
np.repeat(a, 2), a.repeat(3, 1), np.repeat(v, k), np.repeat(a, [1, 0, 2], 0), np.repeat(3, 4)
np.repeat(v, 0), np.repeat(e, 2, 0), np.repeat(e, k[:0], 0), np.repeat(v, k[0]), np.repeat(a, m[0], 1)
np.repeat(v, -k)
np.repeat(v, [1, 2])
np.repeat(v, v)
np.tile(a, 2), np.tile(v, (2, 1, 2)), np.tile(t, (2, 0)), np.tile(5, 3), np.tile(a, ())
np.tile(a, -1)
b = np.tile(a, 1); b[0] = 0; a
np.resize(a, (5, 5)), np.resize(a.T, 5), np.resize(e, 3), np.resize(v, 0), np.resize(v, ())
np.resize(a, -1)
""")
def test_repeating(source):
    check(source)
