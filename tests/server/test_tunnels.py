"""Tunnels, with no real proxy: `tests/system/test_proxies.py` has those that go through nginx."""

import math
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

import ndwire
from ndwire.v1 import lane_pb2, run_pb2, tunnel_service_pb2_grpc
from ndwire.v1.tunnel_pb2 import TunnelRequest
from support.numerics import assert_same
from support.proxies import cutting_proxy
from support.servers import Raw, Server, array, eventually, fails, iterations_for, operand

MIB = 1 << 20
ENDLESS = {"power_iters": 10**12}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tunnels")
    (folder / "tokens").write_text("ada:ada-secret\nbob:bob-secret\n")
    with Server(
        folder, "--lanes=off", f"--tokens={folder / 'tokens'}", token="ada-secret"
    ) as server:
        yield server
        assert "Traceback" not in server.log


class ByHand:
    """One stream of a tunnel, written from `tunnel.proto` alone."""

    def __init__(self, server, token="ada-secret", **opening):
        self._raw, self._requests = Raw(server.address, token), SimpleQueue()
        self.id = opening.setdefault("id", os.urandom(16))
        self.send(open=opening)
        stub = tunnel_service_pb2_grpc.TunnelServiceStub(self._raw.channel)
        self.responses = stub.Tunnel(iter(self._requests.get, None))

    def send(self, **fields):
        self._requests.put(TunnelRequest(**fields))

    def close(self):
        self.responses.cancel()
        self._requests.put(None)
        self._raw.channel.close()


def call_frame(op, x, port="x", **attributes):
    request = run_pb2.CallRequest(op=op, inputs={port: operand(x)}, attributes=attributes)
    data = request.SerializeToString()
    return struct.pack("<HHId", lane_pb2.FRAME_KIND_CALL, 0, len(data), math.inf) + data


def test_a_stream_goes_on_from_the_byte_where_the_last_one_stopped(own):
    request = call_frame("negative", np.arange(9))
    with closing(ByHand(own)) as first:
        assert next(first.responses).opened.received == 0
        first.send(data=request[:20])
        first.send(data=request[20:])
        reply = next(each.data for each in first.responses if each.data)
    with closing(ByHand(own, id=first.id, resume=True, received=5)) as second:
        assert next(second.responses).opened.received == len(request)
        assert next(second.responses).data == reply[5:]
        second.send(close=True)
        assert [each.close for each in second.responses] == [True]
    assert_same(array(run_pb2.CallResponse.FromString(reply[16:]).outputs["out"]), -np.arange(9))


def test_only_its_caller_and_its_server_resume_a_tunnel(own):
    with closing(ByHand(own)) as first:
        server_id = next(first.responses).opened.server_id
        for token, expected in (("bob-secret", ""), ("ada-secret", "another")):
            with closing(ByHand(own, token, id=first.id, resume=True, server_id=expected)) as other:
                (answer,) = other.responses
                assert (answer.close, answer.opened.server_id) == (True, server_id)
        first.send(data=call_frame("negative", 1))
        assert next(each.data for each in first.responses if each.data)


@pytest.mark.parametrize(
    ("opening", "messages", "why"),
    [
        ({"id": b"short"}, [], "an id of 16 bytes"),
        ({"received": 1}, [], "cannot go on from byte 1"),
        ({}, [{"consumed": 1}], "more bytes were consumed than were sent"),
        ({}, [{"data": bytes(9 * MIB)}], "has room for"),
    ],
    ids=["id", "received", "consumed", "window"],
)
def test_counts_that_are_out_of_step_are_refused(own, opening, messages, why):
    with closing(ByHand(own, **opening)) as tunnel, fails("INVALID_ARGUMENT", "BAD_MESSAGE", why):
        for fields in messages:
            tunnel.send(**fields)
        list(tunnel.responses)


def test_a_bad_frame_gets_a_reason_and_ends_the_tunnel(own):
    with closing(ByHand(own)) as tunnel:
        tunnel.send(data=struct.pack("<HHId", 99, 0, 0, 1))
        assert b"no RPC starts with" in next(each.data for each in tunnel.responses if each.data)
        assert any(each.close for each in tunnel.responses)


