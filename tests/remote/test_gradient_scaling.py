"""Gradients of many small parts of one array: their values, their memory and their work."""

import sys

import numpy as np
import pytest

import ndwire
from ndwire._arrays import definitions
from ndwire.graph.builder import Graph, no_sizes
from ndwire.graph.function import Node, Signature, build, single_op
from ndwire.graph.prune import prune
from ndwire.ops import find_op
from ndwire.ops.spec import Spec
from ndwire_server.compiler.plan import Plan
from support.numerics import BFLOAT16
from support.servers import Server, array

ROWS = 150
X, V = np.random.default_rng(0).uniform(0.5, 1, (2, ROWS, 1000))
EACH = range(ROWS - 1)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """It has room for 20 arrays like X."""
    flags = f"--memory-limit={20 * X.nbytes}", "--memory-wait=0"
    with Server(tmp_path_factory.mktemp("small"), *flags) as server:
        yield server


@pytest.fixture
def plans(monkeypatch):
    """The server's plan for each graph that the SDK defines."""
    found, write = [], definitions.write_definition

    def spy(steps, inputs, outputs):
        found.append(Plan(steps, set(outputs), ()))
        return write(steps, inputs, outputs)

    monkeypatch.setattr(definitions, "write_definition", spy)
    return found


def squares(parts):
    return sum((part * part).sum() for part in parts)


def neighbours(x):
    return sum((x[i] * x[i + 1]).sum() for i in range(len(x) - 1))


def assigned(key, value):
    def f(x):
        y = x * 1
        for i in EACH:
            y[key(i)] = value(x, y, i)
        return squares([y])

    return f


def joined(name):
    def f(x):
        join = getattr(x.__array_namespace__(), name)
        return (join([x[i] * x[-1 - i] for i in range(ROWS)]).reshape(x.shape) * x).sum()

    return f


CASES = {
    "rows": neighbours,
    "elements": lambda x: squares(x[i, 2 * i] for i in EACH),
    "windows": lambda x: squares(x[i : i + 2] for i in EACH),
    "strides": lambda x: squares(x[::-1, i::ROWS] for i in EACH),
    "columns of a transpose": lambda x: squares(x.T[i] for i in EACH),
    "rows of a slice": lambda x: squares(x[1:][i] for i in EACH),
    "take": lambda x: squares(x[[i, -1]] for i in EACH),
    "flat take": lambda x: squares(x.reshape(-1)[[i, i, 7]] for i in EACH),
    "pairs of indices": lambda x: squares(x[[i, 0], [3, i]] for i in EACH),
    "unstack": lambda x: squares(x.__array_namespace__().unstack(x)),
    "diagonals": lambda x: squares(
        x.__array_namespace__().linalg.diagonal(x, offset=i) for i in EACH
    ),
    "stack": joined("stack"),
    "concat": joined("concat"),
    "assignments": assigned(lambda i: i, lambda x, y, i: x[i] * x[i + 1]),
    "a recurrence": assigned(lambda i: i + 1, lambda x, y, i: y[i] * x[i]),
    "shifts": assigned(lambda i: i, lambda x, y, i: y[i + 1]),
    "indexed assignments": assigned(lambda i: ([i, 0, i], [1, i, 1]), lambda x, y, i: x[i, :3]),
}


def slope(f, x, direction):
    """By the complex step, which is exact for NumPy's evaluation of a polynomial."""
    return f(x + 1e-30j * direction).imag * 1e30


def moved(plans):
    """How many times X the plans read and write."""
    return sum(plan.cost.bytes for plan in plans) / X.nbytes


@pytest.mark.parametrize("f", CASES.values(), ids=CASES)
def test_many_parts_take_a_few_times_the_input(small, plans, f):
    gradient = ndwire.grad(f)(small.client.put(X)).numpy()
    assert (gradient * V).sum() == pytest.approx(slope(f, X, V), rel=1e-10)
    # One pass over the whole array for each part would read and write it 300 times.
    assert 1 < moved(plans) < 100
    assert sum(len(plan.steps) for plan in plans) < 45 * ROWS


@pytest.mark.parametrize("case", ["rows", "a recurrence", "pairs of indices"])
def test_so_do_programs(small, plans, case):
    gradient = ndwire.program(ndwire.grad(CASES[case]))(small.client.put(X)).numpy()
    assert (gradient * V).sum() == pytest.approx(slope(CASES[case], X, V), rel=1e-10)
    assert 1 < moved(plans) < 100


