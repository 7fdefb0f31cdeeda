import asyncio

import numpy as np
import pytest

import ndwire
from support.numerics import assert_same
from support.servers import eventually

A = np.arange(6.0).reshape(2, 3)
ENDLESS = {"power_iters": 10**12}


def test_every_method(server):
    async def main():
        async with ndwire.aio.connect(server.address) as client:
            sizes = [3, 700_000] * 4
            results = await asyncio.gather(*(client.call("negative", np.ones(n)) for n in sizes))
            assert [result.sum() for result in results] == [-n for n in sizes]
            assert_same((await client.vjp("negative", A, cotangent=A))[0], -A)
            x = await client.put(A)
            y, rank = await client.get(x + 1, ndwire.op("matrix_rank", A))
            assert (y.tolist(), rank) == ((A + 1).tolist(), 2)
            assert (await client.info()).version == ndwire.__version__
            with pytest.raises(ndwire.InvalidArgument, match="inner sizes"):
                await client.call("matmul", A, A)
        with pytest.raises(ndwire.Cancelled, match="closed"):
            await client.info()

    asyncio.run(main())


@pytest.mark.parametrize("how", ["call", "get"])
def test_cancelling_a_task_cancels_its_work_and_the_loop_runs_meanwhile(server, how):
    async def main():
        async with ndwire.aio.connect(server.address) as client:
            x = await client.put(A)

            async def slow():
                if how == "call":
                    await client.call("spectral_norm", A, **ENDLESS)
                await client.get(ndwire.op("spectral_norm", x, **ENDLESS).sigma)

            task = asyncio.create_task(slow())
            await asyncio.sleep(0)
            bystander = -x
            await asyncio.to_thread(eventually, lambda: server.worker().active)
            task.cancel()
            await asyncio.to_thread(eventually, lambda: not server.worker().active)
            assert_same(await client.get(bystander), -A)

    asyncio.run(main())
