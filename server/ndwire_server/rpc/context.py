"""One RPC from its arrival to its end, whatever carries it: its caller, messages and record."""

import itertools
import logging
import math
import secrets
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from ndwire.errors import Cancelled, Error, Unauthenticated, error, within
from ndwire.wire.headers import Headers
from ndwire.wire.pipes import Broken
from ndwire.wire.tensors import Array
from ndwire_server.access import Caller, Tokens
from ndwire_server.base import logs
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import out_of_memory
from ndwire_server.base.requests import record_request
from ndwire_server.base.timing import Timing
from ndwire_server.base.tracing import TRACING
from ndwire_server.rpc.concurrency import ConcurrencyLimit

log = logging.getLogger(__name__)

_ID_PREFIX = secrets.token_hex(3)
_NUMBERS = itertools.count(1)
_NOBODY = Caller("")
# A client's deadline ends a little before the server's copy of it.
_LATE_SECONDS = 0.25
_HINT_SECONDS = {"SERVER_BUSY": 0.5, "MEMORY_BUSY": 0.25}


class Route(NamedTuple):
    """A servicer's method, and how its RPCs are admitted, parsed and answered."""

    name: str
    service: str
    """The full name of its service."""
    serve: Callable[[Any, Any], Any]
    """`serve(request, rpc)` returns the response, or sends a stream of them by `rpc.respond`.

    Streams stay serialised, in both directions.
    """
    limit: "ConcurrencyLimit[Cancellable]"
    parse: Callable[[bytes], Any]
    serialise: Callable[[Any], bytes]
    takes_stream: bool
    gives_stream: bool
    may_idle: bool
    """It stays open for as long as its client likes, which need send nothing."""
    needs_caller: bool
    """False for a health check, which anybody may make."""


class Cancellable(ABC):
    """Something that a caller holds open, and that the server may cut off: an RPC or a tunnel."""

    def __init__(self, method: str, cancelled: threading.Event, headers: Headers | None) -> None:
        self.method = method
        self.request_id = f"{_ID_PREFIX}-{next(_NUMBERS):x}"
        self.headers = headers
        if headers:
            self.request_id = logs.tagged(self.request_id, headers)
        self.timing = Timing("", self.request_id)
        self.began = self.timing.began
        self.caller = _NOBODY
        self.authorization = ""
        """The header with its token. An RPC on a lane has none, and ends with the lane."""
        self.cancelled = cancelled
        """Is set when it is cut short. A handler runs on after that unless it looks."""
        self.waiting_since = math.inf
        """Since when it has waited for its client to send or to read."""

    @abstractmethod
    def cut(self) -> None:
        """Ends it at once, with no message to its client. It must not block."""

    @abstractmethod
    def when_ended(self, callback: Callable[[], None]) -> bool:
        """Has the callback called when it ends. False if that has happened already."""

    def allow_idling(self, method: str) -> None:
        """Says that it now carries an RPC whose client need send nothing."""
        return

    def drop(self) -> None:
        """Cuts it off for a stalled client."""
        # A lane that is merely idle has done no wrong.
        if self.method not in ("OpenLane", "Tunnel"):
            tenant = self.caller.tenant
            fields = {"request_id": self.request_id, "method": self.method, "name": tenant}
            message = "a client that neither sends nor reads is cut off"
            log.warning(message, extra={"fields": fields})
        self.cut()

    def check_token(self, tokens: Tokens) -> None:
        """Cuts it off if its token has since been revoked, or given another tenant or role."""
        with suppress(Unauthenticated):
            if not self.authorization or tokens.identify(self.authorization) == self.caller:
                return
        self.cut()


