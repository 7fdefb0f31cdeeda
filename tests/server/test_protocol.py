"""The RPCs, as a client in any language sees them."""

import json
import re

import numpy as np
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import ndwire
from ndwire.v1 import catalogue_pb2, run_pb2, server_pb2
from support.numerics import DTYPES, assert_same, double, sample
from support.servers import ROOT, array, fails

NUMBERS = {"result_form": "RESULT_FORM_NUMBERS"}


@pytest.mark.parametrize("service", ["", "ndwire.v1.TensorService"])
def test_health(raw, service):
    reply = health_pb2_grpc.HealthStub(raw.channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_the_readmes_grpcurl_line_works_by_reflection_alone(raw):
    readme = (ROOT / "README.md").read_text()
    body, service, name = re.search(r"grpcurl .*?'(.*?)'.* (\S+)/(Call)\n", readme, re.S).groups()
    pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(raw.channel))
    method = pool.FindServiceByName(service).methods_by_name[name]
    request = json_format.Parse(body, message_factory.GetMessageClass(method.input_type)())
    reply = raw.channel.unary_unary(f"/{service}/{name}")(request.SerializeToString())
    out = message_factory.GetMessageClass(method.output_type).FromString(reply).outputs["out"]
    x, y = (
        np.reshape(given["tensor"]["values"], given["tensor"]["shape"])
        for given in json.loads(body)["inputs"].values()
    )
    assert list(out.tensor.values) == (x @ y).ravel().tolist()


def test_the_first_request_in_the_manual_runs(raw):
    body = re.search(r"-d '(.*?)'", (ROOT / "docs/protocol.md").read_text())[1]
    reply = raw.stub.Call(json_format.Parse(body, run_pb2.CallRequest()))
    assert list(reply.outputs["out"].tensor.values) == [11, 22]


def test_reflection_finds_a_method_by_name(raw):
    database = ProtoReflectionDescriptorDatabase(raw.channel)
    file = database.FindFileContainingSymbol("ndwire.v1.TensorService.Call")
    assert file.name == "ndwire/v1/service.proto"


def test_list_ops(raw):
    ops = {op.name: op for op in raw.stub.ListOps(catalogue_pb2.ListOpsRequest()).ops}
    assert list(ops) == sorted(ops)
    norm = ops["spectral_norm"]
    assert [(i.name, i.optional, i.differentiable) for i in norm.inputs] == [
        ("weight", False, True),
        ("u", True, False),
        ("v", True, False),
    ]
    assert [output.name for output in norm.outputs] == ["out", "u", "v", "sigma"]
    assert norm.attributes[2].default_value.float_value == 1e-12
    assert not ops["matrix_rank"].attributes[0].HasField("default_value")
    names = {each.name for op in ops.values() for each in (*op.inputs, *op.attributes)}
    assert not names & {"outputs", "device", "timeout", "wrt", "cotangent"}


def test_server_info(raw):
    info = raw.stub.GetServerInfo(server_pb2.GetServerInfoRequest())
    assert (info.version, info.libraries["numpy"]) == (ndwire.__version__, np.__version__)
    assert [worker.device for worker in info.workers] == ["cpu"]
    assert info.limits.max_reply_bytes == 4 << 20


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_number_form_is_exact_in_both_directions(raw, dtype):
    x = sample(np.random.default_rng(0), (2, 3), dtype)
    shape = {"shape": {"ints": {"values": [2, 3]}}}
    numbers = raw.call("reshape", {"x": x}, attributes=shape, options=NUMBERS).outputs["out"].tensor
    listed = [*numbers.values, *numbers.int_values, *numbers.uint_values]
    assert listed == (x if dtype.kind in "biu" else double(x).view(float)).ravel().tolist()
    typed = {"x": {"tensor": json_format.MessageToDict(numbers)}}
    assert_same(array(raw.call("reshape", inputs=typed, attributes=shape).outputs["out"]), x)


@pytest.mark.parametrize("size", [(4 << 20) - 1024, (4 << 20) - 8, 6 << 20])
def test_a_result_too_big_for_a_reply_comes_as_a_handle(raw, size):
    shape = {"target_shape": {"int_value": size}}
    out = raw.call("expand_as", {"x": np.uint8(7)}, attributes=shape).outputs["out"]
    assert out.HasField("held") == (size > (4 << 20) - 1024)
    if out.HasField("held"):
        assert_same(raw.download(out.held.handle), np.full(size, 7, "uint8"))
        raw.close(out.held.handle.session_id)


def test_number_form_counts_its_own_size(raw):
    shape = {"target_shape": {"int_value": 500_000}}
    out = raw.call("expand_as", {"x": np.int8(-1)}, attributes=shape, options=NUMBERS)
    held = out.outputs["out"].held
    assert list(held.spec.shape) == [500_000]
    raw.close(held.handle.session_id)


