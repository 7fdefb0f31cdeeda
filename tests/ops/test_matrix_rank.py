import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndwire
from support.numerics import BFLOAT16, HALVES, assert_same, double, sample, with_singular_values

FLOATS = ["float32", "float64", "complex64", "complex128"]
SEEDS = st.integers(0, 2**32).map(np.random.default_rng)


def reference(x, atol=0.0, rtol=None):
    """The contract, by NumPy's SVD in double precision."""
    if rtol is None:
        rtol = 0.0 if np.any(atol) else np.finfo(x.dtype).eps.item() * max(x.shape[-2:])
    s = np.linalg.svd(double(x), compute_uv=False)
    return (s > np.maximum(np.asarray(atol)[..., None], rtol * s[..., :1])).sum(-1)


@given(SEEDS, st.integers(1, 70), st.integers(1, 70), st.sampled_from(FLOATS), st.data())
def test_known_ranks(on, rng, m, n, dtype, data):
    ranks = data.draw(st.lists(st.integers(0, min(m, n)), min_size=1, max_size=4))
    left, right = rng.integers(-9, 10, (m, min(m, n))), rng.integers(-9, 10, (min(m, n), n))
    x = np.stack([left[:, :r] @ right[:r] for r in ranks]).astype(dtype)
    x = x * (1 + 2j) if x.dtype.kind == "c" else x
    assert_same(on.call("matrix_rank", x), reference(x))


@given(SEEDS, st.sampled_from(FLOATS), st.sampled_from([1e-2, 1e-5, 1e-8, 1e-11]), st.booleans())
def test_values_close_to_the_threshold(on, rng, dtype, threshold, relative):
    values = np.r_[1, threshold * np.array([10, 1.001, 0.999, 0.1])]
    x = np.stack([with_singular_values(rng, values, 9, 6, dtype) for _ in range(8)])
    attrs = {"rtol" if relative else "atol": threshold}
    assert_same(on.call("matrix_rank", x, **attrs), reference(x, **attrs))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("rtol", [0.5, 1e-3, 1e-6, 1e-7, 1e-8, 1e-12])
@pytest.mark.parametrize("bulk", [1, 0], ids=["flat", "peaked"])
def test_a_large_matrix_that_is_full_rank_or_just_not(on, dtype, rtol, bulk):
    """With one dominant value, the bound that a proof of full rank rests on is at its tightest."""
    rng = np.random.default_rng(0)
    for factor in (0, 0.5, 0.999, 1.001, 1.02, 1.9):
        values = np.r_[1, np.full(62, bulk or 1.9 * rtol), factor * rtol]
        x = with_singular_values(rng, values, 80, 64, dtype)
        assert on.call("matrix_rank", x, rtol=rtol) == reference(x, rtol=rtol)


def test_20000_float32_matrices_at_the_default_threshold(on):
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(sample(rng, (20_000, 8, 8)))
    values = np.ones((20_000, 1, 8))
    values[..., -1] = 8 * 2.0**-23 * rng.uniform(0.9, 1.1, (20_000, 1))
    x = ((left * values) @ right).astype(np.float32)
    want = reference(x)
    assert 5000 < (want == 7).sum() < 15_000
    assert_same(on.call("matrix_rank", x), want)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(6000, 100), (100, 6000), (300, 300)])
@pytest.mark.parametrize("rank", [37, 100])
def test_large_matrices(on, dtype, shape, rank):
    x = with_singular_values(np.random.default_rng(0), np.linspace(1, 2, rank), *shape, dtype)
    assert on.call("matrix_rank", x) == rank


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [5, 90])
def test_hermitian_reads_only_the_lower_triangle(on, dtype, size):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(double(sample(rng, (size, 3), dtype)))[0]
    x = ((basis * [2, -1, 0.5]) @ basis.conj().T).astype(dtype) * 2.0**-100
    x[np.triu_indices(size, 1)] = np.finfo(dtype).max
    if x.dtype.kind == "c":
        x.imag[np.diag_indices(size)] = np.finfo(dtype).max
    assert on.call("matrix_rank", x, hermitian=True, rtol=1e-4) == 3


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("hermitian", [False, True])
def test_nothing_overflows_or_underflows(on, dtype, hermitian):
    info = np.finfo(dtype)
    scales = np.array([info.max, 1, info.tiny, info.smallest_subnormal], dtype)[:, None, None]
    patterns = {1: [[1, 1], [1, 1]], 2: [[1, 1], [1, -1]]}
    for rank, pattern in patterns.items():
        x = scales * np.array(pattern, dtype)
        assert on.call("matrix_rank", x, hermitian=hermitian).tolist() == [rank] * 4


