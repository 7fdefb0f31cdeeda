"""What all answers on the HTTP port share: their headers, and a log with no client's text."""

import ipaddress
import logging
from contextlib import suppress
from http import HTTPStatus
from types import TracebackType
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tornado.iostream import StreamClosedError
from tornado.web import HTTPError, RequestHandler

log = logging.getLogger(__name__)

TEXT, JSON = "text/plain; charset=utf-8", "application/json"
_HEADERS = {
    "Server": "ndwire",
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Reply(NamedTuple):
    status: HTTPStatus
    kind: str
    body: bytes


def names_this_machine(host: str) -> bool:
    """Whether a Host header is `localhost` or an IP address.

    This stops DNS rebinding: a page from elsewhere can make its own name point here, but cannot
    choose these.
    """
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    return False


class Handler(RequestHandler):
    """The base of the port's handlers, which run on its event loop and so must not block."""

    def set_default_headers(self) -> None:
        for key, value in _HEADERS.items():
            self.set_header(key, value)

    def compute_etag(self) -> None:
        """Gives no tag, since nothing may be cached."""

    async def send(self, reply: Reply) -> None:
        """Ends the request, and returns when the reply has left or the client has gone."""
        self.set_status(reply.status)
        self.set_header("Content-Type", reply.kind)
        if reply.status == HTTPStatus.UNAUTHORIZED:
            self.set_header("WWW-Authenticate", "Bearer")
        with suppress(StreamClosedError):
            await self.finish(reply.body)

    def write_error(self, status_code: int, **details: Any) -> None:
        self.set_header("Content-Type", TEXT)
        self.finish(f"{HTTPStatus(status_code).phrase}\n")

    def log_exception(
        self,
        kind: type[BaseException] | None,
        cause: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Logs a fault of the server's, without the request's line, which may hold anything."""
        if not isinstance(cause, HTTPError):
            log.error("an HTTP request failed", exc_info=cause)
