import asyncio
import os
import resource
import tarfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndwire
import ndwire.aio
from ndwire.ops.spec import Spec
from ndwire.v1 import store_pb2, store_service_pb2_grpc
from ndwire_server.base.context import RunContext
from ndwire_server.storage.blob_files import BlobFiles
from ndwire_server.storage.checksums import toggle_spec
from support.servers import command, eventually, operand
from support.stores import TENANT, Store, contents
from support.tenants import as_tenant, token_flag

INDEX = np.random.default_rng(0).standard_normal((1200, 64), "f4")
BASE, ROW = INDEX[:1100], 256


def append(store, rows, name="x", request_id=""):
    return store.names.append(TENANT, name, lambda: rows, request_id)


def blob_of(store, name="x"):
    return store.names.find(TENANT, name)[1]


def context():
    return RunContext(Event(), tenant=TENANT)


def file_bytes(path):
    return sum({x.stat().st_ino: x.stat().st_size for x in (path / "blobs").iterdir()}.values())


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "data") as store:
        store.put("x", BASE)
        yield store


@pytest.fixture
def reads(monkeypatch):
    """The length of each read of a blob's file."""
    sizes, read = [], BlobFiles.read_into
    monkeypatch.setattr(BlobFiles, "read_into", lambda *a: sizes.append(len(a[2])) or read(*a))
    return sizes


@pytest.mark.parametrize("size", [0, 1, 7, 4096, 1_000_003])
def test_a_checksum_changes_shape_as_zlib_would_have_it(size):
    data = np.random.default_rng(size).bytes(size)
    expected = zlib.crc32(f"uint8[{size}]".encode() + data)
    assert toggle_spec(zlib.crc32(data), Spec(np.dtype("u1"), [size])) == expected


def test_appends_and_queries_touch_only_the_new_rows(store, reads):
    blob_of(store).load(context())
    reads.clear()
    addresses, held = set(), []
    for count in range(1101, 1151):
        assert append(store, INDEX[count - 1 : count]).spec.shape == (count, 64)
        array = blob_of(store).load(context())
        addresses.add(array.ctypes.data)
        held.append(array)
        assert store.blobs.used == file_bytes(store.database.path) == count * ROW
    assert sum(reads) < 2 * 50 * ROW
    assert len(addresses) == 1
    for count, array in enumerate(held, 1101):
        assert_array_equal(array, INDEX[:count])
        assert not array.flags.writeable
    assert len(list((store.database.path / "blobs").iterdir())) == 1


def test_a_query_that_appends_overtake_leaves_its_memory_for_the_next(store, reads):
    old = blob_of(store)
    append(store, INDEX[1100:1110])
    old.load(context())
    del old
    reads.clear()
    assert_array_equal(blob_of(store).load(context()), INDEX[:1110])
    assert reads == [10 * ROW]


def test_a_tensor_that_fits_in_memory_only_once_still_grows(store):
    big = np.tile(INDEX, (3, 1))
    store.put("x", big[:3000])
    blob_of(store).load(context())
    append(store, big[3000:])
    assert_array_equal(blob_of(store).load(context()), big)


def test_other_holders_keep_the_old_value_and_share_its_space(store):
    path = store.database.path
    store.names.save(TENANT, "y", blob_of(store))
    store.publish("f", blob_of(store))
    append(store, INDEX[1100:])
    store.database.close()
    with Store(path) as store:
        assert store.blobs.used_by_tenant()[TENANT] - INDEX.nbytes in range(100)
        assert store.get("y") == store.result("f") == BASE.tobytes()
        assert_array_equal(blob_of(store).load(context()), INDEX)
        store.names.delete(TENANT, "x")
        assert file_bytes(path) == BASE.nbytes
        append(store, -INDEX[:5], "y")
        assert file_bytes(path) == BASE.nbytes + 5 * ROW
        assert_array_equal(blob_of(store, "y").load(context()), np.vstack([BASE, -INDEX[:5]]))


def test_two_names_of_one_value_grow_apart(store):
    store.names.save(TENANT, "y", blob_of(store))
    append(store, INDEX[:1], "x")
    append(store, INDEX[1:3], "y")
    assert store.get("x") == BASE.tobytes() + INDEX[:1].tobytes()
    assert store.get("y") == BASE.tobytes() + INDEX[1:3].tobytes()
    assert store.blobs.used == file_bytes(store.database.path)


def test_a_backup_of_hard_links_is_left_alone(store, tmp_path):
    (file,) = (store.database.path / "blobs").iterdir()
    os.link(file, tmp_path / "backup")
    append(store, INDEX[1100:])
    assert (tmp_path / "backup").read_bytes() == BASE.tobytes()
    assert store.get("x") == INDEX.tobytes()


@pytest.mark.parametrize("step", ["link", "write_at", "sync", "mark", "unmark", "remove"])
def test_a_death_after_any_step_leaves_the_old_value_or_the_new(tmp_path, step):
    with Store(tmp_path) as store:
        store.put("x", BASE)
    if not (child := os.fork()):
        try:
            store, action = Store(tmp_path), getattr(BlobFiles, step)
            setattr(BlobFiles, step, lambda *given: (action(*given), os._exit(9)))
            append(store, INDEX[1100:], request_id="r")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    with Store(tmp_path) as store:
        expected = INDEX if step in ("unmark", "remove") else BASE
        assert store.get("x") == expected.tobytes()
        assert store.blobs.used == file_bytes(tmp_path) == expected.nbytes
        assert append(store, INDEX[1100:], request_id="r").spec.shape == INDEX.shape
        assert store.get("x") == INDEX.tobytes()


