"""`FunctionService`, through generated stubs alone."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from numpy.testing import assert_allclose, assert_array_equal

from ndwire.v1 import run_pb2, tensor_pb2
from support.raw_functions import AFFINE, RawFunctions, graph_source, relu_model, spec
from support.servers import SCRIPTS, array, eventually, fails, operand
from support.tenants import token_flag

RANDOM = np.random.default_rng(0)
W, B, X, ROWS = (RANDOM.normal(size=s).astype(np.float32) for s in ((3, 2), 2, 3, (5, 3)))
BAD_ARGUMENT = "INVALID_ARGUMENT", "BAD_ARGUMENT"
UNKNOWN = "NOT_FOUND", "NO_SUCH_FUNCTION"
VECTOR = {"x": spec("float32", 3)}


@pytest.fixture(scope="module")
def functions(server):
    functions = RawFunctions(server)
    functions.publish_affine("affine", W, B)
    functions.publish_affine("rows", W, B, batched=True)
    yield functions
    for name in functions.names():
        functions.delete(name)


def close(actual, expected):
    assert actual.dtype == np.float32
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def run_expansion(functions, expansion, inputs):
    request = run_pb2.RunRequest(graph=expansion.graph, outputs=expansion.outputs)
    for name, value in (inputs | {k: x.handle for k, x in expansion.tensors.items()}).items():
        request.inputs[name].CopyFrom(operand(value))
    for name, scalar in expansion.scalars.items():
        request.inputs[name].scalar.CopyFrom(scalar)
    outputs = functions.raw.stub.Run(request).outputs
    return [array(outputs[name]) for name in expansion.outputs]


@pytest.mark.also_on_cluster
def test_a_function_is_described_and_called(functions):
    assert functions.publish_affine("first", W, B) == (info := functions.get("first"))
    assert (info.name, info.version, info.versions, info.source) == ("first", 1, [1], "graph")
    assert [(x.name, x.dtype, x.shape) for x in (*info.inputs, *info.outputs)] == [
        ("x", tensor_pb2.DTYPE_FLOAT32, [3]),
        ("y", tensor_pb2.DTYPE_FLOAT32, [2]),
    ]
    assert info.size_bytes > W.nbytes + B.nbytes
    # The third call of one layout is read without protobuf's parser.
    for scale in range(4):
        response = functions.call("first", {"x": X * scale})
        close(array(response.outputs["y"]), X * scale @ W + B)
        assert (response.version, response.device) == (1, "cpu")


@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_batched_function_takes_any_number_of_rows(functions, count):
    info = functions.get("rows")
    assert (info.inputs[0].shape, info.outputs[0].size_names) == ([-1, 3], ["batch", ""])
    close(functions.y("rows", ROWS[:count]), ROWS[:count] @ W + B)


def test_rows_are_independent_though_the_graph_reduces_over_all_axes(functions):
    nodes = [("sum", ["x"], ["total"]), ("divide", ["x", "total"], ["y"])]
    functions.publish("shares", graph_source(nodes, VECTOR, ["y"]), batched=True)
    close(functions.y("shares", ROWS), ROWS / ROWS.sum(1, keepdims=True))


@pytest.mark.parametrize(("name", "x"), [("affine", X), ("rows", ROWS)])
@pytest.mark.parametrize("omit_outputs", [False, True])
def test_gradients(functions, name, x, omit_outputs):
    cotangent = np.cos(x @ W)
    gradient = {"wrt": ["x"], "omit_outputs": omit_outputs}
    response = functions.call(name, {"x": x}, {"y": cotangent}, gradient=gradient)
    close(array(response.gradients["x"]), cotangent @ W.T)
    assert list(response.outputs) == ([] if omit_outputs else ["y"])


def test_outputs_have_names_of_their_own_and_may_be_chosen(functions):
    names = ["product", "x", "again"]
    source = graph_source(AFFINE, VECTOR, ["xw", "y", "x"], output_names=names)
    functions.publish("three", source, {"w": W, "b": B})
    outputs = functions.call("three", {"x": X}).outputs
    for name, expected in zip(names, (X @ W, X @ W + B, X), strict=True):
        close(array(outputs[name]), expected)
    assert list(functions.call("three", {"x": X}, outputs=["again"]).outputs) == ["again"]


def test_plain_numbers_take_the_dtype_of_what_they_meet(functions):
    nodes = [("multiply", ["x", "k"], ["kx"]), ("add", ["kx", "half"], ["y"])]
    source = graph_source(nodes, {**VECTOR, "k": spec("int8")}, ["y"])
    functions.publish("scale", source, {"half": 0.5})
    close(array(functions.call("scale", {"x": X, "k": 3}).outputs["y"]), 3 * X + 0.5)
    with fails(*BAD_ARGUMENT, "'k' does not fit in int8"):
        functions.call("scale", {"x": X, "k": 300})
    with fails(*BAD_ARGUMENT, "'k' must be int8[], not float64[]"):
        functions.call("scale", {"x": X, "k": 1.5})


def test_elements_may_decide_an_outputs_shape(functions):
    source = graph_source([("unique_values", ["x"], ["y"])], VECTOR, ["y"])
    assert functions.publish("distinct", source).outputs[0].shape == [-1]
    assert_array_equal(functions.y("distinct", np.float32([2, 1, 2])), [1, 2])
    with fails(*BAD_ARGUMENT, "unique_values"):
        functions.publish("distinct", source, batched=True)


@pytest.mark.also_on_cluster
def test_handles_stored_names_and_large_results(functions):
    raw, rows = functions.raw, RANDOM.normal(size=(600_000, 3)).astype(np.float32)
    session = raw.open()
    options = {"session_id": session}
    held = functions.call("rows", {"x": raw.upload(session, rows)}, options=options).outputs["y"]
    close(raw.download(held.held.handle), rows @ W + B)

    functions.save("function-input", X)
    options["result_form"] = "RESULT_FORM_HANDLE"
    held = functions.call("affine", {"x": "function-input"}, options=options).outputs["y"]
    close(raw.download(held.held.handle), X @ W + B)
    numbers = functions.call("affine", {"x": X}, options={"result_form": "RESULT_FORM_NUMBERS"})
    assert_allclose(numbers.outputs["y"].tensor.values, X @ W + B, rtol=1e-5)
    functions.delete_tensor("function-input")
    raw.close(session)


@pytest.mark.parametrize("batched", [False, True])
def test_an_expansion_computes_what_a_call_does(functions, batched):
    # Its names are like those that an expansion makes up, and `ones_like` reads only a shape.
    nodes = [
        ("matmul", ["0", "%1"], ["1"]),
        ("ones_like", ["1"], ["2"]),
        ("multiply", ["2", "k"], ["3"]),
        ("add", ["1", "3"], ["y"]),
    ]
    source = graph_source(nodes, {"0": spec("float32", 3)}, ["y", "0"])
    functions.publish("expanded", source, {"%1": W, "k": 2.0, "unused": B}, batched=batched)
    x, session = ROWS if batched else X, functions.raw.open()
    inputs = {"0": {"spec": spec("float32", *x.shape)}}
    expansion = functions.expand("expanded", inputs, session_id=session)
    assert (list(expansion.tensors), list(expansion.scalars)) == (["%1"], ["k"])
    y, same = run_expansion(functions, expansion, {"0": x})
    close(y, x @ W + 2)
    close(same, x)
    with fails(*BAD_ARGUMENT, "session_id"):
        functions.expand("expanded", inputs)
    functions.raw.close(session)


@pytest.mark.parametrize(
    ("name", "inputs", "fields", "message"),
    [
        ("affine", {}, {}, "affine: the input 'x' is missing; it is float32[3]"),
        ("affine", {"x": X, "w": W}, {}, "unknown input 'w'"),
        ("affine", {"x": X[:2]}, {}, "must be float32[3], not float32[2]"),
        ("affine", {"x": X.astype(float)}, {}, "must be float32[3], not float64[3]"),
        ("affine", {"x": {"spec": spec("float32", 3)}}, {}, "only a spec"),
        ("affine", {"x": X}, {"outputs": ["xw"]}, "unknown output 'xw'"),
        ("affine", {"x": X}, {"cotangents": {"y": B}, "gradient": {"wrt": ["w"]}}, "input 'w'"),
        ("affine", {"x": X}, {"gradient": {"wrt": ["x"]}}, "both cotangents and wrt"),
        ("rows", {"x": X}, {}, "must be float32['batch', 3], not float32[3]"),
        ("rows", {"x": {"spec": spec("float32", 2, 3)}}, {}, "only a spec"),
        ("rows", {"x": ROWS}, {"cotangents": {"y": W}, "gradient": {"wrt": ["x"]}}, "of rows"),
    ],
)
def test_a_bad_call_is_refused(functions, name, inputs, fields, message):
    with fails(*BAD_ARGUMENT, message):
        functions.call(name, inputs, **fields)


@pytest.mark.parametrize("name", ["", "a/b", ".a", "a b", "a\n", "é", "a" * 129])
def test_a_bad_name_is_refused(functions, name):
    with fails(*BAD_ARGUMENT, "a function's name"):
        functions.publish_affine(name, W)


@pytest.mark.parametrize(
    ("source", "fields", "reason", "message"),
    [
        (None, {}, "BAD_ARGUMENT", "needs a source"),
        (graph_source([("nope", ["x"], ["y"])], VECTOR, ["y"]), {}, "UNKNOWN_OP", "nope"),
        (graph_source(AFFINE, VECTOR, ["z"]), {}, "BAD_GRAPH", "'z'"),
        (graph_source(AFFINE, VECTOR, []), {}, "BAD_ARGUMENT", "needs outputs"),
        (graph_source(AFFINE, VECTOR, ["y", "y"]), {}, "BAD_ARGUMENT", "a name of its own"),
        (graph_source(AFFINE, {"x": spec("float32", 4)}, ["y"]), {}, "BAD_ARGUMENT", "matmul"),
        (graph_source(AFFINE, {"x": spec("float32", -1)}, ["y"]), {}, "BAD_ARGUMENT", "fixed"),
        (graph_source([], {"w": spec("float32")}, ["w"]), {}, "BAD_GRAPH", "one name"),
        (graph_source([], {}, ["w"]), {"batched": True}, "BAD_ARGUMENT", "needs an input"),
        (graph_source([], {}, ["w"], output_names=["y" * 300_000]), {}, "BAD_ARGUMENT", "256 KiB"),
        (np.zeros(3), {}, "BAD_ARGUMENT", "a uint8 vector"),
    ],
)
def test_a_bad_function_is_refused_and_changes_nothing(
    server, functions, source, fields, reason, message
):
    versions = functions.get("affine").versions
    used = server.client.info().disk_used_bytes
    with fails("INVALID_ARGUMENT", reason, message):
        functions.publish("affine", source, {"w": W, "b": B}, **fields)
    assert functions.get("affine").versions == versions
    assert server.client.info().disk_used_bytes <= used


def test_versions_rise_and_no_number_is_used_again(functions):
    for scale in (1, 2, 3):
        assert functions.publish_affine("versions", W * scale).version == scale
        close(functions.y("versions", X), X @ W * scale)
    close(functions.y("versions", X, version=1), X @ W)
    assert functions.delete("versions", 3)
    assert not functions.delete("versions", 3)
    close(functions.y("versions", X), X @ W * 2)
    with fails(*UNKNOWN, "no version 3, only [1, 2]"):
        functions.y("versions", X, version=3)
    assert functions.delete("versions")
    assert not functions.delete("versions")
    with fails(*UNKNOWN, "no function is published as 'versions'"):
        functions.get("versions")
    assert functions.publish_affine("versions", W).versions == [4]


def test_a_request_id_publishes_once(functions):
    with ThreadPoolExecutor(4) as threads:
        tries = [
            threads.submit(functions.publish_affine, "once", W, request_id="r") for _ in "abcd"
        ]
    assert {each.result().version for each in tries} == {1}
    assert functions.publish_affine("once", W, request_id="s").versions == [1, 2]


def test_calls_see_one_whole_version_while_others_are_published_and_deleted(functions):
    def publish(version):
        functions.publish_affine("switch", np.full((3, 2), version, np.float32), float(version))

    def republish():
        for version in range(2, 30):
            publish(version)
            functions.delete("switch", version - 1)

    publish(1)
    with ThreadPoolExecutor(1) as threads:
        publishing, seen = threads.submit(republish), []
        while not publishing.done():
            response = functions.call("switch", {"x": np.ones(3, np.float32)})
            assert array(response.outputs["y"]).tolist() == [4 * response.version] * 2
            seen.append(response.version)
        publishing.result()
    assert seen == sorted(seen)
    assert len(set(seen)) > 1


def test_a_list_comes_in_pages(functions):
    for name in ("page-b", "page-a", "page-c", "page-a"):
        functions.publish_affine(name, W)
    listed, token = [], ""
    while True:
        page = functions.list(page_size=2, page_token=token)
        assert len(page.functions) <= 2
        listed += page.functions
        if not (token := page.next_page_token):
            break
    assert [each.name for each in listed] == sorted(functions.names())
    pages = [(each.name, each.version) for each in listed if each.name.startswith("page-")]
    assert pages == [("page-a", 2), ("page-b", 1), ("page-c", 1)]


@pytest.mark.also_on_cluster
@pytest.mark.parametrize("batched", [False, True])
def test_a_model_in_one_piece_is_called_differentiated_and_expanded(functions, batched):
    w = RANDOM.normal(size=(3, 100_000)).astype(np.float32)
    # A model for one row can be batched too.
    info = functions.publish("model", relu_model(w, 1 if batched else "n"), batched=batched)
    assert (info.source, info.inputs[0].shape) == ("onnx", [-1, 3])
    for x in (ROWS[:1], ROWS[:3]):
        cotangent = np.zeros((len(x), 100_000), np.float32)
        cotangent[:, :9] = 1
        response = functions.call("model", {"x": x}, {"y": cotangent}, gradient={"wrt": ["x"]})
        close(array(response.outputs["y"]), np.maximum(x @ w, 0))
        close(array(response.gradients["x"]), (cotangent * (x @ w > 0)) @ w.T)
    session = functions.raw.open()
    expansion = functions.expand("model", {"x": ROWS}, session_id=session)
    close(run_expansion(functions, expansion, {"x": ROWS})[0], np.maximum(ROWS @ w, 0))
    functions.raw.close(session)


def test_a_model_with_a_fixed_first_size_cannot_be_batched(functions):
    with fails(*BAD_ARGUMENT, "dynamic or 1, but 'x' is float32[4, 3]"):
        functions.publish("fixed", relu_model(W, 4), batched=True)


def test_a_model_is_specialised_for_the_elements_that_decide_a_shape(functions):
    from onnx import parser

    model = parser.parse_model(
        """<ir_version: 8, opset_import: ["": 18]>
        g (float[6] x, int64[2] sizes) => (float[?, ?] y) { y = Reshape(x, sizes) }"""
    )
    functions.publish("reshape", model.SerializeToString())
    x = np.arange(6, dtype=np.float32)
    for sizes in ([2, 3], [3, 2], [2, 3], [6, 1]):
        response = functions.call("reshape", {"x": x, "sizes": np.array(sizes)})
        assert_array_equal(array(response.outputs["y"]), x.reshape(sizes))
    assert functions.expand("reshape", {"x": x, "sizes": np.array(sizes)}).fixed_inputs == ["sizes"]
    with fails(*BAD_ARGUMENT, "'sizes' is only a spec"):
        functions.expand("reshape", {"x": x, "sizes": {"spec": spec("int64", 2)}})


def test_a_slow_specialisation_is_made_once_and_holds_up_nobody_else(serve, tmp_path):
    gate, started = tmp_path / "gate", tmp_path / "started"
    env = {"GATE": str(gate), "STARTED": str(started)}
    functions = RawFunctions(serve(program=SCRIPTS / "slow_specialising.py", env=env))
    functions.publish_affine("slow", W)
    functions.publish_affine("quick", W, B)
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(functions.y, "slow", X * scale) for scale in range(4)]
        eventually(started.exists)
        close(functions.y("quick", X), X @ W + B)
        with pytest.raises(grpc.RpcError) as late:
            functions.stub.CallFunction(functions.request("slow", {"x": X}), timeout=0.2)
        assert late.value.code().name == "DEADLINE_EXCEEDED"
        # Calls that are under way finish.
        assert functions.delete("slow")
        gate.touch()
    for scale, call in enumerate(calls):
        close(call.result(), X * scale @ W)
    assert started.read_text() == "once"


def test_functions_come_under_the_tokens_limits_metrics_and_reflection(serve, tmp_path):
    (quotas := tmp_path / "quotas").write_text("[default]\nqueue = 1\n")
    flags = token_flag(tmp_path), f"--quotas={quotas}", "--max-nodes=1024"
    server = serve(*flags, token="ada-secret")
    ada, bob, stranger = (
        RawFunctions(server),
        RawFunctions(server, "bob"),
        RawFunctions(server, "x"),
    )
    with fails("UNAUTHENTICATED", "BAD_TOKEN"):
        stranger.names()
    with fails("RESOURCE_EXHAUSTED", "GRAPH_LIMIT"):
        ada.publish("long", graph_source([("abs", ["x"], [""])] * 1025, VECTOR, ["x"]))
    nodes = [("spectral_norm", ["x"], ["y"], {"power_iters": {"int_value": 10**12}})]
    ada.publish("endless", graph_source(nodes, {"x": spec("float32", 3, 2)}, ["y"]))
    ada.publish_affine("affine", W)
    ada.share("endless", "bob")
    ada.share("affine", "bob")

    endless = bob.stub.CallFunction.future(bob.request("ada/endless", {"x": W}))
    eventually(lambda: server.worker().active)
    # The reader's own place is taken, and not the owner's.
    with fails("RESOURCE_EXHAUSTED", "SERVER_BUSY"):
        bob.y("ada/affine", X)
    close(ada.y("affine", X), X @ W)
    endless.cancel()
    eventually(lambda: not server.worker().active)

    eventually(lambda: any({"CallFunction", "OK"} <= set(key) for key in server.metrics()))
    services = ProtoReflectionDescriptorDatabase(server.raw.channel).get_services()
    assert "ndwire.v1.FunctionService" in services
