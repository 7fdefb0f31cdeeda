"""Published functions in the data directory: kills, quotas, space and damage."""

import os
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndwire
from ndwire_server.storage.function_tables import Audience
from ndwire_server.storage.sqlite import database
from support.raw_functions import RawFunctions, graph_source, relu_model, spec
from support.servers import SCRIPTS, eventually, fails
from support.stores import LARGE, TENANT, Store, contents

MIB = 1 << 20
X = np.ones(2, "f4")
DB = "ndwire.db"


def weight(value, size=MIB):
    return np.full((2, size // 8), value, "f4")


def files(server):
    return {path.name for path in (server.data / "blobs").iterdir()}


def test_a_killed_server_has_each_version_that_it_confirmed(serve):
    data, confirmed = None, 0
    for steps in (9, 23, 36, -1):
        env = {"CRASH_AFTER_STEPS": str(steps)}
        server = serve(program=SCRIPTS / "crashing.py", env=env, data=data)
        functions, data = RawFunctions(server), server.data
        with suppress(grpc.RpcError):
            while steps > 0:
                version = confirmed + 1
                request_id = str(version)
                info = functions.publish_affine("f", weight(version), 0.5, request_id=request_id)
                confirmed = info.version
        assert steps < 0 or server.process.wait() == -9
    versions = functions.get("f").versions
    assert 2 <= confirmed <= versions[-1] == len(versions) == len(files(server))
    for version in versions:
        assert (functions.y("f", X, version=version) == 2 * version + 0.5).all()
    assert "WARNING" not in server.log


def test_a_kill_at_any_step_leaves_whole_versions_and_leaks_nothing(tmp_path, monkeypatch, caplog):
    data, states = tmp_path / "data", {}

    def noting(function):
        def step(*args, **options):
            result = function(*args, **options)
            found = {}
            for folder, _, names in os.walk(data):
                found[folder] = None
                for name in set(names) - {"ndwire-reserve", "in-use"}:
                    with open(f"{folder}/{name}", "rb") as file:  # noqa: PTH123
                        found[file.name] = file.read()
            states[frozenset(found.items())] = found
            return result

        return step

    with Store(data) as store, monkeypatch.context() as patch:
        for name in ("functions", "shares", "blobs"):
            table = getattr(store.database, name)
            patch.setattr(table, "_query", noting(table._query))
        patch.setattr(database.SqliteDatabase, "query", noting(database.SqliteDatabase.query))
        for method in ("open", "touch", "unlink"):
            patch.setattr(Path, method, noting(getattr(Path, method)))
        store.publish("f", b"\1" * LARGE)
        store.functions.share(TENANT, "f", Audience(everyone=True))
        store.publish("f", b"\2" * LARGE)
        store.functions.delete(TENANT, "f", 1)
        store.functions.delete(TENANT, "f")
    seen = set()
    for found in states.values():
        shutil.rmtree(data)
        for name, content in found.items():
            Path(name).mkdir() if content is None else Path(name).write_bytes(content)
        with Store(data) as store:
            versions = store.database.functions.versions(TENANT, "f")
            seen.add(versions)
            assert all(store.result("f", each) == bytes([each]) * LARGE for each in versions)
            assert versions or not store.functions.audience(TENANT, "f").everyone
            store.functions.delete(TENANT, "f")
            assert (store.blobs.used, store.blobs.used_by_tenant()) == (0, {})
        assert {path.parent.name for path in data.glob("*/*")} == {"manifest"}
    assert seen == {(), (1,), (1, 2), (2,)}
    assert not caplog.messages


def test_each_blob_counts_once_against_the_quota(serve, restart, tmp_path):
    (tmp_path / "quotas").write_text('[default]\ndisk = "2500KiB"\n')
    flag = f"--quotas={tmp_path / 'quotas'}"
    server = serve(flag)
    functions = RawFunctions(server)
    functions.save("w", weight(1))
    named = files(server)
    for b in (0.0, 1.0):
        functions.publish_affine("named", "w", b, size=2)
    assert files(server) == named
    # The function keeps the value that the name had.
    functions.save("w", X)
    for b in (0.0, 1.0):
        functions.publish_affine("sent", weight(2), b)
    assert len(files(server)) == 2
    used = server.client.info().disk_used_bytes
    assert 2 * MIB < used < 2 * MIB + 1000

    server = restart(server, flag)
    functions = RawFunctions(server)
    assert [each.disk_bytes for each in server.client.admin.usage()] == [used]
    with fails("RESOURCE_EXHAUSTED", "DISK_LIMIT"):
        functions.publish_affine("sent", weight(3))
    assert server.client.info().disk_used_bytes == used
    assert (functions.y("sent", X) == 5).all()
    functions.delete("named", 1)
    assert (functions.y("named", X) == 3).all()
    functions.delete("named")
    assert functions.publish_affine("sent", weight(3)).version == 3
    functions.delete("sent")
    assert (server.client.info().disk_used_bytes, files(server)) == (X.nbytes, set())


def test_a_deleted_functions_space_is_freed_when_its_last_call_ends(serve):
    server = serve()
    functions = RawFunctions(server)
    nodes = [("spectral_norm", ["w"], ["y"], {"power_iters": {"int_value": 10**12}})]
    functions.publish("f", graph_source(nodes, {"x": spec("float32", 2)}, ["y"]), {"w": weight(1)})
    call = functions.stub.CallFunction.future(functions.request("f", {"x": X}))
    eventually(lambda: server.worker().active)
    functions.delete("f")
    assert len(files(server)) == 1
    call.cancel()
    eventually(lambda: not files(server) and not server.worker().memory_used_bytes)


def test_weights_give_way_when_memory_is_short_and_are_loaded_again(serve):
    functions = RawFunctions(serve("--memory-limit=12MiB"))
    w = np.ones((2048, 512), "f4")
    for index in range(4):
        functions.publish_affine(f"f{index}", w * index)
    with ThreadPoolExecutor(2) as threads:
        for index, y in enumerate(
            threads.map(lambda i: functions.y(f"f{i % 4}", w[:, 0]), range(8))
        ):
            assert (y == 2048 * (index % 4)).all()


def test_without_the_extra_models_are_listed_and_graphs_still_run(serve, restart):
    server, w = serve(), np.eye(2, dtype="f4")
    RawFunctions(server).publish("model", relu_model(w))
    functions = RawFunctions(restart(server, program=SCRIPTS / "without_onnx.py"))
    missing = "INVALID_ARGUMENT", "MISSING_EXTRA", "pip install 'ndwire[onnx]'"
    with fails(*missing):
        functions.y("model", w)
    with fails(*missing):
        functions.publish("other", relu_model(w))
    functions.publish_affine("graph", w)
    assert_array_equal(functions.y("graph", X), X)
    assert functions.names() == ["graph", "model"]
    assert functions.delete("model")


@pytest.fixture
def data(tmp_path):
    """Versions 2 and 3 of 4 are left. `older` is the database when it had version 1, shared."""
    with Store(tmp_path / "data") as store:
        store.publish("f", b"\1" * LARGE)
        store.functions.share(TENANT, "f", Audience(frozenset({"bob"})))
    shutil.copy(tmp_path / "data" / DB, tmp_path / "older")
    with Store(tmp_path / "data") as store:
        store.functions.share(TENANT, "f", Audience(frozenset({"eve"})))
        for version in (2, 3, 4):
            store.publish("f", bytes([version]) * LARGE)
        store.functions.delete(TENANT, "f", 1)
        store.functions.delete(TENANT, "f", 4)
    return tmp_path / "data"


def executing(sql):
    def damage(data):
        with closing(sqlite3.connect(data / DB, isolation_level=None)) as db:
            db.execute(sql)

    return damage


def replacing(old, new, count=1):
    return lambda data: (data / DB).write_bytes((data / DB).read_bytes().replace(old, new, count))


ROWS = "damaged rows for the function 'f'"
DAMAGES = {
    "ports": (executing("UPDATE functions SET ports = replace(ports, '[3', '[2')"), ROWS),
    "batched": (executing("UPDATE functions SET batched = 1"), ROWS),
    "version's row": (executing("DELETE FROM functions WHERE version = 3"), ROWS),
    "tensor's row": (executing("DELETE FROM function_blobs WHERE tensor = 'w'"), ROWS),
    "tensor's dtype": (executing("UPDATE blobs SET dtype = 'int8' WHERE data IS NULL"), ROWS),
    "count": (executing("UPDATE function_names SET last_version = 3"), ROWS),
    "reader": (replacing(b"anonymousfeve", b"anonymousfeva"), "damaged page"),
    # The first page keeps stale copies of the rows that have moved off it.
    "schema": (replacing(b"last_version", b"lost_version", -1), "header or schema"),
}


@pytest.mark.parametrize(("damage", "symptom"), DAMAGES.values(), ids=DAMAGES)
def test_damage_to_a_function_is_refused_and_then_mended(data, caplog, damage, symptom):
    damage(data)
    before = contents(data)
    with pytest.raises(ndwire.DataLoss, match=symptom):
        Store(data)
    assert contents(data) == before
    with Store(data, recover=True) as store:
        found = store.functions.find(TENANT, "f")
        assert (found.versions, found.batched, found.outputs[0].shape) == ((2, 3), False, (LARGE,))
        assert (store.result("f", 2), store.result("f")) == (b"\2" * LARGE, b"\3" * LARGE)
        assert store.publish("f", b"") == 5
        assert found.audience == Audience()
    assert "the function 'f' of 'anonymous' is no longer shared" in caplog.text
    Store(data).database.close()


@pytest.mark.parametrize("database", ["older", "missing"])
def test_a_lost_database_brings_back_no_old_version_as_the_newest_and_no_share(data, database):
    (data / DB).unlink()
    if database == "older":
        shutil.copy(data.with_name("older"), data / DB)
    with pytest.raises(ndwire.DataLoss):
        Store(data)
    with Store(data, recover=True) as store:
        found = store.functions.find(TENANT, "f")
        assert (found.version, found.tensors["w"].read_bytes()) == (3, b"\3" * LARGE)
        # Its graph was in the database.
        with pytest.raises(ndwire.DataLoss):
            store.result("f")
        with pytest.raises(ndwire.NotFound):
            store.functions.find("bob", f"{TENANT}/f")
        assert store.publish("f", b"new") == 5
    with Store(data) as store:
        assert store.result("f") == b"new"


def test_a_missing_file_names_its_function_and_publishing_again_mends_it(serve, restart):
    server = serve()
    RawFunctions(server).publish_affine("f", weight(1))
    (server.data / "blobs" / files(server).pop()).unlink()
    server = restart(server)
    functions = RawFunctions(server)
    assert "the function 'f' of 'anonymous' is damaged" in server.log
    with fails("DATA_LOSS", "DATA_LOSS"):
        functions.y("f", X)
    functions.publish_affine("f", weight(1))
    assert (functions.y("f", X) == 2).all()
    # Nor is a file that is gone taken for sound because its tensor is in memory.
    (server.data / "blobs" / files(server).pop()).unlink()
    functions.publish_affine("f", weight(1))
    assert len(files(server)) == 1


def test_a_function_that_a_running_servers_database_loses_is_no_missing_function(tmp_path):
    with Store(tmp_path) as store:
        store.publish("f", b"")
    with Store(tmp_path) as store:
        store.database.query("DELETE FROM functions")
        with pytest.raises(ndwire.DataLoss, match="lost the function 'f'"):
            store.result("f")
