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
