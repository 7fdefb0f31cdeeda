"""The SDK through nginx: at its defaults with short timeouts, set up wrongly, and as advised."""

import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import trustme

import ndwire
from support.nginx import Nginx, plain
from support.numerics import assert_same
from support.servers import ROOT, Raw, array, command, eventually, iterations_for

pytestmark = pytest.mark.system

MIB = 1 << 20
# The defaults are 60 s. These are shorter than the SDK's heartbeat, so every quiet stream is reset.
SHORT = "grpc_read_timeout 1s; grpc_send_timeout 1s; client_body_timeout 1s; send_timeout 1s;"
ENDLESS = {"power_iters": 10**12}
NO_TUNNELS = "location /ndwire.v1.TunnelService/ { return 404; }"


@pytest.fixture
def nginx(tmp_path):
    with ExitStack() as stack:
        yield lambda configuration: stack.enter_context(Nginx(tmp_path, configuration))


@pytest.fixture
def stock(serve, nginx):
    """A server, nginx before it, and a client of that."""
    server = serve("--lease=2s")
    proxy = nginx(plain([server], SHORT))
    with ndwire.connect(proxy.address) as client:
        yield server, proxy, client
    assert "Traceback" not in server.log


def requests(server, method):
    return {
        k[2]: n for k, n in server.metrics().items() if k[:2] == ("requests_total", method) and n
    }


def test_an_idle_session_outlasts_resets_and_its_lease(stock):
    client = stock[2]
    x, before = client.put(np.arange(5)).wait(), client.stats().round_trips
    # Each new stream counts as a round trip.
    eventually(lambda: client.stats().round_trips >= before + 5)
    assert_same((x + 1).numpy(), np.arange(1, 6))


def test_a_busy_session_sends_many_times_the_limit(stock):
    server, proxy, client = stock
    total, part = client.put(0.0), np.ones(12_500)
    for step in range(1, 61):
        total = total + client.put(part * step).sum()
        assert float(total) == 12_500 * step * (step + 1) / 2
    assert server.worker().completed == 60
    # One reset teaches the client the limit.
    assert proxy.log.count("too large") == 1


