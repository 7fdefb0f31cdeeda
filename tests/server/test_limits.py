import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status

import ndwire
import ndwire.array_api as xp
from ndwire.v1 import run_pb2, session_pb2
from ndwire.wire.services import PATHS
from support.rude import deaf, fetches, half_upload, pausing
from support.servers import Raw, eventually, fails, fake_gpus

MIB = 1 << 20
X = np.arange(6.0)
DEFAULTS = {"NDWIRE_MAX_POWER_ITERS": "", "NDWIRE_MAX_WORK": ""}


def refused(reason, work, *arguments, **options):
    with pytest.raises(ndwire.ResourceExhausted) as caught:
        work(*arguments, **options)
    assert caught.value.reason == reason
    return str(caught.value)


def endless(raw):
    fields = {"op": "spectral_norm", "attributes": {"power_iters": {"int_value": 10**12}}}
    return raw.stub.Call.future(
        raw.request(run_pb2.CallRequest, fields, {"weight": np.eye(2)}, None)
    )


def test_the_defaults(serve):
    client = serve(env=DEFAULTS).client
    limits = client.info().limits
    assert [limits[f"max_{name}"] for name in ("nodes", "power_iters", "requests", "sessions")] == [
        *(500_000, 10**6, 256, 4096)
    ]
    message = refused("ITERATION_LIMIT", client.call, "spectral_norm", np.eye(2), power_iters=10**7)
    assert "--max-power-iters is 1000000" in message
    huge = xp.broadcast_to(client.put(1.0), (10**9, 10**8))
    assert "--max-work is 7 days" in refused("WORK_LIMIT", huge.sum().wait)


def test_limits_on_work_hold_for_calls_graphs_remote_arrays_and_jobs(serve):
    server = serve("--max-nodes=1024", "--max-work=0.1s", "--max-power-iters=5")
    client, big = server.client, np.ones((2000, 2000), "f4")

    def chain(x):
        for _ in range(1025):
            x = -x
        return x

    nodes = [("negative", [str(n)], [str(n + 1)]) for n in range(1025)]
    assert server.raw.run(nodes[:1024], {"0": X}, outputs=["1024"]).outputs
    with fails("RESOURCE_EXHAUSTED", "GRAPH_LIMIT", "1025 nodes"):
        server.raw.run(nodes, {"0": X}, outputs=["1025"])
    refused("GRAPH_LIMIT", ndwire.program(chain)(client.put(X)).wait)
    refused("GRAPH_LIMIT", client.jobs.submit, chain, [X])
    assert server.metrics()["refusals_total", "GRAPH_LIMIT"] == 3
    assert chain(client.put(X)).tolist() == (-X).tolist()

    refused("WORK_LIMIT", client.call, "matmul", big, big)
    refused("WORK_LIMIT", (client.put(big) @ big).wait)
    small, large = client.jobs.submit("matmul", [(X, X), (big, big)]).results()
    assert (small.value, large.error.reason) == (55, "WORK_LIMIT")

    x = client.put(np.eye(2))
    fine, long = (ndwire.op("spectral_norm", x, power_iters=n).sigma for n in (5, 6))
    refused("ITERATION_LIMIT", long.wait)
    assert float(fine) == pytest.approx(1)
    refused("ITERATION_LIMIT", client.jobs.submit, "spectral_norm", [x], attrs={"power_iters": 6})


def test_a_name_has_its_share_of_memory_on_every_device(serve, tmp_path):
    (tmp_path / "tokens").write_text("ada:a\nbob:b")
    flags = f"--tokens={tmp_path / 'tokens'}", "--memory-limit-per-name=20MiB", "--memory-wait=0"
    server = serve(*flags, "--devices=auto", token="a", env=fake_gpus(tmp_path))
    ada, block = server.client, np.ones(8 * MIB, "int8")
    ada.tensors.put("w", block)
    assert int(ada.tensors.get("w").max()) == 1
    held = [ada.put(block, device="cuda"), ada.put(block)]
    assert "--memory-limit-per-name is 20 MiB" in refused("MEMORY_BUSY", (held[0] + 1).wait)
    refused("MEMORY_LIMIT", ada.call, "negative", np.ones(21 * MIB, "int8"))
    with ndwire.connect(server.address, token="b") as bob:
        assert bob.call("negative", block).min() == -1
    del held[1]
    assert int((held[0] + 1).max()) == 2


