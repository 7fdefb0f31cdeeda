import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from distributed import Client
from huggingface_hub import hf_hub_download
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

import ndwire
import ndwire.array_api as xp
from ndwire_server.backends.dask.task import resource
from support.clusters import await_members, members
from support.numerics import assert_same
from support.servers import SCRIPTS, command, eventually

RIGGED = SCRIPTS / "rigged_worker.py"
X = np.random.default_rng(0).standard_normal((300, 300))


def kill_the_one_that_waits(cluster):
    eventually(lambda: any(cluster.folder.glob("waiting-*")))
    mark = next(cluster.folder.glob("waiting-*"))
    cluster.kill(next(w.address for w in cluster.workers if mark.name == f"waiting-{w.pid}"))
    (cluster.folder / "go").touch()


@pytest.mark.parametrize("size", [3, 400_000], ids=["inline", "scattered"])
def test_a_worker_killed_in_a_call(start, size):
    cluster, server = start(2, program=RIGGED)
    x = np.full(size, 777)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(server.client.call, "cumulative_sum", x)
        kill_the_one_that_waits(cluster)
        assert_array_equal(call.result(30), np.cumsum(x))


def test_a_worker_killed_in_a_job(start):
    cluster, server = start(2, program=RIGGED)
    items = [np.full(100_000 + n, n) for n in range(770, 785)]
    job = server.client.jobs.submit("cumulative_sum", items)
    kill_the_one_that_waits(cluster)
    for item, x in zip(job.results(), items, strict=True):
        assert_array_equal(item.value, np.cumsum(x))


def test_tensors_outlive_every_worker_that_held_them(start):
    cluster, server = start(1)
    client = server.client
    client.tensors.put("w", X.T)
    uploaded, named, small = client.put(X), client.tensors.get("w"), client.put(X[0])
    computed = (uploaded @ named).wait()
    # Their input is freed, and they share a task.
    first, second = (lambda x: (x + small, x * computed))(client.put(2 * X))
    client.get(first[0, 0], second[0, 0])
    made = xp.ones((400, 400), device=uploaded.device).wait()
    assert members(server)[0].memory_used_bytes > 5 * X.nbytes
    for _ in range(2):
        held_by = cluster.workers[-1]
        cluster.add()
        await_members(server, 2)
        cluster.kill(held_by.address)
        got = client.get(uploaded, named, computed, first, second, made, second - uploaded)
        product = 2 * X * (X @ X.T)
        wants = X, X.T, X @ X.T, 2 * X + X[0], product, np.ones((400, 400)), product - X
        for each, want in zip(got, wants, strict=True):
            assert_same(each, want, ulps=64)


@pytest.mark.parametrize("side", [100, 300], ids=["on the server", "on a worker"])
def test_an_updated_array_is_computed_again_from_its_old_elements(start, side):
    cluster, server = start(1)
    want = X[:side, :side].copy()
    a, wide = (server.client.put(want) * 1).wait(), server.client.put(np.ones((side, 1000)))
    products = []
    for row in range(3):
        products.append(((a @ wide).wait(), want @ np.ones((side, 1000))))
        a[row, :] += 1
        want[row] += 1
        a.wait()
    cluster.kill(cluster.workers[0].address)
    cluster.add()
    assert_array_equal(a.numpy(), want)
    for product, expected in products:
        np.testing.assert_allclose(product.numpy(), expected, atol=1e-9)


@pytest.mark.slow
def test_a_long_loop_keeps_a_short_history(start):
    cluster, server = start(1)
    x, step = server.client.put(np.zeros(50_000)), server.client.put(np.ones(50_000))
    remembered = []

    def count(dask_scheduler):
        spans = dask_scheduler.extensions["spans"].spans.values()
        return len(dask_scheduler.tasks), sum(len(span.groups) for span in spans)

    with Client(cluster.address, set_as_default=False) as dask:
        for index in range(10_000):
            x = x + step
            if index % 50 == 0:
                x.wait()
            if index % 500 == 0:
                remembered.append(dask.run_on_scheduler(count))
    x.wait()
    assert members(server)[0].completed >= 200
    assert (np.max(remembered, axis=0) < [50, 150]).all()
    assert server.client.info().disk_used_bytes <= 3 * x.nbytes
    cluster.kill(cluster.workers[0].address)
    cluster.add()
    assert_array_equal(x.numpy(), np.full(50_000, 10_000))
    assert 0 < members(server)[0].completed <= 33


