"""What the protocol's requests and responses hold, over HTTP and gRPC."""

import gzip
import json
import zlib

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import ndwire
from support.inference import DATATYPES, Http, W, X, form_of, rpc, tensor
from support.servers import Raw, fails

INFER = "/v2/models/affine/infer"
Y = {"y": (X @ W).ravel().tolist(), "total": X.sum(1).tolist()}
LENGTH = "Inference-Header-Content-Length"


def extremes(datatype):
    dtype = np.dtype(DATATYPES[datatype])
    if dtype.kind in "iu":
        return np.array([[np.iinfo(dtype).min, 1, np.iinfo(dtype).max]], dtype)
    return np.array([[0, -1.5, 0.1]]).astype(dtype)


def with_binary(message, *arrays):
    text = json.dumps(message).encode()
    return text + b"".join(each.tobytes() for each in arrays), {LENGTH: len(text)}


def binary(array, name="x"):
    return form_of(array, name, parameters={"binary_data_size": array.nbytes})


def test_metadata_over_http(http):
    assert http("/v2").json() == {
        "name": "ndwire",
        "version": ndwire.__version__,
        "extensions": ["binary_tensor_data", "model_configuration"],
    }
    assert http("/v2/models/affine").json() == {
        "name": "affine",
        "versions": ["1", "2"],
        "platform": "ndwire_graph",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}],
        "outputs": [
            {"name": "y", "datatype": "FP32", "shape": [-1, 2]},
            {"name": "total", "datatype": "FP32", "shape": [-1]},
        ],
    }
    assert http("/v2/models/affine/versions/1/config").json()["input"] == [
        {"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 3], "optional": False}
    ]
    assert http("/v2/models/affine/ready").json() == {"name": "affine", "ready": True}
    index = http("/v2/repository/index", b"").json()
    assert index[1:3] == [{"name": "affine", "version": v, "state": "READY"} for v in "12"]
    assert len(index) == 4 + len(DATATYPES)


def test_metadata_over_grpc(raw):
    assert rpc(raw, "ServerMetadata").version == ndwire.__version__
    metadata = rpc(raw, "ModelMetadata", name="affine", version="1")
    assert (metadata.versions, metadata.inputs[0].shape) == (["1", "2"], [-1, 3])
    assert rpc(raw, "ModelConfig", name="affine").config.output[0].dims == [-1, 2]
    asked = ("affine", "2"), ("affine", "3"), ("nope", "")
    ready = [rpc(raw, "ModelReady", name=name, version=v).ready for name, v in asked]
    assert ready == [True, False, False]
    with fails("NOT_FOUND", "NO_SUCH_FUNCTION"):
        rpc(raw, "ModelMetadata", name="nope")


def test_the_messages_are_reflected_but_leave_the_default_pool_to_stock_clients(raw):
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(raw.channel))
    assert "ModelInfer" in pool.FindServiceByName("inference.GRPCInferenceService").methods_by_name
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("inference.ModelInferRequest")


def test_json_with_an_id_versions_and_chosen_outputs(http):
    assert http.infer("affine", tensor(X), id='"é\n').json() == {
        "model_name": "affine",
        "model_version": "2",
        "id": '"é\n',
        "outputs": [
            {"name": "y", "datatype": "FP32", "shape": [2, 2], "data": Y["y"]},
            {"name": "total", "datatype": "FP32", "shape": [2], "data": Y["total"]},
        ],
    }
    assert http.infer("affine", tensor(X, data=X.tolist())).data() == Y
    old = http.infer("affine/versions/1", tensor(X), outputs=[{"name": "y"}])
    assert (old.json()["model_version"], old.data()) == ("1", {"y": [-y for y in Y["y"]]})
    assert http.infer("affine", tensor(X[:0])).data() == {"y": [], "total": []}
    scalar = tensor(np.array(0.0), "b", data=2.5)
    assert http.infer("add", tensor(np.ones(1, "i1"), "a"), scalar).data() == {"output": [3.5]}


