import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndwire
from ndwire.v1 import store_pb2, store_service_pb2_grpc
from support.numerics import DTYPES, assert_same, sample
from support.servers import array, eventually, fails

MIB = 1 << 20


def test_tensors_of_every_kind_outlive_a_kill(serve, restart):
    rng, server = np.random.default_rng(0), serve()
    tensors = {
        f"../{dtype} é/{shape}": sample(rng, shape, dtype)
        for dtype in DTYPES
        for shape in [(), (0, 2), (3, 4)]
    }
    tensors["large"] = sample(rng, (1500, 900)).T.astype(">f8")
    for name, tensor in tensors.items():
        server.client.tensors.put(name, tensor)
    server.client.tensors.put("computed", server.client.put([1, 2]) * 2)
    client = restart(server).client
    assert [t.name for t in client.tensors.list()] == sorted([*tensors, "computed"])
    assert client.tensors.get("computed").tolist() == [2, 4]
    for name, tensor in tensors.items():
        assert_same(client.tensors.get(name).numpy(), tensor.astype(tensor.dtype.newbyteorder("=")))
    assert {
        path.name for path in server.data.parent.iterdir() if not path.name.startswith("server-")
    } == {server.data.name}


def test_many_clients_share_one_copy_that_loads_on_first_use(serve):
    server, weight = serve(), sample(np.random.default_rng(0), (1024, 1024))
    server.client.tensors.put("w", weight)

    def web_worker(row):
        with ndwire.connect(server.address) as client:
            result = (client.tensors.get("w") @ weight[row]).numpy()
            assert client.stats().bytes_received < 2 * result.nbytes
            return result

    held = server.client.tensors.get("w")
    eventually(lambda: server.worker().memory_used_bytes == 0)
    assert not server.client.tensors.list()[0].resident
    with ThreadPoolExecutor(8) as threads:
        assert_same(np.array(list(threads.map(web_worker, range(8)))), weight[:8] @ weight.T, 64)
    reply = server.raw.call("sum", inputs={"x": {"stored": "w"}})
    assert array(reply.outputs["out"]) == pytest.approx(weight.sum())
    reply = server.raw.run([("min", ["x"], ["y"])], inputs={"x": {"stored": "w"}}, outputs=["y"])
    assert array(reply.outputs["y"]) == weight.min()
    assert server.client.call("max", held) == weight.max()
    eventually(lambda: server.worker().memory_used_bytes == weight.nbytes)
    assert server.client.tensors.list()[0].resident


def test_replacing_or_deleting_spares_those_who_have_the_old_value(serve):
    client = serve().client
    client.tensors.put("w", np.full(MIB, 1, "int8"))
    old = client.tensors.get("w")
    client.tensors.put("w", np.full(MIB, 2, "int8"))
    new = client.tensors.get("w")
    client.tensors.delete("w")
    client.tensors.put("revived", old)
    assert (int(old.max()), int(new.max())) == (1, 2)
    del old, new
    eventually(lambda: client.info().disk_used_bytes == MIB)
    assert client.tensors.get("revived").numpy().min() == 1
    for use in (client.tensors.get, client.tensors.delete):
        with pytest.raises(ndwire.NotFound, match="no tensor is stored as 'w'"):
            use("w")


def test_a_reader_sees_one_value_or_the_other(client):
    client.tensors.put("flip", np.zeros(50_000))
    with ThreadPoolExecutor(1) as thread:
        writer = thread.submit(
            lambda: [client.tensors.put("flip", np.full(50_000, n * 1.0)) for n in range(40)]
        )
        while not writer.done():
            assert len(set(client.tensors.get("flip").numpy())) == 1
    assert len(writer.result()) == 40


def test_tensors_are_evicted_when_room_is_needed(serve):
    server = serve("--memory-limit=64MiB")
    client = server.client
    for index in range(5):
        client.tensors.put(str(index), np.full(20 * MIB, index, "int8"))
    held = [client.tensors.get(str(index)) for index in range(5)]
    assert [int(x.max()) for x in held * 2] == [*range(5)] * 2
    assert [t.resident for t in client.tensors.list()][::4] == [False, True]
    assert client.call("negative", np.ones(28 * MIB, "int8")).min() == -1
    assert not any(t.resident for t in client.tensors.list())


def test_listing_is_paged(client, raw):
    names = [f"page/{index}" for index in range(5)]
    for name in (*names, "page0", "pag"):
        client.tensors.put(name, 1)
    stub, found, token = store_service_pb2_grpc.StoreServiceStub(raw.channel), [], ""
    for size in (2, 2, 1):
        page = stub.ListTensors(
            store_pb2.ListTensorsRequest(prefix="page/", page_size=2, page_token=token)
        )
        found, token = found + [t.name for t in page.tensors], page.next_page_token
        assert (len(page.tensors), bool(token)) == (size, size == 2)
    assert found == names
    with fails("NOT_FOUND", "NO_SUCH_TENSOR", "input 'x'"):
        raw.call("sum", inputs={"x": {"stored": "page/9"}})


@pytest.mark.parametrize("name", ["", "x" * 1025, 5, "\udc80"])
def test_bad_names(client, name):
    with pytest.raises(ndwire.InvalidArgument, match="a tensor's name must"):
        client.tensors.put(name, 1)


def test_asyncio(server):
    async def main():
        async with ndwire.aio.connect(server.address) as client:
            await client.tensors.put("aio", [[1, 2], [3, 4]])
            assert (await client.get(await client.tensors.get("aio"))).sum() == 10
            job = await client.jobs.submit("matmul", [[1, 0], [0, 1]], shared={"y": "aio"})
            assert (await (await client.jobs.get(job.id)).wait(progress=False)).state == "succeeded"
            assert [item.value.tolist() async for item in job.results()] == [[1, 2], [3, 4]]
            assert job.id in [each.id for each in await client.jobs.list("succeeded")]
            await (await job.cancel()).delete()
            await client.tensors.delete("aio")
            return await client.tensors.list("aio")

    assert asyncio.run(main()) == []