def test_with_no_workers_calls_fail_and_jobs_wait(start):
    cluster, server = start(1, "--worker-timeout=0.5s")
    client = server.client
    held = (client.put(X) + 1).wait()
    cluster.kill(cluster.workers[0].address)
    await_members(server, 0)
    began = time.monotonic()
    with pytest.raises(ndwire.DeadlineExceeded, match="the cluster has no worker"):
        client.call("negative", X, timeout=1.5)
    assert time.monotonic() - began > 1
    for work in (lambda: client.call("negative", X), held.numpy, (held + 1).numpy):
        with pytest.raises(ndwire.Unavailable, match="start one with `ndwire worker`"):
            work()
    job = client.jobs.submit("negative", [1, 2])
    eventually(lambda: "no worker" in str(job.refresh().obstacle))
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.call, "negative", 1, timeout=60)
        cluster.add()
        assert call.result() == -1
    eventually(lambda: job.state == "succeeded")
    assert [item.value for item in job.results()] == [-1, -2]
    assert_array_equal(held.numpy(), X + 1)


def test_a_restart_of_the_scheduler(start):
    cluster, server = start(1, "--memory-limit=3MiB", program=RIGGED)
    client = server.client
    doomed = (client.put(X) + 1).wait()
    (spooled,) = (server.data / "blobs").iterdir()
    kept = (client.put(X) + 2).wait()
    job = client.jobs.submit("cumulative_sum", [np.full(3, 777), np.ones(2, int)])
    eventually(lambda: any(cluster.folder.glob("waiting-*")))
    spooled.unlink()
    # This pushes the server's own copies out of its memory.
    client.put(np.ones(5 << 19, "i1"))
    cluster.scheduler.kill()
    eventually(lambda: "cannot reach the scheduler" in server.log)
    with pytest.raises(ndwire.DeadlineExceeded, match=r"the scheduler at .* cannot be reached"):
        client.call("negative", 1, timeout=0.5)
    (cluster.folder / "go").touch()
    cluster.start_scheduler()
    cluster.add()
    assert [item.value.tolist() for item in job.wait(60).results()] == [[777, 1554, 2331], [1, 2]]
    assert_array_equal(kept.numpy(), X + 2)
    with pytest.raises(ndwire.SessionLost, match="was lost with a worker or the scheduler"):
        doomed.numpy()
    assert_array_equal((kept * 2).numpy(), 2 * X + 4)


def keep_two_workers(cluster, until):
    """As nannies would."""
    while not until():
        if missing := 2 - sum(worker.poll() is None for worker in cluster.workers):
            cluster.add(missing, program=RIGGED)
        time.sleep(0.05)
    return sum(worker.poll() is not None for worker in cluster.workers)


def test_a_call_that_kills_workers_fails_and_the_cluster_lives(start):
    cluster, server = start(2, program=RIGGED)
    held = (server.client.put(X) + 1).wait()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(server.client.call, "cumulative_sum", [666])
        assert 3 <= keep_two_workers(cluster, call.done) <= 12
    assert call.exception().reason == "CRASHED"
    cluster.add()
    assert_array_equal(held.numpy(), X + 1)


def test_a_task_left_with_no_worker_runs_on_the_next_to_join(start):
    """The server may never see the gap, if one worker follows another quickly."""
    cluster, _ = start(0)
    with Client(cluster.address, set_as_default=False) as dask:
        task = dask.submit(abs, -3, resources={resource("cpu"): 1})
        eventually(lambda: "no-worker" in str(dask.story(task.key)))
        cluster.add()
        assert task.result(15) == 3


