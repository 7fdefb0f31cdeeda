"""Spans go out by OpenTelemetry, under its standard variables, to a receiver on loopback."""

import secrets
import socket
import time

import numpy as np
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import NonRecordingSpan, SpanContext, TraceFlags, TraceState, use_span

import ndwire
from ndwire_server.base.tracing import TRACING, traced_requests
from support.clusters import ClusterServer
from support.inference import Http, tensor
from support.otlp import Receiver
from support.servers import SCRIPTS, Server, eventually, fake_gpus, run_script
from support.tenants import endless_calls, token_flag

SERVICE = "ndwire.v1.TensorService"
CALL = f"{SERVICE}/Call"
APP = TracerProvider(shutdown_on_exit=False).get_tracer("an application")
# The exporters would take a proxy from the environment.
DIRECT = {"no_proxy": "127.0.0.1", "no_grpc_proxy": "127.0.0.1"}


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as it:
        yield it


@pytest.fixture(scope="module")
def traced(receiver, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    env = DIRECT | fake_gpus(folder)
    env |= {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=by%20grpc",
        "OTEL_BSP_SCHEDULE_DELAY": "20",
    }
    with Server(folder, token_flag(folder), "--devices=cuda:0", env=env, token="ada-secret") as it:
        yield it
        assert "Traceback" not in it.log


@pytest.fixture
def mine():
    """An id that the test's requests carry."""
    with ndwire.request_context(x_request_id=(text := secrets.token_hex(8))):
        yield text


def seconds(received):
    return (received.span.end_time_unix_nano - received.span.start_time_unix_nano) / 1e9


def test_a_call_is_a_child_of_the_applications_span(traced, receiver):
    with APP.start_as_current_span("outer") as outer, ndwire.request_context(x_request_id="call"):
        began = time.time_ns()
        traced.client.call("spectral_norm", np.eye(2), power_iters=200, device="cpu")
        ended = time.time_ns()
    (call,) = receiver.find(CALL, x_request_id="call")
    assert int.from_bytes(call.span.trace_id) == outer.context.trace_id
    assert int.from_bytes(call.span.parent_span_id) == outer.context.span_id
    assert (call.span.kind, call.span.status.code) == (Span.SPAN_KIND_SERVER, 0)
    expected = {
        "rpc.system.name": "grpc",
        "rpc.method": CALL,
        "rpc.status_code": "OK",
        "ndwire.tenant": "ada",
        "ndwire.op": "spectral_norm",
        "ndwire.shapes": "float64[2, 2]",
        "ndwire.device": "cpu",
    }
    assert expected.items() <= call.attributes.items()
    assert (call.resource["service.name"], call.headers["x-key"]) == ("ndwire", "by grpc")
    (compute,) = (each for each in receiver.children(call) if each.span.name == "compute")
    own, inner = call.span, compute.span
    assert began < own.start_time_unix_nano < inner.start_time_unix_nano
    assert inner.end_time_unix_nano < own.end_time_unix_nano < ended
    assert seconds(compute) == pytest.approx(call.attributes["ndwire.compute_seconds"], abs=1e-5)


def test_a_batch_of_ops_is_a_child_too(traced, receiver, mine):
    with APP.start_as_current_span("outer") as outer:
        y = traced.client.put(np.ones(1 << 18)) * 2
    assert float(y.sum()) == 1 << 19
    for name in (f"{SERVICE}/Upload", "Session.run"):
        parents = [x.span.parent_span_id for x in receiver.find(name, x_request_id=mine)]
        assert outer.context.span_id in map(int.from_bytes, parents)
    (upload,) = receiver.find(f"{SERVICE}/Upload", x_request_id=mine)
    transfers = [x for x in receiver.children(upload) if x.span.name == "transfer"]
    assert sum(each.attributes["ndwire.bytes"] for each in transfers) >= 2 << 20


def test_work_on_a_gpu_has_its_wait_and_its_copies(traced, receiver, mine):
    with endless_calls(traced, "bob", 1, device="cuda:0"):
        eventually(lambda: traced.worker("cuda:0").active)
        traced.client.call("negative", np.ones(8), device="cuda:0")
    (call,) = receiver.find(CALL, x_request_id=mine)
    found = {(x.span.name, x.attributes["ndwire.what"]) for x in receiver.children(call)}
    assert found >= {("queue", "a turn"), ("transfer", "to the GPU"), ("compute", "a plan")}
    assert call.attributes["ndwire.device"] == "cuda:0"


@pytest.mark.slow
def test_a_clusters_worker_reports_its_part(shared_cluster, tmp_path, receiver, mine):
    env = DIRECT | {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc, "OTEL_BSP_SCHEDULE_DELAY": "20"}
    with ClusterServer(shared_cluster, tmp_path, env=env) as server:
        server.client.call("spectral_norm", np.eye(2), power_iters=2000)
        (call,) = receiver.find(CALL, x_request_id=mine)
    (compute,) = (each for each in receiver.children(call) if each.span.name == "compute")
    assert call.attributes["ndwire.worker"]
    assert call.span.start_time_unix_nano < compute.span.start_time_unix_nano
    assert 0 < seconds(compute) < seconds(call)


def test_failures_have_a_status_and_quote_nothing(traced, receiver, mine):
    with pytest.raises(ndwire.InvalidArgument, match="987654") as caught:
        traced.client.call("take", np.ones(3), np.array([987654]))
    (mistake,) = receiver.find(CALL, x_request_id=mine)
    assert mistake.attributes["rpc.status_code"] == "INVALID_ARGUMENT"
    assert mistake.attributes["ndwire.reason"] == caught.value.reason
    assert mistake.attributes["ndwire.request_id"] == caught.value.request_id
    assert (mistake.span.status.code, mistake.attributes.get("error.type")) == (0, None)
    assert "987654" not in str(mistake.span.status) + str(list(mistake.attributes.values()))
    assert "secret" not in str(receiver.spans)


def test_the_servers_own_fault_marks_a_span_as_an_error(traced, receiver, mine):
    traced.client.tensors.put("lost", np.ones(1 << 16))
    for path in (traced.data / "blobs").iterdir():
        path.unlink()
    with pytest.raises(ndwire.DataLoss):
        traced.client.tensors.get("lost").numpy()
    (failed,) = receiver.find(f"{SERVICE}/Download", x_request_id=mine)
    assert failed.span.status.code == Status.STATUS_CODE_ERROR
    assert failed.attributes["error.type"] == "DATA_LOSS"


def test_an_http_request_has_a_span_and_a_health_check_has_none(traced, receiver):
    traced.client.functions.publish("twice", lambda x: 2 * x, (np.zeros(2),))
    trace = secrets.token_hex(16)
    headers = {"traceparent": f"00-{trace}-{'1' * 16}-01", "tracestate": "a=b"}
    with Http(traced, "ada-secret") as http:
        assert http("/v2/health/live", None, headers).status == 200
        assert http.infer("twice", tensor(np.ones(2)), headers=headers).status == 200
    (infer,) = receiver.find("inference.GRPCInferenceService/ModelInfer")
    assert (infer.attributes["rpc.system.name"], infer.span.trace_state) == ("http", "a=b")
    in_trace = [x for x in receiver.spans if x.span.trace_id.hex() == trace]
    assert [x for x in in_trace if x.span.kind == Span.SPAN_KIND_SERVER] == [infer]


def test_the_callers_sampling_is_followed(traced, receiver, mine):
    for flags in (TraceFlags.DEFAULT, TraceFlags.SAMPLED):
        parent = SpanContext(7 + flags, 9, False, TraceFlags(flags), TraceState([("k", "v")]))
        with use_span(NonRecordingSpan(parent)):
            traced.client.call("negative", 1)
    (call,) = receiver.find(CALL, x_request_id=mine)
    assert (int.from_bytes(call.span.trace_id), call.span.trace_state) == (8, "k=v")


def test_the_other_variables_and_the_flush_at_a_stop(serve, receiver, mine):
    env = DIRECT | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc,
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{receiver.http}/own/path",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-key=by-http",
        "OTEL_SERVICE_NAME": "tensors",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        "OTEL_TRACES_SAMPLER": "always_on",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",
    }
    server = serve(env=env)
    with ndwire.request_context(traceparent=f"00-{'1' * 32}-{'1' * 16}-00"):
        server.client.call("negative", 1)
    assert not receiver.paths
    server.process.terminate()
    assert server.process.wait() == 0
    (call,) = receiver.find(CALL, x_request_id=mine)
    assert (receiver.paths, call.headers["x-key"]) == ({"/own/path"}, "by-http")
    assert call.resource["service.name"] == "tensors"
    assert call.resource["deployment.environment.name"] == "test"


