"""TLS on gRPC's port and on lanes, and certificates that change while a server runs."""

import hashlib
import signal
import socket
import ssl
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import psutil
import pytest
import trustme

import ndwire
from ndwire._transport import dial
from ndwire.v1 import lane_pb2, lane_service_pb2_grpc
from support.numerics import assert_same
from support.proxies import cutting_proxy
from support.servers import Raw, command, eventually

TOKENS = "ada:ada-secret\n"
LARGE = np.arange(1_200_003.0)
EXPIRY = ("certificate_expiry_timestamp_seconds",)


def write(leaf, folder, name):
    leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
    leaf.private_key_pem.write_to_path(folder / f"{name}.key")


@pytest.fixture
def pki(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca")
    write(ca.issue_cert("127.0.0.1", "localhost"), tmp_path, "server")
    write(ca.issue_cert("ada.invalid", common_name="ada"), tmp_path, "ada")
    write(ca.issue_cert("bob.invalid"), tmp_path, "bob")
    write(trustme.CA().issue_cert("ada.invalid", common_name="ada"), tmp_path, "stranger")
    return tmp_path


def tls_flags(pki):
    return f"--tls-cert={pki / 'server.crt'}", f"--tls-key={pki / 'server.key'}"


def connect(server, pki, name=None, **options):
    own = {"cert": pki / f"{name}.crt", "key": pki / f"{name}.key"} if name else {}
    return ndwire.connect(server.address, tls=ndwire.TLS(ca=pki / "ca", **own), **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def connections_to(server, port):
    open_ones = psutil.Process(server.process.pid).net_connections("tcp")
    return sum(each.laddr.port == port for each in open_ones if each.raddr)


def test_tls_with_a_token(serve, pki, monkeypatch):
    (pki / "tokens").write_text(TOKENS)
    server = serve(*tls_flags(pki), f"--tokens={pki / 'tokens'}", "--http-tls")
    with pytest.raises(ndwire.Unavailable, match="agree on TLS"):
        ndwire.connect(server.address, token="ada-secret").call("negative", 1, timeout=0.3)
    monkeypatch.setenv("NDWIRE_TLS_CA", str(pki / "ca"))
    with ndwire.connect(server.address, token="ada-secret") as client:
        assert (client.put(np.ones(1 << 20)) + 1).numpy().sum() == 2 << 20
    assert command("status", "--address", server.address, "--token=ada-secret").returncode == 0
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=pki / "ca"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)
    with opener.open(f"{server.http}/healthz") as page:
        assert (server.http[:6], page.read()) == ("https:", b"ok\n")


def test_mutual_tls_names_its_clients(serve, pki):
    server = serve(*tls_flags(pki), f"--tls-client-ca={pki / 'ca'}")
    with connect(server, pki, "ada") as ada, connect(server, pki, "bob") as bob:
        ada.jobs.submit("negative", [1], name="private plan")
        assert (len(ada.jobs.list()), bob.jobs.list()) == (1, [])
        with pytest.raises(ndwire.PermissionDenied):
            ada.admin.usage()
    assert "name=ada " in server.log
    assert "private plan" not in server.get("/_dashboard/jobs")[1]
    for name in (None, "stranger"):
        with connect(server, pki, name) as client, pytest.raises(ndwire.Unavailable):
            client.call("negative", 1, timeout=0.3)
    assert all(line[:2] == "20" for line in server.log.splitlines())
    for wrong, message in (
        ({"ca": pki / "missing"}, "No such file"),
        ({"ca": pki / "ada.key"}, "PEM is needed"),
        ({"cert": pki / "ada.crt"}, "both cert and key"),
        ({"cert": pki / "ada.crt", "key": pki / "bob.key"}, "and its key cannot be used"),
    ):
        with pytest.raises(ndwire.InvalidArgument, match=message):
            ndwire.connect(server.address, tls=ndwire.TLS(**wrong))


def test_flags_that_would_be_unsafe_or_useless_are_refused(pki):
    (pki / "tokens").write_text(TOKENS)
    # No machine has this address, so a server that passes the check fails to bind it.
    far = "--listen=192.0.2.1:0"
    for flags, message in (
        ([far], "pass --tokens or --tls-client-ca"),
        ([far, *tls_flags(pki)], "is not loopback"),
        (["--listen=127.0.0.1:0", "--http=192.0.2.1:0"], "--http 192.0.2.1:0 is not loopback"),
        (["--listen=127.0.0.1:0", "--lane-listen=192.0.2.1:0"], "192.0.2.1:0 is not loopback"),
        (["--listen=127.0.0.1:0", "--lane-listen=50052"], "an address is HOST:PORT"),
        ([far, "--tokens=tokens"], "cannot listen"),
        ([far, *tls_flags(pki), "--tls-client-ca=ca"], "cannot listen"),
        ([far, "--insecure"], "cannot listen"),
        (["--tls-client-ca=ca"], "needs both --tls-cert and --tls-key"),
        (["--tls-cert=server.crt", "--tls-key=ada.key"], "KEY_VALUES_MISMATCH"),
        ([*tls_flags(pki), "--tls-client-ca=tokens"], "must hold certificates"),
    ):
        result = command("serve", "--data-dir=d", *flags, cwd=pki)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr


def test_a_private_server_ignores_a_shared_ones_settings(pki, monkeypatch):
    (pki / "tokens").write_text(TOKENS)
    for name, file in (("TOKENS", "tokens"), ("TLS_CA", "ca"), ("TLS_CERT", "server.crt")):
        monkeypatch.setenv(f"NDWIRE_{name}", str(pki / file))
    with ndwire.local(devices="cpu") as client:
        assert client.call("negative", 1) == -1


@pytest.mark.parametrize("name", [None, "ada"], ids=["TLS", "mutual TLS"])
def test_calls_transfers_and_sessions_take_an_encrypted_lane(serve, pki, name):
    port, mutual = free_port(), [f"--tls-client-ca={pki / 'ca'}"] if name else []
    server = serve(*tls_flags(pki), *mutual, f"--lane-listen=127.0.0.1:{port}")

    def count(index):
        x = client.put(np.full(100_000 if index % 2 else 2, index))
        for step in range(1, 30):
            x = x + client.put(np.ones(x.shape, "int64"))
            assert (x.numpy(timeout=20) == index + step).all()

    with connect(server, pki, name, shared_memory=False) as client:
        assert_same(client.call("negative", LARGE[::-1]), -LARGE[::-1])
        assert connections_to(server, port) == 1
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(count, range(4)))
        assert_same(client.put(LARGE).numpy(), LARGE)
        assert connections_to(server, port) == 2
        with pytest.raises(ndwire.DeadlineExceeded):
            client.call("spectral_norm", np.eye(2), power_iters=10**12, timeout=0.2)
        assert client.call("negative", 1) == -1
    assert "Traceback" not in server.log


