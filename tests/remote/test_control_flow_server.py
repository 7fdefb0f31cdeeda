"""Loops and branches as the server sees them: in `Run`, on a GPU, and under its limits."""

import json
import re

import numpy as np
import pytest
from google.protobuf import json_format

import ndwire
import ndwire.numpy as rnp
from ndwire.v1 import run_pb2
from support.control_flow import PROGRAMS, X, assert_trees_close, plain
from support.servers import ROOT, eventually, fails, fake_gpus


def function(inputs, nodes, outputs):
    return {"function": {"inputs": inputs, "graph": {"nodes": nodes}, "outputs": outputs}}


def node(op, inputs, outputs, **attributes):
    return {"op": op, "inputs": inputs, "outputs": outputs, "attributes": attributes}


def run(raw, nodes, **fields):
    inputs = {"x": {"tensor": {"shape": [2], "values": [2, 3]}}, "n": {"scalar": {"int_value": 2}}}
    options = {"result_form": "RESULT_FORM_NUMBERS"}
    request = {"graph": {"nodes": nodes}, "inputs": inputs, "outputs": ["y"], "options": options}
    return raw.stub.Run(json_format.ParseDict(request | fields, run_pb2.RunRequest()))


SQUARE = function(["i", "a"], [node("multiply", ["a", "a"], ["b"])], ["b"])
TWICE = {"int_value": 2}
GRADIENT = {"cotangents": {"y": {"tensor": {"shape": [2], "values": [1, 1]}}}, "wrt": ["x"]}


def endless(x):
    return ndwire.while_loop(lambda x: x.sum() > 0, lambda x: x + 1, x)


def test_the_documented_request_runs(raw):
    blocks = re.findall(r"```json\n(.*?)```", (ROOT / "docs/protocol.md").read_text(), re.DOTALL)
    (request,) = [json.loads(block) for block in blocks if '"loop"' in block]
    reply = raw.stub.Run(json_format.ParseDict(request, run_pb2.RunRequest()))
    assert list(reply.outputs["y"].tensor.values) == [81, 162]


def test_gradients_flow_in_run(raw):
    # The shape comes from a value that nothing computes.
    flat = [
        node("sin", ["a"], ["s"]),
        node("expand_as", ["a", "s"], ["e"]),
        node("negative", ["e"], ["b"]),
    ]
    branches = {"if_true": function(["a"], flat, ["b"]), "if_false": function(["a"], [], ["a"])}
    nodes = [
        node("loop", ["n", "", "x"], ["z"], body=SQUARE, length=TWICE),
        node("cond", ["n", "z"], ["y"], **branches),
    ]
    reply = run(raw, nodes, gradient=GRADIENT)
    assert list(reply.outputs["y"].tensor.values) == [-16, -81]
    assert list(reply.gradients["x"].tensor.values) == [-32, -108]
    with fails("INVALID_ARGUMENT", "NO_GRADIENT", "`length` in place of `upper`"):
        run(raw, [node("loop", ["", "n", "x"], ["y"], body=SQUARE)], gradient=GRADIENT)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        (["", "", "x"], {}, "needs upper, length or cond"),
        (["", "n", "x"], {"length": TWICE}, "cannot be given with upper"),
        (["", "x", "x"], {}, "upper must be integer"),
        (["", "n"], {}, "x0 is missing"),
        (["", "n", "x", "x"], {}, "body: it names 2 inputs, but is given 3"),
        (["", "n", "x"], {"body": TWICE}, "body must be a function"),
        (["", "n", "x"], {"body": function(["i", "a"], [], [])}, "must return 1 to 1 values"),
        (["", "n", "x"], {"body": function(["i", "a"], [], ["i"])}, "but body returns int64"),
        (["", "n", "x"], {"body": function(["i", "a"], [], ["x"])}, "defines the value 'x'"),
        (["", "", "x"], {"cond": function(["a"], [], ["a"])}, "cond must return one bool"),
        (["", "n", "x"], {"length": SQUARE}, "length must be a 64-bit integer"),
        (
            ["", "n", "x"],
            {"body": function(["i", "a"], [node("nonzero", ["a"], ["b"])], ["a"])},
            "a shape cannot depend",
        ),
    ],
)
def test_a_bad_loop_is_refused(raw, inputs, attributes, message):
    reason = "BAD_GRAPH" if "defines" in message else "BAD_ARGUMENT"
    with fails("INVALID_ARGUMENT", reason, message):
        run(raw, [node("loop", inputs, ["y"], **{"body": SQUARE} | attributes)])


def test_nesting_is_limited(raw, remote):
    def nest(depth, x):
        return ndwire.fori_loop(0, 1, lambda i, x: nest(depth - 1, x), x) if depth else x + 1

    assert nest(8, remote.put(1)).item() == 2
    with pytest.raises(ndwire.ResourceExhausted, match="at most 8 deep"):
        nest(9, remote.put(1))
    body = SQUARE
    for _ in range(8):
        body = function(
            ["i", "a"], [node("loop", ["", "", "a"], ["b"], body=body, length=TWICE)], ["b"]
        )
    with fails("RESOURCE_EXHAUSTED", "GRAPH_LIMIT", "at most 8 deep"):
        run(raw, [node("loop", ["", "n", "x"], ["y"], body=body)])


