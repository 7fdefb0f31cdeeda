"""What models compute, where ONNX's own node tests do not reach."""

import re

import numpy as np
import pytest

import ndwire
from ndwire.ops.spec import Spec
from ndwire_server.base.allowance import Allowance
from ndwire_server.base.memory import out_of_memory
from ndwire_server.onnx import OnnxSource, families, prepare
from support.onnx_models import assert_matches_runtime, floats, model, publish
from support.servers import ROOT

OLD_OPSETS = [
    (7, "y = Softmax<axis=1>(x)"),
    (11, "y = LogSoftmax(x)"),
    (11, "y = Hardmax<axis=-2>(x)"),
    (9, "y = Slice<starts=[1, -3], ends=[9, -1], axes=[0, 2]>(x)"),
    (9, "y = Pad<pads=[0, 1, 0, 0, 0, 2], value=2.5>(x)"),
    (10, 'y = Pad<pads=[0, 2, 1, 0, 1, 3], mode="reflect">(x)'),
    (7, "y = Clip<min=-0.5>(x)"),
    (9, "y, i = TopK<k=2, axis=1>(x)"),
    (11, "a, y = Split<axis=2, split=[1, 3]>(x)"),
    (11, "a = Unsqueeze<axes=[0, -1]>(x) y = Squeeze<axes=[0]>(a)"),
    (12, "y = ReduceSum<axes=[0, -1], keepdims=0>(x)"),
    (17, "y = ReduceL2<axes=[1]>(x)"),
    (7, "y = Dropout<ratio=0.3>(x)"),
    (8, "y = Max(x, x, x)"),
    (21, "a = Transpose<perm=[1, 2, 0]>(x) y = Transpose<perm=[0, 2, 1]>(a)"),
    (21, "a = Exp(x) b = ReduceSum(a) y = Log(b)"),
]


@pytest.mark.parametrize(("opset", "nodes"), OLD_OPSETS)
def test_an_op_means_what_its_opset_says(client, opset, nodes):
    source = model(f"g (float[2, 3, 4] x) => (float[] y) {{ {nodes} }}", opset)
    assert_matches_runtime(publish(client, source), source, floats(2, 3, 4))


def test_slices_are_clamped_as_in_onnx(client):
    source = model(
        "g (float[4] x, int64[1] a, int64[1] b, int64[1] step) => (float[n] y)"
        "{ y = Slice(x, a, b, axes, step) }",
        axes=[0],
    )
    function = publish(client, source)
    for bounds in [(-9, -99, -1), (9, -99, -2), (-9, 99, 3), (2, 2, 1), (3, 0, -1), (1, 3, -1)]:
        assert_matches_runtime(function, source, floats(4), *[[each] for each in bounds])


def test_integers_divide_towards_zero(client):
    source = model("g (int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }")
    a, b = np.int32([7, -7, 7, -7, -(2**31)]), np.int32([2, 2, -2, -2, 3])
    assert_matches_runtime(publish(client, source), source, a, b)


BRANCHES = """g (float[n] x) => (float[m] y) {{
    total = ReduceSum<keepdims=0>(x)
    positive = Greater(total, zero)
    y = If(positive) <
        then_branch = a () => (float[m] u) {{ u = Mul(x, total) }},
        else_branch = b () => (float[m] v) {{ v = {} }}>
}}"""


@pytest.mark.parametrize("other", ["Neg(x)", "Identity(x)", "Concat<axis=0>(x, x)"])
def test_a_branch_is_chosen_by_the_elements(client, other):
    source = model(BRANCHES.format(other), zero=np.float32(0))
    function = publish(client, source)
    for x in ([1, 2], [1, -2], [3, 4], [-1, -2, -3]):
        assert_matches_runtime(function, source, np.float32(x))


def test_a_branch_that_is_not_taken_may_be_wrong_for_the_inputs(client):
    source = model(BRANCHES.format("Gather(x, far)"), zero=np.float32(0), far=[0, 5])
    function = publish(client, source)
    assert function(np.float32([1, 2])).tolist() == [3, 6]
    with pytest.raises(ndwire.InvalidArgument, match="index 5 is out of range"):
        function(np.float32([1, -2]))


LOOP = """g (float[n] x, int64 turns) => (float[m] y {stack}) {{
    y {name} = Loop(turns, yes, x) <body = turn (int64 i, bool going, float[m] old)
            => (bool again, float[m] new {row}) {{
        step = Cast<to=1>(i)
        new = {new}
        total = ReduceSum<keepdims=0>(new)
        again = {again}
    }}>
}}"""


