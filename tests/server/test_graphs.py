import numpy as np
import pytest

from ndwire.graph.builder import Graph, no_sizes
from ndwire.graph.gradient import differentiate
from ndwire.graph.prune import prune
from ndwire.ops import find_op
from ndwire.ops.spec import Spec
from support.numerics import assert_same, finite_difference, sample
from support.servers import array, fails


def test_a_graph_in_any_order_with_gradients_that_meet(raw):
    rng = np.random.default_rng(0)
    x, w, b, g = (sample(rng, shape) for shape in [(5, 3), (3, 3), (3,), ()])
    nodes = [
        ("sum", ["square"], ["loss"]),
        ("multiply", ["y", "y"], ["square"]),
        ("add", ["twice", "bias"], ["y"]),
        ("expand_as", ["b", "twice"], ["bias"]),
        ("matmul", ["once", "w"], ["twice"]),
        ("matmul", ["x", "w"], ["once"]),
    ]
    values = {"x": x, "w": w, "b": b}
    reply = raw.run(nodes, values, {"loss": g}, outputs=["loss", "x"], gradient={"wrt": ["w", "b"]})

    def loss(w, b):
        return np.sum((x @ w @ w + b) ** 2)

    assert_same(array(reply.outputs["loss"]), loss(w, b), ulps=16)
    assert_same(array(reply.outputs["x"]), x)
    assert_same(array(reply.gradients["w"]), finite_difference(lambda w: loss(w, b), w, g), 1e8)
    assert_same(array(reply.gradients["b"]), finite_difference(lambda b: loss(w, b), b, g), 1e8)


def test_a_computed_shape_splits_the_graph(raw):
    nodes = [
        ("add", ["a", "a"], ["shape"]),
        ("reshape", ["x", "shape"], ["matrix"]),
        ("matmul", ["matrix", "v"], ["y"]),
    ]
    x, v, g = np.arange(8.0), np.array([1.0, 10]), np.arange(4.0)
    values = {"a": [2, 1], "x": x, "v": v}
    reply = raw.run(nodes, values, {"y": g}, outputs=["y"], gradient={"wrt": ["x"]})
    assert_same(array(reply.outputs["y"]), x.reshape(4, 2) @ v)
    assert_same(array(reply.gradients["x"]), np.outer(g, v).ravel())
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "node 2: matmul: the inner sizes 4 and 2"):
        raw.run(nodes, {**values, "a": [1, 2]}, outputs=["y"])


def test_nodes_that_nothing_needs_are_checked_but_not_run(raw):
    nodes = [("negative", ["x"], ["y"]), ("matrix_rank", ["x"], ["rank"])]
    assert list(raw.run(nodes, {"x": [[np.nan]]}, outputs=["y"]).outputs) == ["y"]
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "node 1: matrix_rank: x needs"):
        raw.run(nodes, {"x": [1.0]}, outputs=["y"])


def test_empty_names_skip_inputs_and_outputs(raw):
    nodes = [("spectral_norm", ["w", "", "v"], ["", "", "", "sigma"])]
    reply = raw.run(nodes, {"w": [[3.0]], "v": [0.0]}, outputs=["sigma"])
    assert array(reply.outputs["sigma"]) == pytest.approx(3)


def test_a_deep_graph_and_its_gradient(raw):
    nodes = [("negative", [f"v{index}"], [f"v{index + 1}"]) for index in range(5001)]
    reply = raw.run(
        nodes[::-1], {"v0": 2.0}, {"v5001": 3.0}, outputs=["v5001"], gradient={"wrt": ["v0"]}
    )
    assert (array(reply.outputs["v5001"]), array(reply.gradients["v0"])) == (-2, -3)


@pytest.mark.parametrize(
    ("nodes", "reason", "message"),
    [
        ([("add", ["x", "z"], ["y"]), ("negative", ["y"], ["z"])], "BAD_GRAPH", "has a cycle"),
        ([("negative", ["y"], ["y"])], "BAD_GRAPH", "cycle, through ['y', 'y']"),
        ([("negative", ["w"], ["y"])], "BAD_GRAPH", "no input or node defines the value 'w'"),
        ([], "BAD_GRAPH", "no input or node defines the value 'y'"),
        ([("negative", ["x"], ["y"]), ("conj", ["x"], ["y"])], "BAD_GRAPH", "defined twice"),
        ([("negative", ["x"], ["x"])], "BAD_GRAPH", "defined twice"),
        ([("negative", ["x", "x"], ["y"])], "BAD_ARGUMENT", "2 inputs were given"),
        ([("negative", ["x"], ["y", "z"])], "BAD_ARGUMENT", "2 outputs were named"),
        ([("add", ["x"], ["y"])], "BAD_ARGUMENT", "the input x2 is missing"),
        ([("negatve", ["x"], ["y"])], "UNKNOWN_OP", "did you mean 'negative'"),
    ],
)
def test_bad_graphs(raw, nodes, reason, message):
    with fails("INVALID_ARGUMENT", reason, message):
        raw.run(nodes, {"x": 1.0}, outputs=["y"])


@pytest.mark.parametrize(
    ("cotangents", "wrt", "reason", "message"),
    [
        ({"sigma": 1.0}, "start", "NO_GRADIENT", "'start' has no gradient: none flows"),
        ({"u": [1.0, 1]}, "w", "NO_GRADIENT", "'w' has no gradient: none flows"),
        ({"sigma": 1.0}, "count", "NO_GRADIENT", "it is int64"),
        ({"rank": 1.0}, "w", "NO_GRADIENT", "'rank' is int64"),
        ({"sigma": [1.0]}, "w", "BAD_ARGUMENT", "must match float64[], but is float64[1]"),
        ({"sigma": 1j}, "w", "BAD_ARGUMENT", "but is complex128[]"),
        ({"sigma": 1.0}, "u", "BAD_ARGUMENT", "not among the inputs"),
    ],
)
def test_a_gradient_that_does_not_exist_is_never_a_zero(raw, cotangents, wrt, reason, message):
    nodes = [
        ("spectral_norm", ["w", "start"], ["", "u", "", "sigma"]),
        ("matrix_rank", ["w"], ["rank"]),
    ]
    values = {"w": np.eye(2), "start": [1.0, 0], "count": 1}
    with fails("INVALID_ARGUMENT", reason, message):
        raw.run(nodes, values, cotangents, gradient={"wrt": [wrt]})


def test_a_shared_matrix_gets_its_gradient_from_one_folded_product():
    graph = Graph(no_sizes)
    x, y, g = (Spec(np.dtype("f4"), shape) for shape in [(64, 8, 16), (16, 32), (64, 8, 32)])
    (out,) = graph.add(find_op("matmul"), [x, y], {})
    (dy,) = differentiate(graph.steps, graph, [(out, g)], [y])
    steps, sources = prune(graph.steps, [dy], {x, y, g})
    assert [(step.op.name, step.out.shape) for step in steps] == [
        ("reshape", (512, 16)),
        ("reshape", (512, 32)),
        ("matmul", (16, 32)),
    ]
    assert sources == {x, g}
