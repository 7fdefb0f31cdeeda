"""Checks a server with KServe's clients. Its arguments are the gRPC address and the HTTP one."""

import asyncio
import sys
from functools import partial

import grpc
import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput
from kserve.utils.numpy_codec import from_np_dtype
from numpy.testing import assert_array_equal, assert_raises_regex

TOKEN = "authorization", "Bearer ada-secret"
W = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
X = np.array([[1, 0, 2], [0.5, -1, 3]], np.float32)


def request(name, array, is_binary, **fields):
    tensor = InferInput("x", list(array.shape), from_np_dtype(array.dtype))
    tensor.set_data_from_numpy(array, binary_data=is_binary)
    return InferRequest(name, [tensor], **fields)


async def check(infer, failure):
    for is_binary in (False, True):
        reply = await infer(request("affine", X, is_binary, request_id="seven"))
        assert (reply.id, [each.name for each in reply.outputs]) == ("seven", ["y", "total"])
        assert_array_equal(reply.outputs[0].as_numpy(), X @ W)
        outputs = [RequestedOutput("total", {"binary_data": is_binary})]
        (total,) = (await infer(request("affine", X, is_binary, request_outputs=outputs))).outputs
        assert_array_equal(total.as_numpy(), X.sum(1))
        for dtype in (bool, "u1", "i8", "f8"):
            x = np.array([[0, 1, 7]]).astype(dtype)
            reply = await infer(request(f"flip_{from_np_dtype(x.dtype)}", x, is_binary))
            assert_array_equal(reply.outputs[0].as_numpy(), x[:, ::-1], strict=True)
    with assert_raises_regex(failure, "no function is published as .*nope"):
        await infer(request("nope", X, False))


async def main(address, url):
    async with InferenceGRPCClient(address) as client:
        assert await client.is_server_live()
        assert await client.is_server_ready()
        assert await client.is_model_ready("affine", headers=[TOKEN])
        assert not await client.is_model_ready("nope", headers=[TOKEN])
        await check(partial(client.infer, headers=[TOKEN]), grpc.RpcError)
        print(type(client).__name__)
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
        assert await client.is_server_live(url)
        assert await client.is_server_ready(url)
        assert await client.is_model_ready(url, "affine", dict([TOKEN]))
        assert not await client.is_model_ready(url, "nope", dict([TOKEN]))
        await check(
            lambda each: client.infer(url, each, each.model_name, dict([TOKEN])),
            httpx.HTTPStatusError,
        )
        print(type(client).__name__)


asyncio.run(main(*sys.argv[1:]))
