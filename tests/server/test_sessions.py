"""Sessions, leases, owners and bulk transfers."""

import threading
import time
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

import ndwire
from ndwire.v1 import session_pb2
from ndwire_server.server import Server, Settings
from numerics import assert_same, sample
from servers import Raw, array, eventually, fails

X = np.arange(6.0)
HANDLES = {"result_form": "RESULT_FORM_HANDLE"}


def chunk(data):
    return session_pb2.UploadRequest(chunk=data)


def renew(raw, session):
    return raw.stub.RenewSession(session_pb2.RenewSessionRequest(session_id=session))


def free(raw, handle):
    raw.stub.Free(session_pb2.FreeRequest(session_id=handle.session_id, ids=[handle.id, 999]))


@contextmanager
def stalled_upload(raw, session, size):
    """An upload of `size` bytes that sends its last byte when the block ends."""
    go_on = threading.Event()

    def messages():
        yield raw.header(session, "uint8", [size])
        yield chunk(bytes(size - 1))
        go_on.wait()
        yield chunk(b"\1")

    try:
        yield raw.stub.Upload.future(messages())
    finally:
        go_on.set()


@contextmanager
def embedded(identify=lambda context: "", **settings):
    server = Server(Settings("127.0.0.1:0", "cpu", **settings), identify)
    thread = threading.Thread(target=server.serve)
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join()


@pytest.fixture
def session(raw):
    opened = raw.open()
    yield opened
    raw.close(opened)


