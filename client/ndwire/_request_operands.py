"""The operands of one request: small ones inside it, and large ones uploaded ahead of it."""

from typing import Any, Self

from ndwire._arguments import Operand, to_operand
from ndwire._arrays import recording
from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.values import Value
from ndwire._deadline import Deadline
from ndwire._transport.transfers import INLINE_BYTES, Transfers
from ndwire.v1 import tensor_pb2
from ndwire.wire import tensors as wire


def sendable(argument: Any, name: str, deadline: Deadline) -> Operand | Value:
    """A local operand, or a remote array's value once it is computed."""
    if not isinstance(argument, ValueHolder):
        return to_operand(argument, name)
    recording.export([argument._value]).wait([argument._value], deadline)
    return argument._value


class RequestOperands:
    """Large tensors need a session. One is opened for this request alone, and ends with it."""

    def __init__(self, transfers: Transfers, deadline: Deadline) -> None:
        self.session_id = ""
        self._transfers = transfers
        self._deadline = deadline
        self._inline_bytes_left = INLINE_BYTES
        self._uploads: dict[int, tuple[wire.Array, tensor_pb2.Handle]] = {}
        """By the array's identity, which lasts because it is held here."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        if self.session_id:
            self._transfers.close_session(self.session_id)

    def pack(self, value: Operand | Value) -> wire.Array | tensor_pb2.Operand:
        """The array itself if it is to go inline, and otherwise the message that stands for it."""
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
        """Fills a message with the operand."""
        if isinstance(packed := self.pack(value), tensor_pb2.Operand):
            message.CopyFrom(packed)
        else:
            wire.write_bytes(message.tensor, packed)

    def receive(self, result: tensor_pb2.Result) -> wire.Array:
        """The server opens a session for a large result, if the request had none."""
        self.session_id = self.session_id or result.held.handle.session_id
        return self._transfers.receive(result, self._deadline)

    def _upload(self, array: wire.Array) -> tensor_pb2.Handle:
        self.session_id = self.session_id or self._transfers.open_session(self._deadline)
        if id(array) not in self._uploads:
            handle = self._transfers.upload(self.session_id, array, self._deadline)
            self._uploads[id(array)] = array, handle
        return self._uploads[id(array)][1]
