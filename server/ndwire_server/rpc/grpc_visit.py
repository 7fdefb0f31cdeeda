"""An RPC that came by gRPC: its credentials, its messages and its status."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import grpc
from grpc_status import rpc_status

from ndwire.errors import Error, Unauthenticated, error
from ndwire.wire.chunks import fill
from ndwire.wire.status import write_status
from ndwire.wire.tensors import Array
from ndwire_server.access import ANONYMOUS, Access, Caller, Tokens
from ndwire_server.meter import METER
from ndwire_server.rpc.visit import Room, Visit


class GrpcVisit(Visit):
    def __init__(self, method: str, context: grpc.ServicerContext, room: Room) -> None:
        # With no deadline, gRPC reports billions of years.
        left = context.time_remaining()
        super().__init__(method, room, left if left < 1e9 else math.inf)
        self.context = context
        self._authorization = ""
        self._is_replying = False

    def cut(self) -> None:
        self.context.cancel()

    def when_ended(self, callback: Callable[[], None]) -> bool:
        return self.context.add_callback(callback)

    def fill(self, array: Array, messages: Iterator[bytes]) -> None:
        fill(array, messages)

    def admit(self, access: Access | None) -> None:
        """Without `access`, anybody may call. It comes before any message is read."""
        for key, value in self.context.invocation_metadata():
            if key == "authorization":
                self._authorization = str(value)
            elif key == "ndwire-retry":
                METER.retried("client")
        if access and access.tokens:
            self.caller = access.tokens.identify(self._authorization)
        elif access:
            self.caller = ANONYMOUS if access.is_open else self._certified()
        self._room.enter(self)
        if not self.when_ended(self._ended):
            self.cancelled.set()

    def check_again(self, tokens: Tokens) -> None:
        """Cuts it off if its token has since been revoked, or given another name or role."""
        with suppress(Unauthenticated):
            if not self.owner or tokens.identify(self._authorization) == self.caller:
                return
        self.cut()

    def _certified(self) -> Caller:
        facts = self.context.auth_context()
        names = [
            *facts.get("x509_common_name", ()),
            *facts.get("x509_subject_alternative_name", ()),
        ]
        if not names:
            raise error("BAD_TOKEN", "the client's certificate has no name")
        return Caller(names[0].decode(errors="backslashreplace"))

    def read(self, messages: Iterator[bytes], may_idle: bool = False) -> Iterator[bytes]:
        """With `may_idle`, the client may take any time over each message but the first."""
        is_watched = True
        while True:
            since = time.monotonic()
            if is_watched:
                self.waiting_since = since
            if (message := next(messages, None)) is not None:
                METER.moved("received", len(message), is_watched * (time.monotonic() - since))
            if is_watched:
                self.waiting_since, is_watched = math.inf, not may_idle
            if message is None:
                return
            yield message

    def report(self, cause: Exception) -> Error:
        """Sets the status. `abort` would raise, and its traceback would hold the tensors."""
        failure = self.failure(cause)
        status = rpc_status.to_status(write_status(failure))
        trailers = [*status.trailing_metadata, ("ndwire-request-id", self.request_id)]
        if failure.retry_after:
            # This is the form that gRPC's own retry policies obey.
            trailers.append(("grpc-retry-pushback-ms", str(round(failure.retry_after * 1000))))
        self.context.set_code(status.code)
        self.context.set_details(status.details)
        self.context.set_trailing_metadata(tuple(trailers))
        return failure

    def finish(self, failure: Error | None, is_replying: bool = False) -> None:
        """A reply that `is_replying` keeps its place until the client has read it."""
        if is_replying:
            self._is_replying = True
            self.begin_sending()
        if not is_replying or self.cancelled.is_set():
            self._room.leave(self)
        self.record(failure)

    def _ended(self) -> None:
        self.cancelled.set()
        if self._is_replying:
            self._room.leave(self)
