from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import ndwire
import ndwire.array_api as xp
from support.clusters import Cluster, await_members, members
from support.numerics import assert_same
from support.profiles import here, on, saved, steps
from support.servers import eventually, fake_gpus

MIB = 1 << 20
X = np.random.default_rng(0).standard_normal((900, 900))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pair")) as cluster:
        cluster.add(2, "--memory-limit=600MiB")
        yield cluster


@pytest.fixture
def join(pair, serve):
    def start(*flags):
        server = serve(f"--cluster={pair.address}", *flags)
        await_members(server, 2)
        return server

    return start


def done_by(server, work):
    """How many graphs the server ran, and then each worker."""
    before = [worker.completed for worker in server.client.info().workers]
    work()
    return [w.completed - n for w, n in zip(server.client.info().workers, before, strict=True)]


def test_small_work_stays_in_the_server_and_large_tensors_on_the_workers(join):
    server = join()
    client = server.client
    small, large = client.put(X[0]), client.put(X)
    assert done_by(server, lambda: client.call("negative", X)) == [1, 0, 0]
    assert done_by(server, (small * 2).sum().wait) == [1, 0, 0]
    assert sorted(done_by(server, lambda: client.call("matmul", X, X))) == [0, 0, 1]
    chain = large
    for _ in range(100):
        chain = chain + 1
    where = done_by(server, chain.wait)
    assert (where[0], sum(where)) == (0, 1)
    sent = client.stats().bytes_received
    for _ in range(5):
        assert done_by(server, lambda: (chain * large).wait()) == where
    total = chain.sum().wait()
    assert done_by(server, lambda: float(total + 1)) == [1, 0, 0]
    assert client.stats().bytes_received - sent < 10_000
    assert server.worker().memory_used_bytes < 1.5 * X.nbytes
    assert_same(chain.numpy(), X + 100, ulps=256)
    chain = large = None
    eventually(lambda: sum(worker.memory_used_bytes for worker in members(server)) < 10_000)
    eventually(lambda: client.info().disk_used_bytes == 0)


def test_a_profile_has_a_workers_steps_on_the_clients_clock(join, tmp_path):
    server = join()
    client = server.client
    with client.profile() as profile:
        _, call = client.call("matmul", X, X), here()
        _, batch = xp.sort(client.put(X)), here()
    assert steps(profile) == {("matmul", call): 1, ("sort", batch): 1}
    assert set(on(profile, call).devices) <= {f"cpu@{each.name}" for each in members(server)}
    slices = {each["name"]: each for each in saved(profile, tmp_path)}
    step, wait = slices["matmul"], slices["Call"]
    assert wait["ts"] < step["ts"] + step["dur"] / 2 < wait["ts"] + wait["dur"]


def test_heavy_branches_run_side_by_side(join):
    server = join()
    x = server.client.put(X)

    def both(x, xp):
        shared = x @ x.T / 900 + xp.ones_like(x)
        left, right = xp.linalg.svdvals(shared), xp.linalg.svdvals(shared + x)
        return xp.sum(left) * xp.max(right)

    result = both(x, xp)
    local, *remote = done_by(server, result.wait)
    assert min(remote) >= 1
    assert local + sum(remote) <= 6
    assert float(result) == pytest.approx(both(X, np))
    values, failed = xp.linalg.eigvalsh(x + x.T), xp.linalg.cholesky(-(x @ x.T))
    assert_same(values.numpy(), np.linalg.eigvalsh(X + X.T), ulps=1e3)
    with pytest.raises(ndwire.InvalidArgument, match="cholesky"):
        (failed + 1).numpy()
    nodes = [("matmul", ["x", "x"], ["a"]), ("matmul", ["y", "y"], ["b"])]
    reply = server.raw.run(
        nodes, {"x": X.astype("f4")[:700, :700], "y": X[:700, :700]}, outputs=["a", "b"]
    )
    assert_same(
        server.raw.download(reply.outputs["b"].held.handle), X[:700, :700] @ X[:700, :700], ulps=64
    )


@pytest.mark.slow
def test_a_session_holds_more_than_the_server_and_the_workers_spill(join):
    server = join("--memory-limit=64MiB")
    client = server.client
    uploaded = [client.put(np.full(16 * MIB, n, "int8")) for n in range(8)]
    computed = [(xp.broadcast_to(uploaded[0], (3, 16 * MIB)) + n).wait() for n in range(24)]
    assert [int((x + 1).max()) for x in uploaded] == [*range(1, 9)]
    assert [int(x.min()) for x in computed] == [*range(24)]
    assert computed[3].numpy()[-1, -1] == 3
    assert psutil.Process(server.process.pid).memory_info().rss < 300 * MIB
    with pytest.raises(
        ndwire.ResourceExhausted, match=r"on the worker tcp://.* needs 1.004 GiB, but its"
    ):
        (xp.broadcast_to(uploaded[0], (64, 16 * MIB)) + 1).wait()


def test_the_spool_is_under_the_quota_and_names_outlive_it(join, serve):
    server = join("--disk-limit=10MiB")
    held = server.client.put(X)
    with pytest.raises(ndwire.ResourceExhausted, match="--disk-limit"):
        server.client.put(X)
    server.client.tensors.put("w", held)
    server.client.put(X[:100]).wait()
    server.process.kill()
    server.process.wait()
    again = serve(data=server.data)
    assert_array_equal(again.client.tensors.get("w").numpy(), X)
    assert len(list((server.data / "blobs").iterdir())) == 1


