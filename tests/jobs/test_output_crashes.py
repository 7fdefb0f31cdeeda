"""An output folder through kills and damage."""

import random
from functools import partial

import numpy as np
import pytest

import ndwire
from support.output_folders import (
    assert_complete,
    assert_holds,
    computed_but_unwritten,
    mixed_items,
    read_failures,
    read_shards,
    run_through_kills,
)
from support.servers import eventually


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
