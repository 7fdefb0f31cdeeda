import numpy
import pytest

import ndwire
import ndwire.array_api as xp
import ndwire.numpy as np
import ndwire.numpy.linalg
from support.numpy_cases import ARRAYS, assert_same_outcome, cases, check


def check_linalg(source):
    check(f"la = np.linalg; {source}")


@cases("""
la.solve(s, a[0]), la.solve(s, z.T), la.solve(t[..., 1:], a), la.solve(t[..., 1:], v[:3])
la.solve(f[:, 1:], f), la.solve(f[:, 1:], i.astype("int8")), la.solve([[2]], [1]), la.solve(s, e.T)
la.solve(s * 0, s)
la.solve(a, a)
la.solve(s, v)
la.solve(s.astype("float16"), s)
la.inv(s), la.inv(t[..., 1:]), la.inv(f[:, 1:]), la.inv(i[:, 1:]), la.inv(e @ e.T), la.inv(n[:, 1:])
la.inv(np.ones((200, 200)))
la.inv(v)
la.det(s), la.det(t[..., 1:]), la.det(m[:, 1:]), la.det(e @ e.T), la.det(s * np.nan)
la.slogdet(s), la.slogdet(z[:, 1:]), la.slogdet(t[..., 1:]), la.slogdet(f[:, 1:] * 0)
la.tensorsolve(s.reshape(4, 2, 2), a[0]), la.tensorsolve(s.reshape(2, 4, 2), a[0], (0, 2))
la.tensorsolve(t, a)
la.tensorinv(s.reshape(2, 2, 4)), la.tensorinv(s.reshape(4, 2, 2), 1)
la.tensorinv(s, 0)
[la.matrix_power(x, p) for x in (i[:, 1:], t[..., 1:]) for p in (0, 1, 2, 5, -2)]
la.matrix_power(m[:, 1:], 3), la.matrix_power(m[:, 1:], 0)
la.matrix_power(s, 1.5)
la.matrix_power(s * 0, -1)
""")
def test_solvers(source):
    check_linalg(source)


@cases("""
la.cholesky(a @ a.T), la.cholesky(z @ z.conj().T, upper=True), la.cholesky(t @ t.mT)
la.cholesky(-a @ a.T)
[la.qr(x, mode) for x in (a, z.T, t, f, i, e) for mode in ("reduced", "complete", "r", "raw")]
la.qr(a, "economic"), la.qr(a, "full")
la.qr(a, "thin")
la.eig(s), la.eig(a @ a.T), la.eig(z[:, 1:]), la.eig(t[..., 1:]), la.eig(f @ f.T), la.eig(e @ e.T)
la.eigvals(s), la.eigvals(i @ i.T), la.eigvals([[0, 1], [-1, 0]]), la.eigvals(z[:, 1:])
la.eig(n[:, 1:])
la.eigvals(a)
la.eigh(s), la.eigh(s, "U"), la.eigh(z[:, 1:], "u"), la.eigh(t[..., 1:]), la.eigh(f[:, 1:])
la.eigvalsh(s), la.eigvalsh(z[:, 1:], "U"), la.eigvalsh(i[:2, :2]), la.eigvalsh(e @ e.T)
la.eigh(s * np.nan)
la.eigh(s[:2, :2] * np.nan)
la.eigh(s, "X")
[la.svd(x, full) for x in (a, z.T, t, f, i, e) for full in (True, False)]
la.svd(a, compute_uv=False), la.svdvals(t), la.svdvals(e), la.svdvals(n[::2, 2:] * np.inf)
la.svd(s, hermitian=True), la.svd(z[:, 1:], hermitian=True), la.svd(t[..., 1:], True, False, True)
la.svd(n)
la.svdvals(n)
la.pinv(a), la.pinv(z.T), la.pinv(t, [0.5, 0.1]), la.pinv(f, rtol=None), la.pinv(i, rtol=0.5)
la.pinv(s, hermitian=True), la.pinv(e), la.pinv(a * 0)
la.pinv(a, 0.1, rtol=0.1)
la.pinv(n)
la.matrix_rank(a.T @ a), la.matrix_rank(t), la.matrix_rank(m), la.matrix_rank(v), la.matrix_rank(0)
la.matrix_rank(t, [1, 2]), la.matrix_rank(a, rtol=0.5), la.matrix_rank(a.T @ a, hermitian=True)
la.matrix_rank(n)
la.lstsq(a.T, s), la.lstsq(a, v[:3]), la.lstsq(z.T, v[:4]), la.lstsq(f.T, f[0] ** 2), la.lstsq(s, s)
la.lstsq(a.T, s, 0.6), la.lstsq(i.T, k[:4], -1), la.lstsq(a.T[:, [0, 0]], s), la.lstsq(a.T * 0, s)
la.lstsq(t.reshape(12, 2), z.ravel()), la.lstsq(t.reshape(12, 2)[:, [0, 0]], a.reshape(12, 1))
la.lstsq(t.reshape(12, 2), np.stack([a.ravel(), a.ravel() * np.nan], 1))[0]
la.lstsq(e, e), la.lstsq(e.T, s), la.lstsq(s, e.T)
la.lstsq(a, v)
la.lstsq(t, a)
""")
def test_decompositions(source):
    check_linalg(source)