def test_gradients_come_with_the_outputs_unless_those_are_omitted(raw):
    x, y, g = np.array([[1.0, 2]]), np.array([[3.0], [4]]), np.array([[2.0]])
    for omit in (False, True):
        gradient = {"wrt": ["y"], "omit_outputs": omit}
        reply = raw.call("matmul", {"x": x, "y": y}, {"out": g}, gradient=gradient)
        assert (list(reply.outputs), list(reply.gradients)) == ([] if omit else ["out"], ["y"])
        assert_same(array(reply.gradients["y"]), x.T @ g)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ({"dtype": "DTYPE_FLOAT32", "shape": [2], "data": "AAAA"}, "takes 8 bytes, but data has 3"),
        ({"dtype": "DTYPE_INT8", "shape": [2**40]}, "needs its elements"),
        ({"shape": [1], "data": "AA=="}, "dtype is not set"),
        ({"dtype": 99, "values": [1]}, "unknown dtype 99"),
        ({"shape": [-1], "values": [1]}, "negative size"),
        ({"shape": [1] * 33, "values": [1]}, "at most 32 axes"),
        ({"shape": [2, 2], "values": [1, 2, 3]}, "takes 4 numbers, but values has 3"),
        ({"dtype": "DTYPE_COMPLEX64", "values": [1]}, "takes 2 numbers"),
        ({"values": [1], "int_values": [1]}, "set only one of"),
        ({"dtype": "DTYPE_INT32", "values": [1.5]}, "1.5, which is no int32"),
        ({"dtype": "DTYPE_UINT8", "values": [256]}, "256.0, which is no uint8"),
        ({"dtype": "DTYPE_UINT64", "int_values": [-1]}, "-1, which is no uint64"),
        ({"dtype": "DTYPE_BOOL", "values": [2]}, "which is no bool"),
        ({"dtype": "DTYPE_FLOAT16", "values": [1e6]}, "which is no float16"),
        ({"dtype": "DTYPE_INT64", "values": [2.0**60]}, "use int_values"),
    ],
)
def test_a_tensor_that_does_not_match_itself(raw, tensor, message):
    with fails("INVALID_ARGUMENT", "BAD_TENSOR", message):
        raw.call("negative", inputs={"x": {"tensor": tensor}})


@pytest.mark.parametrize(
    ("fields", "reason", "message"),
    [
        ({"attributes": {"transpose_X": {"bool_value": True}}}, "BAD_ARGUMENT", "'transpose_x'?"),
        ({"attributes": {"alpha": {"bool_value": True}}}, "BAD_ARGUMENT", "must be a real number"),
        ({"attributes": {"alpha": {}}}, "BAD_ARGUMENT", "'alpha' has no value"),
        ({"inputs": {"z": {"scalar": {"int_value": 1}}}}, "BAD_ARGUMENT", "unknown input 'z'"),
        ({"inputs": {"z": {}}}, "BAD_ARGUMENT", "input 'z': set one of"),
        ({"outputs": ["output"]}, "BAD_ARGUMENT", "did you mean 'out'?"),
        ({"options": {"result_form": 9}}, "BAD_ARGUMENT", "unknown result_form"),
        ({"options": {"device": "cuda"}}, "NO_SUCH_DEVICE", "no device 'cuda', only cpu"),
        ({"gradient": {"wrt": ["x"]}}, "BAD_ARGUMENT", "both cotangents and wrt"),
        ({"gradient": {"omit_outputs": True}}, "BAD_ARGUMENT", "omit_outputs needs"),
    ],
)
def test_bad_calls(raw, fields, reason, message):
    with fails("INVALID_ARGUMENT", reason, message):
        raw.call("matmul", {"x": [1.0], "y": [1.0]}, **fields)


def test_an_unknown_op_gets_a_suggestion(raw):
    with fails("INVALID_ARGUMENT", "UNKNOWN_OP", "did you mean 'matmul'?"):
        raw.call("matmull")


def test_a_spec_serves_only_where_elements_are_not_read(raw):
    spec = {"spec": {"dtype": "DTYPE_INT8", "shape": [2]}}
    out = raw.call("expand_as", {"x": 5}, inputs={"target": spec}).outputs["out"]
    assert array(out).tolist() == [5, 5]
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "'x' is only a spec"):
        raw.call("negative", inputs={"x": spec})


def test_a_long_name_does_not_change_the_status(raw):
    names = [f"{index}{'界' * 5000}\n" for index in range(40)]
    nodes = [("negative", [names[index - 1]], [name]) for index, name in enumerate(names)]
    with fails("INVALID_ARGUMENT", "BAD_GRAPH", "cycle"):
        raw.run(nodes, outputs=names[:1])


def test_bytes_that_are_no_message(raw):
    with fails("INVALID_ARGUMENT", "BAD_MESSAGE"):
        raw.channel.unary_unary("/ndwire.v1.TensorService/Call")(b"\xff\xff\xff")


def test_damaged_requests_never_fault_the_server(raw):
    rng = np.random.default_rng(0)
    fields = {"op": "spectral_norm", "attributes": {"dim": {"int_value": 1}}}
    fields["gradient"] = {"wrt": ["weight"]}
    request = raw.request(run_pb2.CallRequest, fields, {"weight": np.eye(2)}, {"sigma": 1.0})
    valid = np.frombuffer(request.SerializeToString(deterministic=True), np.uint8)
    codes = set()
    for _ in range(500):
        damaged = valid.copy()
        damaged[rng.integers(len(valid))] = rng.integers(256)
        call = raw.channel.unary_unary("/ndwire.v1.TensorService/Call").future(damaged.tobytes())
        codes.add(call.code().name)
    assert {"OK", "INVALID_ARGUMENT"} <= codes <= {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}
