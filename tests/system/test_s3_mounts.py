"""Mounts of S3 prefixes, against MinIO, through a proxy that misbehaves."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import zarr

import ndwire
from ndwire_server.base.mounting import MountSetting
from ndwire_server.storage.mounts.mounts import Mounts
from support.s3 import BUCKET, KEY, S3, SECRET
from support.servers import Server, command, eventually

pytestmark = pytest.mark.system

W = np.arange(600.0).reshape(20, 30)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as running:
        running.store.put("in/w.npy", npy(W))
        running.store.put("inside.npy", npy(W))
        yield running


@pytest.fixture
def s3(bucket):
    bucket.reset()
    yield bucket
    bucket.reset()


@pytest.fixture(scope="module")
def server(bucket, tmp_path_factory):
    flag = f"--mount=data={bucket.url('in')}"
    with Server(tmp_path_factory.mktemp("server"), flag, env=bucket.env) as running:
        yield running
        assert "Traceback" not in running.log
        assert SECRET not in running.log


def gets(s3):
    return [each for each in s3.requests if "range" in each.headers]


def test_rows_are_one_range_of_one_version(s3, client):
    name = "odd %2e#?[x] é.npy"
    s3.store.put(f"in/{name}", npy(W))
    w = client.files.open(f"data/{name}")
    s3.reset()
    assert w[2:4].tolist() == W[2:4].tolist()
    (get,) = gets(s3)
    assert get.headers["range"] == f"bytes={128 + 2 * 240}-{128 + 4 * 240 - 1}"
    assert get.headers["if-match"] == s3.store.head(f"in/{name}")["e_tag"]
    s3.store.put(f"in/{name}", npy(W + 1))
    with pytest.raises(ndwire.InvalidArgument, match="has changed"):
        w[5].numpy()


def test_what_is_missing_or_outside_is_no_outage(s3, client):
    for name, reason in (
        ("gone.npy", "NO_SUCH_FILE"),
        ("%2e%2e/inside.npy", "NO_SUCH_FILE"),
        ("../inside.npy", "BAD_ARGUMENT"),
        ("x" * 2000 + ".npy", "BAD_FILE"),
    ):
        with pytest.raises(ndwire.Error) as caught:
            client.files.open(f"data/{name}")
        assert caught.value.reason == reason
    assert not any("inside" in each.key for each in client.files.list("data/*.npy"))


def test_a_large_read_is_parallel_ranges_that_go_on_after_faults(s3, client):
    large = np.random.default_rng(0).integers(0, 256, (30, 1 << 20), np.uint8)
    s3.store.put("in/large/w.npy", npy(large))
    w = client.files.open("data/large/w.npy")
    s3.reset()
    assert np.array_equal(w[1:].numpy(), large[1:])
    ranges = len(gets(s3))
    assert ranges > 3
    s3.reset()
    s3.drops = 5
    assert np.array_equal(w[1:].numpy(), large[1:])
    assert (s3.drops, len(gets(s3))) == (0, ranges + 5)
    s3.reset()
    s3.stalls_only_ranges = True
    s3.flowing.clear()
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(w[1:].numpy)
        eventually(lambda: len(gets(s3)) == ranges)
        s3.store.put("in/large/w.npy", npy(large[::-1]))
        s3.flowing.set()
        with pytest.raises(ndwire.InvalidArgument, match="has changed"):
            reading.result()


def test_a_listing_has_every_page(s3, client):
    names = [f"{number:04}.{'txt' if number % 50 else 'npy'}" for number in range(1101)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: s3.store.put(f"in/many/{name}", npy(W[0])), names))
    s3.throttles, s3.drops = 2, 2
    listed = client.files.list("data/many/*.npy")
    assert [each.key for each in listed] == [f"data/many/{name}" for name in names[::50]]
    assert {each.shape for each in listed} == {(30,)}
    assert (s3.throttles, s3.drops) == (0, 0)
    assert any("continuation-token" in each.path for each in s3.requests)


@pytest.mark.parametrize(("fault", "text"), [("throttles", "503"), ("is_down", "reached")])
def test_an_outage_is_transient(s3, client, fault, text):
    w = client.files.open("data/w.npy")
    setattr(s3, fault, 1000)
    s3.requests.clear()
    with pytest.raises(ndwire.Unavailable, match=f"'data' is unavailable.*{text}") as caught:
        w.numpy()
    assert caught.value.reason == "MOUNT_FAILED"
    assert len(s3.requests) == 6
    assert not any(word in str(caught.value) for word in (BUCKET, KEY, SECRET, "127.0.0.1"))
    s3.reset()
    assert w.tolist() == W.tolist()


def test_an_outage_is_not_taken_for_missing_zarr_chunks(s3, client, tmp_path):
    zarr.create_array(tmp_path / "z", data=W, chunks=(8, 30))
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        s3.store.put(f"in/{file.relative_to(tmp_path)}", file)
    (found,) = client.files.list("data/z")
    w = client.files.open(found.key)
    s3.throttles, s3.drops = 2, 2
    assert w[7:9].tolist() == W[7:9].tolist()
    s3.is_down = True
    with pytest.raises(ndwire.Unavailable):
        w.numpy()


def test_stalled_reads_hold_no_core_and_can_be_cancelled(s3, server, client):
    w, count = client.files.open("data/w.npy"), os.cpu_count() + 1
    s3.reset()
    s3.flowing.clear()
    with ThreadPoolExecutor(count) as threads:
        calls = [threads.submit(client.call, "sum", w[:5], timeout=4) for _ in range(count)]
        eventually(lambda: sum("w.npy" in each.path for each in s3.requests) == count)
        assert client.call("matrix_rank", np.eye(400)) == 400
        assert not any(each.done() for each in calls)
        assert server.metrics()["reserved_bytes",] > 0
        with pytest.raises(ndwire.DeadlineExceeded):
            w.sum().numpy(timeout=0.2)
        assert all(isinstance(each.exception(), ndwire.DeadlineExceeded) for each in calls)
    eventually(lambda: not server.metrics()["reserved_bytes",], 3)


def test_writes_are_whole_and_large_ones_have_parts(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    content = np.random.default_rng(0).bytes(20 << 20)

    def failing():
        yield content
        raise ndwire.Cancelled("stop", "CANCELLED")

    with closing(Mounts([MountSetting("out", s3.url("out/"), True)])) as mounts:
        path = mounts.resolve("", "out/a/b")
        with pytest.raises(ndwire.Cancelled):
            path.write(failing())
        assert not path.parent.is_folder()
        assert s3.requests[-2].method == "DELETE"
        s3.reset()
        s3.throttles = 2
        path.write([content[:5], content[5:]])
        assert s3.store.get("out/a/b").bytes() == content
        assert sum("partNumber" in each.path for each in s3.requests) == 3
        assert not path.write([b"other"], replace=False)
        for _ in range(2):
            path.delete()
        assert path.write([], replace=False)
        assert path.parent.children() == [("b", False, False)]
        s3.is_down = True
        with pytest.raises(ndwire.Unavailable, match="'out' is unavailable"):
            path.write([b"lost"])


def test_the_start_fails_for_what_waiting_cannot_mend(s3, tmp_path):
    for url, env, cause in (
        ("s3://gone", {}, "404 NoSuchBucket"),
        (s3.url(), {"AWS_SECRET_ACCESS_KEY": "wrong"}, "403 SignatureDoesNotMatch"),
        (s3.url(), {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "set AWS_ACCESS_KEY_ID"),
        (f"s3://{KEY}:{SECRET}@{BUCKET}", {}, "with no keys"),
        (s3.url("a/../b"), {}, "s3://BUCKET/PREFIX"),
    ):
        flags = "--listen=127.0.0.1:0", f"--data-dir={tmp_path}", f"--mount=a={url}"
        result = command("serve", *flags, env=s3.env | env)
        assert result.returncode == 1
        assert cause in result.stderr
        assert SECRET not in result.stderr


def test_the_start_outlasts_an_outage(s3, serve):
    s3.is_down = True
    server = serve(f"--mount=data={s3.url()}", env=s3.env)
    assert "is unavailable for now" in server.log
    s3.reset()
    assert server.client.files.open("data/in/w.npy").tolist() == W.tolist()