@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("again", ["Identity(going)", "Less(total, limit)"])
@pytest.mark.parametrize("new", ["Sum(old, x, step)", "Concat<axis=0>(old, x)"])
def test_loops(client, stacks, again, new):
    parts = {"stack": ", float[t] totals", "name": ", totals", "row": ", float total"}
    parts = parts if stacks else dict.fromkeys(parts, "")
    source = model(LOOP.format(new=new, again=again, **parts), yes=True, limit=np.float32(20))
    function = publish(client, source)
    for x, turns in [([1, 2], 9), ([0, 1], 9), ([1, 2], 2), ([1, 2], 0)]:
        assert_matches_runtime(function, source, np.float32(x), turns)


def test_a_scan_backwards_along_another_axis(client):
    source = model(
        """g (float[2] start, float[2, n] xs) => (float[2] end, float[2, n] ys) {
            end, ys = Scan<num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
                           scan_output_axes=[1], body = turn (float[2] old, float[2] x)
                    => (float[2] new, float[2] y) {
                new = Sub(x, old)
                y = Mul(new, start)
            }>(start, xs)
        }"""
    )
    assert_matches_runtime(publish(client, source), source, floats(2), floats(2, 5))


def test_sequences_and_local_functions(client):
    source = model(
        """g (float[3, n] x) => (float[n, 4] y) {
            rows = SplitToSequence<keepdims=0>(x)
            last = SequenceAt(rows, minus_one)
            a = own.Leak<slope=0.5>(last)
            b = own.Leak(last)
            fewer = SequenceErase(rows)
            more = SequenceInsert(fewer, a, minus_one)
            all = SequenceInsert(more, b)
            y = ConcatFromSequence<axis=1, new_axis=1>(all)
        }
        <domain: "own", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }""",
        imports=', "own": 1',
        minus_one=-1,
    )
    assert_matches_runtime(publish(client, source), source, floats(3, 6))


@pytest.mark.parametrize(
    ("op", "gates", "attributes"),
    [
        ("RNN", 1, 'activations=["LeakyRelu", "Affine"], activation_alpha=[0.3, 0.5]'),
        ("GRU", 3, "linear_before_reset=1"),
        ("GRU", 3, "clip=0.7"),
        ("LSTM", 4, "clip=0.7"),
        ("LSTM", 4, "input_forget=1"),
    ],
)
def test_recurrent_layers_over_sequences_of_different_lengths(client, op, gates, attributes):
    source = model(
        f"""g (float[t, n, 3] x, int32[n] lengths, float[2, n, 4] h) => (float[] y, float[] last) {{
            y, last = {op}<hidden_size=4, direction="bidirectional", {attributes}>(
                x, w, r, b, lengths, h)
        }}""",
        w=floats(2, 4 * gates, 3),
        r=floats(2, 4 * gates, 4),
        b=floats(2, 8 * gates),
    )
    inputs = floats(5, 3, 3), np.int32([5, 2, 1]), floats(2, 3, 4)
    assert_matches_runtime(publish(client, source), source, *inputs, tolerance=1e-4)


@pytest.mark.parametrize(
    "node",
    [
        "Gather(x, i)",
        "GatherElements<axis=1>(x, i)",
        "GatherND(x, i)",
        "ScatterElements<axis=1>(x, i, one)",
        'ScatterElements<reduction="max">(x, i, one)',
        'ScatterND<reduction="add">(x, i, row)',
    ],
)
def test_an_index_out_of_range_fails_its_call(client, node):
    source = model(
        f"g (float[3, 3] x, int64[1, 1] i) => (float[] y) {{ y = {node} }}",
        one=floats(1, 1),
        row=floats(1, 3),
    )
    function = publish(client, source)
    for index in (3, -4, 2**62):
        with pytest.raises(ndwire.InvalidArgument, match=node[:6]):
            function(floats(3, 3), np.array([[index]]))
    assert_matches_runtime(function, source, floats(3, 3), [[-3]])


