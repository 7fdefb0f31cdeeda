"""The namespace's own logic. What each op computes is in the op table."""

import inspect
import operator

import numpy as np
import pytest
import scipy.special
import scipy.stats

import ndwire
import ndwire.array_api as xp
from ndwire.ops import CATALOGUE
from support.numerics import BFLOAT16, assert_same, sample
from support.servers import fake_gpus

A = np.arange(1.0, 13).reshape(3, 4) ** 1.5 % 7
B = np.array([[3, -1, 2], [0, 5, 2]])
NAMESPACES = (xp, xp.linalg, xp.fft, xp.special)
NO_OP = {
    *("asarray", "from_dlpack", "can_cast", "finfo", "iinfo", "isdtype", "result_type"),
    *("broadcast_shapes", "broadcast_arrays", "meshgrid", "unstack", "__array_namespace_info__"),
}


def assert_all_same(got, want):
    if isinstance(want, tuple | list):
        for each, expected in zip(got, want, strict=True):
            assert_all_same(each, expected)
    else:
        assert isinstance(got, ndwire.RemoteArray)
        assert_same(got.numpy(), want, ulps=32)


def test_each_function_has_an_op_of_its_name():
    names = {n for ns in NAMESPACES for n in ns.__all__ if inspect.isfunction(getattr(ns, n))}
    assert names - set(CATALOGUE) == NO_OP


