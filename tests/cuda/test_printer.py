"""Fused loops on a GPU: what they compute, and what they cost in launches, waits and copies."""

import ml_dtypes
import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ndwire
import ndwire.numpy as np
from support.gpu_counts import counted
from support.servers import all_on_gpu, eventually

RANDOM = numpy.random.default_rng(0)


@pytest.fixture(scope="module")
def compiling(request, tmp_path_factory):
    """A server that compiles each plan before its first run."""
    with all_on_gpu(request.config, tmp_path_factory.mktemp("printer"), "--jit=eager") as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def client(compiling):
    """The ambient client. The test must make its server run compiled code."""
    before = compiling.metrics()["jit_runs_total",]
    with ndwire.connect(compiling.address) as ambient:
        yield ambient
    assert compiling.metrics()["jit_runs_total",] > before


def resident(*arrays):
    """Gives arrays that are results on the GPU, so that using them copies nothing."""
    found = [np.array(x) + np.zeros((), x.dtype) for x in arrays]
    for x in found:
        x.numpy()
    return found


def chain(x, y, scale, floor=1.5):
    return (x * y + scale) * (x - y) / (y * y + floor)


def smooth(a):
    a[1:-1, 1:-1] = (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[1:-1, 1:-1]) / 5


def cost(server, compute):
    """Gives a result, and its counts less the waits that any small run and its download have."""
    (x,) = resident(numpy.ones(3))
    with counted(server) as least:
        (-x).numpy()
    with counted(server) as counts:
        result = compute().numpy()
    counts.syncs -= least.syncs
    return result, (counts.launches, counts.syncs, counts.bytes_to_device)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", ml_dtypes.bfloat16])
def test_a_chain_has_numpys_bits(client, dtype):
    x, y = RANDOM.normal(size=(2, 5003)).astype(dtype)
    want = chain(x, y, x.dtype.type(0.3), x.dtype.type(1.5))
    assert chain(client.put(x), client.put(y), 0.3).numpy().tobytes() == want.tobytes()


def test_a_chain_of_seven_ops_is_one_launch_whatever_its_numbers(compiling, client):
    x, y = RANDOM.normal(size=(2, 5003)).astype("f4")
    arrays = resident(x, y)
    for scale in (0.3, -7.0):
        got, spent = cost(compiling, lambda scale=scale: chain(*arrays, scale))
        assert_array_equal(got, chain(x, y, scale), strict=True)
        assert spent == (1, 0, 0)


@pytest.mark.parametrize("turns", [3, 25])
def test_a_stencil_is_a_loop_and_a_copy_for_each_turn(compiling, client, turns):
    want = RANDOM.normal(size=(37, 131)).astype("f4")
    (a,) = resident(want)

    def compute():
        for _ in range(turns):
            smooth(a)
            smooth(want)
        return a

    got, (launches, *others) = cost(compiling, compute)
    assert_array_equal(got, want, strict=True)
    # One more copies the input, if the run may not overwrite it.
    assert (launches - 2 * turns in (0, 1), others) == (True, [0, 0])


def test_a_loops_counter_indexes_without_a_wait(compiling, client):
    def sweep(i, a):
        a[i, :] = a[i - 1, :] * 0.5 + a[i, :]
        return a

    def spent(rows):
        want = RANDOM.normal(size=(rows, 50))
        (a,) = resident(want)
        got, counts = cost(compiling, lambda: ndwire.fori_loop(1, rows, sweep, a))
        for i in range(1, rows):
            sweep(i, want)
        assert_array_equal(got, want)
        return counts

    assert numpy.subtract(spent(40), spent(10)).tolist() == [2 * 30, 0, 0]


def test_a_loops_index_out_of_range_is_refused(client):
    def sweep(i, a):
        a[i, :] = a[i - 1, :] * 0.5 + a[i, :]
        return a

    with pytest.raises(ndwire.InvalidArgument, match="index 4 is out of range"):
        ndwire.fori_loop(1, 6, sweep, np.ones((4, 50))).numpy()


def test_nested_loops_and_branches(client):
    def row(i, a):
        def element(j, a):
            a[i, j] = ndwire.cond(a[i - 1, j] > 0, lambda x: x * 2 + 1, lambda x: -x, a[i, j - 1])
            return a

        return ndwire.fori_loop(1, i, element, a)

    want = RANDOM.normal(size=(6, 6))
    got = ndwire.fori_loop(1, 6, row, np.array(want)).numpy()
    for i in range(1, 6):
        for j in range(1, i):
            want[i, j] = want[i, j - 1] * 2 + 1 if want[i - 1, j] > 0 else -want[i, j - 1]
    assert_array_equal(got, want)


