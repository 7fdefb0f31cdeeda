"""Kills, full disks, damage, and the data directory itself."""

import random
import resource
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

import ndwire
from ndwire_server.jobs.queue import Queue
from ndwire_server.storage.sqlite import database
from support.numerics import assert_same
from support.servers import SCRIPTS, command, eventually, fake_gpus
from support.stores import Store, contents

MIB = 1 << 20
CRASHING = SCRIPTS / "crashing.py"


@pytest.mark.slow
def test_kills_at_any_step_leave_each_item_exactly_one_result(serve):
    rng = np.random.default_rng(0)
    # Large ones make batches and results that are files, and end their batches.
    items = [rng.integers(0, 9, 200_000 if i % 25 == 0 else rng.integers(1, 4)) for i in range(300)]
    points, kills = random.Random(0), []

    def start(**where):
        steps = points.randint(8, 50) if len(kills) < 24 else -1
        if len(kills) >= 12:
            steps *= 3
        return serve(program=CRASHING, env={"CRASH_AFTER_STEPS": str(steps)}, **where)

    first = server = start()
    client = ndwire.connect(first.address)

    def user():
        job = client.jobs.submit("cumulative_sum", items, request_id="once")
        return job.wait(progress=False), list(job.results())

    with ThreadPoolExecutor(1) as thread, client:
        outcome = thread.submit(user)
        while not outcome.done():
            eventually(lambda server=server: outcome.done() or server.process.poll(), seconds=60)
            if server.process.poll():
                # The client may hear of the submission's end only after many more kills.
                kills.append(any(kills) or "an item is running" in server.log)
                server = start(listen=first.address, data=first.data)
        job, results = outcome.result()
    assert min(kills.count(False), kills.count(True)) >= 5, kills
    assert (job.state, job.info.succeeded, job.info.failed) == ("succeeded", 300, 0)
    assert [item.index for item in results] == [*range(300)]
    for item, x in zip(results, items, strict=True):
        assert_same(item.value, np.cumsum(x))
    assert len(list((first.data / "blobs").iterdir())) == 12
    assert "does not know" not in server.log


def test_an_item_that_kills_the_server_fails_alone_after_three_tries(serve):
    items = np.arange(600, 700).reshape(100, 1)
    first = server = serve(program=CRASHING)
    # Otherwise the server might die before it has answered the submission.
    endless = {"attrs": {"power_iters": 10**12}, "priority": 1}
    hog = first.client.jobs.submit("spectral_norm", [np.eye(2)] * 256, **endless)
    job = first.client.jobs.submit("cumulative_sum", items)
    with ThreadPoolExecutor(1) as thread, first.client:
        with suppress(ndwire.Error):
            hog.cancel()
        outcome = thread.submit(lambda: list(job.results()))
        # Once in its group, once in a piece of that, and then three times alone.
        for _ in range(5):
            assert server.process.wait(30) == -signal.SIGKILL
            server = serve(program=CRASHING, listen=first.address, data=first.data)
        results = outcome.result(30)
    assert [(item.index, item.error.reason) for item in results if item.error] == [(66, "CRASHED")]
    assert [item.value[0] for item in results if not item.error] == [
        n for n in range(600, 700) if n != 666
    ]


def test_a_stop_is_no_crash(serve, restart):
    server = serve()
    job = server.client.jobs.submit("spectral_norm", [np.eye(2)], attrs={"power_iters": 10**12})
    for _ in range(2):
        eventually(lambda server=server: server.worker().active)
        before, server = server, restart(server, signal=signal.SIGTERM)
        assert (before.process.returncode, "crash" in server.log) == (0, False)
    assert server.client.jobs.get(job.id).state == "running"


