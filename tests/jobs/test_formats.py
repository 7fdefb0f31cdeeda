"""A data directory of each released format, as that release's server left it when it was killed.

`PYTHONPATH=tests python tests/jobs/test_formats.py` writes the one for a new format.
"""

import sqlite3
import tarfile
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

import ndwire
from ndwire_server.storage.sqlite import database
from ndwire_server.storage.sqlite.database import SqliteDatabase
from ndwire_server.storage.sqlite.schema import MIGRATIONS
from support.numerics import BFLOAT16, assert_same
from support.raw_functions import RawFunctions, relu_model
from support.servers import Server, eventually
from support.stores import Store, contents

FORMATS = Path(__file__).with_name("formats")
AGES = "--job-retention=36500d", "--submission-timeout=36500d"
TENSORS = {
    "encoder/w": np.arange(6, dtype="f4").reshape(2, 3),
    "größe": np.array([1.5, -2], BFLOAT16),
    "in a file": np.arange(100_000) % 7,
}
ITEMS = {"a": np.ones((1, 2), "f4"), "bad": np.ones((1, 5), "f4"), "c": np.eye(2, dtype="f4")}
IN_A_FILE = np.arange(80_000, dtype="f4").reshape(2, -1) % 5
LARGE = [np.full(150_000, float(index)) for index in range(4)]
WEIGHTS = [np.diag([index + 2.0, 1]) for index in range(4)]


def cut_off(items):
    yield from items
    raise InterruptedError


def publish(functions):
    """What came with format 2."""
    for scale in (1, 2, 3):
        functions.publish_affine("affine", "encoder/w", float(scale), size=2, request_id=f"{scale}")
    functions.delete("affine", 3)
    functions.publish_affine("rows", IN_A_FILE, batched=True)
    functions.publish("model", relu_model(TENSORS["encoder/w"]))
    functions.share("affine", "ada", "*")
    functions.share_tensor("größe", "bob")


def write(folder):
    with Server(folder) as server:
        jobs = server.client.jobs
        for name, tensor in TENSORS.items():
            server.client.tensors.put(name, tensor)
        publish(RawFunctions(server))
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


def extract(version, folder):
    with tarfile.open(FORMATS / f"v{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "data"


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
def test_a_released_format_opens_whole(serve, tmp_path, version):
    server = serve(*AGES, data=extract(version, tmp_path))
    assert_whole(server.client)
    functions = RawFunctions(server)
    if version >= 2:
        assert_published(functions)
    else:
        assert not functions.names()
        publish(functions)
        server.process.kill()
        assert_published(RawFunctions(serve(*AGES, data=server.data)))
    assert (server.data / "ndwire-format").read_text() == f"{len(MIGRATIONS)}\n"
    assert "damaged" not in server.log
    assert "does not know" not in server.log


@pytest.mark.parametrize("damage", ["log's header", "log's middle", "database", "no log"])
def test_damage_is_found_in_a_directory_with_no_manifest(serve, tmp_path, damage):
    data = extract(1, tmp_path)
    log = bytearray((data / "ndwire.db-wal").read_bytes())
    if damage == "database":
        (data / "ndwire.db").write_bytes(b"S")
    elif damage == "no log":
        (data / "ndwire.db-wal").unlink()
    else:
        log[0 if damage == "log's header" else len(log) // 4] ^= 1
        (data / "ndwire.db-wal").write_bytes(log)
    before = contents(data)
    with pytest.raises(ndwire.DataLoss, match="is damaged"):
        Store(data)
    assert contents(data) == before
    if damage == "no log":
        with Store(data, recover=True):
            assert TENSORS["in a file"].tobytes() in contents(next(data.glob("damaged-*"))).values()
    else:
        assert_whole(serve(*AGES, "--recover", data=data).client)


def test_what_a_directory_held_before_its_manifest_is_guarded_too(tmp_path):
    data = extract(1, tmp_path)
    with closing(sqlite3.connect(data / "ndwire.db")) as db:
        db.execute("SELECT * FROM names")
    older = (data / "ndwire.db").read_bytes()
    with closing(sqlite3.connect(data / "ndwire.db", isolation_level=None)) as db:
        db.execute("UPDATE names SET name = 'later' WHERE name = 'encoder/w'")
    SqliteDatabase(data).close()
    (data / "ndwire.db").write_bytes(older)
    with pytest.raises(ndwire.DataLoss, match="older copy"):
        SqliteDatabase(data)


def test_a_migration_that_fails_part_way_loses_nothing(tmp_path, monkeypatch):
    data = extract(1, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(database, "MIGRATIONS", (MIGRATIONS[0], f"{MIGRATIONS[1]} SELECT nothing()"))
        patch.setattr(database, "find_damage", lambda *_: None)
        with pytest.raises(ndwire.Unavailable):
            SqliteDatabase(data)
    with Store(data) as store:
        assert store.get("in a file") == TENSORS["in a file"].tobytes()
        assert store.publish("f", b"") == 1


def assert_published(functions):
    x, w = np.float32([1, -2]), TENSORS["encoder/w"]
    assert functions.names() == ["affine", "model", "rows"]
    assert_same(functions.y("affine", x), x @ w + 2)
    assert_same(functions.y("affine", x, version=1), x @ w + 1)
    assert_same(functions.y("rows", x[None]), x[None] @ IN_A_FILE)
    assert_same(functions.y("model", -x[None]), np.maximum(-x[None] @ w, 0))
    audience = functions.get("affine").shared_with
    assert (audience.tenants, audience.everyone) == (["ada"], True)
    assert functions.tensor("größe").tensor.shared_with.tenants == ["bob"]
    assert functions.publish_affine("affine", w, request_id="2").version == 2
    assert functions.publish_affine("affine", w).version == 4


def assert_whole(client):
    assert [each.name for each in client.tensors.list()] == list(TENSORS)
    for name, tensor in TENSORS.items():
        assert_same(client.tensors.get(name).numpy(), tensor)
    jobs = {job.name: job for job in client.jobs.list()}

    assert [job.id for job in client.admin.jobs(search="DONE")] == [jobs["done"].id]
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