@pytest.mark.parametrize("mib", [1, 2, 200])
def test_a_large_call_is_sent_once(stock, mib):
    server, _, client = stock
    x = np.arange(mib * MIB // 4, dtype="int32")
    assert_same(client.call("negative", x), -x)
    metrics = server.metrics()
    assert x.nbytes < metrics["received_bytes_total",] < x.nbytes + 4096
    assert x.nbytes < metrics["sent_bytes_total",] < x.nbytes + 4096


@pytest.mark.parametrize("limit", ["16k", "100k", "3m"])
def test_other_limits_are_learnt_or_outlasted(serve, nginx, limit):
    proxy, x = nginx(plain([serve()], f"client_max_body_size {limit};")), np.arange(MIB, dtype="f8")
    with ndwire.connect(proxy.address) as client:
        assert_same(client.call("negative", x), -x)


@pytest.mark.parametrize("remote", [False, True], ids=["call", "remote array"])
def test_long_work_is_computed_once(stock, remote):
    server, _, client = stock
    settings = {"power_iters": iterations_for(server, 4), "outputs": "sigma"}
    before, w = server.worker().completed, np.diag([3.0, 1])
    if remote:
        sigma = ndwire.op("spectral_norm", client.put(w), **settings).numpy()
    else:
        sigma = client.call("spectral_norm", w, **settings)
    assert sigma == pytest.approx(3)
    assert client.stats().round_trips > (3 if remote else 1)
    assert server.worker().completed == before + 1
    assert set(requests(server, "Call")) == {"OK"}
    assert server.metrics()["retries_total", "client"] == 0


def test_a_deadline_stops_work_that_has_outlasted_a_reset(stock):
    server, _, client = stock
    with pytest.raises(ndwire.DeadlineExceeded, match=r"its timeout of 2\.5 s"):
        client.call("spectral_norm", np.eye(2), timeout=2.5, **ENDLESS)
    # Sooner than the 5 s for which a tunnel waits to be resumed.
    eventually(lambda: not server.worker().active, 3)
    assert client.call("negative", 1) == -1


@pytest.mark.parametrize(
    ("fate", "settings"),
    [(signal.SIGKILL, SHORT), (signal.SIGSTOP, SHORT), (signal.SIGSTOP, "")],
    ids=["killed", "frozen", "frozen behind a patient proxy"],
)
def test_a_client_that_vanishes_stops_its_work(serve, nginx, fate, settings):
    server = serve("--stall-timeout=2s")
    code = "import ndwire, sys; client = ndwire.connect(sys.argv[1], timeout=2); "
    code += "client.call('spectral_norm', [[1.0]], power_iters=10**12)"
    address = nginx(plain([server], settings)).address
    with subprocess.Popen([sys.executable, "-c", code, address]) as process:
        try:
            eventually(lambda: server.worker().active)
            process.send_signal(fate)
            eventually(lambda: not server.worker().active)
        finally:
            process.kill()


def test_a_frozen_clients_session_ends_behind_a_patient_proxy(serve, nginx):
    server = serve("--stall-timeout=1s", "--lease=1s")
    code = "import ndwire, sys; x = ndwire.connect(sys.argv[1], timeout=1).put([[1.0]]); "
    code += "ndwire.op('spectral_norm', x, power_iters=10**12).out.numpy()"
    with subprocess.Popen([sys.executable, "-c", code, nginx(plain([server])).address]) as process:
        try:
            eventually(lambda: server.worker().active)
            process.send_signal(signal.SIGSTOP)
            eventually(lambda: not (server.worker().active or server.client.info().sessions))
        finally:
            process.kill()


def test_more_threads_than_the_proxy_allows_streams(serve, nginx):
    def work(index):
        end = time.monotonic() + 2.5
        while time.monotonic() < end:
            assert client.call("negative", index) == -index

    proxy = nginx(plain([serve()], "http2_max_concurrent_streams 4;"))
    with ndwire.connect(proxy.address, timeout=2) as client, ThreadPoolExecutor(12) as threads:
        list(threads.map(work, range(12)))
        assert int(client.put(1) + 1) == 2


def test_a_job_and_named_tensors(stock, tmp_path):
    server, proxy, client = stock
    items = [np.full(size, 1.0 + i) for i, size in enumerate([100_000] * 20 + [MIB])]
    for item, x in zip(client.jobs.submit("negative", items).results(), items, strict=True):
        assert_same(item.value, -x)
    attrs = {"power_iters": iterations_for(server, 3)}
    job = client.jobs.submit("spectral_norm", [np.eye(2)], attrs=attrs, outputs="sigma")
    assert job.wait(progress=False).info.succeeded == 1
    assert requests(server, "WaitJob") == {"OK": 1}
    client.tensors.put("w", items[-1])
    assert_same(client.tensors.get("w").numpy(), items[-1])
    assert "w" in command("tensor", "list", "--address", proxy.address).stdout.split()


def test_threads_share_a_client(stock):
    def work(index):
        x = np.full(300_000 + index, index)
        for _ in range(4):
            assert_same((client.put(x) + 1).numpy(), x + 1)
            assert_same(client.call("negative", x[:50_000]), -x[:50_000])

    client = stock[2]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_work_outlasts_a_restart_of_the_proxy(stock):
    server, proxy, client = stock
    x, settings = client.put(7).wait(), {"power_iters": iterations_for(server, 5)}
    before = server.worker().completed
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.call, "spectral_norm", np.eye(2), outputs="sigma", **settings)
        eventually(lambda: server.worker().active)
        time.sleep(0.5)
        proxy.stop()
        time.sleep(2.5)
        proxy.start(plain([server], SHORT))
        assert call.result() == pytest.approx(1)
    assert (server.worker().completed, int(x + 1)) == (before + 1, 8)