class RpcContext(Cancellable):
    """What a servicer knows of its RPC. There is a subclass for each carrier."""

    responds_at_once = False
    """Whether `respond` is quick enough for the thread that reads requests to call it."""
    system = "grpc"
    """The protocol that its span names. A lane's RPCs count as gRPC's."""

    def __init__(
        self, route: Route, seconds: float, cancelled: threading.Event, headers: Headers | None
    ) -> None:
        super().__init__(route.name, cancelled, headers)
        self.route = route
        self.deadline = self.began + seconds
        self.is_draining = False
        """The server is stopping, so this may only finish what a session has begun."""
        logs.current.request_id = self.request_id
        # A stream that may idle only carries requests, which have spans of their own.
        if TRACING.tracer and route.needs_caller and not route.may_idle:
            TRACING.tracer.begin(self.timing, f"{route.service}/{route.name}", self.system)

    @abstractmethod
    def admit(self) -> None:
        """Identifies the caller, and counts the RPC in its limit. No message is read before."""

    @abstractmethod
    def request(self) -> bytes:
        """Reads the only request."""

    @abstractmethod
    def requests(self) -> Iterator[bytes]:
        """Reads a stream of requests."""

    @abstractmethod
    def fill(self, array: Array, requests: Iterator[bytes]) -> None:
        """Reads the rest of the requests, which are the elements of this array."""

    @abstractmethod
    def respond(self, response: bytes | Array) -> None:
        """Sends one of a stream's responses, or an array's elements. Threads must take turns."""

    @abstractmethod
    def finish(self, response: bytes, failure: Error | None) -> None:
        """Ends the RPC with its failure, or with its response if it has only one."""

    @property
    def tenant(self) -> str:
        return self.caller.tenant

    def run_context(self, wait_seconds: float = 0) -> RunContext:
        return RunContext(
            self.cancelled,
            tenant=self.caller.tenant,
            deadline=self.deadline,
            wait_seconds=wait_seconds,
            timing=self.timing,
        )

    def refuse_if_draining(self) -> None:
        if self.is_draining:
            raise error("SHUTTING_DOWN", "the server is stopping, and takes no new work")

    def begin_sending(self) -> None:
        self.waiting_since = time.monotonic()

    def end_sending(self, size: int) -> None:
        since, self.waiting_since = self.waiting_since, math.inf
        self.timing.moved("sent", size, since, time.monotonic())

    def failure(self, cause: Exception) -> Error:
        """Turns an exception into the error that the client gets.

        That has no traceback, which would hold the request's tensors.
        """
        if isinstance(cause, Cancelled) and time.monotonic() >= self.deadline:
            # This may reach the client before its own clock has run out.
            failure = error("TIMED_OUT", "the call was not done by its deadline")
        elif isinstance(cause, Error):
            failure = within("", cause)
        elif isinstance(cause, DecodeError):
            failure = error("BAD_MESSAGE", f"the request is not a valid {self.method} message")
        elif isinstance(cause, MemoryError):
            failure = out_of_memory()
        elif isinstance(cause, grpc.RpcError | Broken):
            self.cancelled.set()
            failure = error("CANCELLED", "the request's stream was cut")
        else:
            log.error("%s failed", self.method, exc_info=cause)
            failure = error("INTERNAL", f"{self.method} failed inside the server: see its log")
        traceback.clear_frames(cause.__traceback__)
        failure.request_id = self.request_id
        if failure.retry_after is None:
            failure.retry_after = _HINT_SECONDS.get(failure.reason or "")
        return failure

    def record(self, failure: Error | None, moved: tuple[int, int] = (0, 0)) -> None:
        """Counts and logs the RPC as it ends."""
        if failure and self.cancelled.is_set():
            is_late = self.deadline - time.monotonic() < _LATE_SECONDS
            status, reason = "DEADLINE_EXCEEDED" if is_late else "CANCELLED", ""
        else:
            status, reason = (failure.code, failure.reason or "") if failure else ("OK", "")
        self.timing.tenant = self.caller.tenant
        record_request(self.method, self.timing, status, reason, moved)
        logs.current.request_id = ""
