"""Looks for an array among the tensors that the server has stored, to spare its upload."""

import hashlib
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

from ndwire._deadline import Deadline
from ndwire._transport.retry import classify
from ndwire._transport.transport import Transport
from ndwire.errors import Error
from ndwire.v1 import store_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.chunks import pieces


def find_stored(
    transport: Transport, session_id: str, array: wire.Array, deadline: Deadline
) -> tensor_pb2.Handle | None:
    """Returns a handle to a stored tensor of the caller's that equals the array, if there is one.

    Each test is dearer than the last, and is made only if that passed: the dtype and shape, the
    first bytes, a CRC-32 and a SHA-256.
    """
    head = next(pieces(array, wire.HEAD_BYTES * array.itemsize))[: wire.HEAD_BYTES]
    request = store_pb2.FindTensorRequest(
        spec=wire.encode_spec(wire.spec_of(array)), head=head.tobytes(), session_id=session_id
    )
    reply = store_pb2.FindTensorResponse
    try:
        if not transport.unary("FindTensor", request, reply, deadline).is_possible:
            return None
    except Error as cause:
        # An older server, or a proxy that passes only the older RPCs, still takes an upload.
        if classify(cause):
            raise
        return None
    crc = 0
    for piece in pieces(array):
        crc = zlib.crc32(piece.data, crc)
    request.crc32, is_needless = crc, threading.Event()
    # The two ends hash at the same time.
    with ThreadPoolExecutor(1, "ndwire-hash") as thread:
        try:
            digest = thread.submit(_sha256, array, is_needless)
            found = transport.unary("FindTensor", request, reply, deadline)
            return found.handle if found.sha256 and found.sha256 == digest.result() else None
        finally:
            is_needless.set()


def _sha256(array: wire.Array, is_needless: threading.Event) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces(array):
        if is_needless.is_set():
            break
        digest.update(piece.data)
    return digest.digest()
