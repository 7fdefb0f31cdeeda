"""Who may use the inference protocol, and how its requests are bounded, cancelled and counted."""

import gzip
import json
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import grpc
import numpy as np
import pytest
import trustme

import ndwire
from support.inference import Http, W, X, form_of, publish_all, rpc, tensor
from support.servers import SCRIPTS, Raw, Server, eventually, fails
from support.tenants import as_tenant, token_flag

INFER = "/v2/models/affine/infer"
ENDLESS = "/v2/models/endless/infer", {"inputs": [tensor(np.eye(2))]}
ENDLESS_RPC = {
    "model_name": "endless",
    "inputs": [form_of(np.eye(2))],
    "raw_inputs": [np.eye(2).tobytes()],
}
MIB = 1 << 20


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A server with no tokens, and low limits."""
    flags = "--queue-depth=2", "--stall-timeout=1s", "--memory-limit=32MiB"
    with Server(tmp_path_factory.mktemp("small"), *flags) as server:
        publish_all(server.client)
        yield server
        assert "Traceback" not in server.log, server.log


def in_flight(server):
    return server.metrics()["requests_in_flight",]


def count(server, status):
    return server.metrics().get(("requests_total", "ModelInfer", status), 0)


def connect(server):
    address = urlsplit(server.http)
    return socket.create_connection((address.hostname, address.port), 30)


def head(length, *lines):
    start = f"POST {INFER} HTTP/1.1", "Host: localhost", f"Content-Length: {length}"
    return "\r\n".join([*start, *lines, "", ""]).encode()


@pytest.mark.parametrize(("token", "reason"), [(None, "NO_TOKEN"), ("wrong", "BAD_TOKEN")])
def test_only_health_needs_no_token(server, token, reason):
    with Http(server, token) as http:
        assert http("/v2/health/live").json() == {"live": True}
        assert http("/v2/health/ready").json() == {"ready": True}
        replies = [http(f"/v2{x}") for x in ("", "/models/affine", "/models/affine/ready")]
        for reply in (*replies, http("/v2/repository/index", b""), http(INFER, bytes(8 * MIB))):
            assert (reply.status, reply.headers["Ndwire-Reason"]) == (401, reason)
            assert reply.headers["WWW-Authenticate"] == "Bearer"
            assert f"request_id={reply.headers['Ndwire-Request-Id']} " in server.log
    raw = Raw(server.address, token)
    assert (rpc(raw, "ServerLive").live, rpc(raw, "ServerReady").ready) == (True, True)
    for method in ("ServerMetadata", "ModelReady", "ModelConfig", "RepositoryIndex", "ModelInfer"):
        with fails("UNAUTHENTICATED", reason):
            rpc(raw, method)


def test_a_health_check_does_not_unpack_a_body(server):
    body = gzip.compress(bytes(64 * MIB + 1), 1)
    with Http(server) as http:
        reply = http("/v2/health/live", body, {"Content-Encoding": "gzip"}, method="GET")
    assert reply.json() == {"live": True}


def test_a_client_that_asks_first_need_not_send_a_refused_body(server):
    with connect(server) as connection:
        connection.sendall(head(MIB, "Expect: 100-continue"))
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_a_web_page_cannot_use_a_server_without_tokens(small, http):
    page = {"Origin": "https://elsewhere.invalid", "Content-Type": "text/plain"}
    rebound = {"Host": "elsewhere.invalid:9464"}
    with Http(small) as open_http:
        assert open_http.infer("affine", tensor(X)).status == 200
        for headers in (page, {"Origin": "null"}, rebound):
            reply = open_http.infer("affine", tensor(X), headers=headers)
            assert (reply.status, reply.headers["Ndwire-Reason"]) == (403, "CROSS_SITE")
        assert open_http("/v2/models/affine", headers=rebound).status == 403
        assert open_http("/v2/health/ready", headers=rebound).status == 200
    assert http.infer("affine", tensor(X), headers=page | rebound).status == 200


@pytest.mark.parametrize("has_tokens", [False, True])
def test_mutual_tls_guards_functions_but_not_monitoring(serve, tmp_path, has_tokens):
    ca, cert, key = tmp_path / "ca", tmp_path / "cert", tmp_path / "key"
    (authority := trustme.CA()).cert_pem.write_to_path(ca)
    leaf = authority.issue_cert("127.0.0.1", common_name="ada")
    leaf.cert_chain_pems[0].write_to_path(cert)
    leaf.private_key_pem.write_to_path(key)
    flags = f"--tls-cert={cert}", f"--tls-key={key}", f"--tls-client-ca={ca}", "--http-tls"
    server = serve(*flags, *[token_flag(tmp_path)] * has_tokens)
    token, tls = "ada-secret" if has_tokens else None, ndwire.TLS(ca=ca, cert=cert, key=key)
    with ndwire.connect(server.address, token=token, tls=tls) as ada:
        ada.functions.publish("twice", lambda x: x + x, (X,))

    def status(own, token, path="/v2/models/twice"):
        context = ssl.create_default_context(cafile=ca)
        if own:
            own.configure_cert(context)
        with Http(server, token, context) as http:
            return http(path).status

    assert (status(leaf, token), status(None, token)) == (200, 401)
    assert status(authority.issue_cert("bob.invalid"), None) == (401 if has_tokens else 404)
    assert (status(None, None, "/metrics"), status(None, None, "/v2/health/live")) == (200, 200)
    with pytest.raises((ssl.SSLError, ConnectionError)):
        status(trustme.CA().issue_cert("ada.invalid", common_name="ada"), token)
    assert "WARNING" not in server.log


def test_a_request_has_64_mib_however_it_comes(http, raw):
    body = bytes(64 * MIB + 1)
    squeezed = gzip.compress(body, 1), {"Content-Encoding": "gzip"}
    for reply in (http(INFER, body), http(INFER, iter([body])), http(INFER, *squeezed)):
        assert (reply.status, reply.headers["Ndwire-Reason"]) == (413, "MESSAGE_LIMIT")
    with pytest.raises(grpc.RpcError) as caught:
        rpc(raw, "ModelInfer", compression=grpc.Compression.Gzip, raw_inputs=[body])
    assert caught.value.code().name == "RESOURCE_EXHAUSTED"


def test_json_counts_against_the_memory_limit(small):
    with Http(small) as http:
        reply = http(INFER, b"[%s[]]" % (b"[]," * MIB))
    assert (reply.status, reply.headers["Ndwire-Reason"]) == (413, "MEMORY_LIMIT")


def test_both_carriers_share_the_queue_and_a_hang_up_cancels(small):
    cancelled = count(small, "CANCELLED")
    with Http(small) as first, Http(small) as second, Http(small) as third:
        first.start(*ENDLESS)
        second.start(*ENDLESS)
        eventually(lambda: small.worker().active == 2)
        reply = third.infer("affine", tensor(X))
        assert (reply.status, int(reply.headers["Retry-After"]) > 0) == (429, True)
        with fails("RESOURCE_EXHAUSTED", "SERVER_BUSY"):
            rpc(small.raw, "ModelInfer")
        assert third("/v2/health/ready").status == 200
    eventually(lambda: not in_flight(small) and not small.worker().active)
    assert count(small, "CANCELLED") == cancelled + 2


def test_deadlines_stop_the_work(small):
    late = count(small, "DEADLINE_EXCEEDED")
    with Http(small) as http:
        reply = http(ENDLESS[0], ENDLESS[1] | {"parameters": {"timeout": 50_000}})
        assert (reply.status, reply.headers["Ndwire-Reason"]) == (504, "TIMED_OUT")
        assert http.infer("affine", tensor(X), parameters={"timeout": 10**30}).status == 200
    with fails("DEADLINE_EXCEEDED", "TIMED_OUT"):
        rpc(small.raw, "ModelInfer", parameters={"timeout": {"int64_param": 1}}, **ENDLESS_RPC)
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        rpc(small.raw, "ModelInfer", seconds=0.2, **ENDLESS_RPC)
    eventually(lambda: count(small, "DEADLINE_EXCEEDED") == late + 3)
    eventually(lambda: not in_flight(small) and not small.worker().active)


def test_clients_that_stop_sending_or_reading_are_cut_off(small):
    x = np.zeros((MIB // 3, 3))
    message = {"inputs": [form_of(x, parameters={"binary_data_size": x.nbytes})]}
    text = json.dumps(message | {"parameters": {"binary_data_output": True}}).encode()
    served = count(small, "OK")
    with connect(small) as mute, Http(small) as deaf:
        headers = {"Inference-Header-Content-Length": len(text)}
        deaf.start("/v2/models/flip_FP64/infer", text + x.tobytes(), headers)
        mute.sendall(head(100) + b"{")
        assert mute.recv(1) == b""
        eventually(lambda: count(small, "OK") > served and not in_flight(small))
    assert "method=ModelInfer name=anonymous" in small.log.partition("is cut off")[2]


def test_silent_connections_make_way_but_a_running_request_does_not(small):
    with ExitStack() as stack:
        stack.enter_context(Http(small)).start(*ENDLESS)
        eventually(lambda: in_flight(small))
        silent = [stack.enter_context(connect(small)) for _ in range(520)]
        assert silent[0].recv(1) == b""
        assert in_flight(small) == 1
    eventually(lambda: not in_flight(small))


def test_many_requests_are_open_at_once_and_each_gets_its_own_rows(server):
    with ExitStack() as stack:
        connections = [stack.enter_context(Http(server, "ada-secret")) for _ in range(40)]
        for index, each in enumerate(connections):
            each.start(INFER, {"inputs": [tensor(X + index)]})
        for index, each in enumerate(connections):
            assert each.wait().data()["y"] == ((X + index) @ W).ravel().tolist()
            each.start(*ENDLESS)
        eventually(lambda: server.worker().active == len(connections))
    eventually(lambda: not in_flight(server))


def test_calls_by_http_grpc_and_the_sdk_are_merged_into_one_run(serve, tmp_path):
    server = serve(env={"GATES": str(tmp_path)}, program=SCRIPTS / "gated_batches.py")
    product = server.client.functions.publish("product", lambda x: x @ W, (X[0],), batched=True)
    runs, queued, gate = (tmp_path / name for name in ("runs", "queued", "lone"))
    for each in (runs, queued, gate):
        each.touch()
    with ThreadPoolExecutor(3) as threads, Http(server) as http:
        held = threads.submit(product, X)
        eventually(runs.read_text)
        before = len(queued.read_text().splitlines())
        by_sdk = threads.submit(product, X + 1)
        fields = {"inputs": [form_of(X)], "raw_inputs": [(X + 2).tobytes()]}
        by_grpc = threads.submit(rpc, server.raw, "ModelInfer", model_name="product", **fields)
        http.start("/v2/models/product/infer", {"inputs": [tensor(X + 3)]})
        eventually(lambda: len(queued.read_text().splitlines()) == before + 3)
        gate.unlink()
        assert (held.result() == X @ W).all()
        assert (by_sdk.result() == (X + 1) @ W).all()
        assert by_grpc.result().raw_output_contents == [((X + 2) @ W).tobytes()]
        assert http.wait().data() == {"output": ((X + 3) @ W).ravel().tolist()}
    metrics = server.metrics()
    assert (metrics["batch_calls_count",], metrics["batch_calls_sum",]) == (2, 4)


def test_a_running_request_ends_with_its_token_and_outlasts_a_first_sigterm(serve, tmp_path):
    server = serve(token_flag(tmp_path), "--drain-timeout=60s")
    for name in ("ada", "bob"):
        with as_tenant(server, name) as client:
            publish_all(client)
    with Http(server, "bob-secret") as bob:
        bob.start(*ENDLESS)
        eventually(lambda: in_flight(server))
        token_flag(tmp_path, ["ada"])
        server.process.send_signal(signal.SIGHUP)
        with pytest.raises(ConnectionError):
            bob.wait()
    eventually(lambda: not in_flight(server))
    with Http(server, "ada-secret") as running, Http(server, "ada-secret") as late:
        running.start(*ENDLESS)
        eventually(lambda: in_flight(server))
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: late("/v2/health/ready").status == 503)
        assert late.infer("affine", tensor(X)).headers["Ndwire-Reason"] == "SHUTTING_DOWN"
        assert (late("/v2/health/live").status, in_flight(server)) == (200, 1)
        assert not rpc(server.raw, "ServerReady").ready
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait() == 0
    assert "Traceback" not in server.log


def test_monitoring_pages_keep_their_methods_and_headers(http):
    page, bare = http("/healthz"), http("/healthz", method="HEAD")
    assert (page.body, bare.body, bare.headers["Content-Length"]) == (b"ok\n", b"", "3")
    assert http("/metrics", b"").status == 501
    for reply in (page, http("/nope"), http("/v2/nope"), http("/v2")):
        assert (reply.headers["Server"], reply.headers["Cache-Control"]) == ("ndwire", "no-store")
        assert reply.headers["X-Content-Type-Options"] == "nosniff"