@pytest.mark.parametrize("datatype", DATATYPES)
def test_every_datatype_in_every_form(http, raw, datatype):
    x, name = extremes(datatype), f"flip_{datatype}"
    want = x[:, ::-1]
    reply = http.infer(name, tensor(x))
    assert reply.json()["outputs"] == [tensor(want, "output")]
    message = {"inputs": [binary(x)], "parameters": {"binary_data_output": True}}
    reply = http(f"/v2/models/{name}/infer", *with_binary(message, x))
    assert reply.json()["outputs"] == [binary(want, "output")]
    assert reply.body[int(reply.headers[LENGTH]) :] == want.tobytes()
    reply = rpc(raw, "ModelInfer", model_name=name, inputs=[form_of(x)], raw_inputs=[x.tobytes()])
    assert (reply.outputs[0].datatype, reply.raw_output_contents) == (datatype, [want.tobytes()])
    field = datatype.lower() if datatype[-2:] == "64" or "INT" not in datatype else "int"
    field = "uint" if field == "int" and datatype[0] == "U" else field
    if x.dtype.itemsize == 2 and "INT" not in datatype:
        with fails("INVALID_ARGUMENT", "BAD_TENSOR", "must come in raw_input_contents"):
            rpc(raw, "ModelInfer", model_name=name, inputs=[form_of(x)])
    else:
        typed = form_of(x, contents={f"{field}_contents": x[0].tolist()})
        reply = rpc(raw, "ModelInfer", model_name=name, inputs=[typed])
        assert reply.raw_output_contents == [want.tobytes()]


def test_numbers_that_json_lacks_are_strings(http):
    words = ["NaN", "Infinity", "-Infinity"]
    for x in (extremes("FP32"), extremes("BF16")):
        name = f"flip_{form_of(x)['datatype']}"
        assert http.infer(name, tensor(x, data=words)).data() == {"output": words[::-1]}


def test_a_long_output_is_whole(http):
    x = np.random.default_rng(0).standard_normal((20_000, 3))
    assert http.infer("flip_FP64", tensor(x)).data()["output"] == x[:, ::-1].ravel().tolist()


def test_binary_and_json_tensors_mix(http):
    a, b = np.array([3], "i1"), np.array(0.25)
    message = {"inputs": [binary(a, "a"), binary(b, "b")]}
    assert http("/v2/models/add/infer", *with_binary(message, a, b)).data() == {"output": [3.25]}
    outputs = [{"name": "total", "parameters": {"binary_data": True}}, {"name": "y"}]
    reply = http.infer("affine", tensor(X), outputs=outputs)
    assert reply.json()["outputs"] == [binary(X.sum(1), "total"), tensor(X @ W, "y")]
    assert reply.body[int(reply.headers[LENGTH]) :] == X.sum(1).tobytes()


def test_any_byte_but_zero_is_true(raw):
    fields = {"model_name": "flip_BOOL", "inputs": [form_of(extremes("BOOL"))]}
    assert rpc(raw, "ModelInfer", raw_inputs=[b"\0\2\xff"], **fields).raw_output_contents == [
        b"\1\1\0"
    ]


def test_compressed_and_chunked_bodies(http, raw):
    body, headers = with_binary({"inputs": [binary(X)]}, X)
    for encoding, compress in (("gzip", gzip.compress), ("deflate", zlib.compress)):
        encoded = headers | {"Content-Encoding": encoding}
        assert http(INFER, compress(body), encoded).data() == Y
        assert "whole" in http(INFER, compress(body)[:-3], encoded).json()["error"]
        assert "not valid" in http(INFER, body, encoded).json()["error"]
    assert http(INFER, iter([body[:9], body[9:]]), headers).data() == Y
    fields = {"model_name": "affine", "id": "7", "inputs": [form_of(X)], "outputs": [{"name": "y"}]}
    gzipped = grpc.Compression.Gzip
    reply = rpc(raw, "ModelInfer", compression=gzipped, raw_inputs=[X.tobytes()], **fields)
    assert (reply.id, reply.model_version) == ("7", "2")
    assert reply.raw_output_contents == [(X @ W).tobytes()]


def test_a_shared_function_has_its_owners_name(server):
    with Http(server, "bob-secret") as bob:
        for name in ("ada/affine", "ada%2Faffine", "ada/affine/versions/2"):
            assert bob.infer(name, tensor(X)).data() == Y
            assert bob(f"/v2/models/{name}").json()["name"] == "ada/affine"
            assert bob(f"/v2/models/{name}/ready").status == 200
        assert [bob.infer(x, tensor(X)).status for x in ("affine", "ada/flip_FP32")] == [404, 404]
        assert {each["name"] for each in bob("/v2/repository/index", b"").json()} == {"ada/affine"}
    assert rpc(Raw(server.address, "bob-secret"), "ModelReady", name="ada/affine").ready


def one(datatype, *data):
    return f"flip_{datatype}", {"inputs": [tensor(extremes(datatype), data=list(data))]}