def test_a_frozen_server_is_noticed_although_the_proxy_answers_pings(serve, nginx):
    server = serve()
    with ndwire.connect(nginx(plain([server])).address, timeout=1) as client:
        x = client.put(1).wait()
        server.freeze()
        for use in (lambda: client.call("negative", 1), client.info, (x + 1).numpy):
            with pytest.raises(ndwire.DeadlineExceeded, match="no sign of life for 1 s"):
                use()
        server.process.send_signal(signal.SIGCONT)
        assert int(x + 2) == 3


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"settings": "return 404;"}, ndwire.Error, r"pass this request on \(HTTP 404\); route"),
        ({"settings": "return 401;"}, ndwire.Unauthenticated, "wants credentials of its own"),
        ({"settings": "deny all;"}, ndwire.PermissionDenied, r"forbids this request \(HTTP 403"),
        ({"protocol": ""}, ndwire.Unavailable, "turn HTTP/2 on"),
        ({"routes": NO_TUNNELS}, ndwire.ResourceExhausted, r"HTTP 413\).*client_max_body_size"),
    ],
    ids=["no route", "a login", "denied", "HTTP 1", "no tunnels"],
)
def test_a_proxys_answer_says_what_to_change(server, nginx, options, kind, message):
    proxy = nginx(plain([server], **options))
    with ndwire.connect(proxy.address) as client, pytest.raises(kind, match=message) as caught:
        client.call("negative", np.ones(MIB // 4))
    assert "proxy" in str(caught.value)
    assert proxy.address in str(caught.value)


def test_a_client_recovers_when_the_server_behind_comes_back(serve, nginx):
    first = serve()
    with ndwire.connect(nginx(plain([first])).address) as client:
        old = client.put(1).wait()
        first.process.kill()
        first.process.wait()
        with pytest.raises(ndwire.Unavailable, match=r"server behind it \(HTTP 502\)"):
            client.call("negative", 1)
        serve(listen=first.address)
        assert int(client.put(2) + 1) == 3
        with pytest.raises(ndwire.SessionLost, match="the server was restarted"):
            old.numpy()


def test_with_two_servers_a_client_keeps_to_one_and_errors_say_why(serve, nginx):
    servers, x = [serve(), serve()], np.arange(MIB // 2.0)
    proxy = nginx(plain(servers, SHORT))
    with ndwire.connect(proxy.address) as client:
        held = client.put(x)
        for _ in range(3):
            assert_same(client.call("add", held, x), 2 * x)
            assert client.jobs.submit("negative", [1, 2]).wait(progress=False).info.succeeded == 2
        idle, own = sorted(servers, key=lambda server: server.worker().completed)
        assert not idle.worker().completed
        elsewhere = idle.client.jobs.submit("negative", [1]).id
        with pytest.raises(ndwire.NotFound, match=r"more than one server.*no such job") as caught:
            client.jobs.get(elsewhere)
        assert "deleted" not in str(caught.value)
        own.process.kill()
        with pytest.raises(ndwire.SessionLost, match=r"more than one server.*no such session"):
            eventually(lambda: (held + 1).numpy() is None)
        assert_same((client.put(x) + 1).numpy(), x + 1)
        assert client.jobs.get(elsewhere).wait(progress=False).info.succeeded == 1


def test_a_proxy_that_seldom_picks_the_clients_server_loses_it_nothing(serve, nginx):
    own, other = serve(), serve()
    proxy, x = nginx(plain([own])), np.arange(4.0 * MIB)
    with ndwire.connect(proxy.address) as client:
        held = client.put(1).wait()
        time.sleep(1.1)
        client.info()
        proxy.stop()
        proxy.start(plain([own, *[other] * 7]).replace("behind {", "behind { random;"))
        assert_same(client.call("negative", x), -x)
        assert (int(held + 1), other.worker().completed) == (2, 0)


def test_a_command_that_lands_on_the_other_server_says_so(serve, nginx):
    servers = [serve(), serve()]
    proxy = nginx(plain(servers))
    job = servers[1].client.jobs.submit("negative", [1]).id
    result = command("job", "status", job, "--address", proxy.address)
    assert (result.returncode, "more than one server" in result.stderr) == (1, True)


def test_the_documented_settings_serve_a_plain_grpc_client_and_the_sdk(serve, nginx, tmp_path):
    (tokens := tmp_path / "tokens").write_text("ada:ada-secret")
    server, authority = serve(f"--tokens={tokens}", "--lane-listen=:0"), trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "pem"
    )
    settings = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/proxies.md").read_text(), re.S)[1]
    settings = re.sub(r"/etc/ndwire/server\.\w+", str(pem), settings)
    proxy = nginx(
        settings.replace("127.0.0.1:50051", server.address).replace(" 443", " 127.0.0.1:PORT")
    )
    raw, x = Raw(proxy.address, "ada-secret", ca=ca), np.arange(MIB // 4.0)
    assert_same(array(raw.call("negative", {"x": x}).outputs["out"]), -x)
    large = np.arange(4.0 * MIB)
    assert_same(raw.download(raw.upload(raw.open(), large)), large)
    with ndwire.connect(proxy.address, token="ada-secret", tls=ndwire.TLS(ca=ca)) as client:
        assert_same((client.put(large) + 1).numpy(), large + 1)
        # The server's lanes have no TLS, so the client must not take one.
        assert not client._transport._sockets._all
    assert "[error]" not in proxy.log


def test_the_defaults_do_stop_a_plain_grpc_client(server, nginx):
    """So the other tests here meet real resets."""
    raw = Raw(nginx(plain([server], SHORT)).address)
    with pytest.raises(grpc.RpcError, match="413"):
        raw.call("negative", {"x": np.ones(MIB // 4)})
    began, endless = time.monotonic(), {"power_iters": {"int_value": 10**12}}
    with pytest.raises(grpc.RpcError, match="504"):
        raw.call("spectral_norm", {"weight": np.eye(2)}, attributes=endless)
    assert time.monotonic() - began < 30
