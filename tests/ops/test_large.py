"""Sizes at which kernels work in blocks, on several cores, or call LAPACK themselves."""

import numpy as np
import pytest
import scipy.fft

import ndwire
from support.numerics import assert_same, sample


def draw(shape, dtype="float64"):
    return sample(np.random.default_rng(1), shape, dtype)


def adjoint(x):
    return x.conj().mT


@pytest.mark.parametrize("dtype", ["float16", "float32", "int16"])
def test_elementwise_in_blocks(on, dtype):
    x, row = draw((3, 700, 601), dtype), draw((601,), "int8")
    assert_same(on.call("multiply", x, row), x * row)
    assert_same(on.call("where", x > 0, row, x), np.where(x > 0, row, x))
    assert_same(on.call("less", x, 0.5), x < 0.5)
    assert_same(on.call("concat", x, x[:, :9], axis=1), np.concat([x, x[:, :9]], 1))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_reductions_and_rows_in_blocks(on, axis):
    x = draw((5, 1100, 301), "float32")
    assert_same(on.call("max", x.astype("f2"), axis=axis), x.astype("f2").max(axis))
    assert_same(on.call("mean", x, axis=axis), x.mean(axis, float).astype("f4"), ulps=1)
    assert_same(on.call("any", x > 3.5, axis=axis), (x > 3.5).any(axis))
    assert_same(on.call("argmin", x, axis=axis), x.argmin(axis))
    assert_same(on.call("sort", x, axis=axis), np.sort(x, axis))
    assert_same(on.call("cumulative_sum", x, axis=axis), x.cumsum(axis, float).astype("f4"))
    assert_same(on.call("rfft", x, axis=axis), scipy.fft.rfft(x, axis=axis), ulps=8)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_large_matrix_and_a_vector(on, dtype):
    matrix, row, column = draw((1100, 1300), dtype), draw((1, 1100), dtype), draw((1300,), dtype)
    assert_same(on.call("matmul", row, matrix), row @ matrix, ulps=64)
    assert_same(on.call("matmul", matrix, column), matrix @ column, ulps=64)
    assert_same(on.call("matmul", column, matrix, transpose_y=True), matrix @ column, ulps=64)


def test_a_mean_does_not_overflow(on):
    assert on.call("mean", np.full(10**5, 3e38, "f4")) == np.float32(3e38)


def test_a_sort_keeps_signed_zeros_in_order(on):
    x = np.where(draw((500,)) < 0, -0.0, 0.0)
    assert on.call("sort", x).tobytes() == x.tobytes()


def test_index_add_in_blocks(on):
    indices, values = np.arange(3000) % 7, draw((2, 3000, 40), "complex128")
    want = np.stack([values[:, start::7].sum(1) for start in range(7)], 1)
    assert_same(on.call("index_add", want * 0, indices, values, axis=1), want, ulps=64)


def test_generated_elements_do_not_depend_on_the_blocks(on):
    assert_same(on.call("arange", start=-5, stop=10**6), np.arange(-5, 10**6))
    many = on.call("random_uniform", 3, shape=10**6)
    assert_same(many[:700_001], on.call("random_uniform", 3, shape=700_001))
    assert len(np.unique(many)) == len(many)


def test_division_at_its_edges(on):
    x, y = np.array([1, 5, 4, 1e17, -5, 1]), np.array([0.1, np.inf, -2, 3, 3, 0])
    least = np.array([-(2**63), 7, -7, 5])
    with np.errstate(all="ignore"):
        for a, b in ((x, y), (least, np.array([-1, -1, 2, 0]))):
            assert_same(on.call("remainder", a, b), a % b)
            assert_same(on.call("floor_divide", a, b), a // b)
    assert on.call("expm1", np.array(1e-20 + 0j)) == 1e-20


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("shape", [(2, 90, 90), (700, 700), (3000, 5, 5)], ids=str)
def test_square_solvers(on, shape, dtype):
    x = (
        draw(shape, dtype)
        + 3 * np.sqrt(shape[-1], dtype="f4") * np.eye(shape[-1], dtype=dtype)[::-1]
    )
    gram = x @ adjoint(x)
    assert_same(on.call("inv", x), np.linalg.inv(x), ulps=1e3)
    assert_same(on.call("solve", x, gram[..., :3]), np.linalg.solve(x, gram[..., :3]), ulps=1e3)
    for got, want in zip(on.call("slogdet", x), np.linalg.slogdet(x), strict=True):
        assert_same(got, want, ulps=1e4)
    assert_same(on.call("cholesky", np.tril(gram)), np.linalg.cholesky(gram), ulps=1e3)
    values, vectors = on.call("eigh", np.tril(gram))
    assert_same(values, np.linalg.eigvalsh(gram), ulps=1e3)
    assert_same(vectors * values[..., None, :] @ adjoint(vectors), gram, ulps=1e3)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("shape", [(2, 150, 60), (60, 150), (2, 0, 3), (3, 0)], ids=str)
@pytest.mark.parametrize("full", [False, True])
def test_rectangular_decompositions(on, shape, dtype, full):
    x, rank, mode = draw(shape, dtype), min(shape[-2:]), "complete" if full else "reduced"
    u, s, vh = on.call("svd", x, full_matrices=full)
    assert [each.shape for each in (u, s, vh)] == [each.shape for each in np.linalg.svd(x, full)]
    assert_same(u[..., :rank] * s[..., None, :] @ vh[..., :rank, :], x, ulps=200)
    q, r = on.call("qr", x, mode=mode)
    assert_same(r, np.linalg.qr(x, mode).R, ulps=200)
    assert_same(q @ r, x, ulps=200)
    for basis in (u, adjoint(vh), q):
        gram = adjoint(basis) @ basis
        assert_same(gram, np.broadcast_to(np.eye(gram.shape[-1], dtype=dtype), gram.shape), 200)
    assert_same(on.call("pinv", x), np.linalg.pinv(x), ulps=200)


def test_a_large_singular_matrix(on):
    x = np.ones((100, 100))
    assert tuple(on.call("slogdet", x)) == (0, -np.inf)
    for op in ("inv", "cholesky"):
        with pytest.raises(ndwire.InvalidArgument, match=r"singular|not positive definite"):
            on.call(op, x)


def test_a_call_whose_shape_depends_on_a_large_input(on):
    x = np.arange(10**5) % 11
    assert on.call("unique_counts", x).counts.tolist() == np.bincount(x).tolist()
