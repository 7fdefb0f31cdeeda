"""The HTTP port: the dashboard, `/metrics` and `/healthz`."""

import ipaddress
import json
import logging
import mimetypes
import socket
import socketserver
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs, urlsplit

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ndwire.errors import Error, Unauthenticated
from ndwire.wire.address import split_address
from ndwire_server.access import ANONYMOUS, REUSES_ADDRESSES, Access, Caller
from ndwire_server.http import metrics
from ndwire_server.http.history import History
from ndwire_server.http.snapshot import snapshot
from ndwire_server.http.state import ServerState

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 64
_SILENCE_SECONDS = 10
_TEXT = "text/plain; charset=utf-8"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def _names_this_machine(host: str) -> bool:
    """Whether a Host header is `localhost` or an IP address.

    This stops DNS rebinding: a page from elsewhere can make its own name point here, but cannot
    choose these.
    """
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    return False


class _Handler(BaseHTTPRequestHandler):
    server: "HttpPort"
    server_version, sys_version = "ndwire", ""
    timeout = _SILENCE_SECONDS

    def do_GET(self) -> None:
        try:
            status, kind, body = self._answer()
        except Unauthenticated as cause:
            status, kind, body = HTTPStatus.UNAUTHORIZED, _TEXT, f"{cause}\n".encode()
        except ValueError:
            status, kind, body = HTTPStatus.BAD_REQUEST, _TEXT, b"the address is malformed\n"
        except Error as cause:
            status, kind, body = HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"{cause}\n".encode()
        self.send_response(status)
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        for key, value in {"Content-Type": kind, "Content-Length": len(body), **_HEADERS}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _answer(self) -> tuple[HTTPStatus, str, bytes]:
        port, url = self.server, urlsplit(self.path)
        if url.path == "/healthz":
            if port.state.stopping.is_set():
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, b"stopping\n"
            return HTTPStatus.OK, _TEXT, b"ok\n"
        if url.path == "/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(port.registry)
        if url.path == "/_dashboard/snapshot":
            since = float(parse_qs(url.query).get("since", ["0"])[0])
            found = snapshot(port.state, port.history, since, self._caller())
            found["takes_tokens"] = bool(port.access.tokens)
            return HTTPStatus.OK, "application/json", json.dumps(found).encode()
        if page := port.pages.get(url.path):
            return HTTPStatus.OK, *page
        return HTTPStatus.NOT_FOUND, _TEXT, b"there are /, /metrics and /healthz\n"

    def _caller(self) -> Caller | None:
        access, authorization = self.server.access, self.headers.get("Authorization")
        if access.tokens:
            return access.tokens.identify(authorization) if authorization else None
        is_direct = self.server.is_insecure or _names_this_machine(self.headers.get("Host", ""))
        return ANONYMOUS if access.is_open and is_direct else None

    def log_message(self, format: str, *arguments: Any) -> None:
        """Logs nothing, since a request's line is its client's text, and may hold anything."""


class HttpPort(socketserver.ThreadingTCPServer):
    """The HTTP server, which serves on a thread of its own from when it is made."""

    allow_reuse_address = REUSES_ADDRESSES
    daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(
        self, address: str, state: ServerState, access: Access, uses_tls: bool, is_insecure: bool
    ) -> None:
        self.state, self.access, self.is_insecure = state, access, is_insecure
        self.history = History(state)
        self.registry = metrics.registry(state)
        self.pages = {
            "/" if file.name == "index.html" else f"/_dashboard/{file.name}": (
                f"{mimetypes.MimeTypes().guess_type(file.name)[0]}; charset=utf-8",
                file.read_bytes(),
            )
            for file in (files(__package__) / "dashboard").iterdir()
        }
        self._tls = access.certificates if uses_tls else None
        self._open: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        host, port = split_address(address)
        self.address_family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        super().__init__(where, _Handler)  # type: ignore[arg-type]
        scheme = "https" if self._tls else "http"
        self.url = f"{scheme}://{address.rpartition(':')[0]}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, name="ndwire-http", daemon=True).start()

    def get_request(self) -> tuple[socket.socket, Any]:
        """Accepts a connection.

        With too many connections the oldest goes, so that silent ones shut nobody out.
        """
        connection, peer = super().get_request()
        if self._tls:
            context = self._tls.current.for_http
            connection = context.wrap_socket(connection, True, do_handshake_on_connect=False)
        with self._lock:
            if len(self._open) >= _MAX_CONNECTIONS:
                del self._open[oldest := next(iter(self._open))]
                with suppress(OSError):
                    socket.socket.shutdown(oldest, socket.SHUT_RDWR)
            self._open[connection] = None
        return connection, peer

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._open.pop(request, None)
        request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        try:
            raise
        except OSError:
            # The client has gone, or speaks no TLS.
            return
        except Exception:
            log.exception("an HTTP request failed")
