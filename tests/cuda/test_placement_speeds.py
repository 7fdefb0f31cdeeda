"""Placement goes by measured speeds. The fake GPU presents them through its modelled clock."""

import numpy as np
import pytest

from ndwire.graph.builder import Graph, no_sizes
from ndwire.ops import find_primitive
from ndwire.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ndwire.ops.spec import Spec
from ndwire_server.backends.speeds import Estimator, Speed
from ndwire_server.compiler.plan import Plan
from support.servers import array

SPEED = Speed(1e12, 1e11, 1e15, 1e9, 1e10, 0, half_flops=1e13)
SIDE = 1024


def product(dtype=FLOAT32, op="matmul"):
    graph, x = Graph(no_sizes), Spec(dtype, (1000, 1000))
    return Plan(graph.steps, set(graph.add(find_primitive(op), [x, x], {})), ())


@pytest.fixture
def places(serve_gpus):
    """Starts a server, and gives a function that says where each of some products ran."""

    def start():
        server = serve_gpus()
        server.client.tensors.put("w", np.eye(SIDE, dtype="float32"))
        nodes = [("matmul", ["w", "w"], ["a"]), ("max", ["a"], ["b"])]

        def run():
            reply = server.raw.run(nodes, inputs={"w": {"stored": "w"}}, outputs=["b"])
            assert array(reply.outputs["b"]) == 1
            return reply.device[:3].replace("cud", "gpu")

        # The weight is on the GPU, so that only speeds decide.
        server.raw.call("max", inputs={"x": {"stored": "w"}}, options={"device": "cuda"})
        return lambda count: [run() for _ in range(count)]

    return start


def test_a_gpu_that_is_slow_at_start_up_loses_work_until_a_trial_shows_otherwise(places, tmp_path):
    (slow := tmp_path / "slow-0").write_text("1e6")
    run = places()
    assert run(10) == ["cpu"] * 7 + ["gpu"] + ["cpu"] * 2
    slow.unlink()
    assert run(8) == ["cpu"] * 5 + ["gpu"] * 3


def test_a_fast_gpu_wins_work_and_loses_it_only_when_it_stays_slow(places, tmp_path):
    run, slow = places(), tmp_path / "slow-0"
    assert run(2) == ["gpu"] * 2
    slow.write_text("1e6")
    assert run(2) == ["gpu"] * 2
    slow.unlink()
    assert run(2) == ["gpu"] * 2
    slow.write_text("1e6")
    assert run(5) == ["gpu"] * 3 + ["cpu"] * 2


def test_first_runs_and_disturbed_runs_count_only_if_they_are_fast():
    estimator, plan = Estimator(SPEED), product()
    for _ in range(5):
        estimator.ran(product(), 30, was_disturbed=False)
        estimator.ran(plan, 30, was_disturbed=True)
    assert estimator.seconds(plan) == pytest.approx(2e-3, rel=1e-3)
    estimator.ran(product(), 1e-3, was_disturbed=True)
    assert estimator.seconds(plan) == pytest.approx(1e-3)


def test_one_slow_op_does_not_speak_for_another():
    estimator, slow, other = Estimator(SPEED), product(op="add"), product()
    for _ in range(4):
        estimator.ran(slow, 30, was_disturbed=False)
    assert estimator.seconds(slow) == pytest.approx(30)
    assert estimator.seconds(other) == pytest.approx(2e-3, rel=1e-3)


def test_large_copies_correct_the_transfer_rate():
    estimator = Estimator(SPEED)
    for nbytes, rate in [(1000, 1e10), (10**8, 1e8)]:
        for _ in range(3):
            estimator.copied(nbytes, 1.0)
        assert estimator.transfer_bytes == pytest.approx(rate)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16])
def test_half_precision_products_have_a_rate_of_their_own(dtype):
    cost = product(dtype).cost
    assert SPEED.seconds(cost) == pytest.approx(2e-4, rel=1e-2)
    assert SPEED._replace(half_flops=0).seconds(cost) == pytest.approx(2e-3, rel=1e-2)


@pytest.mark.parametrize("op", ["solve", "inv", "cholesky", "slogdet"])
def test_a_batch_that_a_gpu_solves_at_once_is_not_priced_matrix_by_matrix(op):
    def launches(count):
        graph, x = Graph(no_sizes), Spec(FLOAT32, (count, 40, 40))
        outputs = graph.add(find_primitive(op), [x] * (1 + (op == "solve")), {})
        return Plan(graph.steps, set(outputs), ()).cost.launches

    assert launches(20_000) == launches(2)


def test_a_batch_of_systems_that_is_on_a_gpu_is_solved_there(serve_gpus):
    server = serve_gpus()
    a, b = np.tile(2 * np.eye(40), (2000, 1, 1)), np.ones((2000, 40, 1))
    held = [server.client.put(x, device="cuda:0") for x in (a, b)]
    before = server.worker("cuda:0").completed
    assert (server.client.call("solve", *held) == 0.5).all()
    assert server.worker("cuda:0").completed == before + 1


def test_a_convolution_that_is_one_launch_is_not_priced_block_by_block():
    graph, x, taps = Graph(no_sizes), Spec(FLOAT32, (1 << 20,)), Spec(FLOAT32, (1000,))
    outputs = graph.add(find_primitive("convolve"), [x, taps], {})
    assert Plan(graph.steps, set(outputs), ()).cost.launches <= 10
