import copy
import inspect
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndwire
from support.numerics import DTYPES, assert_same, sample
from support.servers import eventually, fake_gpus

A = np.arange(1.0, 7).reshape(2, 3)


def here():
    return f"test_arrays.py:{inspect.currentframe().f_back.f_lineno}"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 5), (2100, 2001)], ids=str)
def test_put_and_get(remote, dtype, shape):
    original = sample(np.random.default_rng(0), shape, dtype)
    changed = original.copy()
    x = remote.put(changed)
    changed[...] = 0
    assert (x.shape, x.dtype, x.ndim, x.size) == (shape, dtype, len(shape), original.size)
    x.numpy()[...] = 0
    assert remote.get(x).tobytes() == original.tobytes()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: 1 - x / 2 + 3 * -x,
        lambda x: 2.5 / x - A,
        lambda x: A.T @ x @ x.T,
        lambda x: np.float32(2) * x.astype("float32") + [1, 2, 3],
        lambda x: (x * 1j + x).conj().real,
        lambda x: x.reshape(3, 1, -1).mT.transpose(2, 0, 1).reshape((6,)),
        lambda x: x.sum(0) * x.mean(-1, keepdims=True) - x.astype("int8").mean(),
        lambda x: x.astype("float16").mean(0),
    ],
)
def test_expressions_match_numpy(remote, f):
    y = f(remote.put(A))
    assert isinstance(y, ndwire.RemoteArray)
    assert (y.shape, y.dtype) == (f(A).shape, f(A).dtype)
    assert_same(np.asarray(y), f(A), ulps=4)


MOVES = st.tuples(
    st.sampled_from([operator.add, operator.sub, operator.mul, "read", "drop"]),
    st.integers(0, 99),
    st.integers(0, 99),
)


@given(st.lists(MOVES, min_size=10, max_size=60))
def test_any_mix_of_ops_reads_and_drops(client, moves):
    pairs = [(client.put(x), x) for x in sample(np.random.default_rng(0), (2, 3), "int32")]
    for move, i, j in moves:
        (x, want_x), (y, want_y) = pairs[i % len(pairs)], pairs[j % len(pairs)]
        if move == "read":
            assert_same(x.numpy(), want_x)
        elif move != "drop":
            pairs.append((move(x, y) + i, move(want_x, want_y) + i))
        elif len(pairs) > 1:
            del pairs[i % len(pairs)]
    arrays, wants = zip(*pairs, strict=True)
    assert_same(np.array(client.get(*arrays, arrays[0])), np.array([*wants, wants[0]]))


def test_only_a_read_waits(remote):
    x = remote.put(A).wait()
    before = remote.stats().round_trips
    for _ in range(100):
        x = x + 1
    assert (repr(x), len(x)) == ("<ndwire.RemoteArray float64[2, 3]>", 2)
    total = x.sum()
    assert remote.stats().round_trips == before
    assert_same(remote.get(x, total)[0], A + 100)
    assert (float(total), int(total), f"{total:.1f}", bool(total)) == (621, 621, "621.0", True)
    assert remote.stats().round_trips == before + 1


def test_a_repeated_batch_is_not_described_again(remote):
    x = remote.put(A)
    sent = []
    for step in range(3):
        before = remote.stats().bytes_sent
        y = x
        for _ in range(50):
            y = -y
        assert_same((y * step).numpy(), A * step)
        sent.append(remote.stats().bytes_sent - before)
    assert min(sent[1:]) < sent[0] / 10


def test_batches_that_differ_only_in_an_attribute_stay_apart(remote):
    x = remote.put([1.0])
    for alpha in (0.0, -0.0, 2.0):
        got = ndwire.op("matmul", x, x, alpha=alpha).numpy()
        assert got.tobytes() == np.float64(alpha).tobytes()


def test_more_structures_than_a_session_keeps(remote):
    x = remote.put(1)
    for size in [*range(1100), 0, 1]:
        y = ndwire.op("expand_as", x, target_shape=[size]).sum()
        assert int(y) == size


