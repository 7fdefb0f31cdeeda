"""A run overwrites the inputs that nothing else can see, and no others.

The servers here have room for one large array and not for two, so a copy is a failure.
"""

import itertools
import time

import numpy as np
import pytest
from google.protobuf.json_format import ParseDict

import ndwire
import ndwire.array_api as xp
import ndwire.numpy as xn
from ndwire.graph.builder import Graph, no_sizes
from ndwire.ops import find_op
from ndwire.ops.spec import Spec
from ndwire.v1 import stream_pb2
from ndwire.wire.buffers import BufferPool
from ndwire.wire.tensors import spec_of
from ndwire_server.backends.cpu.cores import Cores
from ndwire_server.backends.cpu.device import CpuDevice
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.executable import compile
from ndwire_server.compiler.function import function_of_steps
from ndwire_server.compiler.loops.tiering import COMPILER
from ndwire_server.compiler.passes.in_place_updates import worth_owning
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.donation import donated
from ndwire_server.storage.tensor_cache import TensorCache
from support.servers import Server, eventually, fake_gpus

SHAPE = (1024, 1024)
LIMIT = "--memory-limit=12MiB"
NAMESPACES = pytest.mark.parametrize("space", [xp, xn], ids=["array_api", "numpy"])


@pytest.fixture(scope="module", params=["off", "eager"])
def tight_server(request, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("tight"), LIMIT, f"--jit={request.param}") as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def tight(tight_server):
    eventually(lambda: not tight_server.worker().memory_used_bytes)
    with ndwire.connect(tight_server.address) as client:
        yield client


@pytest.fixture
def roomy(server):
    with ndwire.connect(server.address) as client:
        yield client


def resident(space, shape=SHAPE):
    """An array of ones that the server has computed."""
    a = space.ones(shape)
    a[0, 0] = 1.0
    assert float(a[0, 0]) == 1
    return a


@NAMESPACES
def test_each_batch_writes_in_place(tight, space):
    a, want = resident(space), np.ones(SHAPE)
    for i in range(1, 6):
        for each in (a, want):
            each[i, :] = each[i - 1, :] * 2 + each[i + 1, :] - 1
            each[:, i] += 0.5
        assert float(a[i, i]) == want[i, i]
    np.testing.assert_array_equal(np.asarray(a), want)


@NAMESPACES
def test_batches_that_nobody_waits_for_write_in_place(tight, space):
    a, want = resident(space), np.ones(SHAPE)
    for i in range(1000):
        for each in (a, want):
            each[i + 1, :8] = each[i, :8] + 1
    np.testing.assert_array_equal(np.asarray(a), want)


def test_a_copy_would_not_fit(tight):
    a = resident(xp)
    old = xp.reshape(a, (-1,))
    a[0, 0] = 2.0
    with pytest.raises(ndwire.ResourceExhausted):
        float(a[0, 0])
    assert float(old[0]) == 1


class Cache:
    def __init__(self, rows):
        self.rows = rows


@NAMESPACES
@pytest.mark.parametrize("holder", ["argument", "list", "object"])
def test_a_program_updates_its_argument_in_place(tight, space, holder):
    def rows_of(given):
        return given.rows if holder == "object" else given[0] if holder == "list" else given

    @ndwire.program
    def step(given, position):
        rows = rows_of(given)
        rows[position] = rows[position - 1] + 1
        return position + 1

    given = {"argument": lambda x: x, "list": lambda x: [x], "object": Cache}[holder]
    given, position = given(resident(space)), space.asarray([1])
    for count in range(150):
        position = step(given, position)
        if count == 100:
            # The background thread then sends the run.
            time.sleep(0.15)
    np.testing.assert_array_equal(np.asarray(rows_of(given)[:151, 5]), np.arange(1, 152))


