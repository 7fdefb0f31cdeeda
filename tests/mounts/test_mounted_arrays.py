"""`client.files`: tensors that the server reads from its mounts, when and as far as it must."""

import asyncio
import json
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis.extra.numpy import basic_indices
from onnx import TensorProto, helper
from safetensors.numpy import save_file

import ndwire
import ndwire.array_api as xp
import ndwire.numpy as rnp
from ndwire.v1 import (
    file_pb2,
    file_service_pb2_grpc,
    function_pb2,
    function_service_pb2_grpc,
    run_pb2,
    store_pb2,
    store_service_pb2_grpc,
)
from support.servers import array, command, eventually, fails, operand

W = np.arange(600.0).reshape(20, 30)
ROW = 1024 * 4


def key(path):
    return f"data/{path.parent.name}/{path.name}"


def opened(mounted, path, content):
    np.save(path, content)
    return mounted.client.files.open(key(path))


@contextmanager
def reading(mounted, size):
    """Checks that so many bytes of elements are read."""
    before = mounted.bytes_read()
    yield
    assert mounted.bytes_read() - before == size


@pytest.fixture
def terabyte(here):
    """A sparse file, whose rows 1000 to 1009 and whose last row are filled with their numbers."""
    path, rows = here / "huge.npy", 2**28
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 1024)}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()
        for row in (*range(1000, 1010), rows - 1):
            file.seek(start + row * ROW)
            file.write(np.full(1024, row % 4096, "f4").tobytes())
    yield path
    path.unlink()


def test_each_format_is_listed_and_opened(mounted, here):
    half = W.astype(ml_dtypes.bfloat16)
    np.save(here / "a.npy", np.asfortranarray(W))
    np.savez_compressed(here / "b.npz", x=W, n=np.int8(3))
    save_file({"fc.weight": half, "fc.bias": W[0]}, here / "c.safetensors")
    (here / "d.npy").write_bytes(b"<html>")
    (here / "model").mkdir()
    save_file({"w": W + 1}, here / "model/one.safetensors")
    index = here / "model/model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "one.safetensors"}}))
    files, at = mounted.client.files, f"data/{here.name}/"
    expected = {
        "a.npy": W,
        "b.npz:x": W,
        "b.npz:n": np.array(3, "i1"),
        "c.safetensors:fc.weight": half,
        "c.safetensors:fc.bias": W[0],
        "model/one.safetensors:w": W + 1,
    }
    listed = {each.key.removeprefix(at): each for each in files.list(at)}
    bad = listed.pop("d.npy")
    assert (bad.shape, bad.error.reason) == (None, "BAD_FILE")
    assert "HTML" in str(bad.error)
    assert listed.keys() == expected.keys()
    for name, each in listed.items():
        want, got = expected[name], files.open(each.key).numpy()
        assert (each.dtype, each.shape, each.nbytes) == (want.dtype, want.shape, want.nbytes)
        assert (got.dtype, got.tolist()) == (want.dtype, want.tolist())
    assert files.open(f"{at}model/{index.name}:w")[3].tolist() == (W + 1)[3].tolist()
    chosen = files.list(f"{at}*.safetensors", match="fc.*", ndim=2)
    assert [each.key for each in chosen] == [f"{at}c.safetensors:fc.weight"]
    assert files.list(f"{at}*.nothing") == []


def test_what_is_missing_is_not_found(mounted, here):
    np.savez(here / "b.npz", weight=W, bias=W)
    for name, reason, text in (
        ("dta/a.npy", "NO_SUCH_MOUNT", "did you mean 'data'"),
        (key(here / "a.npy"), "NO_SUCH_FILE", "a.npy"),
        (key(here / "b.npz:wieght"), "NO_SUCH_FILE", "did you mean 'weight'"),
    ):
        with pytest.raises(ndwire.NotFound, match=text) as caught:
            mounted.client.files.open(name)
        assert caught.value.reason == reason
    with pytest.raises(ndwire.InvalidArgument, match="pick one with FILE:NAME"):
        mounted.client.files.open(key(here / "b.npz"))
    with pytest.raises(ndwire.InvalidArgument, match="must be text"):
        mounted.client.files.open(3)