def test_the_quota_and_a_full_disk_refuse_only_what_is_new(tmp_path):
    with Store(tmp_path, limit=BASE.nbytes + 60 * ROW) as store:
        store.put("x", BASE)
        append(store, INDEX[1100:1150])
        before = contents(tmp_path / "blobs")
        with pytest.raises(ndwire.ResourceExhausted, match="disk-limit"):
            append(store, INDEX[1150:])
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1152 * ROW, limits[1]))
        try:
            with pytest.raises(ndwire.ResourceExhausted, match="disk is full"):
                append(store, INDEX[1150:1155])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert contents(tmp_path / "blobs") == before
        append(store, INDEX[1150:1160])
        assert store.get("x") == INDEX[:1160].tobytes()


def test_damage_is_not_hidden_and_a_lost_database_is_recovered(store):
    path = store.database.path
    append(store, INDEX[1100:])
    store.database.close()
    (path / "ndwire.db").unlink()
    with Store(path, recover=True) as store:
        assert store.get("x") == INDEX.tobytes()
        (file,) = (path / "blobs").iterdir()
        file.write_bytes(b"?" + file.read_bytes()[1:])
        append(store, INDEX[:1])
        with pytest.raises(ndwire.DataLoss):
            blob_of(store).load(context())
        (file,) = (path / "blobs").iterdir()
        os.truncate(file, ROW)
        with pytest.raises(ndwire.DataLoss):
            append(store, INDEX[:1])


def test_a_tensor_that_the_first_release_stored_grows_in_place(tmp_path):
    with tarfile.open(Path(__file__).with_name("formats") / "v1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with Store(next(tmp_path.rglob("ndwire.db")).parent) as store:
        used, elements = store.blobs.used, np.arange(100_002) % 7
        append(store, elements[-2:], "in a file")
        assert store.get("in a file") == elements.tobytes()
        assert store.blobs.used == used + 16


def test_concurrent_appends_all_land_whole_and_a_repeat_adds_nothing(serve, restart, tmp_path):
    server = serve()
    tensors = server.client.tensors
    tensors.put("x", np.empty((0, 4096), "i4"))
    empty = tensors.get("x")

    def add(number):
        rows = np.full((3, 4096), number, "i4")
        end = tensors.append("x", server.client.put(rows) if number % 2 else rows).shape[0]
        assert_array_equal(tensors.get("x")[end - 3 : end].numpy(), rows)
        return end

    with ThreadPoolExecutor(6) as threads:
        assert sorted(threads.map(add, range(40))) == [*range(3, 121, 3)]
    assert empty.numpy().shape == (0, 4096)
    rows = np.ones((1, 4096), "i4")
    request = store_pb2.AppendTensorRequest(name="x", rows=operand(rows), request_id="once")
    for _ in range(2):
        stub = store_service_pb2_grpc.StoreServiceStub(server.raw.channel)
        assert stub.AppendTensor(request).tensor.spec.shape == [121, 4096]
        server = restart(server)

    async def from_asyncio():
        async with ndwire.aio.connect(server.address) as client:
            return await client.tensors.append("x", np.ones((300, 4096), "i4"))

    assert asyncio.run(from_asyncio()).shape == (421, 4096)
    np.save(tmp_path / "rows.npy", rows)
    done = command("tensor", "append", "x", tmp_path / "rows.npy", f"--address={server.address}")
    assert "int32[422, 4096]" in done.stdout
    assert int(server.client.tensors.get("x").sum()) == 4096 * (3 * sum(range(40)) + 302)


def test_bad_appends_say_why_and_change_nothing(serve, tmp_path):
    server = serve(token_flag(tmp_path), token="ada-secret")
    tensors = server.client.tensors
    tensors.put("x", BASE)
    tensors.put("number", 1.0)
    tensors.share("x", "bob")
    for name, rows, why in [
        ("x", INDEX.astype("f8"), r"must be float32\[N, 64\], not float64"),
        ("x", INDEX[:, :3], r"must be float32\[N, 64\]"),
        ("x", INDEX[0], r"row\[None\]"),
        ("number", [1.0], "is 0-d"),
    ]:
        with pytest.raises(ndwire.InvalidArgument, match=why):
            tensors.append(name, rows)
    with as_tenant(server, "bob") as bob:
        with pytest.raises(ndwire.InvalidArgument, match="only its owner"):
            bob.tensors.append("ada/x", INDEX)
        for name in ("x", "ada/number"):
            with pytest.raises(ndwire.NotFound, match="put it first"):
                bob.tensors.append(name, INDEX)
        assert tensors.append("x", INDEX[:0]).shape == BASE.shape
        tensors.append("x", INDEX[1100:])
        assert_array_equal(bob.tensors.get("ada/x").numpy(), INDEX)
    tensors.delete("x")
    eventually(lambda: server.worker().memory_used_bytes == file_bytes(server.data) == 0)