@pytest.mark.parametrize("is_owned", [False, True])
def test_a_compiled_loop_reuses_only_an_input_that_it_owns(monkeypatch, is_owned):
    monkeypatch.setattr(COMPILER, "mode", "eager")
    graph, a = Graph(no_sizes), np.full(SHAPE, 3.0)
    (square,) = graph.add(find_op("multiply"), [x := spec_of(a), x], {})
    (y,) = graph.add(find_op("add"), [square, x], {})
    assert worth_owning(graph.steps, [x], {y}, has_loops=True) == [x]
    device = CpuDevice(Cores(1), 1, HostMemory(1 << 30), lambda: False)
    result = Plan(graph.steps, {y}, (), [x] * is_owned).run(device, {x: a}, None)[y]
    assert (result == 12).all()
    assert np.shares_memory(result, a) if is_owned else (a == 3).all()


def test_an_executable_has_few_plans_whatever_is_donated():
    graph, inputs = Graph(no_sizes), [Spec(np.dtype(float), SHAPE) for _ in range(6)]
    outputs = [graph.add(find_op("negative"), [x], {})[0] for x in inputs]
    function, parameters = function_of_steps(graph.steps, outputs, {})
    executable = compile(function, tuple(x.form for x in parameters))
    offers = map(frozenset, itertools.combinations(executable.inputs, 3))
    assert len({executable.plan_owning(offer) for offer in offers} - {executable.plan}) == 4


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_an_indexed_sum_gives_the_same_in_place(roomy, dtype):
    want = np.ones((256, 256), dtype)
    a = xn.asarray(want) + 1
    want += 1
    for _ in range(3):
        assert float(a[1, 1]) == want[1, 1]
        np.add.at(a, [1, 1, 4], 2)
        np.add.at(want, [1, 1, 4], 2)
    np.testing.assert_array_equal(np.asarray(a), want)


@pytest.mark.parametrize(
    "view", [lambda a: a[3, :], lambda a: a.T, lambda a: xp.reshape(a, (-1,)), xp.asarray]
)
def test_a_view_on_the_server_keeps_the_old_elements(roomy, view):
    a = resident(xp, (256, 256))
    old = view(a[...])
    assert float(xp.max(old)) == 1
    for _ in range(3):
        a[3, :] = 7.0
        assert float(a[3, 3]) == 7
    assert float(xp.max(old)) == 1


def test_a_run_that_still_waits_reads_the_old_elements(roomy):
    a = resident(xp, (256, 256))
    slow = ndwire.program(lambda w: ndwire.op("spectral_norm", w, power_iters=5000).sigma)
    total = ndwire.program(lambda x, late: xp.sum(x) + 0 * xp.sum(late))(a, slow(xp.eye(2)))
    a[:, :128] = 0.0
    assert (float(xp.sum(a)), float(total)) == (256 * 128, 256 * 256)


@pytest.mark.parametrize("size", [64, 256])
def test_a_named_tensor_keeps_its_elements(roomy, size):
    name = f"donated-{size}"
    a = resident(xp, (size, size))
    roomy.tensors.put(name, a)
    for each in (a, xp.reshape(roomy.tensors.get(name), (size, size))):
        for _ in range(3):
            assert float(each[1, 1]) == 1
            each[0, :] = 5.0
    assert float(xp.max(roomy.tensors.get(name))) == 1


def test_a_failed_update_spares_what_does_not_depend_on_it(tight):
    a, bad = resident(xp), xp.asarray([1 << 20]) + 1
    before = xp.sum(a[:2, :])
    a[0, :] = 3.0
    between = xp.sum(a[:2, :])
    a[bad] = 9.0
    assert (float(before), float(between)) == (2048, 4096)
    with pytest.raises(ndwire.Error, match="out of"):
        float(a[0, 0])


def test_a_run_that_is_split_for_memory_updates_once_and_in_place(tight):
    a = resident(xp)
    a[0, :] += 1
    huge = xp.ones((4096, 4096)) * a[0, 0]
    a[0, :] += 1
    assert float(a[0, 5]) == 3
    with pytest.raises(ndwire.ResourceExhausted):
        float(huge[0, 0])