def test_in_place_operators_rebind_one_object(remote):
    x = remote.put(A.astype("float32"))
    alias, view, clone = x, x.reshape(-1), copy.deepcopy(x)
    x += A
    x *= 2
    assert x is alias
    assert_same(alias.numpy(), 4 * A.astype("float32"))
    assert view.tolist() == A.ravel().tolist()
    assert clone.tolist() == A.tolist()
    for other in (1j, np.ones((2, 2, 3))):
        with pytest.raises(ndwire.InvalidArgument, match="cannot replace float32"):
            x += other


def test_op_takes_what_call_takes(remote):
    x = remote.put(A)
    result = ndwire.op("spectral_norm", x, u=[1, 0], power_iters=50)
    assert float(result.sigma) == pytest.approx(np.linalg.norm(A, 2))
    assert ndwire.op("reshape", x, remote.put([1, 2]) + 1).shape == (2, 3)
    assert ndwire.op("reshape", x, [0, 1, -1]).tolist() == A[:, None].tolist()
    assert ndwire.op("expand_as", 1.5, x).tolist() == [[1.5] * 3] * 2
    assert ndwire.op("expand_as", 2, A).tolist() == [[2] * 3] * 2
    assert (ndwire.op("add", 1.0, 2) * x.astype("float32")).dtype == "float64"
    assert ["a", "b", "c"][ndwire.op("matrix_rank", A)] == "c"


@pytest.mark.parametrize("outputs", ["sigma", ["sigma"], ("v", "sigma"), None])
def test_op_picks_outputs_as_call_does(remote, outputs):
    options = {"power_iters": 50, "outputs": outputs, "device": "cpu", "timeout": 30}
    want = remote.call("spectral_norm", A, **options)
    traced = ndwire.program(lambda x: ndwire.op("spectral_norm", x, **options))
    for got in (ndwire.op("spectral_norm", remote.put(A), **options), traced(A)):
        assert getattr(got, "_fields", None) == getattr(want, "_fields", None)
        sigma = got if outputs == "sigma" else got.sigma
        assert float(sigma) == pytest.approx(np.linalg.norm(A, 2))


def test_op_refuses_the_options_that_call_refuses(remote):
    for options, message in [
        ({"outputs": "sgma"}, "did you mean 'sigma'"),
        ({"outputs": []}, "at least one name"),
        ({"device": "cuda"}, "no device 'cuda'"),
        ({"timeout": "soon"}, "timeout"),
    ]:
        with pytest.raises(ndwire.InvalidArgument, match=message):
            ndwire.op("spectral_norm", A, **options)
    with pytest.raises(ndwire.DeadlineExceeded):
        ndwire.op("spectral_norm", A, power_iters=10**12, timeout=0.05)


def test_call_and_vjp_take_remote_arrays(remote):
    x = remote.put(A) * 2
    assert_same(remote.call("matmul", x, A.T), 2 * A @ A.T)
    assert_same(remote.call("reshape", x, remote.put([-1])), 2 * A.ravel())
    assert_same(remote.vjp("multiply", x, A, cotangent=x)[1], 4 * A * A)


def test_a_shape_error_raises_on_its_own_line(remote):
    x = remote.put(A)
    with pytest.raises(ndwire.InvalidArgument, match="matmul: the inner sizes 3 and 2 differ"):
        x @ x
    with pytest.raises(ndwire.InvalidArgument, match="empty shape"):
        x.reshape(0, 3)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(x)


def test_a_data_error_names_its_line_and_spares_the_rest(remote):
    x = remote.put(A)
    before = x + 1
    rank, line = ndwire.op("matrix_rank", x / 0.0), here()
    derived, after = rank * 2, x + 2
    for read in (
        derived.numpy,
        rank.wait,
        lambda: int(derived + 1),
        lambda: remote.call("sum", rank),
    ):
        with pytest.raises(ndwire.InvalidArgument, match=f"^{line}: matrix_rank: x must be finite"):
            read()
    assert_same(before.numpy(), A + 1)
    assert_same(after.numpy(), A + 2)