def test_a_silent_receiver_holds_up_neither_calls_nor_a_stop(serve):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = DIRECT | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
        }
        server = serve("--drain-timeout=0", env=env, program=SCRIPTS / "short_flush.py")
        for number in range(30):
            assert server.client.call("negative", number, timeout=10) == -number
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert "the last spans are lost" in server.log
    assert len(server.log.splitlines()) < 20


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"OTEL_SDK_DISABLED": "TRUE"}, ""),
        ({"OTEL_TRACES_EXPORTER": "none"}, ""),
        ({"OTEL_TRACES_EXPORTER": "nothing"}, "no exporter 'nothing' is installed"),
        ({"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}, "grpc or http/protobuf, not 'http/"),
    ],
)
def test_variables_that_leave_it_off(receiver, monkeypatch, caplog, variables, warning):
    for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc, **variables}.items():
        monkeypatch.setenv(name, value)
    with traced_requests():
        assert TRACING.tracer is None
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_the_extra_is_imported_only_if_asked_for_and_is_named_if_missing(receiver, tmp_path):
    program = f"""
        import os, sys
        from ndwire_server.server import traced_requests
        os.environ["OTEL_SERVICE_NAME"] = "this asks for no spans"
        with traced_requests():
            assert "opentelemetry" not in sys.modules
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = {receiver.grpc!r}
        sys.modules["opentelemetry"] = None
        with traced_requests():
            pass
    """
    (line,) = run_script(tmp_path, program).splitlines()
    assert line.endswith("pip install 'ndwire[tracing]'")