def test_a_cancelled_run_leaves_a_failure_and_no_half_written_array(roomy):
    a = resident(xp, (256, 256))
    a[0, :] = 2.0
    a[1, :] = ndwire.op("spectral_norm", a[:2, :2], power_iters=10**12).sigma
    with pytest.raises(ndwire.DeadlineExceeded):
        roomy.get(a, timeout=0.2)
    with pytest.raises(ndwire.Cancelled):
        float(a[0, 0])


def test_a_resent_run_updates_once(tight_server):
    raw, x = tight_server.raw, np.ones(1 << 20)
    eventually(lambda: not tight_server.worker().memory_used_bytes)
    session = raw.open()
    handle = raw.upload(session, x)
    nodes = [
        {"op": "take", "inputs": ["x", "at"], "outputs": ["old"], "attributes": {}},
        {"op": "index_add", "inputs": ["x", "at", "old"], "outputs": ["y"]},
    ]
    inputs = [
        {"name": "x", "spec": {"dtype": "DTYPE_FLOAT64", "shape": x.shape}},
        {"name": "at", "spec": {"dtype": "DTYPE_INT64"}, "scalar": True},
    ]
    run = {"hash": "AQ==", "input_ids": [handle.id], "scalars": [{"int_value": 2}]}
    commands = [
        {"define": {"hash": "AQ==", "graph": {"nodes": nodes}, "inputs": inputs, "outputs": ["y"]}},
        {"run": {**run, "output_ids": [1]}},
        {"free": {"ids": [handle.id]}},
        {"fetch": {"ids": [1]}},
    ]
    numbered = [{"number": number, **each} for number, each in enumerate(commands, 1)]
    request = ParseDict({"session_id": session, "commands": numbered}, stream_pb2.SessionRequest())
    for _ in range(2):
        (fetched,) = [r.fetched for r in raw.stub.Session(iter([request])) if r.fetched.number]
        assert raw.download(fetched.results[0].held.handle)[:4].tolist() == [1, 1, 2, 1]
    raw.close(session)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_the_cpu_starts_from_the_old_elements_when_a_gpu_fails_midway(serve, tmp_path, device):
    server = serve("--devices=auto", env=fake_gpus(tmp_path))
    with ndwire.connect(server.address):
        a = resident(xp, (700, 700)).to_device(device)
        assert float(a[0, 0]) == 1
        (tmp_path / "solver-0").touch()
        a[0, :] += 1
        heavy = xp.linalg.svdvals(a @ a @ a @ a)
        assert float(a[0, 5]) == 2
        assert float(heavy[0]) == pytest.approx(701**3 * np.sqrt(700 * 703), rel=1e-6)
    assert server.worker("cuda:0").cpu_fallbacks == 1


def is_donated(make):
    """Whether a run could take the array that `make` returns, while the rest is kept."""
    array, *_kept = make(BufferPool(0).empty((1 << 15,), np.dtype(float)))
    tensors = {(value := Spec(array.dtype, array.shape)): Tensor(array)}
    del array
    return bool(donated(tensors, [value]))


def cached(array):
    (cache := TensorCache(HostMemory(1 << 30))).add(1, array)
    return array, cache


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda x: [x], True),
        (lambda x: [x.reshape(2, -1)], True),
        (lambda x: [x.copy()], True),
        (lambda x: [x, x], False),
        (lambda x: [x, x[:1]], False),
        (lambda x: [x, x.data], False),
        (lambda x: [(own := x.copy()).reshape(2, -1), own], False),
        (lambda x: [x[1:]], False),
        (lambda x: [x.reshape(2, -1).T], False),
        (lambda x: [np.frombuffer(x.tobytes())], False),
        (lambda x: [np.frombuffer(x.data), x], False),
        (lambda x: [np.frombuffer(shared := bytearray(64)), shared], False),
        (cached, False),
    ],
)
def test_only_a_whole_buffer_with_one_holder_is_donated(make, expected):
    assert is_donated(make) == expected