def test_only_the_rows_that_are_wanted_are_read(mounted, terabyte):
    before = mounted.bytes_read()
    w = mounted.client.files.open(key(terabyte))
    assert w.shape == (2**28, 1024)
    assert mounted.bytes_read() - before <= 8192
    numbers = list(range(1000, 1010))
    for x in (w, rnp.asarray(w)):
        with reading(mounted, 10 * ROW):
            assert x[1000:1010].numpy()[:, 7].tolist() == numbers
        with reading(mounted, ROW):
            assert x[1005].numpy().tolist() == [1005] * 1024
        with reading(mounted, ROW):
            assert float(x[-1, 3]) == 4095
        with reading(mounted, 2 * ROW):
            assert x[1002:1004, 3:].numpy().sum() == 2005 * 1021
        with reading(mounted, 3 * ROW):
            assert x[500:][500:][:9][4:1:-2, 0].tolist() == [1004, 1002]
        with reading(mounted, 4 * ROW):
            assert x[np.array([1003, 1000])][:, 0].tolist() == [1003, 1000]
        with reading(mounted, 0):
            assert x[7:7].numpy().shape == (0, 1024)
    for too_much in (w.sum().numpy, w[:20_000].numpy, lambda: mounted.client.call("sum", w)):
        with pytest.raises(ndwire.ResourceExhausted, match=r"huge.npy' needs .*rows.*block_rows"):
            too_much()


def test_any_key_selects_what_numpys_does(mounted, here):
    local = np.arange(7 * 4 * 3).reshape(7, 4, 3)
    w = opened(mounted, here / "w.npy", local)

    @given(basic_indices(local.shape, allow_newaxis=True))
    def check(index):
        for x in (w, rnp.asarray(w)):
            np.testing.assert_array_equal(np.asarray(x[index]), local[index], strict=True)

    check()
    for index in ([-1, 5], (2, slice(None), [0, 1]), ([2, 3], [1, 0]), local[:, 0, 0] > 30):
        np.testing.assert_array_equal(w[index].numpy(), local[index], strict=True)
    for index in (7, -8, [0, 7], (0, 0, 0, 0)):
        with pytest.raises(IndexError):
            w[index]


def test_it_is_a_remote_array_like_any_other(mounted, here):
    client, w = mounted.client, opened(mounted, here / "w.npy", W)
    with reading(mounted, W.nbytes):
        for _ in range(3):
            assert xp.matmul(w, w.T).tolist() == (W @ W.T).tolist()
        assert client.call("sum", w) == W.sum()
    assert ndwire.program(lambda x: x[2] * 2)(w).tolist() == (W[2] * 2).tolist()
    gradient = ndwire.grad(lambda x: (x[2:4] * w[5:7]).sum())(w).numpy()
    assert (gradient[2:4] == W[5:7]).all()
    assert gradient.sum() == W[5:7].sum()
    assert ndwire.vmap(lambda row: row[1])(w[:3]).tolist() == W[:3, 1].tolist()
    view = rnp.asarray(w, copy=True)
    view[1] += 1000
    assert (float(view[1, 0]), float(view[2, 0]), float(w[1, 0])) == (1030, 60, 30)
    shifted = ndwire.program(lambda x: x + w[3])
    for row in (0, 1):
        with reading(mounted, (2 - row) * W[0].nbytes):
            assert shifted(w[row]).tolist() == (W[row] + W[3]).tolist()
    w[3] = 0
    assert w[2:4, 1].tolist() == [61, 0]
    assert (np.load(here / "w.npy") == W).all()