def attention_block():
    """A layer as exporters write it, with computed shapes, idle steps and a transposed weight."""
    return model(
        """g (float[b, t, 32] x) => (float[b, t, 32] y) {
            sizes = Shape<end=2>(x)
            split = Concat<axis=0>(sizes, heads)
            wt = Transpose(w)
            same = Cast<to=1>(x)
            projected = MatMul(same, wt)
            spread = Reshape(projected, split)
            q = Transpose<perm=[0, 2, 1, 3]>(spread)
            k = Transpose<perm=[0, 1, 3, 2]>(q)
            scores = MatMul(q, k)
            scaled = Mul(scores, one)
            weights = Softmax(scaled)
            mixed = MatMul(weights, q)
            joined = Transpose<perm=[0, 2, 1, 3]>(mixed)
            whole = Shape(x)
            flat = Reshape(joined, whole)
            y = Expand(flat, whole)
        }""",
        w=floats(32, 32) / 8,
        heads=[4, -1],
        one=np.float32(1),
    )


def test_shapes_and_weights_are_worked_out_ahead():
    source = attention_block()
    structure, tensors = prepare(source.SerializeToString(), {}, {}.__getitem__, Allowance())
    ((name, weight),) = tensors.items()
    assert np.array_equal(weight, floats(32, 32).T / 8)
    assert weight.flags.c_contiguous
    made = OnnxSource(structure, {name: Spec(weight.dtype, weight.shape)}).specialise(
        {"x": Spec(weight.dtype, (2, 5, 32))}, tensors.__getitem__, Allowance()
    )
    assert [node.op for node in made.function.nodes()] == [
        *("matmul", "reshape", "permute_dims", "permute_dims", "matmul"),
        *("softmax", "matmul", "permute_dims", "reshape"),
    ]
    assert (made.constants, made.fixed_inputs) == ({}, ())


class NoMemory(Allowance):
    def spend(self, nbytes):
        if nbytes > 1024:
            raise out_of_memory()


def test_weights_are_not_multiplied_by_being_reworked():
    turns = " ".join(f"t{i} = Add(w, c{i})" for i in range(20))
    source = model(
        f"g (float[64, 64] x) => (float[] y) {{ {turns} wt = Transpose(w)"
        f" y = Sum(x, w, wt, {', '.join(f't{i}' for i in range(20))}) }}",
        w=floats(64, 64),
        **{f"c{i}": np.float32(i) for i in range(20)},
    )
    _, tensors = prepare(source.SerializeToString(), {}, {}.__getitem__, Allowance())
    assert "wt" not in tensors
    assert len(tensors) <= 5
    _, tensors = prepare(source.SerializeToString(), {}, {}.__getitem__, NoMemory())
    assert list(tensors) == ["w"]


def recurrent_block():
    return model(
        """g (float[b, t, 32] x) => (float[b, t, 1, 4] y) {
            by_time = Transpose<perm=[1, 0, 2]>(x)
            all = LSTM<hidden_size=4>(by_time, w, r)
            y = Transpose<perm=[2, 0, 1, 3]>(all)
        }""",
        w=floats(1, 16, 32) / 8,
        r=floats(1, 16, 4),
    )


@pytest.mark.parametrize("make", [attention_block, recurrent_block])
def test_a_model_is_batched_and_differentiated(client, make):
    source, x = make(), floats(3, 5, 32)
    assert_matches_runtime(publish(client, source, batched=True), source, x)
    function, direction = publish(client, source), floats(3, 5, 32, seed=1)
    gradient = ndwire.grad(lambda x: (function(x) ** 2).sum())(client.put(x)).numpy()
    above, below = (
        (function(x + step * direction) ** 2).sum(dtype=float) for step in (5e-3, -5e-3)
    )
    assert (gradient * direction).sum() == pytest.approx((above - below) / 1e-2, rel=1e-2)


def test_log_softmax_keeps_small_terms_and_their_gradient(client):
    function = publish(client, model("g (float[n] x) => (float[n] y) { y = LogSoftmax(x) }"))
    assert function(np.float32([0, -30, -np.inf])).tolist() == pytest.approx(
        [-np.exp(-30), -30, -np.inf], rel=1e-6, abs=0
    )
    x = np.float32([2, 2, 1])
    gradient = ndwire.grad(lambda x: function(x)[0])(client.put(x)).numpy()
    np.testing.assert_allclose(gradient, [1, 0, 0] - np.exp(x) / np.exp(x).sum(), 1e-6)


def test_the_manual_lists_the_ops():
    section = (ROOT / "docs/models.md").read_text().split("## Ops")[1].split("\n## ")[0]
    rows = [line for line in section.splitlines() if line.startswith("|")]
    listed = re.findall(r"`(\w+)`", " ".join(rows))
    assert sorted(listed) == sorted(op for _, op in {*families.RULES, *families.EXPANDED})