def test_a_lanes_port_asks_for_tls_a_certificate_and_the_ticket(serve, pki):
    server = serve(*tls_flags(pki), f"--tls-client-ca={pki / 'ca'}")
    raw = Raw(server.address, ca=pki / "ca", pair=(pki / "ada.key", pki / "ada.crt"))
    request = lane_pb2.OpenLaneRequest(port=int(server.address.rpartition(":")[2]))
    rpc = lane_service_pb2_grpc.LaneServiceStub(raw.channel).OpenLane(request)
    offer = next(rpc)
    ticket = hashlib.sha256(offer.secret + b"client").digest()

    def answer(shown, name=None, uses_tls=True):
        connection = socket.create_connection(("127.0.0.1", offer.tls_port))
        context = ssl.create_default_context(cafile=pki / "ca")
        if name:
            context.load_cert_chain(pki / f"{name}.crt", pki / f"{name}.key")
        try:
            if uses_tls:
                connection = context.wrap_socket(connection, server_hostname="127.0.0.1")
            connection.sendall(shown)
            return connection.recv(32)
        except OSError:
            return b""
        finally:
            connection.close()

    greeting = hashlib.sha256(offer.secret + b"server").digest()
    assert not offer.tcp_port
    assert answer(ticket, uses_tls=False) != greeting
    assert answer(ticket) == answer(ticket, "stranger") == answer(bytes(32), "ada") == b""
    assert answer(ticket, "ada") == greeting


def test_a_client_shows_its_ticket_only_to_the_certificate_that_grpc_named(serve, pki, monkeypatch):
    port = free_port()
    server, take, lanes = serve(*tls_flags(pki), f"--lane-listen=:{port}"), dial.connect, []

    def with_another_digest(offer, *rest):
        offer.certificate_sha256 = bytes(32)
        lanes.append(take(offer, *rest))
        return lanes[-1]

    monkeypatch.setattr(dial, "connect", with_another_digest)
    with connect(server, pki, shared_memory=False) as client:
        assert_same(client.call("negative", LARGE), -LARGE)
    assert lanes == [None]