def test_tensors_functions_and_jobs_keep_a_copy(mounted, here):
    local = np.random.default_rng(0).random((200, 300))
    client, w = mounted.client, opened(mounted, here / "w.npy", local)
    before = client.stats()
    client.tensors.put("kept", w[10:])
    function = client.functions.publish("project", lambda x: w @ x, (np.ones(300),))
    job = client.jobs.submit(lambda x: (w[5:] * x).sum(), [np.array(2.0)])
    after = client.stats()
    moved = after.bytes_sent + after.bytes_received - before.bytes_sent - before.bytes_received
    assert moved < local.nbytes / 10
    (here / "w.npy").unlink()
    assert (client.tensors.get("kept").numpy() == local[10:]).all()
    np.testing.assert_allclose(function(np.ones(300)), local.sum(1))
    np.testing.assert_allclose(next(job.wait(progress=False).results()).value, 2 * local[5:].sum())


def test_a_tensor_larger_than_memory_can_be_saved(mounted, terabyte):
    client = mounted.client
    rows = client.files.open(key(terabyte))[: (66 << 20) // ROW]
    assert client.tensors.put("large", rows).nbytes == 66 << 20
    (blob,) = (x for x in (mounted.data / "blobs").iterdir() if x.stat().st_size == 66 << 20)
    stored = np.fromfile(blob, "f4").reshape(-1, 1024)
    assert stored[:, 0].nonzero()[0].tolist() == stored[1000:1010, -1].tolist()
    client.tensors.delete("large")


@pytest.mark.parametrize("value", [0.0, 2.0], ids=["removed", "rewritten"])
@pytest.mark.parametrize("rows", [320, 3 << 20], ids=["whole", "in blocks"])
def test_a_zarr_chunk_that_changes_between_two_reads_gives_an_error(mounted, here, rows, value):
    stored = zarr.create_array(here / "a.zarr", shape=(rows,), chunks=(rows // 16,), dtype="f8")
    stored[:] = 1
    w = mounted.client.files.open(key(here / "a.zarr"))
    mounted.client.tensors.put("zarr", w)
    mounted.client.tensors.put("zarr", w)
    stored[: rows // 16] = value
    with pytest.raises(ndwire.InvalidArgument, match="changed since it was opened"):
        mounted.client.tensors.put("zarr", w)
    assert mounted.client.files.open(key(here / "a.zarr"))[0].item() == value
    mounted.client.tensors.delete("zarr")


@pytest.mark.parametrize("change", ["rewritten", "replaced", "cut", "deleted"])
def test_a_file_that_has_changed_gives_an_error(mounted, here, change):
    path = here / "w.npy"
    w = opened(mounted, path, W)
    assert float(w.sum()) == W.sum()
    if change == "rewritten":
        np.save(path, W + 1)
    elif change == "replaced":
        np.save(here / "new.npy", W + 1)
        (here / "new.npy").replace(path)
    elif change == "cut":
        path.write_bytes(path.read_bytes()[:1000])
    else:
        path.unlink()
    for stale in (w.max(), w[1]):
        with pytest.raises(ndwire.Error, match=r"w\.npy") as caught:
            stale.numpy()
        assert caught.value.reason == ("BAD_FILE" if change == "deleted" else "FILE_CHANGED")
    if change.startswith("re"):
        assert mounted.client.files.open(key(path))[1].tolist() == (W + 1)[1].tolist()


def test_elements_count_against_memory_and_make_way(mounted, terabyte):
    w, rows = mounted.client.files.open(key(terabyte)), (24 << 20) // ROW
    parts = [w[start : start + rows] for start in range(0, 4 * rows, rows)]
    assert [float(part.max()) for part in parts] == [1009, 0, 0, 0]
    assert 24 << 20 <= mounted.worker().memory_used_bytes <= 64 << 20
    del parts
    eventually(lambda: mounted.worker().memory_used_bytes < 8 << 20)


def test_a_client_with_only_the_stubs(mounted, here):
    np.savez(here / "b.npz", **{f"w{i}": W + i for i in range(5)})
    stub = file_service_pb2_grpc.FileServiceStub(mounted.raw.channel)
    selection = {"globs": [key(here / "b.npz")], "block_rows": 16}
    request, entries = file_pb2.ListFilesRequest(selection=selection, page_size=3), []
    while not entries or request.page_token:
        page = stub.ListFiles(request)
        assert len(page.entries) <= 3
        entries += page.entries
        request.page_token = page.next_page_token
    assert len(entries) == 10

    def negative(**file):
        request = run_pb2.CallRequest(op="negative", inputs={"x": {"file": file}})
        return array(next(iter(mounted.raw.stub.Call(request).outputs.values())))

    last = entries[-1].tensor
    assert (negative(path=last.path, name="w1") == -(W + 1)).all()
    assert (negative(path=last.path, name=last.name, rows=last.rows) == -(W + 4)[16:]).all()
    store = store_service_pb2_grpc.StoreServiceStub(mounted.raw.channel)
    store.SaveTensor(store_pb2.SaveTensorRequest(name="block", value={"file": last}))
    assert (mounted.client.tensors.get("block").numpy() == (W + 4)[16:]).all()
    for rows in ({"stop": 21}, {"start": 3, "stop": 2}, {"stop": 2**64 - 1}):
        with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "no rows"):
            negative(path=last.path, name="w1", rows=rows)
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "is float64[20, 30], and not"):
        negative(path=last.path, name="w1", spec=last.spec)
    with fails("INVALID_ARGUMENT", "FILE_CHANGED"):
        negative(path=last.path, name="w1", version="another")


def test_a_models_weights_may_be_a_files(mounted, here):
    np.save(here / "w.npy", W)
    weight = TensorProto(name="w", data_type=TensorProto.DOUBLE, dims=W.shape)
    weight.data_location = TensorProto.EXTERNAL
    x, y = (helper.make_tensor_value_info(name, TensorProto.DOUBLE, W.shape) for name in "xy")
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])
    request = function_pb2.PublishFunctionRequest(
        name="shift",
        onnx=operand(np.frombuffer(model.SerializeToString(), np.uint8)),
        tensors={"w": {"file": {"path": key(here / "w.npy")}}},
    )
    function_service_pb2_grpc.FunctionServiceStub(mounted.raw.channel).PublishFunction(request)
    assert (mounted.client.functions.get("shift")(W) == 2 * W).all()


