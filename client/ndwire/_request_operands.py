"""The operands of one request: small ones inside it, and large ones uploaded ahead of it."""

from typing import Any, Self

from ndwire._arguments import Operand, to_operand
from ndwire._arrays import recording
from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline
from ndwire._transport.finding import find_stored
from ndwire._transport.transfers import INLINE_BYTES, Transfers
from ndwire.v1 import tensor_pb2
from ndwire.wire import tensors as wire


def sendable(argument: Any, name: str, deadline: Deadline) -> Operand | Value:
    """Prepares an argument for a request: converts a local one, or waits for a remote one."""
    if not isinstance(argument, ValueHolder):
        return to_operand(argument, name)
    value = argument._value
    recording.export([value]).wait([value], deadline)
    return value


class RequestOperands:
    """Places one request's operands, inline while there is room and by upload after that.

    Uploads and large results need a session. One is opened when it is first needed, and closed at
    the end of the `with` block. With `may_be_stored`, an array that the server has is not uploaded.
    """

    def __init__(
        self, transfers: Transfers, deadline: Deadline, may_be_stored: bool = False
    ) -> None:
        self._may_be_stored = may_be_stored
        self.session_id = ""
        self._transfers = transfers
        self._deadline = deadline
        self._inline_bytes_left = INLINE_BYTES
        self._uploads: dict[int, tuple[wire.Array, tensor_pb2.Handle]] = {}
        """By the `id` of each array, which stays valid because the array is held here."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self.session_id:
            self._transfers.close_session(self.session_id)

    def pack(self, value: Operand | Value) -> wire.Array | tensor_pb2.Operand:
        """Returns the array if it fits inline, or else a message with a scalar or a handle."""
        if isinstance(value, Value):
            value.session.require_alive()
            handle = tensor_pb2.Handle(session_id=value.session.stream.session_id, id=value.id)
        elif value.spec.weak:
            message = tensor_pb2.Operand()
            wire.write_scalar(message.scalar, value.array.item())
            return message
        elif value.array.nbytes <= self._inline_bytes_left:
            self._inline_bytes_left -= value.array.nbytes
            return wire.little_endian(value.array)
        else:
            handle = self._upload(value.array)
        return tensor_pb2.Operand(handle=handle)

    def write(self, message: tensor_pb2.Operand, value: Operand | Value) -> None:
        """Writes an operand into a message."""
        if isinstance(packed := self.pack(value), tensor_pb2.Operand):
            message.CopyFrom(packed)
        else:
            wire.write_bytes(message.tensor, packed)

    def receive(self, result: tensor_pb2.Result) -> wire.Array:
        """Returns a result as an array, and downloads it if it is large.

        If the server opened a session to hold it, that session is closed with the request.
        """
        self.session_id = self.session_id or result.held.handle.session_id
        return self._transfers.receive(result, self._deadline)

    def _upload(self, array: wire.Array) -> tensor_pb2.Handle:
        self.session_id = self.session_id or self._transfers.open_session(self._deadline).session_id
        if id(array) not in self._uploads:
            handle, transport = None, self._transfers.transport
            if self._may_be_stored and array.nbytes >= wire.MIN_FOUND_BYTES:
                handle = find_stored(transport, self.session_id, array, self._deadline)
            handle = handle or self._transfers.upload(self.session_id, array, self._deadline)
            self._uploads[id(array)] = array, handle
        return self._uploads[id(array)][1]
