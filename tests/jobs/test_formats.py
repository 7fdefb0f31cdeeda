"""A data directory of each released format, as that release's server left it when it was killed.

`PYTHONPATH=tests python tests/jobs/test_formats.py` writes the one for a new format.
"""

import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import ndwire
from ndwire_server.store.schema import MIGRATIONS
from numerics import BFLOAT16, assert_same
from servers import Server, eventually

FORMATS = Path(__file__).with_name("formats")
TENSORS = {
    "encoder/w": np.arange(6, dtype="f4").reshape(2, 3),
    "größe": np.array([1.5, -2], BFLOAT16),
    "in a file": np.arange(100_000) % 7,
}
ITEMS = {"a": np.ones((1, 2), "f4"), "bad": np.ones((1, 5), "f4"), "c": np.eye(2, dtype="f4")}
LARGE = [np.full(150_000, float(index)) for index in range(4)]
WEIGHTS = [np.diag([index + 2.0, 1]) for index in range(4)]


def cut_off(items):
    yield from items
    raise InterruptedError


def write(folder):
    with Server(folder) as server:
        jobs = server.client.jobs
        for name, tensor in TENSORS.items():
            server.client.tensors.put(name, tensor)
        jobs.submit("matmul", ITEMS, shared={"y": "encoder/w"}, name="done").wait(progress=False)
        with suppress(InterruptedError):
            jobs.submit("add", cut_off(LARGE[:3]), shared={"x2": 1}, name="cut", request_id="cut")
        attrs = {"power_iters": 10_000}
        job = jobs.submit("spectral_norm", WEIGHTS, attrs=attrs, outputs="sigma", name="running")
        eventually(lambda: job.refresh().succeeded)
        assert job.state == "running"

    def anonymous(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(FORMATS / f"v{len(MIGRATIONS)}.tar.xz", "x:xz") as archive:
        archive.add(server.data, "data", filter=anonymous)


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_a_released_format_opens_whole(serve, tmp_path, version):
    with tarfile.open(FORMATS / f"v{version}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    ages = "--job-retention=36500d", "--submission-timeout=36500d"
    client = serve(*ages, data=tmp_path / "data").client
    assert [each.name for each in client.tensors.list()] == list(TENSORS)
    for name, tensor in TENSORS.items():
        assert_same(client.tensors.get(name).numpy(), tensor)
    jobs = {job.name: job for job in client.jobs.list()}

    first, bad, last = jobs["done"].results()
    assert (bad.key, type(bad.error)) == ("bad", ndwire.InvalidArgument)
    for item in (first, last):
        assert_same(item.value, ITEMS[item.key] @ TENSORS["encoder/w"])

    assert [item.value for item in jobs["running"].results()] == pytest.approx([2, 3, 4, 5])

    assert (jobs["cut"].state, jobs["cut"].info.items > 0) == ("submitting", True)
    resumed = client.jobs.submit("add", LARGE, shared={"x2": 1}, request_id="cut")
    assert resumed.id == jobs["cut"].id
    for item, x in zip(resumed.results(), LARGE, strict=True):
        assert_same(item.value, x + 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