def test_a_job_waits_for_its_device_to_come_back(serve, restart, tmp_path):
    server = serve("--devices=auto", env=fake_gpus(tmp_path))
    server.client.jobs.submit(
        "spectral_norm", [np.eye(2)] * 64, attrs={"power_iters": 10**12}, priority=1, device="cuda"
    )
    job = server.client.jobs.submit("negative", [1], device="cuda")
    server = restart(server, signal=signal.SIGTERM)
    with pytest.raises(ndwire.InvalidArgument, match=r"held up.*no device 'cuda'"):
        job.wait(progress=False)
    server.client.jobs.list()[-1].delete()
    server = restart(server, "--devices=auto", env=fake_gpus(tmp_path))
    assert [item.value for item in job.results()] == [-1]


def test_a_unit_that_a_stop_overtakes_is_not_recorded(tmp_path):
    with Store(tmp_path) as store:
        job = store.submit("r", items=9)
        unit = store.queue.claim()
        store.queue.close()
        for step in (lambda: store.queue.shorten(unit, 3), lambda: store.complete(unit)):
            with pytest.raises(ndwire.Cancelled):
                step()
        queue = Queue(store.job_store)
        queue.set_concurrency(1)
        assert (store.job_store.get(None, job.id).succeeded, queue.claim().items) == (0, 9)


def test_deleting_gives_the_space_back(serve):
    server = serve()
    for index in range(200):
        server.client.tensors.put(str(index), np.ones(200_000, "int8"))
    for index in range(200):
        server.client.tensors.delete(str(index))
    eventually(lambda: sum(map(len, contents(server.data).values())) < 16 * MIB)


def test_a_quota_refuses_and_holds_up_but_damages_nothing(serve):
    client = serve("--disk-limit=10MiB").client
    client.tensors.put("w", np.ones(6 * MIB, "int8"))
    big = np.zeros(5 * MIB, "int8")
    for store in (
        lambda: client.tensors.put("w", big),
        lambda: client.jobs.submit("negative", [1, big]),
    ):
        with pytest.raises(ndwire.ResourceExhausted, match="--disk-limit of 10 MiB"):
            store()
    assert (client.jobs.list(), client.info().disk_used_bytes) == ([], 6 * MIB)
    assert client.call("min", client.tensors.get("w")) == 1
    job = client.jobs.submit("full", np.arange(3, dtype="i1"), attrs={"shape": [3 * MIB]})
    for use in (job.wait, lambda: list(job.results())):
        with pytest.raises(ndwire.ResourceExhausted, match=r"held up.*--disk-limit"):
            use()
    client.tensors.delete("w")
    eventually(lambda: job.state == "succeeded")
    assert [item.value[-1] for item in job.results()] == [0, 1, 2]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_disk_that_refuses_writes_damages_nothing(serve, restart):
    server = serve()
    client, process = server.client, psutil.Process(server.process.pid)
    client.tensors.put("w", [1, 2])
    job = client.jobs.submit("spectral_norm", np.ones((30, 2, 2)), attrs={"power_iters": 1000})
    process.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    with pytest.raises(ndwire.ResourceExhausted, match="disk is full"):
        client.tensors.put("w", np.ones(MIB))
    for use in (lambda: client.tensors.put("w", [3]), lambda: job.wait(progress=False)):
        with pytest.raises(ndwire.Error, match="data directory"):
            use()
    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    eventually(lambda: job.state == "succeeded")
    client = restart(server).client
    assert client.tensors.get("w").tolist() == [1, 2]
    assert [item.value.sigma for item in client.jobs.get(job.id).results()] == pytest.approx(
        [2] * 30
    )
    assert not list((server.data / "blobs").iterdir())