def affine(**fields):
    return "affine", {"inputs": [tensor(X, **fields)]}


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("affine", b"{", "not JSON"),
        ("affine", b'"\xff"', "not JSON"),
        pytest.param("affine", b"[" * 100_000, "not JSON", id="deep"),
        ("affine", [], "expected an object"),
        ("affine", {}, "'inputs' is missing"),
        ("affine", {"inputs": [3]}, "expected an object"),
        ("affine", {"inputs": []}, "'x'"),
        ("affine", {"inputs": [tensor(X)] * 2}, "twice"),
        ("affine", {"inputs": [tensor(X)], "id": 3}, "'id' must be a string"),
        ("affine", {"inputs": [tensor(X)], "outputs": [{"name": "z"}]}, "'z'"),
        ("affine", {"inputs": [tensor(X)], "parameters": {"timeout": -1}}, "negative"),
        ("affine", {"inputs": [tensor(X.astype(float))]}, "float32"),
        ("affine", {"inputs": [binary(X)]}, "0 are left"),
        (*affine(name="\ud800"), "ud800"),
        (*affine(datatype="BYTES"), "input 'x': the datatype 'BYTES'"),
        (*affine(shape=[2, -3]), "negative"),
        (*affine(shape=[2, 3.0]), "integers"),
        (*affine(shape=[10**400]), "64 bits"),
        (*affine(shape=[3, 2]), "3"),
        (*affine(shape=[10**6, 10**6]), "but 6 came"),
        (*affine(data=None), "give either"),
        (*affine(data=X.T.tolist()), "neither flat nor nested"),
        (*affine(data=[[1, 2, 3], [4, 5, [6]]]), "[6], which is no float32"),
        (*affine(parameters={"shared_memory_region": "r"}), "not supported"),
        (*one("FP32", 1, 2, "3"), "'3', which is no float32"),
        (*one("FP32", 1, 2, None), "None, which is no float32"),
        (*one("FP16", 1, 2, 1e6), "no float16"),
        (*one("FP64", 1, 2, 10**400), "outside the range"),
        (*one("INT8", 1, 2, 128), "128, which is no int8"),
        (*one("INT64", 1, 2, 1.5), "1.5, which is no int64"),
        (*one("INT64", 1, 2, True), "True, which is no int64"),
        (*one("INT64", 1, 2, 2**63), "outside the range"),
        (*one("UINT64", 1, 2, -1), "outside the range"),
        (*one("UINT64", 1, 2, -1.0), "uint64"),
        (*one("BOOL", 1, 0, 2), "2, which is no bool"),
    ],
)
def test_a_bad_body_is_told_its_fault(http, name, body, message):
    reply = http(f"/v2/models/{name}/infer", body)
    assert (reply.status, list(reply.json())) == (400, ["error"]), reply.body
    assert message in reply.json()["error"]


def test_bad_paths_and_headers_leave_the_connection_usable(http):
    body, headers = with_binary({"inputs": [binary(X)]}, X)
    http("/v2")
    first = http.connection.sock
    for reply, status, message in [
        (http("/v2/models/nope/infer", body), 404, "'nope'"),
        (http("/v2/models/%ff%00"), 404, "no function"),
        (http("/v2/models/affine/versions/3/ready"), 404, "no version 3"),
        (http("/v2/models/affine/versions/new"), 404, "'new'"),
        (http("/v2/logging", body), 404, "no such path"),
        (http(INFER), 405, "takes POST"),
        (http(INFER, body + b"!", headers), 400, "belong to no input"),
        (http(INFER, body, {LENGTH: "999"}), 400, "for a body of"),
        (http(INFER, body, {LENGTH: "-1"}), 400, "for a body of"),
        (http(INFER, body, {"Content-Encoding": "br"}), 400, "'br'"),
    ]:
        assert (reply.status, message in reply.json()["error"]) == (status, True), reply.body
    assert (http.infer("affine", tensor(X)).data(), http.connection.sock) == (Y, first)


@pytest.mark.parametrize(
    ("contents", "raw_inputs", "reason", "message"),
    [
        ({}, [b"12"], "BAD_TENSOR", "takes 3 bytes, but 2 came"),
        ({}, [b"123"] * 2, "BAD_MESSAGE", "1 inputs, but 2"),
        ({"int_contents": [1]}, [b"123"], "BAD_MESSAGE", "both"),
        ({"int_contents": [1]}, [], "BAD_TENSOR", "takes 3 numbers"),
        ({"int_contents": [1, 2, 300]}, [], "BAD_TENSOR", "300, which is no int8"),
        ({"int64_contents": [1, 2, 3]}, [], "BAD_TENSOR", "must come in int_contents"),
    ],
)
def test_bad_contents_are_told_their_fault(raw, contents, raw_inputs, reason, message):
    inputs = [form_of(extremes("INT8"), contents=contents)]
    with fails("INVALID_ARGUMENT", reason, message):
        rpc(raw, "ModelInfer", model_name="flip_INT8", inputs=inputs, raw_inputs=raw_inputs)
