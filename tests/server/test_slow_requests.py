"""Time is counted while it passes and for the right tenant, and slow requests say where it went."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest

import ndwire.array_api as xp
from ndwire.v1 import session_pb2
from ndwire_server.base import slow
from ndwire_server.base.timing import Timing
from support.inference import Http, tensor
from support.servers import SCRIPTS, Server, command, eventually, fake_gpus
from support.sites import TOKENS
from support.tenants import as_tenant, endless_calls
from support.timings import await_seconds, phase, slowest, used

HELD = 0.15
ROW = np.ones((1, 3), np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slow")
    (folder / "tokens").write_text(TOKENS)
    flags = f"--tokens={folder / 'tokens'}", "--devices=auto", "--log-format=json"
    env, program = {"GATES": str(folder), **fake_gpus(folder)}, SCRIPTS / "gated_batches.py"
    with ExitStack() as stack:
        server = stack.enter_context(
            Server(
                folder, *flags, "--log-slow=100ms", env=env, program=program, token="root-secret"
            )
        )
        server.folder, server.threads = folder, stack.enter_context(ThreadPoolExecutor(4))
        server.ada, server.bob = (stack.enter_context(as_tenant(server, x)) for x in ("ada", "bob"))
        yield server
        assert "Traceback" not in server.log, server.log


@contextmanager
def gate(server, name):
    (server.folder / name).touch()
    try:
        yield
    finally:
        (server.folder / name).unlink()


def slow_lines(server, **wanted):
    lines = [json.loads(line) for line in server.log.splitlines()]
    return [x for x in lines if ({"message": "slow request"} | wanted).items() <= x.items()]


def logged(server, **wanted):
    eventually(lambda: slow_lines(server, **wanted))
    (line,) = slow_lines(server, **wanted)
    assert line["queue"] + line["transfer"] + line["compute"] <= line["seconds"] + 1e-5
    return line


def test_a_call_counts_while_it_runs_and_is_logged_when_it_is_cancelled(server):
    before = used(server, "ada")
    with endless_calls(server, "ada", 1, device="cpu"):
        await_seconds(server, "compute", HELD)
        assert used(server, "ada").cpu_seconds - before.cpu_seconds >= HELD
    line = logged(server, method="Call", op="spectral_norm", shapes="float64[2, 2]")
    assert (line["name"], line["status"], line["device"]) == ("ada", "CANCELLED", "cpu")
    assert line["compute"] >= HELD
    after = used(server, "ada")
    assert after.cpu_seconds - before.cpu_seconds == pytest.approx(line["compute"], abs=1e-3)
    assert after.gpu_seconds == before.gpu_seconds
    assert line["request_id"] in [each["request_id"] for each in slowest(server, "ada")]


def test_a_gpu_s_queue_kernels_and_copies_are_told_apart(server):
    x, before = np.ones((5, 5)), used(server, "bob")
    with gate(server, "hold-downloads-0"):
        with gate(server, "hold-kernels-0"):
            first = server.threads.submit(server.bob.call, "matmul", x, x, device="cuda")
            await_seconds(server, "compute", HELD)
            second = server.threads.submit(server.ada.call, "tanh", x, device="cuda")
            await_seconds(server, "queue", HELD)
        await_seconds(server, "transfer", HELD)
    first.result(), second.result()
    held, queued = logged(server, op="matmul", device="cuda:0"), logged(server, op="tanh")
    assert held["shapes"] == "float64[5, 5], float64[5, 5]"
    assert held["compute"] >= 2 * HELD
    assert queued["queue"] >= HELD
    assert held["transfer"] + queued["transfer"] >= HELD
    after = used(server, "bob")
    assert after.gpu_seconds - before.gpu_seconds == pytest.approx(held["compute"], abs=1e-3)
    assert after.cpu_seconds == before.cpu_seconds


def test_work_that_gives_way_is_not_computing(server):
    began, before = time.monotonic(), phase(server, "compute")
    with (
        endless_calls(server, "ada", 1, device="cuda"),
        endless_calls(server, "bob", 1, device="cuda"),
    ):
        await_seconds(server, "queue", 2 * HELD)
        assert phase(server, "compute") - before <= time.monotonic() - began
    eventually(lambda: not server.worker("cuda:0").active)


def test_borrowed_cores_count(server):
    if server.worker().description == "1 core":
        pytest.skip("there is no core to borrow")
    x = np.ones((2000, 2000), np.float32)
    before, computed = used(server, "bob").cpu_seconds, phase(server, "compute")
    process = psutil.Process(server.process.pid)
    system = process.cpu_times().user
    assert server.bob.call("matmul", x, x, device="cpu")[0, 0] == 2000
    system, seconds = process.cpu_times().user - system, used(server, "bob").cpu_seconds - before
    assert seconds > 1.2 * (phase(server, "compute") - computed)
    assert seconds > 0.5 * system


def test_a_job_s_time_is_its_tenant_s(server):
    before, computed = used(server, "bob").cpu_seconds, phase(server, "compute")
    job = server.bob.jobs.submit("exp", [np.ones(4)] * 3, device="cpu")
    job.wait()
    spent = phase(server, "compute") - computed
    assert used(server, "bob").cpu_seconds - before == pytest.approx(spent) != 0


def test_a_batch_names_its_costliest_ops_and_those_that_wait_for_it_are_not_slow(server):
    with gate(server, "hold-kernels-0"):
        x = server.ada.put(np.ones((300, 300), np.float32), device="cuda")
        y = xp.cos(x @ x)
        await_seconds(server, "compute", HELD)
        z = xp.sin(y[0, 0])
        await_seconds(server, "compute", 4 * HELD)
    float(z)
    lines = slow_lines(server, method="Session.run", name="ada")
    assert (lines[0]["op"], lines[0]["shapes"]) == ("matmul, cos", "float32[300, 300]")
    assert lines[0]["compute"] >= 4 * HELD
    assert all(each["seconds"] - each["compute"] < 4 * HELD for each in lines[1:])


def test_merged_calls_each_show_the_run_and_share_its_cost(server):
    name = "twice"
    server.ada.functions.publish(name, lambda x: x * 2, example=(ROW[0],), batched=True)
    server.ada.functions.share(name, "*")
    (server.folder / "queued").write_text("")
    clients = server.client, server.ada, server.bob
    first, *others = (each.functions.get(f"ada/{name}") for each in clients)
    before = [used(server, each).gpu_seconds for each in ("ada", "bob")]
    with gate(server, "hold-kernels-0"), gate(server, "lone"):
        calls = [server.threads.submit(first, ROW, device="cuda")]
        eventually((server.folder / "runs").exists)
        for function, rows in zip(others, (1, 3), strict=True):
            calls.append(server.threads.submit(function, ROW.repeat(rows, 0), device="cuda"))
        eventually(lambda: len((server.folder / "queued").read_text().split()) == 2)
        queued = phase(server, "queue")
        eventually(lambda: phase(server, "queue") > queued + 2 * HELD)
        (server.folder / "merged").touch()
    calls[0].result()
    with gate(server, "hold-kernels-0"):
        (server.folder / "merged").unlink()
        await_seconds(server, "compute", HELD)
    assert [len(each.result()) for each in calls] == [1, 1, 3]
    ada, bob = (logged(server, method="CallFunction", name=each) for each in ("ada", "bob"))
    assert (bob["op"], bob["shapes"], bob["device"]) == (name, "float32[3, 3]", "cuda:0")
    assert min(ada["queue"], bob["queue"], ada["compute"], bob["compute"]) >= HELD
    shares = [used(server, each).gpu_seconds for each in ("ada", "bob")] - np.array(before)
    assert shares[1] == pytest.approx(3 * shares[0])
    assert HELD <= shares.sum() <= ada["compute"] + 1e-3


def test_a_slow_client_s_time_is_transfer(server):
    server.ada.functions.publish("echo", lambda x: x + 1, example=(ROW,))
    body = json.dumps({"inputs": [tensor(ROW)]}).encode()

    def post():
        # The sockets cannot hold this, so the server is reading before the pause.
        yield b" " * (16 << 20)
        time.sleep(HELD)
        yield body

    def upload(header):
        before = server.metrics()["received_bytes_total",]
        yield from (header, session_pb2.UploadRequest(chunk=b"12"))
        eventually(lambda: server.metrics()["received_bytes_total",] > before)
        time.sleep(2 * HELD)
        yield session_pb2.UploadRequest(chunk=b"34")

    with Http(server, "ada-secret") as http:
        assert http("/v2/models/echo/infer", post()).status == 200
    line = logged(server, method="ModelInfer", op="echo", shapes="float32[1, 3]")
    assert line["transfer"] >= HELD
    header = server.raw.header(server.raw.open(), np.uint8, [4])
    server.raw.stub.Upload(upload(header))
    assert logged(server, method="Upload", shapes="uint8[4]")["transfer"] >= HELD


def test_a_download_is_logged(server):
    x = server.bob.put(np.ones(1 << 20), device="cuda") + 1
    float(x[0])
    with gate(server, "hold-downloads-0"):
        fetched = server.threads.submit(np.asarray, x)
        await_seconds(server, "transfer", HELD)
    fetched.result()
    assert logged(server, method="Download", shapes="float64[1048576]")["transfer"] >= HELD


def test_only_owners_and_admins_see_requests_and_streams_are_never_slow(server):
    with as_tenant(server, "eve") as eve:
        with gate(server, "hold-kernels-0"):
            call = server.threads.submit(eve.call, "sinh", ROW, device="cuda")
            await_seconds(server, "compute", HELD)
        call.result()
    assert logged(server, name="eve")["op"] == "sinh"
    assert slowest(server, "eve")
    for name in ("ada", "bob", "eve"):
        assert {each["tenant"] for each in slowest(server, name)} <= {name}
    own = [each for name in ("ada", "bob", "eve", "root") for each in slowest(server, name)]
    assert slowest(server, "root")[0] == max(own, key=lambda each: each["seconds"])
    assert {each["tenant"] for each in slowest(server, "root")} - {"root"}
    assert server.get("/_dashboard/slow")[0] == 401
    assert not {each["method"] for each in slow_lines(server)} & {"Session", "OpenLane", "WaitJob"}
    assert min(each["seconds"] for each in slow_lines(server)) >= 0.1


def test_the_slowest_are_kept_for_each_tenant_and_minute(monkeypatch):
    kept, now = slow.SlowRequests(), 6e6
    kept.log_from(1e9)
    monkeypatch.setattr(slow.time, "time", lambda: now)

    def add(tenant, *durations):
        for seconds in durations:
            kept.add("Call", Timing(tenant), "OK", "", seconds)

    def shown(tenant):
        return [each.seconds for each in kept.slowest(tenant)]

    add("ada", 1, 0.001)
    add("bob", *range(2, 1000))
    assert shown("ada") == [1]
    assert shown("bob") == shown(None) == list(range(999, 989, -1))
    now += 600
    add("bob", 0.5)
    now += 301
    assert (shown("ada"), shown(None)) == ([], [0.5])


def test_many_ops_and_inputs_are_summed_up():
    class Graph:
        op_names = ("a", "b", "c", "d", "e")

    timing = Timing()
    timing.subject = Graph(), [(np.dtype("int8"), (size,), False) for size in (9, 1, 7, 8, 2, 6)]
    shapes = "int8[9], int8[7], int8[8], int8[6] and 2 more"
    assert slow.describe(timing) == ("a, b, c and 2 more", shapes)


def test_a_bad_threshold_is_refused():
    done = command("serve", "--log-slow=soon", "--listen=127.0.0.1:0", "--http=off")
    assert done.returncode
    assert "--log-slow takes a positive time" in done.stderr
