"""`traceparent` and `x-request-id` reach the server's log, whatever carries the request."""

import asyncio
import json
import secrets

import grpc
import numpy as np
import pytest

import ndwire
from ndwire.v1 import run_pb2, server_pb2, stream_pb2
from ndwire.wire.headers import parse
from support.inference import Http
from support.proxies import cutting_proxy
from support.servers import Server, eventually, run_script

TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PARENT = f"00-{TRACE}-{SPAN}-01"
SINGULAR = np.zeros((2, 2))


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    flags = "--log-level=debug", "--log-format=json", "--log-slow=0"
    with Server(tmp_path_factory.mktemp("headers"), *flags) as it:
        yield it
        assert "Traceback" not in it.log


@pytest.fixture
def mine():
    return secrets.token_hex(8)


def lines(server, **fields):
    """Waits for the log's lines with these fields. Slow requests' come only if asked for."""
    is_slow = fields.get("message") == "slow request"

    def matching():
        every = map(json.loads, server.log.rpartition("\n")[0].splitlines())
        every = [line for line in every if (line["message"] == "slow request") == is_slow]
        return [line for line in every if fields.items() <= line.items()]

    eventually(matching)
    return matching()


def refused(server, *metadata):
    """Makes a plain RPC that fails, and returns its id."""
    with pytest.raises(grpc.RpcError) as caught:
        server.raw.stub.Call(run_pb2.CallRequest(op="nothing"), metadata=metadata)
    return dict(caught.value.trailing_metadata())["ndwire-request-id"]


def test_grpc_metadata(logged, mine):
    request_id = refused(logged, ("traceparent", PARENT), ("x-request-id", mine))
    (line,) = lines(logged, message="request", request_id=request_id)
    assert (line["traceparent"], line["x_request_id"]) == (PARENT, mine)
    (line,) = lines(
        logged, message="request", request_id=refused(logged, ("traceparent", PARENT.upper()))
    )
    assert not {"traceparent", "x_request_id"} & line.keys()


def test_the_slow_log_has_them(logged, mine):
    with ndwire.request_context(x_request_id=mine, traceparent=PARENT):
        logged.client.call("spectral_norm", np.eye(2))
    (line,) = lines(logged, message="slow request", x_request_id=mine)
    assert (line["op"], line["traceparent"]) == ("spectral_norm", PARENT)


def test_http_headers(logged, mine):
    with Http(logged) as http:
        response = http("/v2/models/nothing", None, {"Traceparent": PARENT, "X-Request-ID": mine})
    (line,) = lines(logged, request_id=response.headers["Ndwire-Request-Id"])
    assert (line["traceparent"], line["x_request_id"]) == (PARENT, mine)


@pytest.fixture(params=["lane", "tunnel", "grpc"])
def carried(request, logged):
    """A client whose requests go by that carrier."""
    with cutting_proxy([logged], 0, cuts=0) as proxy:
        address = proxy if request.param == "tunnel" else logged.address
        with ndwire.connect(address) as client:
            if request.param == "grpc":
                client._transport._providers = client._transport._providers[-1:]
            # This waits for a lane, if there is one to be had.
            client.call("negative", np.ones(1 << 18))
            yield client


def test_the_sdk_sends_them_on_every_carrier(logged, carried, mine):
    with ndwire.request_context(traceparent=PARENT), ndwire.request_context(x_request_id=mine):
        carried.call("negative", np.ones(1 << 20))
        with pytest.raises(ndwire.InvalidArgument):
            ndwire.op("inv", carried.put(SINGULAR)).numpy()
    with pytest.raises(ndwire.NotFound) as later:
        carried.tensors.get("nothing")
    found = lines(logged, x_request_id=mine)
    assert {line["method"] for line in found} >= {"Upload", "Call", "Download", "Session.run"}
    assert not {line["method"] for line in found} & {"Session", "Tunnel", "OpenLane"}
    assert {line["traceparent"] for line in found} == {PARENT}
    assert "x_request_id" not in lines(logged, request_id=later.value.request_id)[0]