@cases("""
la.norm(t), la.norm(z), la.norm(m), la.norm(f, keepdims=True), la.norm(3), la.norm(e), la.norm(n)
[la.norm(x, p) for x in (v, k, z[0], n[2]) for p in (0, 1, 2, 3, 0.5, -1, np.inf, -np.inf)]
[la.norm(x, p) for x in (i, z, f) for p in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)]
[la.norm(t, p, (2, 0), keep) for p in (None, "nuc", 1, -2, np.inf) for keep in (False, True)]
la.norm(t, axis=1), la.norm(t, 1, -1, True), la.norm(f.astype("float16")), la.norm(n, axis=0)
la.norm(e, 1), la.norm(e, 2), la.norm(e, np.inf), la.norm(e, np.inf, 0), la.norm(i.astype("int8"))
la.norm(e, -np.inf, 0)
la.norm(t, 2)
la.norm(v, "fro")
la.norm(a, 3)
la.norm(a, axis=(0, 0))
la.norm(a, axis=2)
la.norm(n, 2)
la.vector_norm(t), la.vector_norm(t, axis=(0, 2), ord=1, keepdims=True), la.vector_norm(i, axis=0)
la.matrix_norm(t), la.matrix_norm(t, ord=2, keepdims=True)
[la.cond(x, p) for x in (s, f[:, 1:], t[..., 1:]) for p in (None, -2, 1, "fro", -np.inf)]
la.cond(z), la.cond(s * 0), la.cond(np.stack([s, s * 0, s * np.nan]), 1), la.cond(z[:, 1:], 1)
la.cond(a, 1)
la.cond(e)
""")
def test_norms(source):
    check_linalg(source)


@pytest.mark.parametrize("name", ["cholesky", "inv"])
def test_a_failure_is_raised_by_the_call_and_harms_nothing_else(name):
    singular = np.ones((3, 3))
    other = singular + 1
    with pytest.raises(np.linalg.LinAlgError):
        getattr(np.linalg, name)(singular)
    assert other.sum() == 18


def test_an_earlier_failure_is_not_taken_for_a_singular_matrix():
    spoiled = np.asarray(xp.linalg.cholesky(-xp.eye(2)))
    with pytest.raises(ndwire.InvalidArgument, match="positive definite"):
        np.linalg.inv(spoiled)


def test_numpys_own_functions_reach_the_server():
    s = ARRAYS["s"]
    with ndwire.strict():
        solution = numpy.linalg.solve(np.array(s), s[0])
    assert type(solution) is np.ndarray
    assert_same_outcome(solution, numpy.linalg.solve(s, s[0]))


def test_a_program_does_not_wait():
    def f(la, x):
        tall = x[:, :2]
        return la.solve(x, x[0]), la.cholesky(x @ x.T), la.lstsq(tall, x[0]), la.cond(x, 1)

    program = ndwire.program(lambda x: f(np.linalg, x))
    assert_same_outcome(program(np.array(ARRAYS["s"])), f(numpy.linalg, ARRAYS["s"]))
    with pytest.raises(ndwire.InvalidArgument, match="singular"):
        program(np.zeros((4, 4)))[0].numpy()


@cases("""
la.solve(x[:3], x[3]).sum()
la.lstsq(x[:, :2], x[:, 2])[0].sum()
la.qr(x, "r").sum()
la.eigh(x.T @ x).eigenvalues[0] + la.norm(x, 2) + la.pinv(x).sum()
""")
def test_gradients_match_differences(source):
    def f(x, la=np.linalg):
        return eval(source, {"la": la, "x": x})

    x, direction = numpy.random.default_rng(0).normal(size=(2, 8, 3))
    ahead, behind = (f(x + step * direction, numpy.linalg) for step in (1e-6, -1e-6))
    slope = numpy.vdot(ndwire.grad(f)(np.array(x)).numpy(), direction)
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("unit", [1, 1j])
def test_right_sides_that_are_shared_among_cores(unit):
    a, b = (numpy.random.default_rng(n).normal(size=(170, n)) * unit + 1 for n in (170, 205))
    numpy.testing.assert_allclose(np.linalg.solve(a, b), numpy.linalg.solve(a, b), atol=1e-9)
    numpy.testing.assert_allclose(np.linalg.inv(a), numpy.linalg.inv(a), atol=1e-9)
    a[7] = 0
    with pytest.raises(numpy.linalg.LinAlgError):
        np.linalg.solve(a, b)