@pytest.mark.parametrize("size", [1, 7, 127, 128, 16384, 3 << 20])
def test_chunks_of_any_size(raw, session, size):
    x = sample(np.random.default_rng(0), (max(size // 3, 50),))
    assert_same(raw.download(raw.upload(session, x, chunk=size)), x)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_0d_and_empty_transfers(raw, session, shape):
    assert_same(raw.download(raw.upload(session, np.ones(shape))), np.ones(shape))


def test_chunks_from_another_encoder(raw, session):
    frames = [
        raw.header(session, "uint8", [4]).SerializeToString(),
        b"\x12\x82\x00ab",  # a padded length
        b"\x12\x00",  # an empty chunk
        b"\x12\x02cd\x78\x01",  # a field from a later schema
    ]
    reply = raw.channel.stream_unary("/ndwire.v1.TensorService/Upload")(iter(frames))
    assert raw.download(session_pb2.UploadResponse.FromString(reply).handle).tobytes() == b"abcd"


def test_held_tensors_chain_between_calls(raw, session):
    options = {**HANDLES, "session_id": session}
    held = raw.call("negative", {"x": raw.upload(session, X)}, options=options).outputs["out"].held
    assert (held.handle.session_id, list(held.spec.shape)) == (session, [6])
    assert array(raw.call("sum", {"x": held.handle}).outputs["out"]) == -15


def test_bad_uploads_hold_nothing(serve):
    server = serve()
    raw, session = server.raw, server.raw.open()
    header = raw.header(session, "float32", [1 << 20])
    for messages, reason, message in [
        ([header, chunk(bytes(100))], "BAD_TENSOR", "truncated: float32[1048576] takes 4194304"),
        ([header, *[chunk(bytes(1 << 20))] * 5], "BAD_TENSOR", "but more came"),
        ([header, header], "BAD_MESSAGE", "must be a chunk"),
        ([chunk(b"x")], "BAD_MESSAGE", "must start with a header"),
        ([], "BAD_MESSAGE", "must start with a header"),
    ]:
        with fails("INVALID_ARGUMENT", reason, message):
            raw.stub.Upload(iter(messages))
        assert server.worker().memory_used_bytes == 0
    with stalled_upload(raw, session, 2 << 20) as upload:
        eventually(lambda: server.worker().memory_used_bytes == 2 << 20)
        upload.cancel()
        eventually(lambda: server.worker().memory_used_bytes == 0)
    assert "Traceback" not in server.log


def test_a_stale_handle_never_reaches_another_value(serve):
    first = serve()
    session = first.raw.open()
    handle = first.raw.upload(session, X)
    free(first.raw, handle)
    free(first.raw, handle)
    first.raw.upload(session, -X)
    with fails("NOT_FOUND", "NO_SUCH_HANDLE"):
        first.raw.download(handle)
    first.raw.close(session)
    first.raw.close(session)
    second = serve()
    second.raw.upload(second.raw.open(), X)
    for raw in (first.raw, second.raw):
        with fails("NOT_FOUND", "SESSION_LOST"):
            raw.call("negative", {"x": handle})


def test_a_view_keeps_its_memory_from_being_reused(serve):
    server = serve()
    raw, session, x = server.raw, server.raw.open(), np.arange(2.0**18)
    handle = raw.upload(session, x)
    shape = {"shape": {"ints": {"values": [2, -1]}}}
    view = raw.call("reshape", {"x": handle}, attributes=shape, options=HANDLES).outputs["out"].held
    assert server.worker().memory_used_bytes == x.nbytes
    free(raw, handle)
    raw.upload(session, -x)
    assert server.worker().memory_used_bytes == 2 * x.nbytes
    assert_same(raw.download(view.handle), x.reshape(2, -1))


def test_a_lease_lasts_while_renewed_or_in_use_and_then_frees_its_memory(serve):
    server = serve()
    raw, session = server.raw, server.raw.open(lease=1)
    handle = raw.upload(session, X)
    for _ in range(8):
        time.sleep(0.2)
        assert renew(raw, session).lease_seconds == 1
    with stalled_upload(raw, session, 10) as upload:
        time.sleep(1.5)
    assert raw.download(upload.result().handle)[-1] == 1
    assert_same(raw.download(handle), X)
    eventually(lambda: server.client.info().sessions == 0)
    assert server.worker().memory_used_bytes == 0
    with fails("NOT_FOUND", "SESSION_LOST"):
        renew(raw, session)


def test_lease_bounds(raw):
    for asked, granted in [(0, 60), (5, 5), (np.inf, 3600)]:
        reply = raw.stub.OpenSession(session_pb2.OpenSessionRequest(lease_seconds=asked))
        assert reply.lease_seconds == granted
        raw.close(reply.session_id)
    for asked in (-1, np.nan):
        with fails("INVALID_ARGUMENT", "BAD_ARGUMENT", "lease_seconds"):
            raw.open(asked)


def test_to_anyone_else_a_session_does_not_exist():
    caller = ["ada"]
    with embedded(lambda context: caller[0]) as server:
        raw = Raw(server.address)
        session = raw.open()
        handle = raw.upload(session, X)
        caller[0] = "bob"
        for attempt in (
            lambda: raw.download(handle),
            lambda: raw.call("negative", {"x": handle}),
            lambda: raw.call("negative", {"x": X}, options={"session_id": session}),
            lambda: raw.upload(session, X),
            lambda: renew(raw, session),
            lambda: free(raw, handle),
        ):
            with fails("NOT_FOUND", "SESSION_LOST"):
                attempt()
        raw.close(session)
        caller[0] = "ada"
        assert_same(raw.download(handle), X)


def test_a_full_server_refuses_work_but_still_answers():
    with embedded(max_requests=1, max_sessions=1) as server, ndwire.connect(server.address) as sdk:
        raw = Raw(server.address)
        session = raw.open()
        with fails("RESOURCE_EXHAUSTED", "SERVER_BUSY"):
            raw.open()
        with stalled_upload(raw, session, 10) as upload:
            eventually(lambda: sdk.info().workers[0].memory_used_bytes == 10)
            with fails("RESOURCE_EXHAUSTED", "SERVER_BUSY"):
                raw.call("negative", {"x": X})
            threading.Timer(0.2, upload.cancel).start()
            assert_same(sdk.call("negative", X), -X)
        assert upload.code() == grpc.StatusCode.CANCELLED


def test_jobs_and_named_tensors_belong_to_their_owner():
    caller = ["first"]
    with embedded(lambda context: caller[0]) as server, ndwire.connect(server.address) as client:
        client.tensors.put("w", 1)
        job = client.jobs.submit("negative", [1], request_id="r")
        caller[0] = "second"
        assert (client.tensors.list(), client.jobs.list()) == ([], [])
        for use in (job.refresh, job.cancel, job.delete, lambda: client.tensors.delete("w")):
            with pytest.raises(ndwire.NotFound):
                use()
        assert client.jobs.submit("negative", [2], request_id="r").id != job.id
        caller[0] = "first"
        assert [item.value for item in job.results()] == [-1]
