"""A new job of another's failed items."""

import asyncio
import json

import grpc
import numpy as np
import pytest
from test_formats import AGES, extract

import ndwire
from ndwire.v1 import job_pb2, job_service_pb2_grpc
from support.servers import SCRIPTS, Raw, command, eventually, fails

MIB = 1 << 20


def done(job):
    return job.wait(30, progress=False)


def stub_of(server):
    return job_service_pb2_grpc.JobServiceStub(Raw(server.address).channel)


def outcomes(job):
    return [(x.key, x.error.reason if x.error else x.value.tolist()) for x in job.results()]


def test_a_retry_outlives_its_client_a_restart_and_the_first_job(serve, restart):
    """The items that need too much memory succeed once the server has more."""
    server = serve("--memory-limit=16MiB")
    rng = np.random.default_rng(0)
    w = rng.standard_normal(2048)
    sizes = rng.choice([1, 2, 1000], 12).tolist()
    items = {f"k{n}": rng.standard_normal(size) for n, size in enumerate(sizes)}
    items["large"] = rng.standard_normal((1000, 200))
    server.client.tensors.put("w", w)

    def f(x, w, scale):
        sums = ndwire.op("cumulative_sum", x.reshape(len(x), -1)[:, :1] * w, axis=1)
        return sums[:, -1].sum() * scale

    options = {"name": "n", "priority": 3, "device": "cpu"}
    job = done(server.client.jobs.submit(f, items, shared={"w": "w", "scale": 2.0}, **options))
    failed = [key for key, x in items.items() if len(x) == 1000]
    assert [item.key for item in job.results() if item.error] == failed
    server.client.tensors.delete("w")
    second = done(job.retry())
    assert outcomes(second) == [(key, "MEMORY_LIMIT") for key in failed]
    job.delete()

    client = restart(server).client
    before = client.stats().bytes_sent
    third = client.jobs.get(second.id).retry()
    assert client.stats().bytes_sent - before < 1000
    client.jobs.get(second.id).delete()
    results = list(done(third).results())
    assert [(item.index, item.key) for item in results] == list(enumerate(failed))
    for item in results:
        x = items[item.key]
        want = 2 * (x.reshape(len(x), -1)[:, :1] * w).sum()
        assert item.value == pytest.approx(want)
    assert (third.state, third.name, third.info.priority) == ("succeeded", "n", 3)
    third.delete()
    eventually(lambda: client.info().disk_used_bytes == 0)


def test_scattered_failures_of_many_batches_keep_their_own_inputs(serve, restart):
    server = serve(program=SCRIPTS / "fussy.py")
    numbers = np.arange(9000)
    job = done(
        server.client.jobs.submit("cumulative_sum", (np.full(1 + n % 2, n) for n in numbers))
    )
    want = [(str(n), [n, 2 * n][: 1 + n % 2]) for n in numbers.tolist() if n % 100 in (0, 1, 4)]
    assert job.info.failed == len(want)
    assert outcomes(restart(server).client.jobs.get(job.id).retry()) == want


def test_only_what_a_retry_needs_takes_room(serve):
    client = serve().client
    eye = np.eye(512)

    def used(items):
        f = lambda x, y: ndwire.op("inv", x @ y).sum()  # noqa: E731
        job = done(client.jobs.submit(f, items, shared={"y": eye}))
        return job, client.info().disk_used_bytes // MIB

    job, size = used([eye] * 3)
    assert (job.info.failed, size) == (0, 0)
    job, size = used([eye, 0 * eye, eye])
    assert (job.info.failed, size) == (1, 4)
    again = done(job.retry())
    assert client.info().disk_used_bytes // MIB == 4
    job.delete()
    again.delete()
    eventually(lambda: client.info().disk_used_bytes < MIB)


def test_a_repeated_request_makes_one_whole_job_though_the_server_is_killed(serve):
    first = serve()
    job = done(first.client.jobs.submit("inv", np.ones((9000, 1)), request_id="taken"))
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "names another submission"):
        stub_of(first).RetryJob(job_pb2.RetryJobRequest(id=job.id, request_id="taken"))
    request = job_pb2.RetryJobRequest(id=job.id, request_id="r")
    first.process.kill()
    first.process.wait()
    dying = serve(program=SCRIPTS / "crashing.py", data=first.data, env={"CRASH_AFTER_STEPS": "30"})
    with pytest.raises(grpc.RpcError):
        stub_of(dying).RetryJob(request)
    dying.process.wait()
    server = serve(data=first.data)
    stub = stub_of(server)
    (cut_off,) = server.client.jobs.list("submitting")
    assert 0 < cut_off.info.items < 9000
    assert [stub.RetryJob(request).job.id for _ in range(2)] == [cut_off.id] * 2
    assert [item.key for item in cut_off.results()] == list(map(str, range(9000)))


def test_a_retry_that_does_not_fit_leaves_nothing_behind(serve):
    client = serve("--disk-limit=7MiB").client
    job = done(client.jobs.submit("inv", np.ones((16, 2**15))))
    before = client.info().disk_used_bytes
    with pytest.raises(ndwire.ResourceExhausted, match="--disk-limit"):
        job.retry()
    assert [each.id for each in client.jobs.list()] == [job.id]
    eventually(lambda: client.info().disk_used_bytes == before)


def test_items_that_were_never_sent_fail_as_before(client):
    job = done(client.jobs.submit("inv", {"a": np.eye(2), "text": "x", "b": np.zeros((2, 2))}))
    errors = [(item.key, str(item.error)) for item in job.results() if item.error]
    assert [key for key, _ in errors] == ["text", "b"]
    assert [(item.key, str(item.error)) for item in job.retry().results()] == errors


def test_jobs_that_have_nothing_to_retry(client):
    empty = done(client.jobs.submit("negative", [1])).retry()
    assert (empty.state, empty.info.items) == ("succeeded", 0)
    job = client.jobs.submit("spectral_norm", ["x", np.eye(2)], attrs={"power_iters": 10**12})
    with pytest.raises(ndwire.InvalidArgument, match=r"is still .*; wait for it") as raised:
        job.retry()
    assert raised.value.reason == "NOT_RETRIABLE"
    with pytest.raises(ndwire.InvalidArgument, match="was cancelled"):
        job.cancel().retry()
    job.delete()
    with pytest.raises(ndwire.NotFound):
        job.retry()


def test_a_job_of_the_first_release_has_lost_its_inputs(serve, tmp_path):
    jobs = serve(*AGES, data=extract(1, tmp_path)).client.jobs
    (job,) = jobs.list("completed_with_failures")
    with pytest.raises(ndwire.InvalidArgument, match=r"no longer has the inputs of 1 .* 0\.1"):
        job.retry()


def test_asyncio(server):
    async def main():
        async with ndwire.aio.connect(server.address) as client:
            job = await client.jobs.submit("inv", [np.eye(2), np.zeros((2, 2))])
            again = await (await job.wait(progress=False)).retry()
            return [(item.index, item.key) async for item in again.results()]

    assert asyncio.run(main()) == [(0, "1")]


def test_the_command(server):
    job = done(server.client.jobs.submit("inv", [np.eye(2), np.zeros((2, 2))]))
    env = {"NDWIRE_ADDRESS": server.address}
    result = command("job", "retry", job.id, env=env)
    assert result.returncode == 0
    assert outcomes(server.client.jobs.get(result.stdout.strip())) == [("1", "BAD_VALUE")]
    result = command("job", "retry", job.id, "--wait", "--json", env=env)
    assert (result.returncode, json.loads(result.stdout)["failed"]) == (1, 1)
