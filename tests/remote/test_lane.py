"""The Unix socket that carries a session's messages on one host."""

import queue
import signal
import socket
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import ndwire
from ndwire.v1 import stream_pb2
from ndwire.wire import lane
from numerics import assert_same
from proxies import cutting_proxy
from servers import eventually, fails

pytestmark = pytest.mark.skipif(not lane.AVAILABLE, reason="needs abstract sockets")


def lanes(server):
    connections = psutil.Process(server.process.pid).net_connections("unix")
    return sum("ndwire-" in each.laddr for each in connections)


def test_only_a_direct_client_that_allows_it_gets_a_lane(serve):
    server = serve()
    with cutting_proxy([server], 0, cuts=0) as proxied:
        for address, allowed, count in (
            (server.address, True, 1),
            (server.address, False, 0),
            (proxied, True, 0),
        ):
            with ndwire.connect(address, shared_memory=allowed) as client:
                assert int(client.put(2) + 1) == 3
                assert lanes(server) == count
            eventually(lambda: not lanes(server))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_long_and_short_messages_keep_their_order(server, shared_memory):
    parts = [np.full(size, size, "f4") for size in [1, 250_000, 2, 16_384, 16_380, 3] * 8]
    with ndwire.connect(server.address, shared_memory=shared_memory) as client:
        held = [
            (client.put(part) + 1, client.put(0).wait() if not part[0] % 3 else 0) for part in parts
        ]
        for got, part in zip(client.get(*(x for x, _ in held)), parts, strict=True):
            assert_same(got, part + 1)
        total = sum(part.nbytes for part in parts)
        assert total < min(client.stats().bytes_sent, client.stats().bytes_received) < 1.1 * total


def test_a_broken_lane_resumes_with_nothing_lost_or_run_twice(serve):
    server = serve()
    add_one = ndwire.program(lambda x: x + 1)
    x = server.client.put(0).wait()
    for step in range(1, 101):
        x = add_one(x)
        if step % 20 == 0:
            x._value.session.stream._connection._lane.end()
        if step % 10 == 0:
            assert int(x) == step
    assert (server.worker().completed, lanes(server)) == (100, 1)


def test_a_lane_that_fails_to_send_or_to_open_costs_nothing(server, monkeypatch):
    with ndwire.connect(server.address) as client:
        x = client.put(1).wait()
        connection = x._value.session.stream._connection._lane._socket
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        monkeypatch.setattr(lane, "_socket", lambda: socket.socket(12345))
        assert int(client.put(np.ones(20_000)).sum() + x) == 20_001
        assert x._value.session.stream._connection._lane is None


def test_a_server_that_stops_answering_is_noticed(serve):
    server = serve()
    with ndwire.connect(server.address, timeout=1) as client:
        x = client.put(1).wait()
        server.process.send_signal(signal.SIGSTOP)
        y = x + 1
        with pytest.raises((ndwire.DeadlineExceeded, ndwire.Unavailable)):
            y.numpy()
        server.process.send_signal(signal.SIGCONT)
        assert int(y) == 2


@contextmanager
def offered(server):
    """A connection to a lane that has been offered, the secret, and a way to say it is taken."""
    requests, session = queue.SimpleQueue(), server.raw.open()
    port = int(server.address.rpartition(":")[2])
    requests.put(stream_pb2.SessionRequest(session_id=session, local_port=port))
    call = server.raw.stub.Session(iter(requests.get, None))
    secret = next(call).lane
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(f"\0ndwire-{secret[:16].hex()}")
        yield (
            connection,
            secret,
            call,
            lambda: requests.put(stream_pb2.SessionRequest(uses_lane=True)),
        )
    requests.put(None)
    server.raw.close(session)


def test_the_name_of_a_lane_is_not_enough_to_use_it(server):
    with offered(server) as (connection, secret, call, take):
        connection.send(secret[:16] + bytes(16))
        take()
        with fails("INVALID_ARGUMENT", "BAD_MESSAGE", "ticket"):
            next(call)


def test_a_bad_message_on_a_lane_ends_its_stream(server):
    with offered(server) as (connection, secret, call, take):
        connection.send(secret)
        take()
        assert connection.recv(99)[:1] == b"\0"
        connection.send(b"\0\xff")
        with fails("INVALID_ARGUMENT", "BAD_MESSAGE"):
            next(call)