def test_a_step_that_cannot_fit_fails_alone(remote):
    x = remote.put(A)
    wide = ndwire.op("expand_as", x, target_shape=[10**12, 2, 3])
    before = x + 1
    huge, line = -wide, here()
    total, after = (huge * 2).sum(), before + 1
    with pytest.raises(ndwire.ResourceExhausted, match=f"^{line}: negative"):
        total.numpy()
    with pytest.raises(ndwire.ResourceExhausted, match="sending the tensor"):
        wide.numpy()
    assert_same(after.numpy(), A + 2)


def test_dropping_an_array_frees_it(serve):
    server = serve("--memory-limit=64MiB")
    x = server.client.put(np.ones(2**20))
    for _ in range(3000):
        x = x.reshape(-1)
    for _ in range(30):
        x = x + 1
    assert x.numpy()[0] == 31
    eventually(lambda: server.worker().memory_used_bytes == 8 << 20)
    total = server.client.put(0.0)
    for _ in range(20):
        total += server.client.put(np.ones(3 << 20)).sum()
    assert float(total) == 60 << 20
    del x, total
    eventually(lambda: server.worker().memory_used_bytes == 0)


def test_a_burst_of_puts_larger_than_any_message(remote):
    for _ in range(3):
        arrays = [remote.put(np.ones(1 << 17)) for _ in range(100)]
        assert float(sum(arrays).sum()) == 100 << 17


def test_work_starts_without_a_read(server, remote):
    before = server.worker().completed
    y = remote.put(A) + 1
    eventually(lambda: server.worker().completed > before)
    assert_same(y.numpy(), A + 1)


def test_100000_steps(remote):
    x = remote.put(0)
    for _ in range(100_000):
        x = x + 1
    assert int(x) == 100_000


def test_threads_share_a_client_and_its_arrays(remote):
    shared = remote.put(A) + 1

    def work(index):
        x = shared
        for _ in range(40):
            x = x + index
        return x if index % 2 else x.wait()

    with ThreadPoolExecutor(8) as threads:
        for index, x in enumerate(threads.map(work, range(32))):
            assert_same((x - shared).numpy(), np.full(A.shape, 40.0 * index))


def test_which_client_runs_an_op(server, remote, monkeypatch):
    x = remote.put(A)
    with ndwire.connect(server.address) as inner:
        y = ndwire.op("negative", A).wait()
        assert inner.stats().round_trips
        with pytest.raises(ndwire.InvalidArgument, match="different clients"):
            x + y
    with pytest.raises(ndwire.Cancelled, match="closed"):
        y + 1
    with ThreadPoolExecutor(1) as thread:
        assert "no client" in str(thread.submit(ndwire.op, "negative", A).exception())
        monkeypatch.setenv("NDWIRE_ADDRESS", server.address)
        assert_same(thread.submit(ndwire.op, "negative", A).result().numpy(), -A)


def test_arrays_on_a_gpu(serve, tmp_path):
    server = serve("--devices=auto", env=fake_gpus(tmp_path))
    big = np.ones((1500, 1500))
    x = server.client.put(big, device="cuda")
    eventually(lambda: server.worker().memory_used_bytes == 0)
    y, bad = x + 1, ndwire.op("matrix_rank", x / 0.0)
    assert_same(y.numpy(), big + 1)
    assert float(y.sum()) == 2 * big.size
    with pytest.raises(ndwire.InvalidArgument, match="must be finite"):
        bad.numpy()
    assert server.worker().completed == 0
    with pytest.raises(ndwire.InvalidArgument, match="no device 'cuda:1'"):
        server.client.put(A, device="cuda:1")


@pytest.mark.parametrize("view", [lambda m: m, lambda m: m.T.copy().T, lambda m: m[::-1, 1::2]])
def test_large_products_of_views(remote, view):
    matrix = sample(np.random.default_rng(0), (1200, 1400), "float32")
    held, want = view(remote.put(matrix.T).T), view(matrix)
    assert_same((held[:, 3] @ held).numpy(), want[:, 3] @ want, ulps=64)
    assert_same((held @ held[5]).numpy(), want @ want[5], ulps=64)
    assert_same((held[:40] @ held.T).numpy(), want[:40] @ want.T, ulps=64)
