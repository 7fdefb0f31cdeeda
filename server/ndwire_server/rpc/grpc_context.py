"""RPCs that come by gRPC: their handlers, credentials, messages and statuses."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from grpc_status import rpc_status

from ndwire.errors import Error, error
from ndwire.wire import chunks
from ndwire.wire.headers import from_metadata
from ndwire.wire.pipes import Broken
from ndwire.wire.status import write_status
from ndwire.wire.tensors import Array
from ndwire_server.access import ANONYMOUS, Access, Caller
from ndwire_server.base.meter import METER
from ndwire_server.rpc.context import Route, RpcContext
from ndwire_server.rpc.dispatcher import Dispatcher

# A reply up to this size leaves whether or not the client reads.
_WINDOW_BYTES = 60_000


class GrpcContext(RpcContext):
    """An RPC that came by gRPC.

    Without `access`, anybody may call. `send` is for a method with a stream of responses.
    """

    def __init__(
        self,
        route: Route,
        access: Access | None,
        messages: Iterator[bytes],
        context: grpc.ServicerContext,
        send: Callable[[bytes | None], None] | None = None,
    ) -> None:
        # With no deadline, gRPC reports billions of years.
        left = context.time_remaining()
        self._metadata: dict[str, object] = dict(context.invocation_metadata())
        headers = from_metadata(self._metadata)
        super().__init__(route, left if left < 1e9 else math.inf, threading.Event(), headers)
        self.context = context
        self.response = b""
        self.is_metered = True
        """False if its messages hold other RPCs, which count their own bytes."""
        self._access, self._messages, self._send = access, messages, send
        self._is_replying = False

    def cut(self) -> None:
        self.context.cancel()

    def when_ended(self, callback: Callable[[], None]) -> bool:
        return self.context.add_callback(callback)

    def admit(self) -> None:
        access, authorization = self._access, str(self._metadata.get("authorization", ""))
        if "ndwire-retry" in self._metadata:
            METER.retried("client")
        if access and access.tokens:
            self.caller, self.authorization = access.tokens.identify(authorization), authorization
        elif access:
            self.caller = ANONYMOUS if access.is_open else self._certified()
            access.quotas.add_tenant(self.caller.tenant)
        self.route.limit.enter(self, self.caller.tenant)
        if not self.when_ended(self._ended):
            self.cancelled.set()

    def request(self) -> bytes:
        if (message := next(self.requests(), None)) is None:
            raise error("BAD_MESSAGE", f"{self.method} takes one message, but none came")
        return message

    def requests(self) -> Iterator[bytes]:
        is_watched = True
        while True:
            since = time.monotonic()
            if is_watched:
                self.waiting_since = since
            if (message := next(self._messages, None)) is not None and self.is_metered:
                now = time.monotonic() if is_watched else since
                self.timing.moved("received", len(message), since, now)
            if is_watched:
                self.waiting_since, is_watched = math.inf, not self.route.may_idle
            if message is None:
                return
            yield message

    def fill(self, array: Array, requests: Iterator[bytes]) -> None:
        chunks.fill(array, requests)

    def respond(self, response: bytes | Array) -> None:
        assert self._send
        for message in [response] if isinstance(response, bytes) else chunks.frames(response):
            self.begin_sending()
            self._send(message)
            if self.is_metered:
                self.end_sending(len(message))
            self.waiting_since = math.inf
            if not self.context.is_active():
                raise Broken

    def finish(self, response: bytes, failure: Error | None) -> None:
        """Sets the RPC's status, and leaves its response for the handler to return.

        A long response stays in its limit until the client has read it.
        """
        if failure:
            self._report(failure)
        self.response, self._is_replying = response, len(response) > _WINDOW_BYTES
        if self._is_replying:
            self.begin_sending()
        if not self._is_replying or self.cancelled.is_set():
            self.route.limit.leave(self)
        self.record(failure, (0, len(response)))
        if self._send:
            self._send(None)

    def _certified(self) -> Caller:
        """Identifies the caller by the first name on its TLS certificate."""
        facts = self.context.auth_context()
        names = [
            *facts.get("x509_common_name", ()),
            *facts.get("x509_subject_alternative_name", ()),
        ]
        if not names:
            raise error("BAD_TOKEN", "the client's certificate has no name")
        return Caller(names[0].decode(errors="backslashreplace"))

    def _report(self, failure: Error) -> None:
        """Sets the status. `abort` would raise, and its traceback would hold the tensors."""
        status = rpc_status.to_status(write_status(failure))
        trailers = [*status.trailing_metadata, ("ndwire-request-id", self.request_id)]
        if failure.retry_after:
            # This is the form that gRPC's own retry policies obey.
            trailers.append(("grpc-retry-pushback-ms", str(round(failure.retry_after * 1000))))
        self.context.set_code(status.code)
        self.context.set_details(status.details)
        self.context.set_trailing_metadata(tuple(trailers))

    def _ended(self) -> None:
        self.cancelled.set()
        if self._is_replying:
            self.route.limit.leave(self)


def handler(
    route: Route, dispatcher: Dispatcher, access: Access | None
) -> "grpc.RpcMethodHandler[Any, Any]":
    """Makes the gRPC handler for a route.

    Every request is taken as a stream, so that none is read before its caller is admitted.
    """

    def serve(
        messages: Iterator[bytes],
        context: grpc.ServicerContext,
        send: Callable[[bytes | None], None] | None = None,
    ) -> Any:
        dispatcher.dispatch(rpc := GrpcContext(route, access, messages, context, send))
        response, rpc.response = rpc.response, b""
        return response

    if not route.gives_stream:
        return grpc.stream_unary_rpc_method_handler(serve)
    # gRPC then passes `send`, which any thread may call, as it does for its own health service.
    vars(serve)["experimental_non_blocking"] = True
    return grpc.stream_stream_rpc_method_handler(serve)
