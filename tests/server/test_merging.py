"""Calls of a batched function are merged, and none can harm, see or outdo another."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ndwire
import ndwire.array_api as xp
from ndwire.v1 import function_pb2, function_service_pb2_grpc, run_pb2
from ndwire_server.base.context import RunContext
from ndwire_server.base.machine import usable_cores
from ndwire_server.scheduler.fair_queue import FairQueue
from support.profiles import here, steps
from support.servers import SCRIPTS, Raw, Server, eventually, fake_gpus, operand
from support.tenants import as_tenant, endless_calls, token_flag

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.standard_normal((50, 8), dtype=np.float32)
WIDE = 1 << 14
QUOTAS = """
[tenants.bob]
weight = 3
[tenants.low]
weight = 0.001
[tenants.small]
memory = "2MiB"
[tenants.tiny]
memory = "16KiB"
"""
TENANTS = ("ada", "bob", "low", "small", "tiny", "hog")


def lookup(ids):
    return xp.tanh(xp.take(xp.asarray(TABLE, device=ids.device), ids, axis=0)) + 1


def looked_up(ids):
    return np.tanh(TABLE[ids]) + 1


def spread(x):
    """Takes about 1 MiB of scratch space for each row."""
    return xp.sort(xp.arange(WIDE, dtype=xp.float32, device=x.device) * x)[-1]


def ids_of(count):
    return RANDOM.integers(0, len(TABLE), (count, 3))


class Gated:
    """A server whose runs a test can hold, so that calls wait and are then merged."""

    def __init__(self, server, folder, stack, device):
        self.server, self.folder, self.device = server, folder, device
        self.threads = stack.enter_context(ThreadPoolExecutor(48))
        self.clients = {name: stack.enter_context(as_tenant(server, name)) for name in TENANTS}

    def publish(self, name, function, *example):
        self.clients["ada"].functions.publish(name, function, example=example, batched=True)
        self.clients["ada"].functions.share(name, "*")

    def call(self, tenant, name, *inputs, **options):
        function = self.clients[tenant].functions.get(f"ada/{name}")
        return function(*inputs, **{"device": self.device, "timeout": 60, **options})

    def log(self, name):
        return list(map(json.loads, (self.folder / name).read_text().splitlines()))

    def start(self, work, *arguments, **options):
        """Begins a call, and returns its future once it is waiting."""
        before = len(self.log("queued"))
        future = self.threads.submit(work, *arguments, **options)
        eventually(lambda: len(self.log("queued")) > before or future.done())
        return future

    def queue(self, *arguments, **options):
        return self.start(self.call, *arguments, **options)

    @contextmanager
    def gate(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    @contextmanager
    def busy(self, name, row, tenant="ada"):
        """Holds a call of one row. The log of runs then starts after it."""
        for log in ("runs", "queued"):
            (self.folder / log).write_text("")
        with self.gate("lone"):
            first = self.threads.submit(self.call, tenant, name, row)
            eventually(lambda: self.log("runs") or (first.done() and first.result()))
            (self.folder / "runs").write_text("")
            yield
        first.result()

    def runs(self):
        return [run["rows"] for run in self.log("runs")]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("merging")
    (folder / "quotas.toml").write_text(QUOTAS)
    flags = token_flag(folder, TENANTS), f"--quotas={folder / 'quotas.toml'}", "--devices=auto"
    env, program = {"GATES": str(folder), **fake_gpus(folder)}, SCRIPTS / "gated_batches.py"
    with ExitStack() as stack:
        server = Server(folder, *flags, env=env, program=program, token="ada-secret")
        rig = Gated(stack.enter_context(server), folder, stack, "cpu")
        rig.publish("lookup", lookup, ids_of(1)[0])
        rig.publish("spread", spread, np.zeros((), np.float32))
        yield rig
        assert "Traceback" not in server.log, server.log


@pytest.fixture(params=["cpu", "cuda"])
def gated(request, rig):
    rig.device = request.param
    yield rig
    rig.device = "cpu"


def close(actual, wanted):
    assert actual.shape == wanted.shape
    assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def test_a_plain_server_merges_a_crowd_and_a_lone_call_waits_for_nothing(serve):
    server = serve()
    index = RANDOM.standard_normal((100_000, 256), dtype=np.float32)
    queries = RANDOM.standard_normal((40, 1, 256), dtype=np.float32)
    remote = server.client.put(index)
    search = server.client.functions.publish(
        "search", lambda x: ndwire.op("top_k", remote @ x, k=3), (queries[0, 0],), batched=True
    )

    def check(query):
        scores = index @ query[0]
        assert search(query)[1].tolist() == [np.argsort(-scores)[:3].tolist()]

    check(queries[0])
    metrics = server.metrics()
    assert metrics["batch_wait_seconds_count",] == metrics["batch_rows_sum",] == 1
    assert metrics["batch_wait_seconds_sum",] == 0
    with ThreadPoolExecutor(len(queries)) as threads:
        while metrics["batch_calls_bucket", "2.0"] == metrics["batch_calls_count",]:
            list(threads.map(search, queries))
            metrics = server.metrics()
        list(threads.map(check, queries[:12]))
    assert metrics["batch_rows_sum",] == metrics["batch_wait_seconds_count",]
    assert metrics["batch_wait_seconds_sum",] > 0
    assert metrics["refusals_total", "SERVER_BUSY"] == 0


def test_waiting_calls_of_any_tenants_and_lengths_are_one_run(gated):
    calls = [(TENANTS[i % 2], ids_of(1 + i % 3)) for i in range(32)]
    before, completed = gated.server.metrics(), gated.server.worker("cuda:0").completed
    with gated.busy("lookup", ids_of(1)):
        futures = [gated.queue(tenant, "lookup", ids) for tenant, ids in calls]
    for (_, ids), future in zip(calls, futures, strict=True):
        close(future.result(), looked_up(ids))
    after = gated.server.metrics()
    rise = {key: after[key] - before[key] for key in before if key[0].startswith("batch_")}
    assert (rise["batch_calls_count",], rise["batch_calls_sum",]) == (2, 33)
    assert rise["batch_rows_sum",] == 1 + sum(len(ids) for _, ids in calls)
    assert gated.server.worker("cuda:0").completed - completed == 2 * (gated.device == "cuda")


def test_a_profile_has_the_steps_of_its_own_runs_alone(gated):
    function = gated.clients["bob"].functions.get("ada/lookup")

    def call(count):
        return function(ids_of(count), device=gated.device), here()

    for order in ((0, 1), (1, 0)):
        starts = lambda: gated.start(call, 1), lambda: gated.queue("ada", "lookup", ids_of(1))
        with gated.clients["bob"].profile() as merged:
            with gated.busy("lookup", ids_of(1)):
                futures = {index: starts[index]() for index in order}
            line, _ = futures[0].result()[1], futures[1].result()
        assert gated.runs() == [[1, 1]]
        assert steps(merged) == {("merged run", line): 1}
        assert not merged.total.compile_seconds
    with gated.clients["bob"].profile() as alone:
        call(3)
    assert any("tanh" in name for name, *_ in steps(alone))


def test_another_version_or_function_is_not_merged_or_held_up(rig):
    rig.publish("shift", lambda x: x + 1, np.zeros(()))
    with rig.busy("shift", np.zeros(1)):
        old = [rig.queue("bob", "shift", np.ones(1)) for _ in range(2)]
        rig.publish("shift", lambda x: x + 2, np.zeros(()))
        new = rig.threads.submit(rig.call, "bob", "shift", np.ones(1))
        eventually(rig.runs)
    assert [each.result().tolist() for each in (*old, new)] == [[2], [2], [3]]
    assert rig.runs() == [[1], [1, 1]]


@pytest.mark.parametrize("count", [0, 1, 2, 7, 1000, 150_001])
def test_a_call_may_have_any_number_of_rows(gated, count):
    ids = ids_of(count)
    close(gated.call("ada", "lookup", ids), looked_up(ids))


def test_few_sizes_are_compiled(rig):
    (rig.folder / "sizes").write_text("")
    rig.publish("sizes", lambda x: xp.exp(x * 3) + 1, np.zeros(3))
    for count in range(1, 65):
        close(rig.call("ada", "sizes", x := np.full((count, 3), 0.5)), np.exp(x * 3) + 1)
    assert set(rig.log("sizes")) == {2, 4, 8, 16, 32, 64}


@pytest.mark.parametrize("bad", [0, 3], ids=["the leader", "a rider"])
def test_a_bad_call_fails_alone_and_is_told_only_of_its_own_rows(gated, bad):
    calls = [ids_of(2) for _ in range(8)]
    calls[bad][1, 0], calls[6][0, 2] = 777, 888
    with gated.busy("lookup", ids_of(1)):
        futures = [gated.queue("bob", "lookup", ids) for ids in calls]
    for index, (ids, future) in enumerate(zip(calls, futures, strict=True)):
        if index not in (bad, 6):
            close(future.result(), looked_up(ids))
            continue
        own, other, row = ("888", "777", 0) if index == 6 else ("777", "888", 1)
        with pytest.raises(ndwire.Error, match=f"row {row}: .*{own}") as caught:
            future.result()
        assert other not in str(caught.value)
    assert gated.runs()[0] == [2] * 8


def test_a_late_call_is_dropped_while_it_waits(rig):
    ids = ids_of(1)
    with rig.busy("lookup", ids):
        late = rig.queue("ada", "lookup", ids_of(5), timeout=0.2)
        others = [rig.queue("ada", "lookup", ids) for _ in range(2)]
        with pytest.raises(ndwire.DeadlineExceeded):
            late.result()
        eventually(lambda: rig.server.metrics()["requests_in_flight",] == 3)
    for future in others:
        close(future.result(), looked_up(ids))
    assert rig.runs() == [[1, 1]]


@contextmanager
def raw_lookup(rig, tenant):
    raw = Raw(rig.server.address, f"{tenant}-secret")
    stub = function_service_pb2_grpc.FunctionServiceStub(raw.channel)

    def request(ids, **options):
        options["device"] = rig.device
        return function_pb2.CallFunctionRequest(
            name="ada/lookup", inputs={"ids": operand(ids)}, options=options
        )

    with raw.channel:
        yield raw, stub.CallFunction, request


@pytest.mark.parametrize("place", [0, 1], ids=["the leader", "a rider"])
def test_a_batch_outlasts_a_cancelled_call(gated, place):
    ids, futures = ids_of(1), []
    with raw_lookup(gated, "ada") as (_, rpc, request), gated.gate("merged"):
        with gated.busy("lookup", ids):
            for index in range(3):
                if index == place:
                    doomed = rpc.future(request(ids))
                    eventually(lambda: len(gated.log("queued")) == place + 1)
                else:
                    futures.append(gated.queue("bob", "lookup", ids))
        eventually(gated.runs)
        doomed.cancel()
        time.sleep(0.15)
    for future in futures:
        close(future.result(), looked_up(ids))
    assert gated.runs() == [[1, 1, 1]]


def test_a_held_result_keeps_only_its_own_rows(gated):
    def held():
        metrics = gated.server.metrics()
        return metrics["resident_bytes", "host"] + metrics["resident_bytes", "workers"]

    ids = ids_of(3)
    with raw_lookup(gated, "ada") as (raw, rpc, request):
        session, form = raw.open(), run_pb2.RESULT_FORM_HANDLE
        with gated.busy("lookup", ids[:1]):
            before = held()
            kept = gated.start(rpc, request(ids, session_id=session, result_form=form))
            other = gated.queue("bob", "lookup", ids_of(4093))
        other.result()
        assert gated.runs() == [[3, 4093]]
        close(raw.download(kept.result().outputs["output"].held.handle), looked_up(ids))
        eventually(lambda: held() - before <= looked_up(ids).nbytes)
        raw.close(session)


def everything(x):
    square = xp.reshape(x, (4, 4))
    return (
        *(xp.sum(x), xp.prod(x), xp.std(x), xp.linalg.vector_norm(x), xp.cumulative_sum(x)),
        *(xp.linalg.vector_norm(x, ord=3), ndwire.op("softmax", x), xp.abs(xp.fft.rfft(x))),
        *(
            square @ square,
            x @ xp.ones((16, 5), dtype=x.dtype, device=x.device),
            xp.linalg.det(square),
        ),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extreme_values_in_one_row_do_not_reach_another(gated, dtype):
    gated.publish("everything", everything, np.zeros(16, dtype))
    x, limits = RANDOM.standard_normal((1, 16)).astype(dtype), np.finfo(dtype)
    extremes = [np.nan, np.inf, limits.max, limits.smallest_subnormal, 0]
    with gated.busy("everything", x):
        futures = [gated.queue("bob", "everything", x * scale) for scale in (1, 1 / 1024)]
        for value in extremes:
            futures.append(gated.queue("bob", "everything", np.full_like(x, value)))
    results = [future.result() for future in futures]
    assert gated.runs() == [[1] * 7]
    for scale, merged in zip((1, 1 / 1024), results, strict=False):
        for actual, wanted in zip(merged, gated.call("ada", "everything", x * scale), strict=True):
            assert_allclose(actual, wanted, atol=64 * limits.eps * np.abs(wanted).max())


def test_a_function_that_may_never_end_runs_row_by_row(rig):
    def halve(x):
        return ndwire.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    rig.publish("halve", halve, np.zeros(()))
    (rig.folder / "runs").write_text("")
    stuck = rig.threads.submit(rig.call, "bob", "halve", np.array([np.inf]), timeout=1)
    eventually(rig.runs)
    assert rig.call("ada", "halve", np.array([3.0, 8, 0])).tolist() == [0.75, 1, 0]
    assert not stuck.done()
    with pytest.raises(ndwire.DeadlineExceeded):
        stuck.result()


def test_each_tenant_needs_memory_for_its_own_rows_alone(rig):
    x = np.ones(16, np.float32)
    with rig.busy("spread", x[:1]):
        futures = [rig.queue("small", "spread", x[:1]), rig.queue("ada", "spread", x[:15])]
    assert [set(each.result()) for each in futures] == [{WIDE - 1}] * 2
    assert rig.log("runs") == [{"rows": [1, 15], "shares": {"small": 1 / 16, "ada": 15 / 16}}]

    (rig.folder / "runs").write_text("")
    assert set(rig.call("small", "spread", x[:16])) == {WIDE - 1}
    assert rig.runs()[0] == [16]
    assert len(rig.runs()) > 2, "all 16 rows at once should not have fitted"

    with rig.busy("spread", x[:1]):
        tenants = "tiny", "ada", "bob", "small"
        refused, *others = [rig.queue(each, "spread", x[:1]) for each in tenants]
    assert [set(each.result()) for each in others] == [{WIDE - 1}] * 3
    with pytest.raises(ndwire.ResourceExhausted, match="its tenant's --quotas"):
        refused.result()
    assert rig.runs()[0] == [1] * 4


def test_a_full_batch_is_dealt_out_by_weight_and_a_short_call_passes_a_long_one(rig):
    rig.publish("twice", lambda x: x * 2, np.zeros((), np.float32))
    x = np.arange(1 << 18, dtype=np.float32)
    with rig.busy("twice", x[:1]):
        calls = [("ada", x), ("bob", x), ("ada", x[:1])]
        futures = [rig.queue(tenant, "twice", rows) for tenant, rows in calls]
    for (_, rows), future in zip(calls, futures, strict=True):
        assert_array_equal(future.result(), rows * 2)
    first = next(run for run in rig.log("runs") if run["shares"])
    assert sum(first["rows"]) == 1 << 16
    assert 1 in first["rows"]
    assert first["shares"]["bob"] == pytest.approx(0.75, abs=0.04)


def test_a_call_does_not_wait_long_for_a_stalled_batch_of_other_tenants(rig):
    ids = ids_of(1)
    with rig.gate("impatient"), rig.gate("merged"):
        with rig.busy("lookup", ids):
            stalled = [rig.queue("low", "lookup", ids) for _ in range(2)]
        eventually(rig.runs)
        close(rig.call("bob", "lookup", ids), looked_up(ids))
        assert not any(each.done() for each in stalled)
    close(stalled[0].result(), looked_up(ids))


def test_a_tenant_in_debt_cannot_ride_with_another_past_a_busy_one(rig):
    ids = ids_of(1)
    with endless_calls(rig.server, "hog", usable_cores(), device="cpu"):
        eventually(lambda: rig.server.worker().active == usable_cores())
        # A solver cannot give way, and at its tenant's weight it makes a debt of minutes.
        rig.clients["low"].call("eig", RANDOM.standard_normal((600, 600)), device="cpu")
        with rig.busy("lookup", ids):
            futures = [rig.queue(tenant, "lookup", ids) for tenant in ("low", "ada", "bob")]
        for future in futures:
            close(future.result(), looked_up(ids))
    assert rig.log("runs")[0]["shares"] == {"ada": 0.5, "bob": 0.5}


def test_a_merged_turn_is_charged_by_shares_and_weights():
    queue = FairQueue(1, False, {"ada": 1, "bob": 1, "eve": 2}.get)
    shares = {"ada": 0.1, "bob": 0.3, "eve": 0.6}
    turn = queue.take(RunContext(threading.Event(), "ada", shares=shares), 0.1)
    time.sleep(0.2)
    ada, bob, eve = queue.leads(shares)
    seconds = turn.held_seconds()
    turn.end()
    assert ada == 0
    # A newcomer starts 40 ms over its weight behind.
    assert [bob, eve - 0.02] == pytest.approx([0.2 * seconds] * 2, rel=0.2)