@pytest.mark.parametrize(
    "f",
    [
        lambda xp, a, b: (xp.arange(3), xp.arange(1, 0, -0.25), xp.arange(b[0, 0], dtype=xp.int8)),
        lambda xp, a, b: (xp.linspace(0, 1, 4, endpoint=False), xp.linspace(0, 9, 3, dtype=int)),
        lambda xp, a, b: (xp.eye(2, 3, k=-1, dtype=xp.bool), xp.tril(a, k=1), xp.triu(b)),
        lambda xp, a, b: (xp.full(2, 7), xp.full((), True), xp.full_like(b, 2.5), xp.ones_like(a)),
        lambda xp, a, b: (xp.zeros((2, 0), dtype=xp.int8), xp.zeros_like(A, dtype=xp.complex64)),
        lambda xp, a, b: xp.asarray([[a[0, 0], 2], [b[0, 0], 4]]),
        lambda xp, a, b: (xp.asarray(2**70, dtype=xp.float32), xp.from_dlpack(B), a * 10**30),
        lambda xp, a, b: (xp.meshgrid(a[0], b[0], b[:, 0]), xp.meshgrid(a[0], b[0], indexing="ij")),
        lambda xp, a, b: (xp.concat([a, b], axis=None), xp.concat([a[:, :3], b, B])),
        lambda xp, a, b: (xp.stack([b, b], axis=-1), xp.unstack(a, axis=-1)),
        lambda xp, a, b: xp.broadcast_arrays(a[:, :1], b[0]),
        lambda xp, a, b: (xp.repeat(b, 2, axis=0), xp.repeat(b, b[1], axis=1), xp.tile(b, (2,))),
        lambda xp, a, b: (xp.reshape(a, (-1, 2)), xp.reshape(a[:0], (2, 0))),
        lambda xp, a, b: (xp.nonzero(b), xp.where(b > 0, b, -1.5), xp.isin(b, 2)),
        lambda xp, a, b: (xp.unique_counts(b).counts, xp.unique_inverse(b).inverse_indices),
        lambda xp, a, b: (xp.clip(b, max=2), xp.clip(b, min=0.5), xp.diff(b, append=9)),
        lambda xp, a, b: (xp.tensordot(b, a, axes=([1], [0])), xp.einsum("ij,jk", b, a)),
        lambda xp, a, b: xp.linalg.matrix_rank(xp.stack([a, a]), rtol=xp.asarray([0, 0.5])),
        lambda xp, a, b: (xp.linalg.svd(a).S, xp.linalg.slogdet(a[:, 1:]).logabsdet),
        lambda xp, a, b: (xp.linalg.matrix_norm(a, ord=-xp.inf), xp.fft.fftfreq(4, d=2)),
        lambda xp, a, b: (a // 2, 9 % a, 2**a, abs(b), ~b, b << 1, b & 6, 1 | b, b ^ b[0], +b),
        lambda xp, a, b: (a < 3, a >= 3, b == B, b != 2, divmod(b, 2)),
        lambda xp, a, b: (a.max(0), a.min(), a.argmax(1), a.argmin(), b.all(1), b.any(), b.prod(1)),
        lambda xp, a, b: (a.std(0, ddof=1), a.var(), b.mean(dtype="f4"), b.cumsum(), a.cumprod(0)),
        lambda xp, a, b: (a.ravel(), a.flatten(), a[:1].squeeze(), a.swapaxes(0, -1), a.imag),
        lambda xp, a, b: (a.round(2), (b * 26).round(-1), a.clip(1, 4), a.argsort(0), a.take([5])),
        lambda xp, a, b: (b.dot(a), a.dot(2), a[0].dot(A.T), a.diagonal(1), a.trace(), b.repeat(2)),
        lambda xp, a, b: (a.argsort(None, "stable"), xp.sort(a, axis=None), xp.diff(a, 2)),
        lambda xp, a, b: (xp.take(a, []), divmod(7, a), xp.einsum("ij->j", a, optimize=True)),
        lambda xp, a, b: xp.searchsorted(xp.astype(b[1, :2], xp.uint8), 300),
        lambda xp, a, b: xp.linalg.vector_norm(xp.where(b > 2, xp.nan, b), ord=0),
        lambda xp, a, b: (np.sum(a, axis=0), np.mean(a), np.max(b), np.transpose(a), np.std(a)),
    ],
)
def test_code_for_numpy_runs_unchanged(remote, f):
    assert_all_same(f(xp, remote.put(A), remote.put(B)), f(np, A, B))


def test_in_place_operators_and_methods(remote):
    x, want = remote.put(B.astype("int16")), B.astype("int16")
    for change in "ifloordiv", "ipow", "ilshift", "ior", "imod", "ixor", "irshift", "iand":
        x, want = (
            getattr(operator, change)(each, 3 if change != "imod" else 9) for each in (x, want)
        )
        assert_same(x.numpy(), want)
    x = remote.put(A)
    x.sort(0)
    assert_same(x.numpy(), np.sort(A, 0))
    x.fill(2)
    assert (2 in x, 3 in x, x == "auto", x != None) == (True, False, False, True)  # noqa: E711


def test_a_diagonal_of_any_distance(remote):
    assert not xp.eye(2, k=2**70).any()
    assert_all_same((xp.tril(A, k=2**63), xp.triu(A, k=2**63)), (A, 0 * A))
    assert_same(remote.call("triu", A, k=-(2**63)), A)


def test_special_functions(remote):
    x = np.array([[-np.inf, -np.inf], [1000, 1001], [0, -np.inf]])
    assert_all_same(xp.special.logsumexp(x, axis=1), scipy.special.logsumexp(x, axis=1))
    assert_all_same(xp.special.softmax(x[1:], axis=1), scipy.special.softmax(x[1:], axis=1))
    assert xp.special.logsumexp(xp.zeros(0)).item() == -np.inf


def test_where_the_standard_differs_from_numpy(remote):
    assert (xp.asarray([np.inf, 1]) // xp.asarray([2, -np.inf])).tolist() == [np.inf, 0]
    assert xp.expm1(xp.asarray(complex(-np.inf, np.inf))).item() == -1
    assert xp.clip(xp.asarray(A, dtype=xp.float32), xp.asarray(1.0)).dtype == xp.float32
    assert xp.clip(xp.asarray([0, 200], dtype=xp.uint8), -5, 300).tolist() == [0, 200]
    assert np.isnan(xp.var(xp.asarray([1.0, 2.0]), correction=2).item())


def test_integers_compare_exactly(remote):
    big = xp.asarray([2**63 + 1], dtype=xp.uint64)
    assert (big == 2**63).tolist() == [False]
    assert big > xp.asarray([2**63 - 1])
    assert xp.asarray([255], dtype=xp.uint8) != -1
    assert xp.isin(
        xp.asarray([2**62 + 1, -1]), np.uint64([2**62, 2**62 + 1, 2**64 - 1])
    ).tolist() == [1, 0]
    assert not xp.isin(300, xp.asarray([44, 45], dtype=xp.uint8))
    big[:] = [2**64 - 1]
    assert big.tolist() == [2**64 - 1]


def test_dtype_functions_need_no_server():
    assert xp.result_type(xp.int8, xp.uint8, 1) == xp.int16
    assert xp.result_type(xp.bfloat16, 2.0) == BFLOAT16
    assert (xp.can_cast(xp.int8, xp.int32), xp.can_cast(xp.float64, xp.float32)) == (True, False)
    assert (xp.finfo(xp.complex64).eps, xp.finfo(xp.bfloat16).eps) == (2**-23, 2**-7)
    assert xp.iinfo(xp.uint8).max == 255
    assert xp.isdtype(xp.bfloat16, ("bool", "real floating"))
    assert [*xp.__array_namespace_info__().dtypes(kind="real floating")] == ["float32", "float64"]
    with pytest.raises(ndwire.InvalidArgument, match="no client"):
        xp.zeros(2)


def test_asarray_copies_only_when_it_must(remote):
    x = remote.put(A)
    assert x.__array_namespace__(api_version="2024.12") is xp
    assert xp.asarray(x) is xp.asarray(x, copy=False) is xp.astype(x, xp.float64, copy=False) is x
    clone = xp.asarray(x, copy=True)
    clone += 1
    assert_same(np.from_dlpack(x), A)
    for source, dtype in ((A, None), (x, xp.int8)):
        with pytest.raises(ValueError, match="copy is False"):
            xp.asarray(source, dtype=dtype, copy=False)


def test_a_device_is_a_client(remote, server):
    with_other = ndwire.connect(server.address)
    x = with_other.put(A)
    assert x.device != xp.__array_namespace_info__().default_device()
    made = [xp.ones(4, device=x.device), xp.asarray(A, device=x.device), xp.zeros_like(x)]
    assert_same(sum(made, x).numpy(), 2 * A + 1)
    assert_same((x.to_device(xp.ones(1).device) + xp.ones(4)).numpy(), A + 1)
    with_other.close()
    with pytest.raises(ndwire.InvalidArgument, match="no device 'cuda'"):
        xp.ones(2, device="cuda")


def test_a_cpu_only_op_leaves_its_neighbours_on_the_gpu(serve, tmp_path):
    server = serve("--devices=auto", env=fake_gpus(tmp_path))
    x = server.client.put(np.eye(1500), device="cuda")
    done = server.worker("cuda:0").completed
    scaled = (x @ x) * xp.sum(xp.real(xp.linalg.eigvals((x @ x)[:3, :3])))
    assert scaled.sum().item() == 4500
    assert server.worker("cuda:0").completed >= done + 2
    before = server.worker("cuda:0").cpu_fallbacks
    assert server.client.call("eigvals", np.eye(2), device="cuda").tolist() == [1, 1]
    assert server.worker("cuda:0").cpu_fallbacks == before + 1
    gradient = ndwire.grad(lambda y: (y.to_device("cuda") * 3).sum())(server.client.put([1.0]))
    assert gradient.tolist() == [3]


def test_random_arrays_have_their_distributions_and_send_nothing(remote):
    before = remote.stats().bytes_sent
    normal = xp.random.normal(200_000, seed=1, loc=3, scale=2, dtype=xp.float32).numpy()
    uniform = xp.random.uniform(200_000, seed=1, low=-1, high=1).numpy()
    dice = xp.random.integers(60_000, seed=1, low=1, high=7, dtype=xp.uint8).numpy()
    assert remote.stats().bytes_sent - before < 5000
    assert scipy.stats.kstest(normal, scipy.stats.norm(3, 2).cdf).pvalue > 0.01
    assert scipy.stats.kstest(uniform, scipy.stats.uniform(-1, 2).cdf).pvalue > 0.01
    assert scipy.stats.chisquare(np.bincount(dice)[1:]).pvalue > 0.01
    following = xp.random.uniform(200_000, seed=2).numpy()
    for other in (normal, np.roll(uniform, 1), following, np.roll(following, 1)):
        assert abs(np.corrcoef(uniform, other)[0, 1]) < 0.01
    assert xp.random.uniform(10**5, seed=0, dtype=xp.bfloat16).max() < 1
    assert sorted(xp.random.permutation(50, seed=3).tolist()) == [*range(50)]


def test_a_program_takes_its_seed_at_run_time(remote):
    noise = ndwire.program(lambda seed: xp.random.normal(3, seed=seed))
    for seed in (4, 5):
        assert_same(noise(np.int64(seed)).numpy(), xp.random.normal(3, seed=seed).numpy())


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: xp.concat([x, x.T]), r"concat: the shapes \[3, 4\] and \[4, 3\] differ"),
        (lambda x: xp.concat([]), "concat: the input x0 is missing"),
        (lambda x: xp.mean(x, axis=2), "mean: axis 2 is out of range"),
        (lambda x: xp.max(x[:0], axis=0), "no elements"),
        (lambda x: x & 1, "must be bool or integer, not float64"),
        (lambda x: xp.linalg.inv(x), "inv: x must hold square matrices"),
        (lambda x: xp.linalg.matrix_norm(x, ord=3), "ord must be one of fro, nuc"),
        (lambda x: xp.fft.fft(x, n=0), "1 or more points"),
        (lambda x: xp.einsum("ij,ij", x, x.T), "the axis i has both the sizes 3 and 4"),
        (lambda x: xp.einsum("ij->k", x), "labels of the operands"),
        (lambda x: xp.einsum("i1", x), "must be letters"),
        (lambda x: xp.full(2, 300, dtype=xp.int8), "300"),
        (lambda x: xp.arange(0, 5, 0), "step not 0"),
        (lambda x: xp.zeros(-1), "negative size"),
        (lambda x: xp.random.normal(3, seed=0.5), "seed must be an integer"),
        (lambda x: xp.repeat(x, xp.asarray([-1])), "0 or more"),
        (lambda x: operator.setitem(x.astype("u1"), 0, [1, 2, 3, 300]), "300"),
        (lambda x: operator.setitem(x.astype("i8"), 0, np.nan), "NaN"),
        (lambda x: x[[[0], [0, 1]]], "an index: cannot be read"),
        (lambda x: xp.linalg.matrix_rank(x, rtol=np.float32(-1)), "rtol must be 0 or more"),
        (lambda x: x.sum(out=A), "no out"),
    ],
)
def test_bad_arguments_raise_at_once(remote, f, message):
    with pytest.raises(ndwire.InvalidArgument, match=message):
        f(remote.put(A))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda: xp.linalg.inv(xp.ones((2, 2))), "inv: x is singular"),
        (lambda: xp.linalg.matrix_power(xp.ones((99, 99)), -1), "matrix_power: inv: x is singular"),
        (lambda: xp.linalg.cholesky(-xp.eye(2)), "cholesky: x is not positive definite"),
        (lambda: xp.linalg.svd(xp.full((2, 2), xp.inf)).S, "svd: x must be finite"),
        (lambda: xp.asarray([2]) ** -1, "pow: an integer has no power -1"),
    ],
)
def test_bad_elements_raise_when_read_and_name_the_line(remote, f, message):
    result = f()
    with pytest.raises(ndwire.InvalidArgument, match=rf"^test_array_api.py:\d+: {message}"):
        result.numpy()
    assert xp.ones(()).item() == 1


