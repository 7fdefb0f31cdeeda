"""An output folder through kills and damage."""

import random
import shutil
import signal
from functools import partial
from itertools import count

import grpc
import numpy as np
import pytest

import ndwire
from ndwire.v1 import job_pb2, job_service_pb2_grpc
from support.output_folders import (
    assert_complete,
    assert_holds,
    mixed_items,
    read_failures,
    read_shards,
    run_through_kills,
)
from support.servers import SCRIPTS, eventually


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def test_kills_while_it_is_written_leave_each_item_there_once(serve, folder):
    (items, *outcome), points = mixed_items(24), random.Random(0)
    steps = iter([points.randint(2, 22) for _ in range(4)])
    flags, check = [f"--mount-rw=out={folder}"], partial(read_shards, folder)
    job, kills = run_through_kills(serve, flags, items, steps, check)
    assert kills >= 3
    assert_complete(job, folder, *outcome)


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(3))
def test_kills_at_random_moments_leave_each_item_there_once(serve, folder, seed):
    (items, *outcome), points = mixed_items(1200), random.Random(seed)
    seconds = iter([points.uniform(0.8, 1.6) for _ in range(12)])
    flags, check = [f"--mount-rw=out={folder}"], partial(read_shards, folder)
    job, kills = run_through_kills(serve, flags, items, iter(()), check, seconds=seconds)
    assert kills >= 2
    assert_complete(job, folder, *outcome)


def computed_but_unwritten(serve, folder, items):
    """Gives the data directory of a job whose items are done, and whose folder is empty."""
    server = serve(f"--mount-rw=out={folder}")

    def blocking():
        (folder / "00000-0000000000000000.safetensors").touch()
        yield from items

    job = server.client.jobs.submit("cumulative_sum", blocking(), output="out")
    eventually(lambda: job.refresh().obstacle)
    assert "from another job" in str(job.info.obstacle)
    server.process.terminate()
    server.process.wait()
    next(folder.iterdir()).unlink()
    return server.data, job.id


@pytest.mark.stress
@pytest.mark.timeout(600)
def test_a_kill_at_each_step_leaves_each_item_there_once(serve, folder, tmp_path):
    items, *outcome = mixed_items(9)
    data, job_id = computed_but_unwritten(serve, folder, items)
    start = partial(serve, f"--mount-rw=out={folder}", program=SCRIPTS / "small_shards.py")
    for step in count(1):
        copy = shutil.copytree(data, tmp_path / "copy")
        with start(data=copy, env={"CRASH_AFTER_STEPS": str(step)}) as server:
            # The SDK would keep trying to reach a server that has died.
            stub = job_service_pb2_grpc.JobServiceStub(server.raw.channel)
            try:
                reply = stub.WaitJob(job_pb2.WaitJobRequest(id=job_id, seconds=30))
                assert reply.job.HasField("finished_time")
                break
            except grpc.RpcError:
                assert server.process.wait(10) == -signal.SIGKILL
        read_shards(folder)
        with start(data=copy) as server:
            job = server.client.jobs.get(job_id).wait(progress=False)
            assert_complete(job, folder, *outcome)
        for path in (copy, folder):
            shutil.rmtree(path)
        folder.mkdir()
    assert step > 25


def test_results_that_are_damaged_before_they_are_written_fail_there(serve, folder):
    data, job_id = computed_but_unwritten(serve, folder, [np.ones(3), np.ones(200_000)])
    for path in (data / "blobs").iterdir():
        path.write_bytes(path.read_bytes()[::-1])
    job = serve(f"--mount-rw=out={folder}", data=data).client.jobs.get(job_id).wait(progress=False)
    assert (job.state, job.info.succeeded, job.info.failed) == ("completed_with_failures", 1, 1)
    assert_holds(folder, {"0": np.arange(1.0, 4)})
    assert [(x["key"], x["reason"]) for x in read_failures(folder)] == [("1", "DATA_LOSS")]


def test_a_job_waits_for_a_mount_that_is_gone(serve, restart, folder):
    data, job_id = computed_but_unwritten(serve, folder, [np.ones(3)])
    server = serve(data=data)
    with pytest.raises(ndwire.NotFound, match=r"held up.*unknown mount 'out'"):
        server.client.jobs.get(job_id).wait(progress=False)
    assert server.client.jobs.get(job_id).cancel().state == "cancelled"
    restart(server, f"--mount-rw=out={folder}")
    eventually(lambda: len([*folder.iterdir()]) == 2)
    assert assert_holds(folder, {"0": np.arange(1.0, 4)})["state"] == "cancelled"