@pytest.mark.parametrize("scale", [2.0**1000, 2.0**-1000])
def test_absolute_thresholds_scale_with_the_matrix(on, scale):
    x = np.diag([4.0, 2.0, 1.0]) * scale
    assert on.call("matrix_rank", x, atol=1.5 * scale) == 2
    tol = [0, 0.5 * scale, 3 * scale, np.inf]
    assert on.call("matrix_rank", x, tol).tolist() == [3, 3, 1, 0]


def test_a_tiny_value_beside_a_large_one_survives_scaling(on):
    assert on.call("matrix_rank", np.diag([1e100, 1e-300]), 0) == 2


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_precision_takes_the_eps_of_float32(on, dtype):
    rng = np.random.default_rng(0)
    x = (sample(rng, (96, 8)) @ sample(rng, (8, 96))).astype(dtype)
    noisy = reference(x.astype("float32"))
    assert noisy > 60
    assert on.call("matrix_rank", x) == noisy
    assert on.call("matrix_rank", x, rtol=2**-8 if dtype == BFLOAT16 else 2**-11) == 8


def test_integers_take_the_eps_of_float64(on):
    assert on.call("matrix_rank", np.diag([2**40, 1])) == 2
    assert on.call("matrix_rank", np.diag([2**62, 1])) == 1


@pytest.mark.parametrize("tol_shape", [(), (3,), (2, 1), (4, 1, 1), (4, 2, 3), (0, 1, 1)])
def test_tol_broadcasts_where_some_matrices_need_the_svd(on, tol_shape):
    rng = np.random.default_rng(0)
    x = np.stack([np.diag([1, 10.0**-power, 0]) for power in range(2, 14, 2)]).reshape(2, 3, 3, 3)
    tol = np.asarray(10.0 ** -rng.choice([1, 3, 9, 11, 13], tol_shape))
    assert_same(on.call("matrix_rank", x, tol), reference(x, tol, 0))


def test_edge_tolerances(on):
    x = np.stack([np.eye(2), np.zeros((2, 2))])
    for attrs in ({"rtol": np.inf}, {"atol": np.inf}, {"rtol": 1}, {"tol": 1}):
        assert on.call("matrix_rank", x, **attrs).tolist() == [0, 0]
    assert on.call("matrix_rank", x, rtol=0).tolist() == [2, 0]


@pytest.mark.parametrize("dtype", [*FLOATS, *HALVES], ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_x_must_be_finite_even_where_hermitian_ignores_it(on, dtype, value):
    x = np.ones((3, 4, 4), dtype)
    x[2, 0, 3] = value
    for hermitian in (False, True):
        with pytest.raises(ndwire.InvalidArgument, match=f"x must be finite.*{value}"):
            on.call("matrix_rank", x, hermitian=hermitian)


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (np.ones(3), {}, r"at least 2 axes, but its shape is \[3\]"),
        (np.eye(2), {"rtol": np.nan}, "rtol must be 0 or more, not nan"),
        (np.eye(2), {"tol": [1, -2]}, "tol must be 0 or more, but it holds -2"),
        (np.ones((0, 2)), {"tol": -1}, "tol must be 0 or more"),
        (np.eye(2), {"tol": 1j}, "tol must be real"),
        (np.eye(2), {"tol": 1, "atol": 0}, "tol excludes atol"),
    ],
)
def test_errors(on, x, arguments, message):
    with pytest.raises(ndwire.InvalidArgument, match=f"^matrix_rank: .*{message}"):
        on.call("matrix_rank", x, **arguments)
