"""An output folder through a kill at each step of writing it, and at random moments."""

import random
import shutil
import signal
from functools import partial
from itertools import count

import grpc
import pytest

from ndwire.v1 import job_pb2, job_service_pb2_grpc
from support.output_folders import (
    assert_complete,
    computed_but_unwritten,
    mixed_items,
    read_shards,
    run_through_kills,
)
from support.servers import SCRIPTS

pytestmark = [pytest.mark.stress, pytest.mark.timeout(600)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.mark.parametrize("seed", range(3))
def test_kills_at_random_moments_leave_each_item_there_once(serve, folder, seed):
    (items, *outcome), points = mixed_items(1200), random.Random(seed)
    seconds = iter([points.uniform(0.8, 1.6) for _ in range(12)])
    flags, check = [f"--mount-rw=out={folder}"], partial(read_shards, folder)
    job, kills = run_through_kills(serve, flags, items, iter(()), check, seconds=seconds)
    assert kills >= 2
    assert_complete(job, folder, *outcome)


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
