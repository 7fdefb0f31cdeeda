"""The operands of one request: small ones inside it, and large ones uploaded ahead of it."""

from contextlib import ExitStack
from typing import Any

from ndwire._arguments import Operand, to_operand
from ndwire._deadline import Deadline
from ndwire._remote import recording
from ndwire._remote.operands import Holder
from ndwire._remote.values import Value
from ndwire._transfers import INLINE_BYTES, Transfers
from ndwire.v1 import tensor_pb2
from ndwire.wire import tensors as wire


def sendable(argument: Any, name: str, deadline: Deadline) -> Operand | Value:
    """A local operand, or a remote array's value once it is computed."""
    if not isinstance(argument, Holder):
        return to_operand(argument, name)
    recording.export([argument._value]).wait([argument._value], deadline)
    return argument._value


class Cargo(ExitStack):
    """Large tensors need a session. One is opened for this request alone, and ends with it."""

    def __init__(self, transfers: Transfers, deadline: Deadline) -> None:
        super().__init__()
        self.session_id = ""
        self._transfers = transfers
        self._deadline = deadline
        self._room = INLINE_BYTES
        self._uploads: dict[int, tuple[wire.Array, tensor_pb2.Handle]] = {}
        """By the array's identity, which lasts because it is held here."""

    def load(self, message: tensor_pb2.Operand, value: Operand | Value) -> None:
        if isinstance(value, Value):
            value.session.require_alive()
            message.handle.session_id, message.handle.id = value.session.stream.session_id, value.id
        elif value.spec.weak:
            wire.write_scalar(message.scalar, value.array.item())
        elif value.spec.nbytes <= self._room:
            self._room -= value.spec.nbytes
            wire.write_bytes(message.tensor, value.array)
        else:
            message.handle.CopyFrom(self._upload(value.array))

    def unload(self, result: tensor_pb2.Result) -> wire.Array:
        """The server opens a session for a large result, if the request had none."""
        if not self.session_id and result.HasField("held"):
            self._adopt(result.held.handle.session_id)
        return self._transfers.receive(result, self._deadline)

    def _upload(self, array: wire.Array) -> tensor_pb2.Handle:
        if not self.session_id:
            self._adopt(self._transfers.open_session(self._deadline))
        if id(array) not in self._uploads:
            handle = self._transfers.upload(self.session_id, array, self._deadline)
            self._uploads[id(array)] = array, handle
        return self._uploads[id(array)][1]

    def _adopt(self, session_id: str) -> None:
        self.session_id = session_id
        self.callback(self._transfers.close_session, session_id)
