import numpy
import pytest

import ndwire.numpy as np
from support.numpy_cases import cases, check


@cases("""
np.dot(v, v), np.dot(a, s), a.dot(s[0]), np.dot(a[:, 0], a), np.dot(t, s), np.dot(a.T, t)
np.dot(t, t.mT), np.dot(a[:, 0], t), np.dot(f, 2.0), np.dot(2, 3), np.dot([1, 2], [3, 4])
np.dot(m, m.T), np.dot(m.T, t > 0), np.dot(i, f.T), np.dot(z, z.T), np.dot(e.T, e), np.dot(e, s)
np.dot(i.astype("int8") * 20, i.T.astype("int8")), np.dot(f.astype("float16"), m.T)
o = np.empty((3, 4)); np.dot(a, s, out=o) is o, o
np.dot(a, s, out=np.empty((3, 4), "float32"))
np.dot(a, s, out=np.empty((4, 3)).T)
o = np.empty(()); np.dot(v, v, o), o
np.dot(a, a)
np.dot(t, t)
np.vdot(z, a), np.vdot(z.T, z), np.vdot(k, v), np.vdot(m, m), np.vdot(2j, 3), np.vdot(e, e)
np.vdot(a, v)
np.inner(v, k), np.inner(t, a), np.inner(z, z[0]), np.inner(a, 2), np.inner(m, m)
np.inner(a, v)
np.outer(v, k), np.outer(a, z), np.outer(2, [1, 2]), np.outer(m, m), np.outer(e, v)
o = np.empty((7, 7)); np.outer(k, k, o) is o, o
np.tensordot(t, a), np.tensordot(a, i), np.tensordot(t, s, 1), np.tensordot(v, f, 0)
np.tensordot(t, z, (1, 0)), np.tensordot(t, a.T, ([2, -2], [0, 1])), np.tensordot(m, m.T, 1)
np.tensordot(t, s)
np.kron(a, i), np.kron(k, t), np.kron(a.T, k), np.kron(f, 2.0), np.kron(m, m), np.kron(e, a)
np.cross(a.T, i.T), np.cross(a, z, axis=0), np.cross(t, a[:, 0], axisa=1, axisc=0)
np.cross(k[:3], [1, 2, 3]), np.cross(f.T, f.T[::-1])
np.cross(a[:, :2], i[:, :2]), np.cross(a[:, :2], i[:, :3]), np.cross(k[:3], k[3:5])
np.cross(k[:2], k[3:5])
np.cross(a, a)
np.cross(a.T, a.T, axisc=2)
np.trace(s), a.trace(1), np.trace(t), np.trace(t, -1, 2, 1), np.trace(m), np.trace(i, dtype="f")
o = np.empty(4); np.trace(t, out=o) is o, o, np.trace(e), np.trace(i.astype("int8"))
np.trace(v)
np.linalg.trace(t, offset=1), np.linalg.diagonal(t), np.linalg.matrix_transpose(t)
np.linalg.cross(a, i, axis=0), np.linalg.outer(v, k), np.linalg.tensordot(t, s, axes=1)
np.linalg.matmul(t, s), np.linalg.vecdot(z, t), np.linalg.vecdot(z, a, axis=0)
np.linalg.cross(a[:, :2], a[:, :2])
np.linalg.outer(a, v)
np.linalg.multi_dot([a, s]), np.linalg.multi_dot([a, s, z.T, i]), np.linalg.multi_dot([s[0], s, s])
np.linalg.multi_dot([a, s, s[0]]), np.linalg.multi_dot([a[:, 0], a, s, s, s[1]])
o = np.empty((3, 3)); np.linalg.multi_dot([a, s, a.T], out=o) is o, o
np.linalg.multi_dot([a])
np.linalg.multi_dot([a, s[0], s])
np.linalg.multi_dot([a, a, a])
""")
def test_products(source):
    check(source)


