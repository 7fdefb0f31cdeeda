"""RPCs that come by HTTP: their callers, their bodies and their statuses."""

import asyncio
import math
import ssl
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from http import HTTPStatus
from typing import Any, NamedTuple, cast

from tornado.http1connection import HTTP1Connection
from tornado.httputil import HTTPServerRequest
from tornado.iostream import IOStream

from ndwire.errors import Error, error, format_size, quote
from ndwire.wire.headers import from_metadata
from ndwire.wire.services import MAX_REQUEST_BYTES
from ndwire.wire.tensors import Array
from ndwire_server.access import ANONYMOUS, Access, Caller
from ndwire_server.base import logs
from ndwire_server.base.settings import Settings
from ndwire_server.http.handler import names_this_machine
from ndwire_server.rpc.context import Route, RpcContext
from ndwire_server.rpc.dispatcher import Dispatcher

_STATUSES = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "PERMISSION_DENIED": HTTPStatus.FORBIDDEN,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "UNAVAILABLE": HTTPStatus.SERVICE_UNAVAILABLE,
    "CANCELLED": HTTPStatus.SERVICE_UNAVAILABLE,
    "DEADLINE_EXCEEDED": HTTPStatus.GATEWAY_TIMEOUT,
}
# With this, zlib takes its own header, which HTTP calls deflate, or gzip's.
_EITHER_HEADER = 32 + zlib.MAX_WBITS


class Gateway(NamedTuple):
    """What the RPCs of an HTTP port have in common."""

    dispatcher: Dispatcher
    access: Access
    settings: Settings
    threads: Executor
    idle: dict[IOStream, None]
    """The connections that hold no RPC, oldest first, which may be closed to make room."""


def status_of(failure: Error) -> HTTPStatus:
    """Picks the HTTP status for a failure. A limit is 429 only if another try may succeed."""
    if failure.code == "RESOURCE_EXHAUSTED":
        return HTTPStatus(429 if failure.retry_after else 413)
    return _STATUSES.get(failure.code, HTTPStatus.INTERNAL_SERVER_ERROR)


def _too_large() -> Error:
    return error("MESSAGE_LIMIT", f"a request may have {format_size(MAX_REQUEST_BYTES)} at most")


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding not in ("gzip", "deflate"):
        raise error("BAD_MESSAGE", f"the body may be in gzip or deflate, not {quote(encoding)}")
    stream = zlib.decompressobj(_EITHER_HEADER)
    try:
        body = stream.decompress(body, MAX_REQUEST_BYTES + 1)
    except zlib.error as cause:
        raise error("BAD_MESSAGE", f"the body is not valid {encoding}: {cause}") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise _too_large()
    if not stream.eof or stream.unused_data:
        raise error("BAD_MESSAGE", f"the body is not one whole {encoding} stream")
    return body