@pytest.mark.slow
def test_an_item_that_kills_workers_fails_alone(start):
    cluster, server = start(2, program=RIGGED)
    job = server.client.jobs.submit("cumulative_sum", np.arange(660, 670).reshape(-1, 1))
    assert keep_two_workers(cluster, lambda: job.refresh().finished) == 6
    results = [item.error.reason if item.error else item.value[0] for item in job.results()]
    assert results == [*range(660, 666), "CRASHED", *range(667, 670)]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_what_a_client_sends_is_never_unpickled(start, tmp_path):
    _, server = start(2)
    mark = tmp_path / "unpickled"
    payload = pickle.dumps(Touch(mark), 0)
    for size in (len(payload), 3 << 20):
        x = np.frombuffer(payload.ljust(size), np.uint8)
        assert_array_equal(server.client.call("positive", x), x)
        assert_array_equal(xp.flip(xp.flip(server.client.put(x)).wait()).numpy(), x)
        (item,) = server.client.jobs.submit("positive", {payload.decode(): x}).results()
        assert (item.key, item.value.tobytes()) == (payload.decode(), x.tobytes())
    assert not mark.exists()
    pickle.loads(payload)
    assert mark.exists()


@pytest.mark.download
def test_a_real_checkpoint_with_a_worker_killed(start):
    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    cluster, server = start(2)
    submitted = command(
        "job", "submit", "matrix_rank", path, "--ndim=2", "--address", server.address
    )
    job = server.client.jobs.get(submitted.stdout.split()[0])
    eventually(lambda: any(worker.active for worker in members(server)))
    cluster.kill(max(members(server), key=lambda worker: worker.active).name)
    assert job.state == "running"
    matrices = {name: w for name, w in load_file(path).items() if w.ndim == 2}
    wants = {f"model.safetensors:{n}": np.linalg.matrix_rank(w) for n, w in matrices.items()}
    assert {item.key: item.value for item in job.results()} == wants


def test_a_loop_on_a_tensor_larger_than_the_server_is_cut_too(start):
    cluster, server = start(1, "--memory-limit=1MiB")
    x = (xp.broadcast_to(server.client.put(np.arange(1000.0)), (200, 1000)) + 0).T
    for _ in range(36):
        x = (x + 1).T.wait()
    cluster.kill(cluster.workers[0].address)
    cluster.add()
    assert_array_equal(x.sum(axis=1).numpy(), 200 * (np.arange(1000) + 36))
    assert members(server)[0].completed < 10


def test_retired_workers_are_no_crashes(start):
    cluster, server = start(4, program=RIGGED)
    job = server.client.jobs.submit("cumulative_sum", [[777]])
    with Client(cluster.address, set_as_default=False) as dask:
        for _ in range(3):
            eventually(lambda: any(cluster.folder.glob("waiting-*")))
            (mark,) = cluster.folder.glob("waiting-*")
            mark.unlink()
            worker = next(w for w in cluster.workers if mark.name == f"waiting-{w.pid}")
            dask.retire_workers([worker.address])
    eventually(lambda: any(cluster.folder.glob("waiting-*")))
    (cluster.folder / "go").touch()
    assert ([item.value for item in job.results()], "died" in server.log) == ([777], False)


def test_a_worker_that_refuses_data_holds_a_job_up(start):
    _, server = start(1, env={"DASK_DISTRIBUTED__WORKER__BLOCKED_HANDLERS": "['update_data']"})
    job = server.client.jobs.submit("max", [np.ones(1 << 20)])
    with pytest.raises(ndwire.Unavailable, match=r"cannot exchange data .* tcp://"):
        server.client.call("max", np.ones(1 << 20))
    eventually(lambda: job.refresh().obstacle)
    assert (job.info.obstacle.reason, job.info.failed) == ("CLUSTER_FAILED", 0)
