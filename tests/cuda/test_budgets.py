"""What single ops ask of a GPU, held to budgets that do not grow with a batch's length.

Each case also checks its result, so with `--gpu` these try the hand-written kernels on hardware.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import ndwire
from ndwire.graph.builder import Graph, no_sizes
from ndwire.ops import find_primitive
from ndwire.ops.spec import Spec
from ndwire_server.compiler.plan import Plan
from support.gpu_counts import counted
from support.numerics import BFLOAT16, HALVES, assert_same, sample
from support.servers import Server, fake_gpus


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def within(gpu_server):
    """Makes a call on the GPU, and holds it to a budget.

    `syncs` leaves out the waits that every run has, for its copies and its end. Each input is sent
    once at most, and only the results come back.
    """

    def call(op, *inputs, launches, calls=0, syncs=0, serial=None, uploads=0, **attrs):
        is_fake = "FAKE_CUPY_CONTROL" in gpu_server.env
        with counted(gpu_server) if is_fake else nullcontext() as counts:
            result = gpu_server.client.call(op, *inputs, device="cuda:0", **attrs)
        if is_fake:
            names = counts.by_name
            assert counts.launches <= launches, names
            assert counts.library_calls <= calls, names
            assert counts.syncs - names["syncs", "stream"] - names["syncs", "event"] <= syncs, names
            assert serial is None or counts.serial_terms <= serial, names
            assert counts.bytes_to_device <= sum(np.asarray(x).nbytes for x in inputs) + uploads
            results = result if isinstance(result, tuple) else [result]
            assert counts.bytes_to_host == sum(x.nbytes for x in results)
        return result

    return call


def small_integers(rng, shape, dtype):
    """Their products sum exactly in float32, but not in half precision."""
    return rng.integers(0, 16 if shape[-1] < 1000 else 2, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [*HALVES, np.dtype("float32"), np.dtype("complex128")], ids=str)
@pytest.mark.parametrize(
    ("x_shape", "y_shape", "attrs"),
    [
        ((20, 300), (300, 30), {}),
        ((300, 20), (30, 300), {"transpose_x": True, "transpose_y": True}),
        ((300,), (300, 30), {}),
        ((20, 300), (300,), {}),
        ((70_000,), (70_000,), {}),
        ((8, 40, 4, 300), (8, 40, 5, 300), {"transpose_y": True}),
        ((20, 2, 3, 4, 300), (20, 2, 1, 5, 300), {"transpose_y": True}),
        ((4, 300), (200, 300, 5), {}),
        ((200, 300, 4), (300, 5), {"transpose_x": True}),
    ],
)
def test_a_product_is_one_call_and_copies_nothing(within, rng, dtype, x_shape, y_shape, attrs):
    x, y = small_integers(rng, x_shape, dtype), small_integers(rng, y_shape, dtype)
    a, b = (
        z.astype("c16").real.swapaxes(-1, -2) if attrs.get(flag) else z.astype("c16").real
        for z, flag in ((x, "transpose_x"), (y, "transpose_y"))
    )
    got = within("matmul", x, y, launches=0, calls=1, **attrs)
    assert_same(got, np.asarray(a @ b).astype(dtype), ulps=0)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("groups", "launches"), [(3, 2), (40, 6)])
def test_halves_that_broadcast_along_some_axes(within, rng, dtype, groups, launches):
    x, y = small_integers(rng, (4, 1, 30, 20), dtype), small_integers(rng, (groups, 20, 30), dtype)
    want = (x.astype("f8") @ y.astype("f8")).astype(dtype)
    assert_same(within("matmul", x, y, launches=launches, calls=1), want, ulps=0)


@pytest.mark.parametrize(("dtype", "syncs"), [("float16", 0), (BFLOAT16, 1)], ids=str)
def test_alpha_is_applied_to_float32_sums(within, dtype, syncs):
    x = np.full((50, 4, 512), 16, dtype)
    budget = {"launches": 2 + 2 * syncs, "calls": 1, "syncs": syncs}
    got = within("matmul", x, x, transpose_y=True, alpha=0.125, **budget)
    assert_same(got, np.full((50, 4, 4), 16384, dtype))


def test_a_gpu_is_not_charged_for_copies_that_it_does_not_make():
    def plan(x_shape, y_shape):
        graph, inputs = Graph(no_sizes), [Spec(BFLOAT16, shape) for shape in (x_shape, y_shape)]
        return Plan(graph.steps, set(graph.add(find_primitive("matmul"), inputs, {})), ())

    plain, broadcast = plan((3, 64, 64), (64, 64)), plan((3, 1, 64, 64), (5, 64, 64))
    assert plain.unwidened_peak_bytes == plain.result_bytes < plain.peak_bytes
    assert broadcast.unwidened_peak_bytes == broadcast.peak_bytes > broadcast.result_bytes


def test_alpha_brings_a_bfloat16_product_into_range(gpu_server):
    x = np.full((2, 2), 2.0**100, BFLOAT16)
    got = gpu_server.client.call("matmul", x, x, alpha=2.0**-101, device="cuda:0")
    assert_same(got, x)


@pytest.fixture(scope="module")
def tf32(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tf32")
    with Server(folder, "--devices=cuda:0", "--tf32", env=fake_gpus(folder)) as server:
        yield SimpleNamespace(server=server, turing=folder / "turing-0")


def test_tf32_is_only_for_those_who_ask(gpu_server, tf32):
    x = np.full((2, 200, 200), 1 + 2.0**-12, "float32")
    identity = np.eye(200, dtype="float32")

    def product(server, y):
        return server.client.call("matmul", x, y, device="cuda:0")

    assert (product(gpu_server, identity) == x).all()
    assert (product(tf32.server, identity) == 1).all()
    assert (product(tf32.server, identity[0]) == x[..., 0]).all()
    assert (product(tf32.server, identity.astype("float64")) == x).all()


def test_an_older_gpu_has_neither_tf32_nor_bfloat16_products(tf32):
    x, call = np.full((300, 300), 1 + 2.0**-12, "float32"), tf32.server.client.call
    tf32.turing.touch()
    try:
        assert (call("matmul", x, np.eye(300, dtype="float32"), device="cuda:0") == x).all()
        with counted(tf32.server) as counts:
            got = call("matmul", x.astype(BFLOAT16), x.astype(BFLOAT16), device="cuda:0")
    finally:
        tf32.turing.unlink()
    assert (got == 300).all()
    assert counts.launches == 3


def definite(rng, count, side):
    x = sample(rng, (count, side, side), "float64")
    return x @ x.mT + side * np.eye(side)


@pytest.mark.parametrize(("count", "side"), [(3, 40), (300, 40), (2000, 24), (24, 256)])
def test_solve_is_two_calls(within, rng, count, side):
    a, b = definite(rng, count, side), sample(rng, (count, side, 2), "float64")
    got = within("solve", a, b, launches=10, calls=2, syncs=3)
    assert_same(got, np.linalg.solve(a, b), ulps=1e4)


@pytest.mark.parametrize(("count", "side"), [(3, 40), (100, 40), (3, 260)])
@pytest.mark.parametrize(
    ("op", "launches", "calls", "syncs"),
    [("inv", 9, 2, 3), ("cholesky", 8, 1, 2), ("slogdet", 20, 1, 1)],
)
def test_factorisations_are_batched(within, rng, op, launches, calls, syncs, count, side):
    x = definite(rng, count, side)
    got, want = (
        within(op, x, launches=launches, calls=calls, syncs=syncs),
        getattr(np.linalg, op)(x),
    )
    assert_same(*((got[1], want[1]) if op == "slogdet" else (got, want)), ulps=1e4)


@pytest.mark.parametrize("count", [2, 60])
def test_decompositions_wait_for_a_whole_batch(within, rng, count):
    x = definite(rng, count, 40)
    values, vectors = within("eigh", x, launches=20, calls=1, syncs=2)
    assert_same(vectors * values[:, None] @ vectors.mT, x, ulps=1e4)
    # cuSOLVER has no batched form of these two, so CuPy loops, in C.
    u, s, vh = within("svd", x, launches=26, calls=count, syncs=2)
    assert_same(u * s[:, None] @ vh, x, ulps=1e4)
    q, r = within("qr", x, launches=16, calls=2 * count, syncs=3)
    assert_same(q @ r, x, ulps=1e4)


def test_many_small_eigenproblems_fit_beside_the_solvers_workspace(serve_gpus):
    x = np.zeros((40_000, 2, 2))
    x[:, 1, 1] = np.arange(len(x))
    client = serve_gpus("--gpu-memory-limit=200MiB").client
    assert (client.call("eigvalsh", x, device="cuda:0") == x[:, 1]).all()
    assert (client.call("eigh", x, device="cuda:0")[0] == x[:, 1]).all()


@pytest.mark.parametrize(
    ("op", "message"),
    [("solve", "x1 is singular"), ("inv", "x is singular"), ("cholesky", "not positive definite")],
)
def test_one_bad_matrix_fails_a_batch(gpu_server, rng, op, message):
    x = definite(rng, 50, 40)
    x[37, 5] = x[37, :, 5] = 0
    with pytest.raises(ndwire.InvalidArgument, match=message):
        gpu_server.client.call(op, *[x] * (1 + (op == "solve")), device="cuda:0")


@pytest.mark.parametrize(
    ("narrow", "wide"), [("float32", "float64"), ("complex64", "complex128"), (BFLOAT16, "float64")]
)
def test_widening_is_one_launch_and_exact(within, rng, narrow, wide):
    bits = rng.integers(0, 2**32, 1 << 16, "uint32")
    bits[::2] &= 0x807FFFFF
    bits[:4] = 0, 0x80000000, 0x7F800000, 0xFF800000
    x = bits.view(narrow)
    with np.errstate(invalid="ignore"):
        want = x.astype(wide).view("f8")
    got = within("astype", x, dtype=wide, launches=1).view("f8")
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[want == want].all()


NARROW = [
    ((1 << 20, 4), 0),
    ((100_003, 3), 0),
    ((3, 100_003), 1),
    ((1, 300_000), 1),
    ((301, 2, 499), (0, 2)),
    ((2, 50_001, 3), 1),
]


@pytest.mark.parametrize(("shape", "axis"), NARROW)
@pytest.mark.parametrize(
    ("op", "passes", "syncs"),
    [("sum", 1, 0), ("max", 1, 0), ("any", 1, 0), ("vector_norm", 1, 1), ("var", 2, 1)],
)
def test_a_narrow_reduction_is_spread(within, rng, shape, axis, op, passes, syncs):
    x = rng.standard_normal(shape, "float32")
    # The very last element decides, so that the terms left over from an even split count.
    x *= op != "any"
    x[(-1,) * x.ndim] = 1000
    reference = np.linalg.vector_norm if op == "vector_norm" else getattr(np, op)
    budget = {"launches": 5 * passes + 7 * syncs * passes, "serial": passes * 33_000}
    got = within(op, x, axis=axis, syncs=syncs, **budget)
    assert_same(got, reference(x.astype("f8"), axis=axis).astype(got.dtype), ulps=16)


@pytest.mark.parametrize("op", ["argmax", "argmin"])
@pytest.mark.parametrize(("shape", "axis"), [((100_003, 4), 0), ((4, 100_003), 1), ((900, 130), 1)])
def test_the_first_extreme_or_nan_is_found_in_few_passes(within, rng, op, shape, axis):
    x = rng.integers(0, 3000, shape).astype("float32")
    np.moveaxis(x, axis, 0)[[129, 2, 70], 1] = np.nan
    assert_same(within(op, x, axis=axis, launches=4, serial=0), getattr(np, op)(x, axis))


@pytest.mark.parametrize(("count", "syncs"), [(100, 0), (100_000, 1)])
@pytest.mark.parametrize("dtype", ["int64", "int16"])
def test_indices_are_checked_in_one_wait_at_most(within, rng, count, syncs, dtype):
    x, indices = np.arange(50.0), rng.integers(-50, 50, count).astype(dtype)
    values, put, added = np.arange(count, dtype="f8"), x.copy(), x.copy()
    put[indices] = values
    np.add.at(added, indices, values)
    assert_same(within("take", x, indices, launches=5, syncs=syncs), x[indices])
    assert_same(within("index_put", x, indices, values, launches=12, syncs=syncs), put)
    assert_same(within("index_add", x, indices, values, launches=9, syncs=1), added)
    flat = within("ravel_index", indices, indices, shape=(50, 60), launches=11, syncs=syncs)
    assert_same(flat, indices.astype("i8") % 50 * 60 + indices % 60)


@pytest.mark.parametrize("count", [100, 100_000])
@pytest.mark.parametrize("bad", [np.int64(50), np.int8(-51), np.uint64(2**64 - 1)])
@pytest.mark.parametrize("op", ["take", "index_add"])
def test_a_bad_index_is_still_named(gpu_server, op, count, bad):
    indices = np.zeros(count, bad.dtype)
    indices[-1] = bad
    values = [np.ones(count)] * (op != "take")
    with pytest.raises(ndwire.InvalidArgument, match=f"the index {bad} is out of range"):
        gpu_server.client.call(op, np.ones(50), indices, *values, device="cuda:0")


def test_an_offset_from_the_host_is_read_there(within):
    x, window = np.arange(100.0), {"shape": (3,), "strides": (2,)}
    assert_same(within("as_strided", x, np.array(7), launches=1, **window), x[7:13:2])
    want = x.copy()
    want[7:13:2] = -1
    assert_same(within("strided_put", x, -np.ones(3), np.array(7), launches=2, **window), want)


@pytest.mark.parametrize("shape", [(5000,), (1, 5000), (50, 100)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sorting_is_a_copy_and_a_sort(within, rng, shape, dtype):
    x = rng.choice(np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1], dtype), shape)
    x.view(f"u{x.itemsize}")[np.isnan(x) & (rng.random(shape) < 0.5)] += 1
    order = np.argsort(x, stable=True)
    got, want = within("sort", x, launches=2), np.take_along_axis(x, order, -1)
    np.testing.assert_array_equal(got, want)
    assert (np.signbit(got) == np.signbit(want))[want == 0].all()
    assert_same(within("argsort", x, launches=4), order)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_power_iteration_is_two_products_and_two_launches(within, rng, dtype):
    weight = rng.random((300, 70)).astype(dtype)
    budget = {"launches": 204, "calls": 200, "syncs": 1, "uploads": 300 * 8}
    sigma = within("spectral_norm", weight, power_iters=100, **budget)[3]
    assert_same(sigma, np.asarray(np.linalg.norm(weight, 2), dtype), ulps=1e4)


@pytest.mark.parametrize("op", ["floor_divide", "remainder"])
@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_floored_division_is_one_launch(within, rng, op, dtype):
    x, y = (rng.uniform(-90, 90, (40, 50))).astype(dtype), np.arange(-25.5, 24).astype(dtype)
    with np.errstate(divide="ignore"):
        assert_same(within(op, x, y, launches=1), getattr(np, op)(x, y))


@pytest.mark.parametrize("rows", [1, 200])
def test_a_convolution_is_one_launch(within, rng, rows):
    x, v = sample(rng, (rows, 500), "float64"), sample(rng, (31,), "float64")
    want = np.stack([np.convolve(row, v) for row in x])
    assert_same(within("convolve", x, v, launches=1), want, ulps=100)


@pytest.mark.parametrize("size", [10, 100_000])
def test_spans_are_reduced_in_one_wait(within, rng, size):
    x, starts = rng.integers(0, 1000, size), np.array([0, 1, size // 3, size - 2])
    budget = {"launches": 12 + 8 * size.bit_length(), "syncs": 1}
    got = within("ufunc_reduceat", x, starts, ufunc="maximum", axis=0, **budget)
    assert_same(got, np.maximum.reduceat(x, starts))


def test_a_python_integer_is_checked_on_the_host(within):
    x = np.arange(100, dtype="int8")
    assert_same(within("add", x, 3, launches=2), x + 3)
    assert_same(within("pow", x, 2, launches=2), x**2)


def test_counting_waits_once(within, rng):
    x = rng.integers(0, 9, 3 << 20, "int8")
    assert_same(within("bincount", x, size=9, launches=9, syncs=1), np.bincount(x))


def test_random_bits_are_hashed_in_one_launch(within, gpu_server):
    want = gpu_server.client.call("random_uniform", np.array(5), shape=(1000,), device="cpu")
    assert_same(within("random_uniform", np.array(5), shape=(1000,), launches=13), want, ulps=0)