def test_a_named_tensor_goes_to_the_workers_once(join):
    server = join("--local-work=0")
    server.client.tensors.put("w", X)
    for _ in range(2):
        assert server.raw.call("max", inputs={"x": {"stored": "w"}}).outputs
        for path in (server.data / "blobs").iterdir():
            path.write_bytes(b"")
    assert max(worker.memory_used_bytes for worker in members(server)) >= X.nbytes
    server.client.tensors.delete("w")
    eventually(lambda: max(worker.memory_used_bytes for worker in members(server)) < X.nbytes)


def test_a_job_with_a_shared_value_uses_every_worker(join):
    server = join()
    items = [X[:, :600] * n for n in range(12)]

    def run():
        job = server.client.jobs.submit(lambda x, w: (w @ x).sum(), items, shared={"w": X})
        got = [item.value for item in job.results()]
        assert got == pytest.approx([(X @ X[:, :600]).sum() * n for n in range(12)])

    local, *remote = done_by(server, run)
    assert (local, min(remote) > 0) == (0, True)


def test_a_deadline_stops_the_work_on_the_worker(join):
    server = join()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(server.client.call, "spectral_norm", X, power_iters=10**9, timeout=2)
        eventually(lambda: sum(worker.active for worker in members(server)) == 1)
        assert isinstance(call.exception(), ndwire.DeadlineExceeded)
    eventually(lambda: not any(worker.active for worker in members(server)))


def test_gpu_workers(start, tmp_path):
    cluster, server = start(1)
    client = server.client
    with pytest.raises(ndwire.InvalidArgument, match="no device 'cuda', only cpu"):
        client.call("negative", 1, device="cuda")
    # As dask-cuda starts its second worker.
    env = {**fake_gpus(tmp_path, 2), "NDWIRE_DEVICES": "auto", "CUDA_VISIBLE_DEVICES": "1,0"}
    cluster.add(env=env)
    assert sorted(worker.device for worker in await_members(server, 2)) == ["cpu", "cuda:1"]
    assert server.raw.call("negative", {"x": 1}, options={"device": "cuda"}).device == "cuda:1"
    assert server.raw.call("negative", {"x": 1}).device == "cpu"
    assert client.call("matmul", X, X).shape == X.shape
    job = client.jobs.submit("det", [np.eye(2)] * 9, device="cuda:1")
    assert [item.value for item in job.results()] == [1] * 9
    assert server.worker("cuda:1").completed == 3
    weight = client.put(X[:200], device="cuda")
    x = weight
    for _ in range(40):
        x = (x + weight).wait()
    gpu = server.worker("cuda:1")
    assert gpu.completed >= 44
    eventually(lambda: server.worker("cuda:1").memory_used_bytes == 2 * X[:200].nbytes)
    assert_same(
        xp.abs(xp.linalg.eigvals(x[:3, :3])).sum().numpy(),
        np.abs(np.linalg.eigvals(41 * X[:3, :3])).sum(),
        ulps=64,
    )
    (tmp_path / "poison-0").touch()
    assert_same((x @ x.T).numpy()[0], 41**2 * X[0] @ X[:200].T, ulps=1e3)


def test_dropped_uploads_leave_the_spool_and_the_shortcut_stays_on(join):
    server = join("--disk-limit=60MiB", "--memory-limit=40MiB")
    client, batch = server.client, np.ones((16, 50_000))
    total, held = client.put(batch[0]), [client.put(X) for _ in range(4)]
    for _ in range(8):
        total = (total + client.put(batch).sum(axis=0)).wait()
    assert (total.numpy()[0], len(held)) == (129, 4)
    assert done_by(server, lambda: (client.put(X[0]) + 1).wait()) == [1, 0, 0]
    server.process.terminate()
    assert (server.process.wait(), list((server.data / "blobs").iterdir())) == (0, [])


def test_work_goes_to_a_worker_that_has_the_memory(start):
    cluster, server = start(1)
    cluster.add(1, "--memory-limit=300MiB")
    await_members(server, 2)
    job = server.client.jobs.submit(
        lambda x: (xp.broadcast_to(x, (240 * MIB,)) + 1).max(), np.ones(3, "i1")
    )
    assert [item.value for item in job.results()] == [2] * 3


def test_metrics_cover_the_workers_and_their_ops(join):
    server = join("--local-work=0")
    held = (server.client.put(X) + 1).wait()
    metrics, workers = server.metrics(), members(server)
    assert [metrics["worker_up", "cpu", worker.name] for worker in workers] == [1, 1]
    used = [metrics["worker_memory_used_bytes", "cpu", worker.name] for worker in workers]
    assert max(used) >= held.nbytes == metrics["resident_bytes", "workers"]
    assert metrics["ops_total", "cpu", "add"] == 1


def test_workers_run_a_job_whose_shapes_depend_on_elements(join):
    server, items = join(), [X[0], -abs(X[1]), X[2], X[:3]]
    job = server.client.jobs.submit(lambda x: (x[x > 0], x[x > 0].max()), items)
    for item, x in zip(job.results(), items, strict=True):
        if item.index == 1:
            assert isinstance(item.error, ndwire.InvalidArgument)
        else:
            assert_array_equal(item.value[0], x[x > 0])
            assert item.value[1] == x.max()
    assert sum(worker.completed for worker in server.client.info().workers[1:])
