"""A small file system that something other than the server has filled to its last byte."""

import shutil
import signal
import subprocess
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import ndwire
from support.disks import small_disk
from support.output_folders import assert_holds
from support.servers import eventually
from support.stores import LARGE, TENANT, Store

MIB = 1 << 20
ENDLESS = {"attrs": {"power_iters": 10**12}}


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path) as made:
        yield made


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGTERM])
def test_a_server_starts_reads_and_deletes_on_a_full_disk(disk, serve, restart, end):
    server = serve(data=disk.data, **disk.options)
    client = server.client
    for index in range(100):
        client.tensors.put(str(index), [index])
    client.tensors.put("large", np.ones(MIB))
    client.functions.publish("f", lambda x: -x, (np.ones(2),))
    client.functions.share("f", "bob")
    client.tensors.share("99", "bob")
    done = client.jobs.submit("negative", [1, np.ones(LARGE)]).wait(progress=False)
    running = client.jobs.submit("spectral_norm", [np.eye(2)], **ENDLESS)
    eventually(lambda: server.worker().active)
    disk.fill()
    server.process.send_signal(end)
    server.process.wait()
    disk.fill()
    server = restart(server, **disk.options)
    assert client.tensors.get("large").numpy().sum() == MIB
    assert [item.value.min() for item in done.results()] == [-1, -1]
    with pytest.raises(ndwire.ResourceExhausted, match="other files"):
        client.tensors.put("new", 1)
    # Whatever a delete frees, or the reserve gives up, is taken again at once.
    deletes = [lambda name=str(index): client.tensors.delete(name) for index in range(99)]
    deletes += [
        partial(client.tensors.share, "99", []),
        partial(client.functions.share, "f", []),
        partial(client.functions.delete, "f"),
    ]
    for free in (running.cancel, done.delete, running.delete, *deletes):
        disk.fill()
        free()
    client.tensors.delete("large")
    disk.fill()
    server = restart(server, **disk.options)
    assert ([each.name for each in client.tensors.list()], client.jobs.list()) == (["99"], [])
    disk.empty()
    client.tensors.put("new", np.ones(MIB))
    assert [item.value for item in client.jobs.submit("negative", [1]).results()] == [-1]
    eventually(lambda: disk.reserve.stat().st_size == 2 * MIB)
    assert server.log.count("WARNING") + server.log.count("ERROR") == 0


def test_usage_is_kept_and_an_admin_deletes_on_a_full_disk(disk, serve, restart):
    server = serve(data=disk.data, **disk.options)
    client = server.client
    client.tensors.put("large", np.ones(MIB))
    disk.fill()
    assert [each.name for each in client.admin.disk(TENANT).items] == ["large"]
    client.admin.delete(TENANT, "tensor", "large")
    disk.fill()
    client.call("sum", np.ones(MIB))
    server.process.terminate()
    server.process.wait()
    restart(server, **disk.options)
    (usage,) = client.admin.usage(days=2)
    assert (usage.disk_bytes, usage.total.received_bytes >> 20) == (0, 16)


def test_with_no_reserve_left_a_server_reads_and_waits_for_room(disk, serve, restart):
    server = serve(data=disk.data, **disk.options)
    client = server.client
    client.tensors.put("w", [1, 2])
    endless = client.jobs.submit("spectral_norm", [np.eye(2)] * 256, **ENDLESS, priority=1)
    job = client.jobs.submit("negative", [1])
    eventually(lambda: server.worker().active)
    server.process.kill()
    server.process.wait()
    disk.reserve.unlink()
    disk.fill()
    restart(server, **disk.options)
    assert client.tensors.get("w").tolist() == [1, 2]
    for use in (lambda: client.tensors.delete("w"), lambda: job.wait(progress=False)):
        with pytest.raises(ndwire.ResourceExhausted, match="disk is full"):
            use()
    disk.empty()
    endless.cancel()
    eventually(lambda: job.state == "succeeded")
    client.tensors.delete("w")


def test_a_job_with_more_rows_than_the_reserve_holds_is_deleted(disk, serve, tmp_path):
    with Store(tmp_path / "data") as store:
        job = store.submit("many", [bytes(3000)] * 3000)
        store.database.query("UPDATE job_blobs SET role = 'result' WHERE name LIKE '0/%'")
        store.job_store.cancel(TENANT, job.id)
    shutil.copytree(tmp_path / "data", disk.root / "data")
    # One transaction would need four times this.
    disk.reserve.write_bytes(bytes(3 * MIB))
    disk.fill()
    client = serve(data=disk.data, **disk.options).client
    client.jobs.get(job.id).delete()
    assert client.info().disk_used_bytes == 0
    eventually(lambda: (disk.root / "data/ndwire.db").stat().st_size < 5 * MIB)


def test_a_server_on_a_full_disk_is_backed_up(disk, serve, tmp_path):
    client = serve(data=disk.data, **disk.options).client
    values = {f"{size}": np.arange(size) for size in (3, 30_000, 30_001, LARGE)}
    for name, value in values.items():
        client.tensors.put(name, value)
    disk.fill()
    assert not client.admin.backup(tmp_path / "backup").damaged
    client.tensors.delete("3")
    with Store(tmp_path / "backup") as store:
        assert all(store.get(name) == value.tobytes() for name, value in values.items())


def test_an_older_format_is_migrated_on_a_full_disk(disk, serve, tmp_path):
    with tarfile.open(Path(__file__).with_name("formats") / "v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copytree(tmp_path / "data", disk.root / "data")
    disk.reserve.write_bytes(bytes(2 * MIB))
    disk.fill()
    tensors = serve(data=disk.data, **disk.options).client.tensors
    assert tensors.get("in a file").numpy().max() == 6
    tensors.delete("in a file")


def test_a_full_mount_holds_a_job_up_until_there_is_room(disk, serve):
    (disk.root / "out").mkdir()
    client = serve(f"--mount-rw=out={disk.data.with_name('out')}", **disk.options).client
    disk.fill()
    job = client.jobs.submit("negative", [np.ones(LARGE)], output="out")
    with pytest.raises(ndwire.ResourceExhausted, match=r"held up.*No space left"):
        job.wait(progress=False)
    assert (job.state, [*(disk.root / "out").iterdir()]) == ("running", [])
    disk.empty()
    eventually(lambda: job.state == "succeeded")
    assert_holds(disk.root / "out", {"0": -np.ones(LARGE)})


def test_an_output_on_a_disk_that_refuses_writes_is_refused_at_submit(disk, serve):
    client = serve(f"--mount-rw=out={disk.data.parent}", **disk.options).client
    enter = [
        "nsenter",
        "-U",
        "-m",
        "--preserve-credentials",
        "-t",
        disk.options["env"]["MOUNTS_OF"],
    ]
    subprocess.run([*enter, "mount", "-o", "remount,ro,bind", disk.data.parent], check=True)
    with pytest.raises(ndwire.PermissionDenied, match="Read-only file system"):
        client.jobs.submit("negative", [1], output="out")
    assert not client.jobs.list()
