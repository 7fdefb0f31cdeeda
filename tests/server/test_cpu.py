import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from threadpoolctl import threadpool_info

import ndwire
from ndwire.v1.run_pb2 import RunRequest
from ndwire_server.backends.cpu import lapack
from ndwire_server.backends.cpu.cores import Cores
from ndwire_server.base.context import RunContext
from ndwire_server.base.machine import usable_cores, usable_memory
from ndwire_server.scheduler.fair_queue import FairQueue
from support.servers import eventually, fails


def beside_health_checks(server, work):
    """Returns `work()`, after checking that the server answered all the while that it ran.

    A kernel that kept the GIL would leave one silence about as long as itself, on any machine.
    """
    health = health_pb2_grpc.HealthStub(server.raw.channel)
    answers, answered_while_busy = [time.monotonic()], 0
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work)
        while not wait([result], 0.002).done:
            health.Check(health_pb2.HealthCheckRequest(), timeout=30)
            answered_while_busy += server.worker().active
            answers.append(time.monotonic())
    answers.append(time.monotonic())
    assert answered_while_busy, result.result()
    assert np.diff(answers).max() < (answers[-1] - answers[0]) / 3
    return result.result()


@pytest.mark.parametrize("rank", [400, 399], ids=["by-gram", "by-svd"])
def test_health_answers_during_a_long_rank(server, rank):
    x = ndwire.op("random_uniform", server.client.put(0), shape=(30_000, 400), dtype="float64")
    x[:, rank:] = x[:, :1]
    x.wait()
    assert beside_health_checks(server, ndwire.op("matrix_rank", x).numpy) == rank


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        ("slogdet", (3000, 3000)),
        ("qr", (200_000, 35)),
        ("svdvals", (200_000, 35)),
        ("eig", (600, 600)),
        ("fft", (2_000_003,)),
        ("sort", (2 * 10**7,)),
    ],
)
def test_health_answers_during_other_long_kernels(server, op, shape):
    x = ndwire.op("random_uniform", server.client.put(0), shape=shape)
    x.wait()
    result = ndwire.op(op, x)
    beside_health_checks(server, (result[-1] if isinstance(result, tuple) else result).wait)


def test_long_subscripts_are_refused_at_once(server):
    node = ("einsum", ["x"], ["out"], {"subscripts": {"text": "a" * 10**6 + "!"}})
    graph = {"nodes": [dict(zip(("op", "inputs", "outputs", "attributes"), node, strict=True))]}
    request = server.raw.request(RunRequest, {"graph": graph, "outputs": ["out"]}, {"x": 1.0}, {})
    with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "must be letters"):
        server.raw.stub.Run(request, timeout=30)


def test_a_deadline_stops_an_endless_iteration(server):
    with pytest.raises(ndwire.DeadlineExceeded, match=r"timeout of 0\.3 s"):
        server.client.call("spectral_norm", np.eye(2), power_iters=10**12, timeout=0.3)
    eventually(lambda: server.worker().active == 0)


def test_a_deadline_stops_a_long_sum_or_integer_product(server):
    nodes = [
        ("expand_as", ["x"], ["wide"], {"target_shape": {"int_value": 2**50}}),
        ("sum", ["wide"], ["total"]),
    ]
    graph = {
        "nodes": [
            dict(zip(("op", "inputs", "outputs", "attributes"), n, strict=False)) for n in nodes
        ]
    }
    request = server.raw.request(RunRequest, {"graph": graph, "outputs": ["total"]}, {"x": 1.0}, {})
    assert server.raw.stub.Run.future(request, timeout=0.3).code().name == "DEADLINE_EXCEEDED"
    big = np.full((3000, 3000), 2**40)
    with pytest.raises(ndwire.DeadlineExceeded):
        server.client.call("matmul", big, big, timeout=2)
    eventually(lambda: server.worker().active == 0)


@pytest.fixture
def cores():
    pool, queue = Cores(4), FairQueue(4, True, lambda tenant: 1)

    def run(work):
        context = RunContext(threading.Event())
        turn = queue.take(context, 1)
        try:
            with pool.using(turn, context.cancelled):
                return work()
        finally:
            turn.end()

    pool.run = run
    return pool


def test_one_big_op_gets_every_core(cores):
    together = threading.Barrier(4, timeout=10)
    threads = set()

    def work(part):
        together.wait()
        threads.add(threading.get_ident())

    cores.run(lambda: cores.each(work, range(8), threads=4))
    assert len(threads) == 4


def test_many_ops_get_one_core_each(cores):
    together = threading.Barrier(4, timeout=10)

    def op():
        threads = set()
        together.wait()
        cores.each(lambda _: (threads.add(threading.get_ident()), time.sleep(0.01)), range(4), 4)
        together.wait()
        return len(threads)

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(cores.run, [op] * 4)) == [1] * 4


def test_a_failed_part_is_reported_and_gives_its_cores_back(cores):
    with pytest.raises(ZeroDivisionError):
        cores.run(lambda: cores.each(lambda part: 1 / part, range(-20, 20), threads=4))
    test_one_big_op_gets_every_core(cores)


def test_blas_has_one_thread_except_for_a_lone_solver(cores):
    def most_threads():
        return max(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")

    def solve(threaded=True):
        assert cores.call_lapack(threaded, lapack.singular_values, np.diag([3.0, 2])).sum() == 5
        return cores.call_lapack(threaded, most_threads)

    assert most_threads() == 1
    assert cores.run(solve) == 4
    # The limit is not tied to the thread that raised it first.
    assert solve(threaded=False) == 1
    assert cores.run(solve) == 4
    assert solve(threaded=False) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity mask here")
def test_the_worker_is_sized_from_the_affinity_mask(serve, tmp_path):
    program = tmp_path / "pinned.py"
    program.write_text(
        "import os, ndwire.cli\n"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "ndwire.cli.main()"
    )
    server = serve(program=program)
    assert server.worker().description == "1 core"
    assert server.client.call("matmul", np.ones((500, 500)), np.ones((500, 500))).min() == 500


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, None),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": "1000"}, 3, 1000),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "800000 100000"}, 1, None),
        ("0::/", {"cpu.max": "9900000 100000"}, 64, None),
        (
            "4:memory:/docker/x\n2:cpu,cpuacct:/docker/x",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "400000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "2000",
            },
            4,
            2000,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64, None),
    ],
)
def test_cgroup_limits(tmp_path, monkeypatch, membership, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (cores, memory or physical)