def test_a_batch_keeps_its_headers_when_it_is_sent_later(logged, mine):
    x = logged.client.put(np.ones(3))
    with ndwire.request_context(x_request_id=mine):
        y = x + 1
    lines(logged, x_request_id=mine, method="Session.run")
    assert (y * 2).numpy().tolist() == [4, 4, 4]
    assert len(lines(logged, message="request", x_request_id=mine)) == 1


def test_each_task_has_its_own(logged, mine):
    async def one(client, op):
        with ndwire.request_context(x_request_id=f"{mine}-{op}"):
            await asyncio.sleep(0)
            await (client.info() if op == "GetServerInfo" else client.call("negative", 1))

    async def main():
        async with ndwire.aio.connect(logged.address) as client:
            await asyncio.gather(one(client, "GetServerInfo"), one(client, "Call"))

    asyncio.run(main())
    for method in ("GetServerInfo", "Call"):
        assert {x["method"] for x in lines(logged, x_request_id=f"{mine}-{method}")} >= {method}


def test_a_streams_headers_stand_in_for_those_of_its_requests(logged, mine):
    with ndwire.connect(logged.address) as client:
        # As a proxy would, this adds a header to each gRPC stream, and so to tunnels.
        vars(client._transport._channel.credentials)["metadata"] += (("x-request-id", mine),)
        with ndwire.request_context(traceparent=PARENT):
            client.call("negative", np.ones(1 << 18))
            (client.put(np.ones(3)) + 1).wait()
    for method in ("Call", "Session.run"):
        assert lines(logged, x_request_id=mine, method=method)[0]["traceparent"] == PARENT


def test_a_clients_text_is_bounded_and_stays_text(serve):
    server = serve("--log-level=debug")
    text = 'a\nINFO request status="OK" \x1b[2Jé' + "b" * 5000
    request = stream_pb2.SessionRequest(session_id=server.raw.open())
    request.commands.add(number=1, run={"output_ids": [1]}, headers={"x_request_id": text})
    list(server.raw.stub.Session(iter([request])))
    server.raw.stub.GetServerInfo(
        server_pb2.GetServerInfoRequest(), metadata=[("x-request-id", "c status=FORGED")]
    )
    eventually(lambda: "FORGED" in server.log)
    kept = 'a%0AINFO request status="OK" %1B[2J%C3%A9'.ljust(128, "b")
    assert f" x_request_id={json.dumps(kept)}\n" in server.log
    assert ' x_request_id="c status=FORGED"\n' in server.log


@pytest.mark.parametrize(
    ("header", "kept"),
    [
        (f" {PARENT}\t", PARENT),
        (f"00-{TRACE}-{SPAN}-00", f"00-{TRACE}-{SPAN}-00"),
        (f"cc-{TRACE}-{SPAN}-01-more", f"cc-{TRACE}-{SPAN}-01"),
        (f"cc-{TRACE}-{SPAN}-01.more", ""),
        (f"{PARENT}-more", ""),
        (f"{PARENT},{PARENT}", ""),
        (f"ff-{TRACE}-{SPAN}-01", ""),
        (f"00-{'0' * 32}-{SPAN}-01", ""),
        (f"00-{TRACE}-{'0' * 16}-01", ""),
        (PARENT[:-1], ""),
        (PARENT.upper(), ""),
    ],
)
def test_a_malformed_traceparent_is_ignored_with_its_state(header, kept):
    assert parse(header, "a=b", "id") == (kept, kept and "a=b", "id")


def test_headers_must_be_text():
    refusal = pytest.raises(ndwire.InvalidArgument, match="x_request_id must be text, not 7")
    with refusal, ndwire.request_context(x_request_id=7):
        pass


def test_the_sdk_does_not_import_opentelemetry(logged, tmp_path):
    program = f"""
        import sys, ndwire
        with ndwire.connect({logged.address!r}) as client, ndwire.request_context(x_request_id="a"):
            assert client.call("negative", 1) == float(-client.put(1.0)) == -1
        assert "opentelemetry" not in sys.modules
    """
    run_script(tmp_path, program)
