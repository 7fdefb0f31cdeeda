"""Diagonal, triangular and Vandermonde matrices."""

from support.numpy_cases import cases, check


@cases("""
np.eye(3), np.eye(2, 4, 1, int), np.eye(3, k=-5), np.eye(0), np.identity(2, bool), np.identity(2)
b = np.eye(3, 2, order="F"); b, b.strides
np.eye(-1)
np.diag(v), np.diag(k, -2), np.diag(a, 1), np.diag([1, 2]), np.diagflat(m, 1), np.diag(v[:0])
np.diag(t)
d = np.diag(a); a[1] = 0; d
np.triu(a), np.tril(t, -1), np.triu(v, 1), np.tril(m), np.triu(n, 2), np.tril(e), np.triu(z, -9)
""")
def test_matrices(source):
    check(source)


@cases("""
np.tri(3), np.tri(2, 4, 1, int), np.tri(3, k=-1, dtype=bool), np.tri(0)
np.vander(v), np.vander(k, 3, True), np.vander(f[0], 1), np.vander(z[0], 0), np.vander([1, 2])
np.vander(a)
np.fill_diagonal(a, 5); np.fill_diagonal(s[::-1], [1, 2, 3]); np.fill_diagonal(i, v); a, s, i
b = np.zeros((7, 3)); np.fill_diagonal(b, k, wrap=True); c = np.ones((2, 2, 2)); np.fill_diagonal(c, a[0, 0]); b, c
np.fill_diagonal(t, 1)
np.diag_indices(3), np.diag_indices(2, 3), s[np.diag_indices_from(s)]
np.diag_indices_from(a)
[(np.tril_indices(3, j, 4), np.triu_indices(4, j)) for j in (-5, -1, 0, 2, 5)], np.triu_indices(0)
np.tril_indices_from(a, 1), a[np.triu_indices_from(a)], np.mask_indices(3, np.triu, 1)
np.triu_indices_from(t)
""")
def test_parts_of_matrices(source):
    check(source)
