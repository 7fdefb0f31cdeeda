"""Clients that stop sending or stop reading."""

import threading
from contextlib import contextmanager

from ndwire.v1 import session_pb2, stream_pb2
from support.servers import Raw


def deaf(address, token=None):
    """A client whose window stays small, so that what it does not read stays with the server."""
    return Raw(address, token, [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)])


@contextmanager
def pausing(*messages, then=()):
    """Messages that stop coming until the block ends."""
    go_on = threading.Event()

    def stream():
        yield from messages
        go_on.wait()
        yield from then

    try:
        yield stream()
    finally:
        go_on.set()


def half_upload(raw, session, size):
    chunk = session_pb2.UploadRequest(chunk=bytes(min(size - 1, 1 << 20)))
    return pausing(raw.header(session, "uint8", [size]), chunk)


def fetches(handle, count):
    commands = [{"number": n + 1, "fetch": {"ids": [handle.id]}} for n in range(count)]
    return pausing(stream_pb2.SessionRequest(session_id=handle.session_id, commands=commands))
