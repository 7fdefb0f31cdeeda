"""A GPU keeps copies of the host's tensors that are reused, and never serves a stale one."""

import gc

import numpy as np
import pytest

import ndwire
from ndwire.wire.buffers import BufferPool
from ndwire_server.backends.cuda.copies import DeviceCopies
from support.gpu_counts import counted
from support.servers import Server, array, command, eventually, fake_gpus

MIB = 1 << 20
SHAPE = (512, 512)
"""Of float32, this is 1 MiB."""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Starts a server for each GPU memory limit, once."""
    started = {}

    def server_with(limit):
        if limit not in started:
            folder = tmp_path_factory.mktemp("copies")
            flags = "--devices=auto", f"--gpu-memory-limit={limit}"
            started[limit] = Server(folder, *flags, env=fake_gpus(folder))
        server = started[limit]
        for tensor in server.client.tensors.list():
            server.client.tensors.delete(tensor.name)
        eventually(lambda: not cached(server) and not server.worker("cuda:0").memory_used_bytes)
        return server

    yield server_with
    for server in started.values():
        with server:
            assert "Traceback" not in server.log, server.log


@pytest.fixture
def roomy(servers):
    return servers("1GiB")


@pytest.fixture
def tight(servers):
    return servers("8MiB")


def cached(server):
    return server.worker("cuda:0").memory_cached_bytes


def store(server, name, value, shape=SHAPE):
    server.client.tensors.put(name, np.full(shape, value, "float32"))


def largest(server, name):
    """A stored tensor's largest element as the GPU finds it, and the MiB that were sent there."""
    with counted(server) as counts:
        reply = server.raw.call("max", inputs={"x": {"stored": name}}, options={"device": "cuda"})
    return array(reply.outputs["out"]), counts.bytes_to_device // MIB


def test_a_repeated_product_moves_to_the_gpu_and_its_weight_is_sent_once(roomy):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-2, 3, (rows, 4096)).astype("float32") for rows in (256, 4096))
    roomy.client.tensors.put("w", w)
    weight, before = roomy.client.tensors.get("w"), roomy.worker("cuda:0").completed
    with counted(roomy) as counts:
        for _ in range(30):
            product = roomy.client.call("matmul", x, weight)
            if (runs := roomy.worker("cuda:0").completed - before) == 2:
                break
    assert runs == 2
    assert (product[:4] == x[:4] @ w).all()
    assert (counts.bytes_to_device, counts.bytes_to_host) == (w.nbytes + 2 * x.nbytes, 2 * x.nbytes)
    # The weight's pieces, and then for each run: its upload, its kernels twice, and its download.
    assert counts.syncs <= 8 + 2 * 5
    eventually(lambda: cached(roomy) == w.nbytes)
    assert roomy.metrics()["worker_memory_cached_bytes", "cuda:0", "local/cuda:0"] == w.nbytes
    assert "and 64 MiB cached" in command("status", "--address", roomy.address).stdout


def test_work_that_is_not_worth_one_transfer_moves_once_its_weight_has_been_reused(roomy):
    store(roomy, "w", 1, (4096, 4096))
    inputs, devices = {"y": {"stored": "w"}}, []
    with counted(roomy) as counts:
        while devices[-3:] != ["cuda:0"] * 3:
            assert len(devices) < 500
            reply = roomy.raw.call("matmul", {"x": np.ones((4, 4096), "float32")}, inputs=inputs)
            devices.append(reply.device)
            assert (array(reply.outputs["out"]) == 4096).all()
    assert devices[0] == "cpu"
    assert counts.bytes_to_device // MIB == 64


def test_a_jobs_shared_input_is_sent_once(roomy):
    w = np.ones((1024, 1024), "float32")
    items = [np.full((rows, 1024), rows, "float32") for rows in range(1, 6)]
    with counted(roomy) as counts:
        job = roomy.client.jobs.submit("matmul", items, shared={"y": w}, device="cuda")
        job.wait(progress=False)
    assert [item.value[0, 0] for item in job.results()] == [1024 * rows for rows in range(1, 6)]
    assert counts.bytes_to_device == w.nbytes + sum(x.nbytes for x in items)
    job.delete()


