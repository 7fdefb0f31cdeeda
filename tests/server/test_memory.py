"""The memory limit, and what ops really use beside what they declare."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ndwire
from ndwire.graph.builder import Graph, no_sizes
from ndwire.graph.function import Signature, build, single_op
from ndwire.graph.prune import prune
from ndwire.ops import find_op
from ndwire.ops.spec import Spec
from ndwire_server.compiler.plan import Plan
from support.numerics import BFLOAT16, assert_same, sample
from support.servers import Server, array, eventually, fails

MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def peak(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("small"), "--memory-limit=64MiB") as server:
        yield server


@linux_only
@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("matmul", [np.ones((10**4, 0)), np.ones((0, 10**4))], {}, r"\[10000, 10000\].*762.9 MiB"),
        ("matmul", [np.ones((2**40, 0)), np.ones((0, 2**40))], {}, "fits in no memory"),
        ("expand_as", [1.0], {"target_shape": [10**6, 10**6]}, "7.276 TiB.*limit is 64 MiB"),
        ("matrix_rank", [np.ones((2**30, 0, 3))], {}, "8 GiB"),
        ("negative", [np.broadcast_to(1.0, 2**30)], {}, "an upload of .* needs 8 GiB"),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_allocated(small, op, inputs, attrs, message):
    before = peak(small)
    with pytest.raises(ndwire.ResourceExhausted, match=message) as caught:
        small.client.call(op, *inputs, **attrs)
    assert caught.value.reason == "MEMORY_LIMIT"
    assert peak(small) - before < 32 * MIB
    assert small.client.call("negative", 1) == -1
    assert (small.client.info().sessions, small.worker().memory_used_bytes) == (0, 0)


@linux_only
def test_reducing_nothing_takes_only_the_result(serve):
    server = serve()
    before = peak(server)
    nothing = ndwire.op("expand_as", server.client.put(np.int8(0)), target_shape=[40 * MIB, 0])
    assert not nothing.sum(1, "int8").any()
    assert peak(server) - before < 64 * MIB


def test_a_view_takes_no_memory(small):
    nodes = [
        ("expand_as", ["x"], ["wide"], {"target_shape": {"ints": {"values": [10**4, 10**4]}}}),
        ("sum", ["wide"], ["total"]),
    ]
    assert array(small.raw.run(nodes, {"x": 2.0}, outputs=["total"]).outputs["total"]) == 2e8


def test_intermediates_are_freed_at_their_last_use(small):
    nodes = [
        ("expand_as", ["x"], ["v0"], {"target_shape": {"int_value": 3 * MIB}}),
        *[("negative", [f"v{index}"], [f"v{index + 1}"]) for index in range(9)],
        ("sum", ["v9"], ["total"]),
    ]
    assert array(small.raw.run(nodes, {"x": 1.0}, outputs=["total"]).outputs["total"]) == -3 * MIB
    with fails("RESOURCE_EXHAUSTED", "MEMORY_LIMIT", "the graph"):
        small.raw.run(nodes, {"x": 1.0}, outputs=["total", "v3", "v6"])


def test_a_chain_keeps_no_intermediate_whole(small):
    """One by one, these ops would hold three arrays of 24 MiB."""
    nodes = [
        ("expand_as", ["x"], ["wide"], {"target_shape": {"int_value": 3 * MIB}}),
        *[(op, ["wide"], [op]) for op in ("negative", "square")],
        ("add", ["negative", "square"], ["both"]),
        ("sum", ["both"], ["total"]),
    ]
    assert array(small.raw.run(nodes, {"x": 2.0}, outputs=["total"]).outputs["total"]) == 6 * MIB


def test_a_rewrite_that_does_not_fit_gives_way_to_the_plain_steps(small):
    """Computed once, `sin` would stay alive beside `large`, which takes 56 MiB."""
    nodes = [
        ("expand_as", ["x"], ["wide"], {"target_shape": {"ints": {"values": [MIB, 1]}}}),
        ("expand_as", ["x"], ["wider"], {"target_shape": {"int_value": 7 * MIB}}),
        ("sin", ["wide"], ["early"]),
        ("max", ["early"], ["a"]),
        ("add", ["wider", "a"], ["large"]),
        ("max", ["large"], ["b"]),
        ("sin", ["wide"], ["late"]),
        ("max", ["late"], ["c"]),
    ]
    outputs = small.raw.run(nodes, {"x": 0.0}, outputs=["b", "c"]).outputs
    assert (array(outputs["b"]), array(outputs["c"])) == (0, 0)


def test_sigma_alone_does_not_pay_for_out(small):
    weight = np.ones((2048, 2560))
    with pytest.raises(ndwire.ResourceExhausted, match="of which tensors hold 40 MiB"):
        small.client.call("spectral_norm", weight)
    sigma = small.client.call("spectral_norm", weight, outputs="sigma")
    assert sigma == pytest.approx(weight.size**0.5)


def test_work_waits_for_memory_that_other_work_will_free(small):
    nodes = [
        ("expand_as", ["x"], ["wide"], {"target_shape": {"int_value": 5 * MIB}}),
        ("negative", ["wide"], ["dense"]),
        ("sum", ["dense"], ["total"]),
    ]

    def total(x):
        return array(small.raw.run(nodes, {"x": x}, outputs=["total"]).outputs["total"])

    with ThreadPoolExecutor(8) as threads:
        assert_same(np.array(list(threads.map(total, np.arange(8.0)))), np.arange(8.0) * -5 * MIB)


def test_calls_that_each_fit_alone_all_succeed(small):
    x = np.ones(20 * MIB, "int8")
    with ThreadPoolExecutor(5) as threads:
        for out in threads.map(small.client.call, ["negative"] * 5, [x] * 5):
            assert (out == -1).all()


def test_an_inline_tensor_cannot_be_held_past_the_limit(serve):
    raw, options = serve("--memory-limit=1MiB").raw, {"result_form": "RESULT_FORM_HANDLE"}
    shape = {"target_shape": {"int_value": 2 * MIB}}
    with fails("RESOURCE_EXHAUSTED", "MEMORY_LIMIT", "needs 2 MiB"):
        raw.call("expand_as", {"x": np.ones(2 * MIB, "int8")}, attributes=shape, options=options)
    view = raw.call("expand_as", {"x": 1}, attributes=shape, options=options).outputs["out"].held
    with fails("RESOURCE_EXHAUSTED", "MEMORY_LIMIT", "sending the tensor needs 16 MiB"):
        raw.download(view.handle)


def test_a_thin_integer_product_declares_no_float_copies(small):
    x = np.ones((5000, 5000), "int8")
    assert_same(small.client.call("matmul", x, x[0]), x @ x[0])


@pytest.mark.parametrize("op", ["matrix_rank", "spectral_norm"])
def test_a_failed_call_gives_its_memory_back(small, op):
    with pytest.raises(ndwire.InvalidArgument):
        small.client.call(op, np.full((20_000, 50), np.nan))
    eventually(lambda: small.worker().memory_used_bytes == 0, seconds=2)


def declared(op, inputs, attrs, cotangent=None):
    """The planner's figure for one call, with its inputs."""
    op = find_op(op)
    specs = {name: Spec(x.dtype, x.shape) for name, x in zip(op.input_names, inputs, strict=False)}
    arguments, ports = list(specs.values()), Signature(tuple(specs), op.output_names)
    if cotangent is not None:
        arguments.append(Spec(cotangent.dtype, cotangent.shape))
        ports = Signature(tuple(specs), (), cotangents=("out",), wrt=tuple(specs))
    node, signature = single_op(op, attrs, ports)
    graph = Graph(no_sizes)
    targets = set(build(graph, [node], signature, arguments))
    steps, sources = prune(graph.steps, targets, ())
    return Plan(steps, targets, ()).peak_bytes + sum(value.nbytes for value in sources)