def test_damage_is_reported_and_never_returned(serve, restart):
    server = serve()
    client = server.client
    for size in (MIB, MIB + 1, MIB + 2, 77, 78):
        client.tensors.put(str(size), np.ones(size, "int8"))
    large = client.jobs.submit("negative", [np.ones(n * MIB, "int8") for n in (2, 3)]).wait(
        progress=False
    )
    small = client.jobs.submit("negative", {"k": 1}).wait(progress=False)
    server.process.terminate()
    server.process.wait()
    files = {path.stat().st_size: path for path in (server.data / "blobs").iterdir()}
    for size in (MIB, 2 * MIB):
        files[size].write_bytes(b"\7" + files[size].read_bytes()[1:])
    files[MIB + 1].write_bytes(b"short")
    files[MIB + 2].unlink()
    with sqlite3.connect(server.data / "ndwire.db") as db:
        results = "SELECT blob FROM units WHERE job = 2"
        db.execute(f"UPDATE blobs SET data = zeroblob(size) WHERE size = 77 OR id IN ({results})")
    db.close()
    client = restart(server).client
    for size in (MIB, MIB + 1, MIB + 2, 77):
        for use in (
            lambda x: x.numpy(),
            lambda x: x.sum().numpy(),
            lambda x: client.call("sum", x),
        ):
            with pytest.raises(ndwire.DataLoss, match="stored tensor"):
                use(client.tensors.get(str(size)))
    assert client.call("sum", client.tensors.get("78")) == 78
    lost, whole = client.jobs.get(large.id).results()
    assert (lost.value, lost.error.reason, whole.value.max()) == (None, "DATA_LOSS", -1)
    for job in (client.jobs.get(small.id), client.jobs.submit("add", [1], shared={"x2": str(MIB)})):
        assert [item.error.reason for item in job.results()] == ["DATA_LOSS"]


def refusal(folder):
    before = contents(folder)
    result = command("serve", "--listen=127.0.0.1:0", env={"NDWIRE_DATA_DIR": str(folder)})
    (line,) = result.stderr.splitlines()
    assert (result.returncode, contents(folder)) == (1, before)
    return line


def test_a_directory_in_use_or_of_a_newer_format_is_refused_untouched(serve):
    server = serve()
    server.client.tensors.put("w", np.ones(MIB))
    assert "another server is using it" in refusal(server.data)
    server.process.kill()
    server.process.wait()
    (server.data / "ndwire-format").write_text("99\n")
    assert "its format is version 99" in refusal(server.data)
    (server.data / "ndwire-format").write_text("1\n")
    (server.data / "ndwire.db").unlink()
    assert "ndwire.db is missing" in refusal(server.data)


def test_a_migration_runs_once_and_whole(tmp_path, monkeypatch):
    with closing(database.SqliteDatabase(tmp_path)) as first, first.transaction():
        first.query("INSERT INTO shares VALUES ('tensor', 'ada', 'w', 'bob')")
    added = "CREATE TABLE later (x CONSTRAINT nonsense CHECK (x)); INSERT INTO later VALUES (1)"
    refused = "INSERT INTO later SELECT 0 FROM shares"
    original = database.MIGRATIONS
    monkeypatch.setattr(database, "MIGRATIONS", (*original, f"{added}; {refused}"))
    with pytest.raises(ndwire.Unavailable, match="nonsense"):
        database.SqliteDatabase(tmp_path)
    monkeypatch.setattr(database, "MIGRATIONS", (*original, added))
    for _ in range(2):
        opened = database.SqliteDatabase(tmp_path)
        assert len(opened.query("SELECT * FROM later")) == 1
        opened.close()
    assert (tmp_path / "ndwire-format").read_text() == f"{len(original) + 1}\n"


def test_the_default_directory_is_the_users_and_local_keeps_nothing(serve, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("NDWIRE_DATA_DIR", str(tmp_path / "named"))
    with ndwire.local() as client:
        client.tensors.put("w", 1)
        assert list((tmp_path / "tmp").iterdir())
    assert [path.name for path in tmp_path.rglob("*")] == ["tmp"]
    serve("--data-dir=", env={"XDG_DATA_HOME": str(tmp_path)}).client.tensors.put("w", 1)
    assert (tmp_path / "ndwire/ndwire.db").exists() == (sys.platform == "linux")