class HttpContext(RpcContext):
    """An RPC that came by HTTP, with one request and one response.

    The event loop admits it, collects its body and sends its response. So it has a thread only
    while it is dispatched, and a slow client holds none.
    """

    system = "http"

    def __init__(
        self, route: Route, request: HTTPServerRequest, gateway: Gateway, reads_body: bool
    ) -> None:
        super().__init__(route, math.inf, threading.Event(), from_metadata(request.headers))
        # The loop's thread goes on to other requests.
        logs.current.request_id = ""
        self.response = b""
        self.refusal: Error | None = None
        """Why it will not be served. The rest of its body is then thrown away."""
        self.outcome: Error | None = None
        """Its failure, once it has finished."""
        self._headers, self._gateway = request.headers, gateway
        self._stream = cast(HTTP1Connection, request.connection).stream
        self._loop = asyncio.get_running_loop()
        self._chunks: list[bytes] = []
        self._size = 0
        self._reads_body = reads_body
        """Otherwise it is thrown away, so that a health check holds no memory and no time."""

    def cut(self) -> None:
        self.cancelled.set()
        self._loop.call_soon_threadsafe(self._stream.close)

    def enter(self) -> None:
        """Identifies the caller and counts the RPC in its limit, or sets `refusal`."""
        try:
            if self.route.needs_caller:
                self._identify()
            # Tornado refuses a length that is no number.
            length = self._headers.get("Content-Length", "")
            if length.isdecimal() and float(length) > MAX_REQUEST_BYTES:
                raise _too_large()
            self.route.limit.enter(self, self.tenant)
        except Error as cause:
            self.refusal = self.failure(cause)
        else:
            self.waiting_since = self.began
            self._gateway.idle.pop(self._stream, None)

    def receive(self, chunk: bytes) -> None:
        """Takes the next piece of the body."""
        self._size += len(chunk)
        if self._size > MAX_REQUEST_BYTES:
            self.refusal, self._chunks = self.refusal or self.failure(_too_large()), []
        elif self._reads_body and not self.refusal:
            self._chunks.append(chunk)

    def admit(self) -> None:
        logs.current.request_id, self.waiting_since = self.request_id, math.inf
        if self.cancelled.is_set():
            raise error("CANCELLED", "the request's connection was cut")
        if self.refusal:
            raise self.refusal

    def request(self) -> bytes:
        self.timing.moved("received", self._size, self.began, time.monotonic())
        body, self._chunks = b"".join(self._chunks), []
        encoding = self._headers.get("Content-Encoding", "identity").lower()
        is_encoded = self._reads_body and encoding != "identity"
        return _decompress(body, encoding) if is_encoded else body

    def finish(self, response: bytes, failure: Error | None) -> None:
        """Leaves the response for the event loop, which takes the RPC out of its limit."""
        self.response, self.outcome, self.refusal, self._chunks = response, failure, None, []
        self.record(failure)

    def _identify(self) -> None:
        access, settings = self._gateway.access, self._gateway.settings
        if not access.tokens:
            self._refuse_web_pages()
        self.caller = self._certified() if settings.tls_client_ca else ANONYMOUS
        if access.tokens:
            authorization = self._headers.get("Authorization", "")
            self.caller, self.authorization = access.tokens.identify(authorization), authorization
        else:
            access.quotas.add_tenant(self.tenant)

    def _refuse_web_pages(self) -> None:
        """Refuses what a browser sends for a page, since any site's page can reach this port.

        A browser puts `Origin` on every POST, and on every other request that a page of another
        site can read. With mutual TLS, the server's certificate already stops DNS rebinding.
        """
        if "Origin" in self._headers:
            raise error("CROSS_SITE", "a server without --tokens takes no request from a web page")
        is_open = self._gateway.access.is_open and not self._gateway.settings.insecure
        if is_open and not names_this_machine(self._headers.get("Host", "localhost")):
            raise error(
                "CROSS_SITE",
                "reach this server as localhost or by an IP address, or start it with --tokens",
            )

    def _certified(self) -> Caller:
        """Identifies the caller by the first name on its TLS certificate."""
        connection = self._stream.socket
        facts: Any = isinstance(connection, ssl.SSLSocket) and connection.getpeercert()
        if not facts:
            raise error("NO_TOKEN", "this server needs a client's certificate, over --http-tls")
        subject = (pair for part in facts.get("subject", ()) for pair in part)
        names = [
            *(value for key, value in subject if key == "commonName"),
            *(value for _, value in facts.get("subjectAltName", ()) if isinstance(value, str)),
        ]
        if not names:
            raise error("BAD_TOKEN", "the client's certificate has no name")
        return Caller(names[0])

    def when_ended(self, callback: Callable[[], None]) -> bool:
        raise TypeError("HTTP carries no streams")

    def requests(self) -> Iterator[bytes]:
        raise TypeError("HTTP carries no streams")

    def fill(self, array: Array, requests: Iterator[bytes]) -> None:
        raise TypeError("HTTP carries no streams")

    def respond(self, response: bytes | Array) -> None:
        raise TypeError("HTTP carries no streams")