def low_rank(shape, dtype):
    x = sample(np.random.default_rng(0), shape, dtype)
    x[..., 0] = x[..., 1]
    return x


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "shapes", "dtype", "attrs", "gradient"),
    [
        ("matmul", [(65536, 256), (256, 256)], "float16", {}, None),
        ("matmul", [(65536, 128), (128, 128)], "int8", {}, None),
        (
            "matmul",
            [(64, 256, 1024), (256, 256)],
            "float32",
            {"transpose_x": True},
            (64, 1024, 256),
        ),
        ("matrix_rank", [(60_000, 200)], "float64", {}, None),
        ("matrix_rank", [(100, 60_000)], "complex64", {"rtol": 1e-14}, None),
        ("matrix_rank", [(1800, 1800)], "float32", {}, None),
        ("matrix_rank", [(1800, 1800)], "float32", {"hermitian": True}, None),
        ("matrix_rank", [(100_000, 8, 8)], "float64", {}, None),
        ("matrix_rank", [(20, 4, 4), (100_000, 1)], "float32", {}, None),
        ("spectral_norm", [(256, 256, 256)], "float32", {"dim": 1}, None),
        ("spectral_norm", [(4096, 4096)], "float32", {"dim": 1}, (4096, 4096)),
        ("spectral_norm", [(4096, 4096)], BFLOAT16, {}, None),
        ("spectral_norm", [(4_000_000, 2)], "float32", {"power_iters": 2}, None),
        ("divide", [(4096, 2048), (4096, 2048)], "int8", {}, None),
        ("sum", [(2, 4096, 4096)], "float16", {"axis": 0}, None),
        ("softmax", [(2048, 4096)], "float16", {"axis": 0}, None),
        ("conv", [(4, 32, 256, 256), (64, 32, 3, 3)], "float16", {"padding": 1}, None),
        ("conv", [(8, 16, 258, 258), (16, 16, 3, 3)], "float32", {}, (8, 16, 256, 256)),
        ("conv_transpose", [(2, 16, 256, 256), (16, 32, 4, 4)], "float32", {"stride": 2}, None),
        ("max_pool", [(1, 2, 2048, 2048)], "float16", {"kernel": 2}, (1, 2, 1024, 1024)),
        ("max_pool_indices", [(1, 1, 2048, 2048)], "float64", {"kernel": 3, "stride": 1}, None),
        ("tanh", [(4096, 4096)], "float16", {}, None),
        ("sort", [(2, 1 << 22)], "float32", {"descending": True}, None),
        ("argsort", [(1 << 20, 4)], "float16", {"axis": 0}, None),
        ("top_k", [(2, 1 << 22)], "float32", {"k": 1 << 20}, None),
        ("argpartition", [(2, 1 << 22), (1,)], "int32", {}, None),
        ("cumulative_sum", [(1 << 22, 2)], "float32", {"axis": 0}, (1 << 22, 2)),
        ("interp", [(2, 1 << 21), (1 << 22,), (1 << 22,)], "float32", {}, None),
        ("searchsorted", [(4, 1 << 20), (4, 1 << 21)], "float32", {"batch_dims": 1}, None),
        ("fft", [(2, 1_000_003)], "complex128", {}, None),
        ("rfft", [(1, 1 << 23)], "float32", {}, None),
        ("svd", [(40_000, 100)], "float32", {"full_matrices": False}, None),
        ("svd", [(2500, 8)], "float32", {}, None),
        ("pinv", [(100_000, 6, 6)], "complex64", {}, None),
        ("eigh", [(1200, 1200)], "float32", {}, None),
        ("expand_as", [(4096,)], "float32", {"target_shape": [8192, 4096]}, None),
    ],
    ids=str,
)
def test_ops_stay_within_what_they_declare(serve, op, shapes, dtype, attrs, gradient):
    inputs = [low_rank(shapes[0], dtype)] + [np.ones(shape, dtype) for shape in shapes[1:]]
    # LLVM's own memory belongs to no op.
    server = serve("--jit=off")
    # gRPC's and BLAS's own buffers are touched once, and belong to no op.
    server.client.call("matmul", np.ones((1024, 1024)), np.ones((1024, 1024)))
    idle = peak(server)
    if gradient:
        g = np.ones(gradient, dtype)
        server.client.vjp(op, *inputs, cotangent=g, **attrs)
    else:
        g = None
        server.client.call(op, *inputs, **attrs)
    # How much of a transfer gRPC buffers varies from run to run.
    assert peak(server) - idle <= declared(op, inputs, attrs, g) + 24 * MIB


@linux_only
@pytest.mark.parametrize("op", ["matmul", "reshape"])
def test_peak_memory_for_256_mib(serve, op):
    server = serve()
    x = np.ones((1 << 20, 64), "float32")
    other = np.ones((64, 64), "float32") if op == "matmul" else np.array([-1])
    idle = peak(server)
    out = server.client.call(op, x, other)
    assert peak(server) - idle <= 1.5 * (x.nbytes + out.nbytes)