@pytest.mark.parametrize("case", ["rows", "take", "concat", "shifts", "indexed assignments"])
@pytest.mark.slow
def test_so_do_second_derivatives(small, plans, case):
    f, v = CASES[case], small.client.put(V)
    product = ndwire.grad(lambda x: (ndwire.grad(f)(x) * v).sum())(small.client.put(X)).numpy()
    # A central difference is exact for these, whose gradients are at most quadratic.
    curvature = (slope(f, X + V, X) - slope(f, X - V, X)) / 2
    assert (product * X).sum() == pytest.approx(curvature, rel=1e-10)
    assert 1 < moved(plans) < 200


def test_a_long_loop_over_rows(small):
    x = X.reshape(600, -1)
    expected = np.pad(x[1:], [(0, 1), (0, 0)]) + np.pad(x[:-1], [(1, 0), (0, 0)])
    assert np.array_equal(ndwire.grad(neighbours)(small.client.put(x)).numpy(), expected)


@pytest.mark.parametrize("wrap", [lambda f: f, ndwire.program], ids=["plain", "program"])
def test_a_value_with_many_uses_keeps_none_of_their_results(small, wrap):
    f = wrap(lambda x: sum((x * i + x).sum() for i in range(400)))
    value, gradient = ndwire.value_and_grad(f)(small.client.put(X))
    assert float(value) == pytest.approx(sum(range(401)) * X.sum())
    assert (gradient.numpy() == sum(range(401))).all()


@pytest.mark.parametrize("dtype", ["float16", BFLOAT16], ids=str)
def test_half_precision_is_summed_wide_and_rounded_once(small, plans, dtype):
    def f(x):
        y = x * 1
        for i in EACH:
            y[i + 1] = y[i]
        return sum(y[i, 0] + y[[i], 0].sum() for i in range(ROWS))

    expected = np.zeros(X.shape, dtype)
    # In bfloat16, adding ones stalls at 256.
    expected[0, 0] = 2 * ROWS
    assert np.array_equal(ndwire.grad(f)(small.client.put(X.astype(dtype))).numpy(), expected)
    assert moved(plans) < 30


def test_the_run_rpc(small):
    def at(i):
        return {"start": {"int_value": i}, "stop": {"int_value": i + 1}}

    nodes = [("slice", ["x"], [f"row{i}"], at(i)) for i in range(ROWS)]
    nodes.append(("concat", [f"row{i}" for i in reversed(range(ROWS))], ["out"]))
    request = {"gradient": {"wrt": ["x"], "omit_outputs": True}}
    reply = small.raw.run(nodes, {"x": X}, {"out": V}, **request)
    result = reply.gradients["x"]
    found = small.raw.download(result.held.handle) if result.HasField("held") else array(result)
    assert np.array_equal(found, V[::-1])


def test_vjp_of_a_wide_concat(small):
    g = np.arange(1000.0)
    gradients = small.client.vjp("concat", *np.ones((500, 2)), cotangent=g)
    assert np.array_equal(gradients, g.reshape(500, 2))


def wide(name):
    def request(count):
        parts = {f"x{i}": Spec(X.dtype, [2]) for i in range(count)}
        g = Spec(X.dtype, [2 * count] if name == "concat" else [count, 2])
        ports = Signature(tuple(parts), (), cotangents=("out",), wrt=tuple(parts))
        node, signature = single_op(find_op(name), {}, ports)
        return [node], signature, [*parts.values(), g]

    return request


def sliced(count):
    x = Spec(X.dtype, [count, 1000])
    nodes = [Node("slice", ["x"], {"start": i, "stop": i + 1}, [f"r{i}"]) for i in range(count)]
    nodes.append(Node("concat", [f"r{i}" for i in range(count)], {}, ["out"]))
    return nodes, Signature(("x",), (), cotangents=("out",), wrt=("x",)), [x, x.twin()]


def work(request):
    """The lines of Python that check, differentiate and plan it, and the bytes that it moves."""
    lines, outer = 0, sys.gettrace()

    def count(*event):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        graph = Graph(no_sizes)
        targets = set(build(graph, *request))
        plan = Plan(prune(graph.steps, targets, ())[0], targets, ())
    finally:
        sys.settrace(outer)
    return np.array([lines, plan.cost.bytes])


@pytest.mark.parametrize("request_of", [wide("concat"), wide("stack"), sliced])
def test_the_servers_work_is_linear(request_of):
    assert (work(request_of(1000)) <= 12 * work(request_of(100))).all()