def test_work_outlasts_its_stream_but_only_briefly(own):
    with closing(ByHand(own)) as tunnel:
        endless = {"int_value": 10**12}
        tunnel.send(data=call_frame("spectral_norm", np.eye(2), "weight", power_iters=endless))
        eventually(lambda: own.worker().active)
    time.sleep(1)
    assert own.worker().active
    eventually(lambda: not own.worker().active)


@pytest.mark.parametrize("seed", range(4))
def test_cuts_at_any_byte_lose_and_repeat_nothing(own, seed):
    rng = np.random.default_rng(seed)
    x, after = rng.integers(-9, 9, (700, 1000)).T, int(rng.integers(1.3 * MIB, 3 * MIB))
    before = own.metrics()
    with (
        cutting_proxy([own], after, cuts=30) as address,
        ndwire.connect(address, token="ada-secret") as client,
    ):
        assert_same(client.call("negative", x), -x)
        assert_same((client.put(x) + 1).numpy(), x + 1)
        assert client.stats().round_trips > 4 * x.nbytes // after
    now = own.metrics()
    assert now["retries_total", "client"] == before["retries_total", "client"]
    assert now["received_bytes_total",] - before["received_bytes_total",] < 2 * x.nbytes + 4096


def test_a_long_call_outlasts_its_connection_and_is_computed_once(own):
    settings = {"power_iters": iterations_for(own, 1.5), "outputs": "sigma"}
    before = own.worker().completed
    with (
        cutting_proxy([own], 20_000, cuts=3) as address,
        ndwire.connect(address, token="ada-secret") as client,
        ThreadPoolExecutor(1) as thread,
    ):
        call = thread.submit(client.call, "spectral_norm", np.eye(2), **settings)
        eventually(lambda: own.worker().active)
        for _ in range(10):
            client.call("negative", np.ones(500))
        assert call.result() == pytest.approx(1)
        assert client.stats().round_trips > 11
    assert own.worker().completed == before + 11
    assert ("requests_total", "Call", "DEADLINE_EXCEEDED") not in own.metrics()


def test_a_cancel_does_not_wait_for_the_tunnel_to_lapse(own):
    with ndwire.connect(own.address, token="ada-secret") as client:
        with pytest.raises(ndwire.DeadlineExceeded):
            client.call("spectral_norm", np.eye(2), timeout=0.2, **ENDLESS)
        eventually(lambda: not own.worker().active, 3)
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(client.call, "spectral_norm", np.eye(2), **ENDLESS)
            eventually(lambda: own.worker().active)
            client.close()
            assert isinstance(call.exception(), ndwire.Cancelled)
    eventually(lambda: not own.worker().active, 3)


def test_a_revoked_token_loses_a_tunnel_that_has_no_stream(serve, tmp_path):
    (tokens := tmp_path / "tokens").write_text("ada:ada-secret\nbob:bob-secret\n")
    server = serve(f"--tokens={tokens}", token="bob-secret")
    with closing(ByHand(server)) as tunnel:
        endless = {"int_value": 10**12}
        tunnel.send(data=call_frame("spectral_norm", np.eye(2), "weight", power_iters=endless))
        eventually(lambda: server.worker().active)
    tokens.write_text("bob:bob-secret\n")
    eventually(lambda: not server.worker().active, 3)


def test_a_download_that_has_ended_holds_no_memory(own):
    with ndwire.connect(own.address, token="ada-secret") as client:
        assert (client.put(np.ones(700_001)) + 1).numpy().min() == 2
        eventually(lambda: own.worker().memory_used_bytes == 0, 3)


def _drain(stream):
    with suppress(grpc.RpcError):
        list(stream)
    return stream


def test_a_server_that_is_full_of_tunnels_is_reached_by_plain_grpc(serve):
    server = serve("--max-sessions=1", "--queue-depth=1")
    raw = Raw(server.address)
    stub = tunnel_service_pb2_grpc.TunnelServiceStub(raw.channel)

    def is_full():
        # Each stream ends at once, and its tunnel waits for the next.
        requests = [TunnelRequest(open={"id": os.urandom(16)}) for _ in range(100)]
        streams = [stub.Tunnel(iter([each])) for each in requests]
        return any("tunnels are open" in (each.details() or "") for each in map(_drain, streams))

    with closing(raw.channel):
        eventually(is_full)
    assert server.client.call("negative", 1) == -1
    assert server.client.stats().round_trips == 1