def test_asyncio(mounted, here):
    np.save(here / "w.npy", W)

    async def main():
        async with ndwire.aio.connect(mounted.address, token="bob-secret") as client:
            (info,) = await client.files.list(key(here / "*"), ndim=2)
            w = await client.files.open(info.key)
            return await client.files.mounts(), await client.get(w[4])

    mounts, row = asyncio.run(main())
    assert [(each.name, each.writable) for each in mounts] == [("data", False), ("out", True)]
    assert row.tolist() == W[4].tolist()


def test_the_command(mounted, here):
    np.save(here / "w.npy", W)
    (here / "x.npy").touch()
    env = {"NDWIRE_ADDRESS": mounted.address, "NDWIRE_TOKEN": "ada-secret"}
    lines = command("file", "list", key(here / "*"), env=env).stdout.splitlines()
    assert lines[1].split() == [key(here / "w.npy"), "float64[20,", "30]", "4.688", "KiB"]
    assert "it is empty" in lines[2]
    (info,) = json.loads(command("file", "list", key(here / "w.npy"), "--json", env=env).stdout)
    assert (info["shape"], info["dtype"], info["error"]) == ([20, 30], "float64", None)
    mounts = command("file", "mounts", env=env).stdout.split()
    assert mounts == ["name", "writable", "data", "out", "yes", "private"]