@cases("""
np.einsum("ij,jk", a, s), np.einsum("ij,ij->", z, i), np.einsum("...j,j", t, s[0])
np.einsum("ii", s), np.einsum("ij->j", i), np.einsum("i,", k, 2.5), np.einsum("", 2)
np.einsum("ij,kj", m, m), np.einsum("ij->i", m), np.einsum("ij,ij", i.astype("int8"), m)
np.einsum(a, [0, 1], s, [1, 30]), np.einsum(t, [..., 27, 2]), np.einsum(s, [0, 0], [0])
np.einsum(t, [0, ..., 1], s, [1, 2], [2, ..., 0]), np.einsum("ij,ij->ij", a, a[:1])
np.einsum("ij,jk,lk", a, s, z, optimize=True), np.einsum("ij,jk", e, s, optimize="optimal")
p = np.einsum_path("ij,jk,lk", a, s, z); p, np.einsum("ij,jk,lk", a, s, z, optimize=p[0])
np.einsum("ij,jk", a, s, optimize="fastest")
np.einsum("ij,kj", i, f, dtype="complex128"), np.einsum("ij->", a, dtype="f", casting="same_kind")
np.einsum("ij,kj", a, a, dtype="float32")
o = np.empty((3, 3)); np.einsum("ij,kj", i, f, out=o) is o, o
o = np.empty((4, 3)); np.einsum("ji", a, out=o) is o, o
np.einsum("ij,kj", a, a, out=np.empty((3, 3), int))
np.einsum("ij,kj", a, a, out=np.empty((3, 4)))
np.einsum("ij,jk", a, s, order="F").flags.f_contiguous
np.einsum("ii->i", s)[:] = 7; s
np.einsum("ijk->kij", t)[1] = 0; np.einsum("...ii->i...", t[..., 1:])[0] += 1; t
[np.einsum(p, s, s.T * 1j) for p in ("ij,jk", "ji,jk", "ij,kj", "ji,kj", "ij,jk->ki", "ij,ij->j")]
[np.einsum(p, s, k[:4]) for p in ("ij,j", "ji,j", "ij,k->ik", "ij,j->", "ii,i", "ij,j->j")]
np.einsum("i,ij", s[0], s), np.einsum("i,i", v, k), np.einsum("ij,jk", a[:, :1], s)
np.einsum("ijk,ijk->j", t, t), np.einsum("ijk,ijk->kj", t, t), np.einsum("ij,ij->j", i, i[:1])
x = i.astype("int8") * 20; np.einsum("ij,ij->j", x, x), np.einsum("ij,kj", x, x)
np.einsum("ii->i", a)
np.einsum("ij,jk", a, a)
np.einsum("ij->k", a)
np.einsum("i", a)
np.einsum(a, [0, 52])
np.einsum("ij")
""")
def test_einsum(source):
    check(source)


def test_einsum_gives_a_view_of_a_local_array():
    local = numpy.zeros((2, 2))
    np.einsum("ii->i", local)[:] = 1
    assert local.tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int32"])
def test_a_large_gram_matrix_is_exactly_symmetric(dtype):
    local = (9 * numpy.random.default_rng(0).normal(size=(301, 403))).astype(dtype)
    a = np.array(local)
    for got, want in (((a @ a.T).numpy(), local @ local.T), ((a.T @ a).numpy(), local.T @ local)):
        numpy.testing.assert_allclose(got, want, atol=0.1)
        assert (got == got.T).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_matrix_and_its_transpose_times_a_vector(order):
    rng = numpy.random.default_rng(0)
    whole, start = rng.integers(-3, 4, (2300, 1900)), rng.integers(-3, 4, 1900)
    a, x = np.array(whole.astype(float, order)), np.array(start, float)
    want = whole @ start, whole.T @ (whole @ start)
    for back in (lambda y: y @ a, lambda y: a.T @ y, lambda y: np.dot(a.T, y)):
        image = a @ x
        for got, exact in zip((back(image), image), want[::-1], strict=True):
            numpy.testing.assert_array_equal(got.numpy(), exact)


def test_a_large_square_matrix_applied_twice_is_not_transposed():
    whole = numpy.random.default_rng(0).integers(-3, 4, (2100, 2100))
    a = np.array(whole, float).wait()
    got = a @ (a @ a[0]), (a @ a[1]) @ a.T
    numpy.testing.assert_array_equal(got[0].numpy(), whole @ (whole @ whole[0]))
    numpy.testing.assert_array_equal(got[1].numpy(), whole @ (whole @ whole[1]))


def test_a_large_reshape_that_must_copy():
    local = numpy.arange(600_000.0).reshape(100, 2, 3000)
    got = np.array(local).transpose(1, 0, 2).reshape(-1)
    numpy.testing.assert_array_equal(got.numpy(), local.transpose(1, 0, 2).reshape(-1))
