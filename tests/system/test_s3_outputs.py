"""Jobs that write their results to S3, against MinIO."""

import random
import shutil

import numpy as np
import pytest

import ndwire
from support.output_folders import (
    assert_complete,
    assert_holds,
    mixed_items,
    read_shards,
    run_through_kills,
)
from support.s3 import S3
from support.servers import eventually

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as running:
        yield running


def download(s3, prefix, tmp_path):
    shutil.rmtree(folder := tmp_path / "downloaded", ignore_errors=True)
    folder.mkdir()
    for each in s3.store.list(prefix).collect():
        data = s3.store.get(each["path"]).bytes()
        (folder / each["path"].removeprefix(f"{prefix}/")).write_bytes(data)
    return folder


def test_kills_leave_each_item_in_the_bucket_once(serve, s3, tmp_path):
    (items, *outcome), points = mixed_items(40), random.Random(0)
    steps = iter([points.randint(2, 22) for _ in range(8)])

    def check():
        read_shards(download(s3, "kills", tmp_path))

    flags = [f"--mount-rw=out={s3.url('kills')}"]
    job, kills = run_through_kills(serve, flags, items, steps, check, s3.env)
    assert kills >= 4
    assert_complete(job, download(s3, "kills", tmp_path), *outcome)


def test_a_store_that_is_down_holds_the_job_up(serve, s3, tmp_path):
    client = serve(f"--mount-rw=out={s3.url('down')}", env=s3.env).client
    # The shard is uploaded in several parts.
    x = np.arange(3_000_000.0)

    def items():
        s3.is_down = True
        yield from (x, x[:3])

    job = client.jobs.submit("negative", items(), output="out/results")
    with pytest.raises(ndwire.Unavailable, match=r"held up.*'out' is unavailable"):
        job.wait(progress=False)
    s3.is_down, s3.throttles = False, 3
    eventually(lambda: job.state == "succeeded", 60)
    folder = download(s3, "down/results", tmp_path)
    assert_holds(folder, {"0": -x, "1": -x[:3]})
    assert len([*folder.iterdir()]) == 2
    assert [item.value[-1] for item in job.results()] == [-x[-1], -2]
    with pytest.raises(ndwire.InvalidArgument, match="already holds"):
        client.jobs.submit("negative", [1], output="out/results")


def test_a_result_that_proves_damaged_in_mid_upload_fails_alone(serve, s3, tmp_path):
    flag = f"--mount-rw=out={s3.url('damaged')}"
    server, x = serve(flag, env=s3.env), np.arange(6_000_000.0)

    def items():
        s3.is_down = True
        yield from (x, x[:200_000])

    job = server.client.jobs.submit("negative", items(), output="out")
    eventually(lambda: job.refresh().obstacle, 60)
    server.process.terminate()
    server.process.wait()
    smaller = min((server.data / "blobs").iterdir(), key=lambda path: path.stat().st_size)
    smaller.write_bytes(smaller.read_bytes()[::-1])
    s3.is_down = False
    client = serve(flag, env=s3.env, data=server.data).client
    client.jobs.get(job.id).wait(60, progress=False)
    assert assert_holds(download(s3, "damaged", tmp_path), {"0": -x})["failed"] == 1
