"""Sessions, leases, owners and bulk transfers."""

import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from ndwire.v1 import session_pb2
from support.numerics import assert_same, sample
from support.servers import array, eventually, fails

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
