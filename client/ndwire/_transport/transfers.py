"""The session and transfer RPCs, in terms of arrays."""

from contextlib import suppress

from ndwire._deadline import Deadline
from ndwire._transport.transport import Transport
from ndwire.errors import Error, ResourceExhausted, format_size
from ndwire.v1 import session_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.buffers import BufferPool

INLINE_BYTES = 1 << 20
"""The most tensor data that goes inside a message. Above this, an upload is faster."""

# If a session cannot be closed this quickly, its lease ends it.
_CLOSE_SECONDS = 1.0
# Memory of large results that the caller has dropped, kept for the next ones.
_SPARE_BYTES = 256 << 20


class Transfers:
    """Opens and closes sessions, and uploads and downloads arrays."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self._pool = BufferPool(_SPARE_BYTES)

    def close(self) -> None:
        self.transport.close()
        self._pool.capacity = 0
        self._pool.trim()

    def open_session(self, deadline: Deadline) -> session_pb2.OpenSessionResponse:
        request, reply = session_pb2.OpenSessionRequest(), session_pb2.OpenSessionResponse
        return self.transport.unary("OpenSession", request, reply, deadline)

    def close_session(self, session_id: str) -> None:
        """Closes a session if the server answers promptly. It raises no `Error`."""
        request = session_pb2.CloseSessionRequest(session_id=session_id)
        deadline = Deadline(_CLOSE_SECONDS, abortable=False)
        with suppress(Error):
            self.transport.unary(
                "CloseSession", request, session_pb2.CloseSessionResponse, deadline
            )

    def upload(self, session_id: str, array: wire.Array, deadline: Deadline) -> tensor_pb2.Handle:
        """Uploads an array into a session, and returns its handle."""
        spec = wire.encode_spec(wire.spec_of(array))
        header = session_pb2.UploadHeader(
            session_id=session_id, spec=spec, handle_id=wire.random_handle_id()
        )
        first = session_pb2.UploadRequest(header=header).SerializeToString()
        reply = self.transport.upload(first, array, deadline)
        return session_pb2.UploadResponse.FromString(reply).handle

    def receive(self, result: tensor_pb2.Result, deadline: Deadline) -> wire.Array:
        """Returns a result as a new array, and downloads it if the message has only a handle."""
        if result.HasField("tensor"):
            return wire.read_tensor(result.tensor).copy()
        spec = wire.decode_spec(result.held.spec)
        try:
            array = self._pool.empty(spec.shape, spec.dtype)
        except MemoryError:
            raise ResourceExhausted(
                f"the result {spec} takes {format_size(spec.nbytes)}, more than this machine has"
            ) from None
        request = session_pb2.DownloadRequest(handle=result.held.handle)
        self.transport.download(request.SerializeToString(), array, deadline)
        return array