def test_limits_see_inside_functions(serve):
    server = serve(
        "--max-nodes=1024", "--max-work=0.2s", "--max-power-iters=5", "--memory-limit=64M"
    )
    client = server.client

    def refused(reason, f, x):
        with pytest.raises(ndwire.Error) as caught:
            f(client.put(x)).wait()
        assert caught.value.reason == reason
        try:
            (result,) = client.jobs.submit(f, [x]).results()
        except ndwire.Error as cause:
            return cause.reason == reason
        return result.error.reason == reason

    def once(f):
        return lambda x: ndwire.fori_loop(0, 1, lambda i, x: ndwire.cond(i < 1, f, abs, x), x)

    def chain(x):
        return plain.fori_loop(0, 1024, lambda i, x: -x, x)

    assert refused("GRAPH_LIMIT", once(chain), X)
    norm = once(lambda x: ndwire.op("spectral_norm", x, power_iters=6).out)
    assert refused("ITERATION_LIMIT", norm, np.eye(2))
    assert refused("MEMORY_LIMIT", once(lambda x: (x[:, None] * x).sum(0)), np.ones(4000))
    assert refused("WORK_LIMIT", endless, X)
    assert refused("WORK_LIMIT", once(endless), X)
    with fails("RESOURCE_EXHAUSTED", "WORK_LIMIT", "not ended within the server's --max-work"):
        forever = function(["a"], [node("equal", ["a", "a"], ["b"])], ["b"])
        run(server.raw, [node("loop", ["", "", "n"], ["y"], body=SQUARE, cond=forever)])


def test_a_write_to_one_element_costs_one_element(serve):
    """Turns that copied the carry would pass --max-work, and a stack of those --memory-limit."""
    server = serve("--max-work=10s", "--memory-limit=256M")

    def multiply(i, a):
        a[i + 1] *= a[i]
        return a

    def in_a_branch(i, a):
        return ndwire.cond(i >= 0, multiply, lambda i, a: a, i, a)

    def in_a_loop(i, a):
        return ndwire.fori_loop(i, i + 1, multiply, a)

    def product(body):
        return ndwire.program(lambda a: ndwire.fori_loop(0, 4000, body, a)[4000])

    with ndwire.connect(server.address) as client:
        for x in (rnp.full(2 * 10**6, -1.0), client.put(np.full(2 * 10**6, -1.0))):
            for body in (multiply, in_a_branch, in_a_loop):
                assert product(body)(x) == -1
        assert ndwire.grad(product(multiply))(rnp.ones(2 * 10**6)).sum() == 4001


@pytest.mark.also_on_cluster
def test_an_endless_loop_can_be_cancelled(server, remote):
    with pytest.raises(ndwire.DeadlineExceeded):
        endless(remote.put(X)).numpy(timeout=0.2)
    eventually(lambda: not any(each.active for each in remote.info().workers))
    assert (remote.put(1) + 1).item() == 2


def test_an_endless_loop_gives_way(serve):
    server = serve()
    cores = int(server.worker().description.split()[0])
    with ndwire.connect(server.address) as first, ndwire.connect(server.address) as second:
        running = []
        for count in range(1, cores + 1):
            running.append(endless(first.put(X)))
            eventually(lambda count=count: server.worker().active == count)
        counted = ndwire.while_loop(lambda n: n < 1000, lambda n: n + 1, second.put(0))
        assert counted.numpy(timeout=30) == 1000
        assert (first.put(1) + 1).numpy(timeout=30) == 2
        with pytest.raises(ndwire.DeadlineExceeded):
            running[0].wait(timeout=0.01)


def test_loops_run_on_a_gpu_unless_they_hold_an_op_for_the_cpu(serve, tmp_path):
    def on_gpu(f, x):
        (result,) = server.client.jobs.submit(f, [x], device="cuda").results()
        return result.value

    server = serve("--devices=auto", env=fake_gpus(tmp_path))
    for f in PROGRAMS:
        assert_trees_close(on_gpu(lambda x, f=f: f(ndwire, x), X), f(plain, X.copy()))
    assert server.worker("cuda:0").completed >= len(PROGRAMS)
    assert not server.worker("cuda:0").cpu_fallbacks

    def body(i, a):
        return ndwire.cond(i < 9, lambda: a * ndwire.op("eigvals", a).real.sum(), lambda: a)

    assert_trees_close(on_gpu(lambda a: ndwire.fori_loop(0, 2, body, a), np.eye(2)), 8 * np.eye(2))
    assert server.worker("cuda:0").cpu_fallbacks == 1
    assert "Traceback" not in server.log
