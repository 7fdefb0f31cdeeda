"""Requests that carry tensors of any size, and that outlast a server's restart."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from ndwire._arguments import Operand, to_operand
from ndwire._deadline import Deadline
from ndwire._remote import recording
from ndwire._remote.operands import Holder
from ndwire._remote.values import Value
from ndwire._transfers import INLINE_BYTES, Transfers
from ndwire.errors import DeadlineExceeded, Error, SessionLost, Unavailable, quote
from ndwire.ops.spec import invalid
from ndwire.v1 import tensor_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.jobs import MAX_TEXT_BYTES

Result = TypeVar("Result")

_PAUSE_SECONDS = 0.2


def text(value: object, what: str) -> str:
    try:
        if isinstance(value, str) and len(value.encode()) <= MAX_TEXT_BYTES:
            return value
    except UnicodeEncodeError:
        pass
    raise invalid(f"{what} must be text of at most {MAX_TEXT_BYTES} bytes, not {quote(value)}")


def sendable(argument: Any, name: str, deadline: Deadline) -> Operand | Value:
    """A local operand, or a remote array's value once it is computed."""
    if not isinstance(argument, Holder):
        return to_operand(argument, name)
    recording.export([argument._value]).wait([argument._value], deadline)
    return argument._value


class Cargo(ExitStack):
    """The operands of one request. Large ones are uploaded to a session that ends with it."""

    def __init__(self, transfers: Transfers, deadline: Deadline) -> None:
        super().__init__()
        self._transfers = transfers
        self._deadline = deadline
        self._room = INLINE_BYTES
        self._session = ""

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
            if not self._session:
                self._session = self._transfers.open_session(self._deadline)
                self.callback(self._transfers.close_session, self._session)
            handle = self._transfers.upload(self._session, value.array, self._deadline)
            message.handle.CopyFrom(handle)


def persist(attempt: Callable[[], Result], patience: float, deadline: Deadline) -> Result:
    """Tries again, for up to `patience` seconds, while the server is away or short of room."""
    end, losses = time.monotonic() + patience, 0
    while True:
        try:
            return attempt()
        except Error as cause:
            is_away = isinstance(cause, Unavailable | DeadlineExceeded) and cause.reason in (
                None,
                "SHUTTING_DOWN",
            )
            # A session that keeps being lost is a remote array's, and will not come back.
            losses += isinstance(cause, SessionLost)
            passes = is_away or cause.reason in ("SERVER_BUSY", "MEMORY_BUSY", "SESSION_LOST")
            if (
                is_away
                and deadline.left <= _PAUSE_SECONDS
                and not isinstance(cause, DeadlineExceeded)
            ):
                raise DeadlineExceeded(f"{deadline.exceeded()}: {cause}") from None
            if not passes or losses > 3 or time.monotonic() > end or not deadline.left:
                raise
            pause = max(_PAUSE_SECONDS, cause.retry_after or 0)
        deadline.check_abort()
        time.sleep(pause)