def test_a_fused_sum_reads_its_terms_once(compiling, client):
    x, y = RANDOM.integers(-9, 9, (2, 100_003)).astype("f4")
    a, b = resident(x, y)
    got, spent = cost(compiling, lambda: ((a - b) * (a - b)).sum())
    assert got == ((x - y) ** 2).sum(dtype="f8")
    # Its parts, their total, and the rounding of that to float32.
    assert spent == (3, 0, 0)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((70_001,), None),
        ((3, 40_001), 1),
        ((1031, 3), 1),
        ((131, 67), 1),
        ((20_011, 4), 0),
        ((1201, 45), 0),
        ((3, 1031), 0),
        ((7, 301, 5), 1),
        ((67, 3, 601), (0, 2)),
    ],
)
def test_reductions_of_every_shape(client, shape, axis):
    x = RANDOM.integers(-999, 999, shape).astype("f8")
    doubled = np.array(x) * 2
    got = client.get(doubled.sum(axis), doubled.max(axis))
    for pair in zip(got, ((2 * x).sum(axis), (2 * x).max(axis)), strict=True):
        assert_array_equal(*pair)


def test_softmax(client):
    x = RANDOM.normal(size=(9, 700)).astype("f4")
    powers = numpy.exp(x.astype("f8"))
    got = ndwire.op("softmax", np.array(x), axis=1).numpy()
    assert_allclose(got, powers / powers.sum(1, keepdims=True), 1e-6)


def test_an_index_from_the_gpu_is_checked(client):
    x = numpy.arange(12.0).reshape(4, 3)

    def row(indices):
        return (ndwire.op("take", np.array(x), np.array(indices).sum(), axis=0) * 2 + 1).numpy()

    assert_array_equal(row([1, -3]), x[-2] * 2 + 1)
    with pytest.raises(ndwire.InvalidArgument, match="4 is out of range"):
        row([1, 3])


def test_a_number_that_does_not_fit_is_refused(client):
    x = client.put(numpy.arange(5, dtype="i1"))
    assert (x * x + 100).numpy().tolist() == [100, 101, 104, 109, 116]
    with pytest.raises(ndwire.InvalidArgument, match="300 does not fit"):
        (x * x + 300).numpy()


def test_only_work_that_recurs_is_compiled(request, tmp_path):
    x = RANDOM.normal(size=5003)
    with (
        all_on_gpu(request.config, tmp_path, "--jit=auto") as server,
        ndwire.connect(server.address),
    ):
        a = np.array(x)

        def is_compiled():
            assert_array_equal(chain(a, a[::-1], 2.0).numpy(), chain(x, x[::-1], 2.0))
            return server.metrics()["jit_runs_total",]

        assert not is_compiled()
        assert not server.metrics()["jit_plans_total",]
        eventually(is_compiled)


def test_the_plain_steps_run_if_a_kernel_does_not_compile(request, tmp_path):
    if request.config.getoption("--gpu"):
        pytest.skip("only the fake CuPy fails on demand")
    x = RANDOM.normal(size=99)
    with all_on_gpu(request.config, tmp_path, "--jit=eager") as server:
        a = server.client.put(x)
        (tmp_path / "fusion-0").touch()
        assert_array_equal(chain(a, a[::-1], 2.0).numpy(), chain(x, x[::-1], 2.0))
        assert "could not be compiled" in server.log
        assert (server.worker("cuda:0").cpu_fallbacks, server.metrics()["jit_runs_total",]) == (
            0,
            0,
        )


def test_wide_indices_and_the_limit_on_kernels(request, tmp_path):
    x = RANDOM.integers(-99, 99, (8, 6, 132))
    cases = [
        lambda a: a[1:, 1:, 1:] * a[:-1, :-1, :-1] + 1,
        lambda a: (a[1:, 1:, 1:] * 2).max((0, 2)),
        lambda a: a * a - a,
        lambda a: a * a + a,
        lambda a: a[2:, 2:, 2:] * a[:-2, :-2, :-2] + 7,
    ]
    with all_on_gpu(request.config, tmp_path, "--jit=eager", SMALL_LIMITS="1") as server:
        runs = []
        with ndwire.connect(server.address):
            for case in cases:
                assert_array_equal(case(np.array(x)).numpy(), case(x))
                runs.append(server.metrics()["jit_runs_total",])
        # The last needs no new kernel, since a kernel has no sizes and no numbers in it.
        assert runs == [1, 2, 3, 3, 4]
        assert "Traceback" not in server.log