def test_work_waits_for_memory_that_another_will_free(serve):
    server = serve("--memory-limit=32MiB")
    with ndwire.connect(server.address) as other, ThreadPoolExecutor(2) as threads:
        hog = [other.put(np.ones(24 * MIB, "int8"))]
        count = {"stop": {"int_value": 3 * MIB // 2}}
        waiting = [
            threads.submit((xp.broadcast_to(server.client.put(1.0), (3 * MIB // 2,)) + 1).wait),
            threads.submit(server.raw.call, "arange", attributes=count),
        ]
        with fails("RESOURCE_EXHAUSTED", "MEMORY_LIMIT"):
            server.raw.call("arange", attributes={"stop": {"int_value": 5 * MIB}})
        time.sleep(0.5)
        assert not any(each.done() for each in waiting)
        assert (server.client.put(X) + 1).sum() == 21
        hog.clear()
        assert waiting[0].result(5).shape == (3 * MIB // 2,)
        assert waiting[1].result(5).outputs
    assert server.metrics()["phase_seconds_total", "queue"] > 0.5


def test_sessions_that_would_wait_for_each_other_do_not(serve):
    server = serve("--memory-limit=36MiB", "--memory-wait=100s")
    with ExitStack() as stack, ThreadPoolExecutor(3) as threads:
        clients = [stack.enter_context(ndwire.connect(server.address)) for _ in range(3)]
        held = [client.put(np.ones(10 * MIB, "int8")) for client in clients]

        def work(index):
            with clients[index]:
                try:
                    return int((-held[index]).wait().max())
                except ndwire.ResourceExhausted as refusal:
                    return refusal.reason

        assert sorted(threads.map(work, range(3), timeout=20), key=str) == [-1, -1, "MEMORY_BUSY"]


def test_waiting_for_running_work_takes_no_patience_and_nothing_is_evicted_in_vain(serve):
    server = serve("--memory-limit=64MiB", "--memory-wait=0.3s")
    client, raw = server.client, server.raw
    client.tensors.put("w", np.ones(MIB, "int8"))
    assert int(client.tensors.get("w").max()) == 1
    weight = raw.upload(raw.open(), np.ones((2500, 2500), "f4"))
    with fails("RESOURCE_EXHAUSTED", "MEMORY_BUSY"):
        raw.call("arange", attributes={"stop": {"int_value": 6 * MIB}})
    assert client.tensors.list()[0].resident
    fields = {"op": "spectral_norm", "attributes": {"power_iters": {"int_value": 10**12}}}
    hog = raw.stub.Call.future(raw.request(run_pb2.CallRequest, fields, {"weight": weight}, None))
    eventually(lambda: server.worker().active)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(raw.call, "arange", attributes={"stop": {"int_value": 3 * MIB}})
        time.sleep(1)
        assert not call.done()
        hog.cancel()
        assert call.result().outputs


def test_a_full_queue_gives_a_hint_that_the_sdk_obeys(serve):
    server = serve("--queue-depth=1", "--max-sessions=1")
    session = server.raw.open()
    with fails("RESOURCE_EXHAUSTED", "SERVER_BUSY"):
        server.raw.open()
    hog = endless(server.raw)
    eventually(lambda: server.worker().active)
    with pytest.raises(grpc.RpcError) as caught:
        server.raw.call("negative", {"x": X})
    hint = RetryInfo()
    assert any(detail.Unpack(hint) for detail in rpc_status.from_call(caught.value).details)
    pushback = dict(caught.value.trailing_metadata())["grpc-retry-pushback-ms"]
    assert int(pushback) == hint.retry_delay.ToMilliseconds() > 0
    assert server.raw.download(server.raw.upload(session, X)).tolist() == X.tolist()
    with ndwire.connect(server.address, timeout=0.9) as impatient:
        with pytest.raises(ndwire.ResourceExhausted, match="1 sessions are open") as caught:
            impatient.put(X)
        # Its own pauses alone would have made five tries or more.
        assert (caught.value.retry_after, impatient.stats().round_trips <= 3) == (0.5, True)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(server.client.call, "negative", 1)
        eventually(lambda: server.metrics()["retries_total", "client"] > 4)
        hog.cancel()
        assert call.result() == -1


def test_health_metrics_and_cancel_answer_while_the_workers_are_full(serve):
    server = serve("--queue-depth=4")
    client, x = server.client, np.random.default_rng(0).random((3000, 3000))
    job = client.jobs.submit("svd", [x[:2000]])
    held = server.raw.upload(server.raw.open(), x)
    request = server.raw.request(run_pb2.CallRequest, {"op": "svd"}, {"x": held}, None)
    calls = [server.raw.stub.Call.future(request) for _ in range(4)]
    eventually(lambda: server.worker().active == 5)
    queued = xp.linalg.svd(client.put(x)).S
    eventually(lambda: server.worker().active == 6)
    health = health_pb2_grpc.HealthStub(server.raw.channel)
    for _ in range(5):
        health.Check(health_pb2.HealthCheckRequest(), timeout=1)
        for page in ("/healthz", "/metrics", "/_dashboard/snapshot"):
            began = time.monotonic()
            assert (server.get(page)[0], time.monotonic() - began < 1) == (200, True)
        time.sleep(0.1)
    began = time.monotonic()
    assert (job.cancel().info.state, time.monotonic() - began < 1) == ("cancelled", True)
    with pytest.raises(ndwire.DeadlineExceeded):
        client.get(queued, timeout=0.1)
    with pytest.raises(ndwire.Cancelled):
        client.get(queued, timeout=1)
    assert not any(call.done() for call in calls)


def test_clients_that_stall_lose_what_they_hold(serve):
    server = serve("--stall-timeout=1s", "--lease=1s")
    raw = deaf(server.address)
    large, small = (raw.upload(raw.open(), np.ones(size, "int8")) for size in (32 * MIB, 3 * MIB))
    with ExitStack() as stack:
        call = raw.request(run_pb2.CallRequest, {"op": "negative"}, {"x": small}, None)
        calls = [
            raw.stub.Upload.future(stack.enter_context(half_upload(raw, raw.open(), 8 * MIB))),
            raw.stub.Download(session_pb2.DownloadRequest(handle=large)),
            raw.stub.Session(stack.enter_context(fetches(small, 100))),
            raw.channel.unary_stream(PATHS["Call"])(call.SerializeToString()),
            raw.channel.stream_stream(PATHS["ListOps"])(stack.enter_context(pausing())),
        ]
        assert server.client.call("negative", 1) == -1
        eventually(lambda: server.log.count("is cut off") == len(calls))
        eventually(
            lambda: not server.client.info().sessions and not server.worker().memory_used_bytes
        )
    assert server.metrics()["requests_in_flight",] == 0


def test_clients_that_stall_shut_nobody_out(serve):
    server = serve("--queue-depth=2")
    raw = deaf(server.address)
    host, port = server.http.removeprefix("http://").split(":")
    with ExitStack() as stack:
        stalled = [
            raw.channel.stream_stream(PATHS[method])(stack.enter_context(pausing()))
            for method in ("Call", "Call", "Upload", "Upload")
        ]
        for _ in range(100):
            stack.enter_context(socket.create_connection((host, int(port))))
        eventually(lambda: server.metrics()["requests_in_flight",] == len(stalled))
        assert server.client.call("negative", np.ones(MIB), timeout=10).sum() == -MIB


def test_sigterm_drains(serve):
    server = serve()
    client, health = server.client, health_pb2_grpc.HealthStub(server.raw.channel)
    watch = health.Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    session, x = server.raw.open(), client.put(X)
    job = client.jobs.submit("spectral_norm", np.ones((100, 2, 2)), attrs={"power_iters": 300})
    header, chunk = server.raw.header(session, "uint8", [1]), session_pb2.UploadRequest(chunk=b"\7")
    with pausing(header, then=[chunk]) as messages:
        upload = server.raw.stub.Upload.future(messages)
        eventually(lambda: server.metrics()["requests_in_flight",])
        server.process.send_signal(signal.SIGTERM)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert health.Check(health_pb2.HealthCheckRequest()).status == 2
        assert (server.get("/healthz")[0], server.metrics()["serving",]) == (503, 0)
        for new_work in (server.raw.open, lambda: server.raw.call("negative", {"x": X})):
            with fails("UNAVAILABLE", "SHUTTING_DOWN"):
                new_work()
        assert (x + 1).sum() == 21
        assert job.refresh().succeeded < 100
    assert server.raw.download(upload.result().handle).tolist() == [7]
    assert server.process.wait(10) == 0
    again = serve(data=server.data)
    assert again.client.jobs.get(job.id).wait(progress=False).info.succeeded == 100
    assert "crash" not in again.log


@pytest.mark.parametrize(("flags", "signals"), [(["--drain-timeout=0.3s"], 1), ([], 2)])
def test_a_drain_has_an_end(serve, flags, signals):
    server = serve(*flags)
    hog = endless(Raw(server.address))
    eventually(lambda: server.worker().active)
    for _ in range(signals):
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: "stopping" in server.log)
    assert (server.process.wait(10), hog.code()) == (0, grpc.StatusCode.UNAVAILABLE)


def test_the_server_may_open_as_many_files_as_the_system_allows(serve, tmp_path):
    program = tmp_path / "few_files.py"
    program.write_text(
        "import resource as r, ndwire.cli\n"
        "r.setrlimit(r.RLIMIT_NOFILE, (256, r.getrlimit(r.RLIMIT_NOFILE)[1]))\n"
        "ndwire.cli.main()"
    )
    assert serve(program=program).metrics()["process_max_fds",] > 256
