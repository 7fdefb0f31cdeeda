"""Models that are unsupported, malformed or oversized."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import ndwire
from ndwire.ops.spec import Spec
from ndwire_server.base.allowance import Allowance
from ndwire_server.onnx import prepare
from support.onnx_models import floats, model, publish

PORTS = "g (float[n] x) => (float[] y)"
OWN = '<domain: "own", opset_import: ["": 21, "own": 1]>'


def refusal(client, source):
    with pytest.raises(ndwire.Error) as caught:
        publish(client, source)
    return caught.value.reason, str(caught.value)


def test_everything_unsupported_is_named_at_once(client):
    source = model(
        f"""g (float[n] x, string[1] text, seq(float[1]) many, bool flag) => (float[] y) {{
            a = com.example.Magic(x)
            b = If(flag) <then_branch = t () => (float[] u) {{ u = Bernoulli(x) }},
                          else_branch = e () => (float[] v) {{ v = Cast<to=17>(x) }}>
            c = Pad<mode="sideways">(x, x)
            d = Constant<value_string="text">()
            y = own.Inner(x)
        }}
        {OWN} Inner (x) => (y) {{ y = RandomNormalLike(x) }}
        {OWN} Unused (x) => (y) {{ y = Multinomial(x) }}""",
        imports=', "own": 1, "com.example": 1',
    )
    source.graph.initializer.append(helper.make_tensor("small", TensorProto.INT4, [2], [1, 2]))
    reason, message = refusal(client, source)
    assert reason == "UNSUPPORTED_MODEL"
    for part in (
        *("com.example.Magic", "Bernoulli", "RandomNormalLike", "string", "float8e4m3fn", "int4"),
        *("sequence", "Pad with mode='sideways'", "Constant with value_string"),
    ):
        assert part in message
    assert "Multinomial" not in message


@pytest.mark.parametrize("opset", [6, 99])
def test_an_opset_out_of_range_is_named_with_the_ops(client, opset):
    _, message = refusal(client, model(f"{PORTS} {{ a = Add(x, x) y = Nothing(a) }}", opset))
    assert f"opsets: {opset} (7 to " in message
    assert "ops: Nothing" in message


def test_random_dropout_is_refused_whatever_the_shapes(client):
    source = model(f"{PORTS} {{ y = Dropout(x, half, yes) }}", half=np.float32(0.5), yes=True)
    assert refusal(client, source)[0] == "UNSUPPORTED_MODEL"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"{PORTS} {{ y = Relu(z) }}", "defines 'z'"),
        (f"{PORTS} {{ a = Relu(y) y = Relu(a) }}", "defines 'y'"),
        (f"{PORTS} {{ y = Relu(x) y = Neg(x) }}", "defined twice"),
        (f"{PORTS} {{ y = Add(x) }}", "cannot have 1 inputs"),
        (f"{PORTS} {{ y = Concat(x, x) }}", "lacks its attribute axis"),
        (f"{PORTS} {{ y = Softmax<axis=1.5>(x) }}", "axis to be INT"),
        (f"{PORTS} {{ y = Relu<slope=1>(x) }}", "unknown attribute 'slope'"),
        (f"{PORTS} {{ y = own.F(x) }} {OWN} F (x) => (y) {{ y = own.F(x) }}", "calls itself"),
        ("g (float[2] x) => (int64[2] y) { y = Relu(x) }", "declared as int64"),
        ("g (float[2] x, float[3] z) => (float[] y) { [sum] y = Add(x, z) }", "Add 'sum'"),
        ("g (float[2] x) => (float[] y) { y = DepthToSpace<blocksize=0>(x) }", "do not fit"),
        ("g (uint8[2] x) => (uint8[] y) { y = Pack<bits=4, axis=7>(x) }", "do not fit"),
        ("g (bool[1, 1, 1] x) => (bool[] y) { y = RNN(x, x, x) }", "must be real float"),
    ],
)
def test_a_malformed_model_is_explained(client, text, said):
    reason, message = refusal(client, model(text, 29, ', "own": 1'))
    assert reason in ("BAD_MODEL", "BAD_ARGUMENT")
    assert said in message


def test_a_tensor_must_have_the_elements_that_it_claims(client):
    source = model(f"{PORTS} {{ y = Add(x, w) }}", w=floats(4))
    source.graph.initializer[0].dims[0] = 1 << 40
    reason, message = refusal(client, source)
    assert reason == "BAD_MODEL"
    assert "'w' lacks the elements" in message


def test_every_truncation_is_refused():
    data = model(f"{PORTS} {{ y = Add(x, w) }}", w=floats(4)).SerializeToString()
    for size in range(len(data)):
        with pytest.raises(ndwire.InvalidArgument, match="truncated"):
            prepare(data[:size], {}, {}.__getitem__, Allowance())


@pytest.mark.slow
def test_a_damaged_model_is_refused_or_runs(client):
    data = model(
        f"""g (float[2, 4] x, bool flag) => (float[] y) {{
            a = Gemm<transB=1>(x, w)
            b = If(flag) <then_branch = t () => (float[] u) {{ u = own.F<axis=1>(a) }},
                          else_branch = e () => (float[] v) {{ v = Reshape(a, shape) }}>
            y = Pad<mode="edge">(b, pads)
        }}
        {OWN} F <axis> (x) => (y) {{ y = Softmax<axis: int = @axis>(x) }}""",
        imports=', "own": 1',
        w=floats(3, 4),
        shape=[0, -1],
        pads=[0, 1, 1, 0],
    ).SerializeToString()
    rng, reasons = random.Random(0), set()
    for _ in range(200):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 127, 255, rng.randrange(256)])
        try:
            publish(client, bytes(damaged))(floats(2, 4), np.array(True))
        except ndwire.Error as cause:
            reasons.add(type(cause))
    assert ndwire.InvalidArgument in reasons
    assert reasons <= {ndwire.InvalidArgument, ndwire.ResourceExhausted}


@pytest.mark.parametrize("place", ["initializer", "constant", "branch"])
def test_the_server_opens_no_path_that_a_model_names(tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret").write_bytes(floats(4).tobytes())
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[4])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="secret")
    source = model(
        """g (bool flag) => (float[] y) {
            c = Constant<value = float[1] {0}>()
            y = If(flag) <then_branch = t () => (float[] u) { u = Neg(c) },
                          else_branch = e () => (float[] v) { v = Abs(c) }>
        }"""
    )
    constant, branch = (node.attribute[0] for node in source.graph.node)
    graph = branch.g if place == "branch" else source.graph
    (constant.t if place == "constant" else graph.initializer.add()).CopyFrom(tensor)
    with pytest.raises(ndwire.InvalidArgument, match="'w' was not sent"):
        prepare(source.SerializeToString(), {}, {}.__getitem__, Allowance())
    sent = {"w": np.ones(4, np.float32)}
    specs = {"w": Spec(sent["w"].dtype, (4,))}
    assert (
        b"secret"
        not in prepare(source.SerializeToString(), specs, sent.__getitem__, Allowance())[0]
    )
    with pytest.raises(ndwire.InvalidArgument, match=r"but float32\[5\] was sent"):
        prepare(
            source.SerializeToString(),
            {"w": Spec(sent["w"].dtype, (5,))},
            sent.__getitem__,
            Allowance(),
        )


def doubling_functions():
    calls = " ".join(
        f"{OWN} F{i} (x) => (y) {{ a = own.F{i + 1}(x) y = own.F{i + 1}(a) }}" for i in range(20)
    )
    text = f"{PORTS} {{ y = own.F0(x) }} {calls} {OWN} F20 (x) => (y) {{ y = Neg(x) }}"
    return model(text, imports=', "own": 1')


def nested_branches():
    source = model("g (bool x) => (bool y) { y = Not(x) }")
    inner = model("g () => (bool y) { y = Not(x) }").graph
    leaf = onnx.GraphProto.FromString(inner.SerializeToString())
    for _ in range(28):
        node = helper.make_node("If", ["x"], ["y"], then_branch=inner, else_branch=leaf)
        inner = helper.make_graph([node], "g", [], source.graph.output)
    source.graph.node[0].CopyFrom(inner.node[0])
    return source


def huge_shape_sum():
    return model(
        """g (float[1] x) => (float[] y) {
            all = Range(zero, many, one)
            size = ReduceMin(all)
            y = Expand(x, size)
        }""",
        zero=0,
        one=1,
        many=1 << 40,
    )


def long_sequence():
    return model(
        "g (float[1] x) => (float[] y) { a = Expand(x, many) b = SplitToSequence(a)"
        " y = ConcatFromSequence<axis=0>(b) }",
        many=[1 << 40],
    )


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (doubling_functions, "100,000 nodes"),
        (nested_branches, "24 deep"),
        (huge_shape_sum, "128 MiB"),
        (long_sequence, "longer than 10,000"),
    ],
)
def test_an_oversized_model_names_the_limit(client, make, said):
    reason, message = refusal(client, make())
    assert reason == "MODEL_LIMIT"
    assert said in message


def test_a_flood_of_empty_messages_is_not_parsed():
    with pytest.raises(ndwire.ResourceExhausted, match="protobuf fields"):
        prepare(b"\x42\x00" * 20_000_000, {}, {}.__getitem__, Allowance())


def test_a_huge_constant_is_left_to_the_memory_limit(client):
    source = model(
        f"{PORTS} {{ a = ConstantOfShape(many) b = Exp(a) y = Add(b, x) }}", many=[1 << 44]
    )
    with pytest.raises(ndwire.ResourceExhausted):
        publish(client, source)(floats(1))


def test_names_are_only_text(client):
    source = model("g (float[n] x) => (float[n] y) { a = Neg(x) y = Add(a, x) }")
    source.graph.node[0].name = '");\n#include <x>\x00'
    source.graph.input[0].name = source.graph.node[0].input[0] = source.graph.node[1].input[1] = "0"
    assert publish(client, source)(floats(3)).tolist() == [0, 0, 0]