@pytest.mark.parametrize("op", ["svd", "qr"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_gradient_through_the_columns_that_complete_a_basis(remote, op, dtype):
    x, w = sample(np.random.default_rng(0), (4, 2), dtype), sample(np.random.default_rng(1), (4, 4))

    def loss(x, full):
        basis = (xp.linalg.svd(x) if op == "svd" else xp.linalg.qr(x, mode="complete"))[0][:, 2:]
        projector = basis @ basis.conj().T if full else xp.eye(4) - x @ xp.linalg.pinv(x)
        return xp.sum(xp.real(projector * w))

    assert_same(ndwire.grad(loss)(x, True).numpy(), ndwire.grad(loss)(x, False).numpy(), ulps=1e3)


@pytest.mark.parametrize(
    ("f", "x", "want"),
    [
        (lambda x: xp.max(x), [1.0, 3, 3], [0, 0.5, 0.5]),
        (lambda x: xp.sum(x**0 + x**2 + abs(x)), [0.0], [0]),
        (lambda x: xp.sum(0.0**x), [2.0], [0]),
        (lambda x: xp.linalg.vector_norm(x) + xp.std(x), [0.0, 0], [0, 0]),
        (lambda x: xp.linalg.det(x), [[1.0, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (lambda x: xp.sum(xp.linalg.svd(x).S + xp.linalg.eigvalsh(x)), np.eye(2), 2 * np.eye(2)),
        (lambda x: xp.sum(xp.linalg.pinv(x)), np.eye(2), -np.ones((2, 2))),
        (lambda x: xp.sum(ndwire.grad(lambda y: xp.sum(xp.where(y > 0, y, 0)))(x)), [1.0], [0]),
        (lambda x: xp.linalg.vector_norm(x, ord=0.5), [0.0, 1], [0, 1]),
        (
            lambda x: xp.cumulative_prod(x)[1],
            [2.0**-900, 2.0**900, 2.0**900, 0],
            [2.0**900, 2.0**-900, 0, 0],
        ),
        (
            lambda x: ndwire.grad(xp.linalg.det)(x)[0, 0],
            np.arange(1, 10).reshape(3, 3) / 10,
            [[0, 0, 0], [0, 0.9, -0.8], [0, -0.6, 0.5]],
        ),
        (lambda x: xp.sum(xp.asarray([x[0] * 2, 1.0])), [5.0], [2]),
    ],
)
def test_gradients_at_awkward_points(remote, f, x, want):
    assert_same(ndwire.grad(f)(remote.put(x)).numpy(), np.array(want, float), ulps=8)


@pytest.mark.parametrize(
    "f", [lambda x: xp.argmax(x) * 1.0, lambda x: xp.sum(xp.where(x > 0, 1.0, 0))]
)
def test_no_gradient_through_indices_or_masks_alone(remote, f):
    with pytest.raises(ndwire.InvalidArgument, match="reaches the result only through"):
        ndwire.grad(f)(remote.put(A))


def test_gradients_of_half_precision_add_up_in_single(remote):
    gradient = ndwire.grad(lambda x: sum(x.astype("f4") for _ in range(600)))
    assert gradient(xp.ones((), dtype=xp.bfloat16)).item() == 600


def test_a_program_may_change_an_array_that_it_made(remote):
    @ndwire.program
    def total(x):
        result = xp.asarray(1.0)
        result += x.sum()
        return result

    assert [round(total(xp.ones(2)), 1) for _ in range(2)] == [3, 3]
