"""Checks a server with tritonclient. Its arguments are the gRPC address and the HTTP one."""

import sys

import ml_dtypes
import numpy as np
import tritonclient.grpc
import tritonclient.http
from numpy.testing import assert_array_equal, assert_raises_regex
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

W = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
X = np.array([[1, 0, 2], [0.5, -1, 3]], np.float32)


def token(name):
    """New headers for each call, since tritonclient adds to those that it is given."""
    return {"authorization": f"Bearer {name}-secret"}


def check(module, address):
    is_grpc = module is tritonclient.grpc
    client = module.InferenceServerClient(address)
    as_json = {"as_json": True} if is_grpc else {}

    def inputs(array, **options):
        made = module.InferInput("x", array.shape, np_to_triton_dtype(array.dtype))
        made.set_data_from_numpy(array, **options)
        return [made]

    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("affine", "1", headers=token("ada"))
    assert not client.is_model_ready("nope", headers=token("ada"))
    assert client.get_server_metadata(headers=token("ada"), **as_json)["name"] == "ndwire"
    metadata = client.get_model_metadata("affine", headers=token("ada"), **as_json)
    assert (metadata["versions"], metadata["inputs"][0]["datatype"]) == (["1", "2"], "FP32")
    config = client.get_model_config("affine", headers=token("ada"), **as_json)
    (port,) = config.get("config", config)["input"]
    assert (port["data_type"], list(map(int, port["dims"]))) == ("TYPE_FP32", [-1, 3])
    index = client.get_model_repository_index(headers=token("bob"), **as_json)
    assert [x["name"] for x in (index["models"] if is_grpc else index)] == ["ada/affine"] * 2

    assert_array_equal(
        client.infer("ada/affine", inputs(X), headers=token("bob")).as_numpy("y"), X @ W
    )
    only_y = [module.InferRequestedOutput("y")]
    old = client.infer("affine", inputs(X), "1", only_y, "seven", headers=token("ada"))
    assert_array_equal(old.as_numpy("y"), -X @ W)
    assert (old.as_numpy("total"), old.get_response(**as_json)["id"]) == (None, "seven")
    for dtype in (bool, "u1", "i2", "i4", "u8", "f2", "f8", ml_dtypes.bfloat16):
        x = np.array([[0, 1, 7]]).astype(dtype)
        reply = client.infer(f"flip_{np_to_triton_dtype(x.dtype)}", inputs(x), headers=token("ada"))
        assert reply.as_numpy("output").dtype == x.dtype
        assert reply.as_numpy("output").tobytes() == x[:, ::-1].tobytes()
    keys = ["request_compression_algorithm", "response_compression_algorithm"]
    for algorithm in ("gzip", "deflate"):
        options = dict.fromkeys(["compression_algorithm"] if is_grpc else keys, algorithm)
        reply = client.infer("affine", inputs(X), headers=token("ada"), **options)
        assert_array_equal(reply.as_numpy("y"), X @ W)
    large = np.arange(3e6).reshape(-1, 3)
    reply = client.infer("flip_FP64", inputs(large), headers=token("ada"))
    assert np.array_equal(reply.as_numpy("output"), large[:, ::-1])
    if not is_grpc:
        x = np.array([[np.nan, 0.1, -np.inf]], np.float32)
        in_json = [module.InferRequestedOutput("output", binary_data=False)]
        reply = client.infer(
            "flip_FP32", inputs(x, binary_data=False), "", in_json, headers=token("ada")
        )
        assert_array_equal(reply.as_numpy("output"), x[:, ::-1])

    with assert_raises_regex(InferenceServerException, "needs a token"):
        client.infer("affine", inputs(X))
    with assert_raises_regex(InferenceServerException, "float32"):
        client.infer("affine", inputs(X.astype(float)), headers=token("ada"))
    with assert_raises_regex(InferenceServerException, "not done within"):
        client.infer("endless", inputs(np.eye(2)), timeout=20_000, headers=token("ada"))
    client.close()
    print(module.__name__)


check(tritonclient.grpc, sys.argv[1])
check(tritonclient.http, sys.argv[2].removeprefix("http://"))
