import json
import socket

import numpy as np
import pytest

import ndwire
from support.servers import ROOT, SCRIPTS, command, eventually, fails, fake_gpus

MIB = 1 << 20


def resident(metrics):
    return metrics["resident_bytes", "host"] + metrics["resident_bytes", "workers"]


def test_metrics_count_what_happened(serve, tmp_path):
    server = serve("--devices=auto", "--memory-limit=64MiB", env=fake_gpus(tmp_path))
    client = server.client
    for _ in range(3):
        client.call("negative", np.ones(4))
    client.call("eigvals", np.eye(2), device="cuda")
    with fails("INVALID_ARGUMENT", "UNKNOWN_OP"):
        server.raw.call("nope")
    with pytest.raises(ndwire.ResourceExhausted):
        client.call("arange", stop=10**9)
    x, on_gpu = client.put(np.ones(MIB)), client.put(np.ones(MIB // 8), device="cuda")
    y = -client.put(np.ones(4))
    assert (x.numpy().sum(), y.numpy().sum()) == (MIB, -4)
    client.jobs.submit("det", [np.eye(2), np.ones(3), np.eye(2)], device="cuda").wait(
        progress=False
    )
    eventually(lambda: resident(server.metrics()) == x.nbytes + y.nbytes + on_gpu.nbytes)
    metrics = server.metrics()
    assert {
        ("requests_total", "Call", "OK"): 4,
        ("requests_total", "Call", "INVALID_ARGUMENT"): 1,
        ("requests_total", "Call", "RESOURCE_EXHAUSTED"): 1,
        ("requests_total", "Session.run", "OK"): 2,
        ("request_duration_seconds_count", "Call"): 6,
        ("request_duration_seconds_bucket", "+Inf", "Call"): 6,
        ("ops_total", "cpu", "negative"): 4,
        ("ops_total", "cuda", "det"): 2,
        ("errors_total", "UNKNOWN_OP", "request"): 1,
        ("errors_total", "BAD_ARGUMENT", "item"): 1,
        ("refusals_total", "MEMORY_LIMIT"): 1,
        ("refusals_total", "SERVER_BUSY"): 0,
        ("cpu_fallbacks_total", "cuda:0", "local/cuda:0"): 1,
        ("resident_bytes", "workers"): on_gpu.nbytes,
        ("worker_memory_used_bytes", "cuda:0", "local/cuda:0"): on_gpu.nbytes,
        ("worker_memory_limit_bytes", "cpu", "local/cpu"): 64 * MIB,
        ("sessions",): 1,
        ("jobs", "completed_with_failures"): 1,
        ("job_items", "succeeded"): 2,
        ("job_items_finished_total", "failed"): 1,
    }.items() - metrics.items() == set()
    assert 9 * MIB < metrics["received_bytes_total",] < 9.1 * MIB
    assert 8 * MIB < metrics["sent_bytes_total",] < 8.1 * MIB
    by_op = sum(value for key, value in metrics.items() if key[0] == "op_seconds_total")
    assert 0 < by_op <= metrics["phase_seconds_total", "compute"]
    assert (
        min(metrics["phase_seconds_total", phase] for phase in ("queue", "transfer", "compute")) > 0
    )
    lines = server.get("/metrics")[1].splitlines()
    names = {line.split()[2] for line in lines if line.startswith("# TYPE")}
    manual = (ROOT / "docs/operations.md").read_text()
    assert all(name.startswith("ndwire_") for name in names)
    assert [n for n in names if f"`{n[7:]}`" not in manual and "_process_" not in n] == []


def test_made_up_text_adds_no_series(serve):
    server = serve()

    def flood(numbers):
        for n in numbers:
            with fails("INVALID_ARGUMENT", "UNKNOWN_OP"):
                server.raw.call(f"op{n}")
            with fails("INVALID_ARGUMENT", "NO_SUCH_DEVICE"):
                server.raw.call("negative", {"x": 1}, options={"device": f"cuda:{n}"})
            assert (
                server.raw.channel.unary_unary(f"/ndwire.v1.TensorService/M{n}")
                .future(b"")
                .exception()
            )
            assert server.get(f"/{n}")[0] == 404
            server.client.jobs.submit("negative", [1], name=f"job{n}").wait(progress=False)
        return set(server.metrics())

    assert flood(range(1)) == flood(range(1, 30))


@pytest.mark.parametrize("form", ["text", "json"])
def test_logs_are_one_line_an_event_with_the_errors_id_and_no_data(serve, form):
    server = serve(f"--log-format={form}", "--log-level=debug", program=SCRIPTS / "buggy.py")
    client = server.client
    failures = []
    for work in (
        lambda: client.call("take", np.ones(2), [987654321]),
        lambda: client.call("sin", 987654321.0),
        lambda: ndwire.op("sin", client.put(987654321.0)).numpy(),
        lambda: client.tensors.get("x\nERROR 987654321"),
    ):
        with pytest.raises(ndwire.Error) as caught:
            work()
        failures.append(caught.value)
    assert [each.reason for each in failures] == [
        "BAD_VALUE",
        "INTERNAL",
        "INTERNAL",
        "NO_SUCH_TENSOR",
    ]
    assert len({each.request_id for each in failures}) == 4
    lines = server.log.splitlines()
    assert "987654321" not in server.log
    for each in failures:
        own = [
            line
            for line in lines
            if f"{each.request_id}{' ' if form == 'text' else chr(34)}" in line
        ]
        assert any(each.reason in line for line in own)
        assert any("Traceback of ValueError" in line for line in own) == (each.reason == "INTERNAL")
    if form == "json":
        assert all({"time", "level", "message"} <= json.loads(line).keys() for line in lines)
    else:
        assert all(line.split()[1] in ("DEBUG", "INFO", "ERROR") for line in lines)


def test_a_taken_http_port_is_an_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = "--listen=127.0.0.1:0", f"--http=127.0.0.1:{taken.getsockname()[1]}"
        result = command("serve", *flags, f"--data-dir={tmp_path}")
    assert (result.returncode, "choose another --http" in result.stderr) == (1, True)


def test_bad_pages(server):
    paths = "/_dashboard/../http.py", "/_dashboard/", "/_dashboard/snapshot?since=x"
    assert [server.get(path)[0] for path in paths] == [404, 404, 400]