def test_a_replaced_name_has_no_stale_copy(roomy):
    for value in (1, 2, 3):
        store(roomy, "w", value)
        assert [largest(roomy, "w") for _ in range(3)] == [(value, 1), (value, 0), (value, 0)]
        assert cached(roomy) == MIB


def test_a_sessions_array_has_no_stale_copy_after_it_is_overwritten_in_place(roomy):
    with ndwire.connect(roomy.address) as client:
        a = client.put(np.zeros(SHAPE, "float32"))
        for value in (1, 2, 3):
            a[value, :] = value
            assert float(a[value, 0]) == value
            with counted(roomy) as counts:
                assert [client.call("max", a, device="cuda") for _ in range(3)] == [value] * 3
            assert counts.bytes_to_device == MIB


def test_a_run_never_writes_to_a_copy(roomy):
    store(roomy, "w", 1, (1500, 1500))
    assert largest(roomy, "w") == (1, 8)
    with ndwire.connect(roomy.address) as client:
        ones = client.put(np.ones((1500, 1500), "float32"), device="cuda")
        w = client.tensors.get("w")
        with counted(roomy) as counts:
            w[0, :] = 7
            assert float((w @ ones).max()) == 7 * 1500
    assert counts.library_calls
    assert largest(roomy, "w") == (1, 0)


def test_a_copy_that_a_kept_result_views_is_no_longer_counted_as_evictable(roomy):
    store(roomy, "w", 5)
    with ndwire.connect(roomy.address) as client:
        moved = client.tensors.get("w").to_device("cuda")
        assert client.call("max", moved) == 5
        worker = roomy.worker("cuda:0")
        assert (worker.memory_used_bytes, worker.memory_cached_bytes) == (MIB, 0)


def test_the_least_recently_used_copy_makes_way(tight):
    for value, name in enumerate("abc"):
        store(tight, name, value, (1024, 512))
        largest(tight, name), largest(tight, name)
    assert (largest(tight, "a"), cached(tight)) == ((0, 0), 6 * MIB)
    x = np.ones((768, 512), "float32")
    assert (tight.client.call("negative", x, device="cuda") == -1).all()
    assert [largest(tight, name) for name in "acb"] == [(0, 0), (2, 0), (1, 2)]
    # This needs nearly all of the GPU.
    x = np.ones((1900, 512), "float32")
    assert (tight.client.call("negative", x, device="cuda") == -1).all()
    assert (cached(tight), tight.worker("cuda:0").cpu_fallbacks) == (0, 0)


def test_tensors_that_are_used_once_do_not_displace_one_that_is_reused(tight):
    store(tight, "w", 9, (1024, 512))
    largest(tight, "w"), largest(tight, "w")
    for value in range(10):
        store(tight, f"once-{value}", value)
        assert largest(tight, f"once-{value}") == (value, 1)
    assert (cached(tight), largest(tight, "w")) == (3 * MIB, (9, 0))


def test_copies_make_way_for_a_library_that_allocates_by_itself(tight):
    store(tight, "w", 1)
    largest(tight, "w"), largest(tight, "w")
    (fault := tight.data.parent / "library-oom-0").touch()
    assert tight.client.call("det", 2 * np.eye(2), device="cuda") == pytest.approx(4)
    assert (fault.exists(), cached(tight)) == (False, 0)


def test_a_copy_goes_with_its_array_though_the_pool_lends_the_same_memory_again():
    pool, copies = BufferPool(4 * MIB), DeviceCopies(64 * MIB)
    first = pool.empty(SHAPE, np.dtype("float32"))
    address = first.ctypes.data
    copies.note_use(first)
    copies.add_awaited(first, "its copy")
    assert copies.idle_bytes == MIB
    gc.disable()
    try:
        del first
        assert copies.idle_bytes == 0
    finally:
        gc.enable()
    second = pool.empty(SHAPE, np.dtype("float32"))
    copies.note_use(second)
    assert (second.ctypes.data, copies.read(second)) == (address, None)