def test_a_fixed_port_is_offered_through_a_mapped_one(serve):
    port = free_port()
    server = serve(f"--lane-listen=:{port}")
    with cutting_proxy([server], 0, cuts=0) as address, ndwire.connect(address) as client:
        assert_same(client.call("negative", LARGE), -LARGE)
        assert connections_to(server, port) == 1
    taken = command("serve", "--listen=127.0.0.1:0", f"--lane-listen=:{port}")
    assert (taken.returncode, "choose another --lane-listen" in taken.stderr) == (1, True)


def served(address):
    host, _, port = address.removeprefix("https://").rpartition(":")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2", "http/1.1"])
    with socket.create_connection((host, port)) as plain, context.wrap_socket(plain) as connection:
        return ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True))


def test_a_changed_certificate_is_served_on_every_port_with_no_restart(serve, pki):
    port = free_port()
    server = serve(*tls_flags(pki), "--http-tls", f"--lane-listen=:{port}")
    ports = server.address, server.http, f"127.0.0.1:{port}"
    with connect(server, pki, shared_memory=False) as before:
        x, first = before.put(LARGE).wait(), (pki / "server.crt").read_text()
        leaf = (ca := trustme.CA()).issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(pki / "server.crt")
        eventually(lambda: "KEY_VALUES_MISMATCH); the last certificate stays" in server.log)
        assert set(map(served, ports)) == {first}
        leaf.private_key_pem.write_to_path(pki / "server.key")
        eventually(lambda: set(map(served, ports)) == {(pki / "server.crt").read_text()})
        assert_same((x + 1).numpy(), LARGE + 1)
    eventually(lambda: not connections_to(server, port))
    ca.cert_pem.write_to_path(pki / "ca")
    with connect(server, pki, shared_memory=False) as after:
        assert_same(after.call("negative", LARGE), -LARGE)
        assert connections_to(server, port) == 1


def test_a_changed_authority_for_clients_takes_effect(serve, pki):
    (clients := pki / "clients").write_bytes((pki / "ca").read_bytes())
    server = serve(*tls_flags(pki), f"--tls-client-ca={clients}")
    write((ca := trustme.CA()).issue_cert("cy.invalid"), pki, "cy")
    ca.cert_pem.write_to_path(clients)
    eventually(lambda: "the certificate was read again" in server.log)
    with connect(server, pki, "cy") as cy, connect(server, pki, "ada") as ada:
        assert cy.call("negative", 1) == -1
        with pytest.raises(ndwire.Unavailable):
            ada.call("negative", 1, timeout=0.3)


def test_a_metric_gives_the_expiry(serve, pki, server):
    own = serve(*tls_flags(pki))
    # A certificate writes a year from 2050 in another form.
    for moment in (
        datetime(2049, 12, 31, 23, 59, 58, 0, UTC),
        datetime(2050, 1, 2, 3, 4, 5, 0, UTC),
    ):
        write(trustme.CA().issue_cert("127.0.0.1", not_after=moment), pki, "server")
        eventually(lambda: own.metrics()[EXPIRY] == moment.timestamp())  # noqa: B023
    assert EXPIRY not in server.metrics()


def test_sighup_reloads_and_does_not_stop(serve, pki):
    (pki / "tokens").write_text(TOKENS)
    bare, guarded = serve(), serve(*tls_flags(pki), f"--tokens={pki / 'tokens'}")
    with connect(guarded, pki, token="ada-secret") as client:
        x = client.put(1).wait()
        for server in (bare, guarded):
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: "reloading" in server.log)  # noqa: B023
        eventually(lambda: "certificate was read again" in guarded.log)
        assert "was read again, and has 1 tokens" in guarded.log
        assert (int(x + 1), bare.client.call("negative", 1)) == (2, -1)


def test_tls_on_a_unix_socket(serve, pki, tmp_path_factory):
    server = serve(*tls_flags(pki), listen=f"unix:{tmp_path_factory.mktemp('u') / 's'}")
    with connect(server, pki) as client:
        assert_same(client.call("negative", LARGE), -LARGE)
