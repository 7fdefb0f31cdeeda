"""The HTTP port: Tornado's server, on an event loop and a thread of its own."""

import asyncio
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from tornado.http1connection import HTTP1ServerConnection
from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPConnection, HTTPMessageDelegate
from tornado.iostream import IOStream
from tornado.web import Application

from ndwire.wire.address import split_address
from ndwire_server.access import Access
from ndwire_server.base.settings import Settings
from ndwire_server.certificates import Certificates
from ndwire_server.http.context import Gateway
from ndwire_server.http.inference import InferenceHandler
from ndwire_server.http.pages import PageHandler, Pages
from ndwire_server.http.state import ServerState
from ndwire_server.rpc.dispatcher import Dispatcher
from ndwire_server.rpc.inference.service import GRPCInferenceService

_THREAD = "ndwire-http"
_MAX_IDLE_CONNECTIONS = 512
# It is longer than the 60 s for which proxies keep a connection, so that they close it first.
_IDLE_SECONDS = 75
_MAX_BUFFER_BYTES = 1 << 20
_MAX_PAGE_BODY_BYTES = 1 << 16

# Tornado reports clients' mistakes here, in their own words. Dask's threads use it too.
logging.getLogger("tornado.general").addFilter(lambda record: record.threadName != _THREAD)


class _Server(HTTPServer):
    """Follows the certificate as it is reloaded, and bounds the connections that hold no RPC."""

    idle: dict[IOStream, None]
    certificates: Certificates | None = None

    def _handle_connection(self, connection: socket.socket, address: Any) -> None:
        if self.certificates:
            self.ssl_options = self.certificates.current.for_http
        super()._handle_connection(connection, address)

    def start_request(self, connection: object, request: HTTPConnection) -> HTTPMessageDelegate:
        """Waits for a request. With too many waiting the oldest goes, so none is shut out."""
        stream = cast(HTTP1ServerConnection, connection).stream
        self.idle.pop(stream, None)
        if len(self.idle) >= _MAX_IDLE_CONNECTIONS:
            del self.idle[oldest := next(iter(self.idle))]
            oldest.close()
        self.idle[stream] = None
        return super().start_request(connection, request)

    def on_close(self, connection: object) -> None:
        self.idle.pop(cast(HTTP1ServerConnection, connection).stream, None)
        super().on_close(connection)


class HttpPort:
    """Serves HTTP from when it is made."""

    def __init__(
        self,
        address: str,
        settings: Settings,
        state: ServerState,
        access: Access,
        dispatcher: Dispatcher,
        inference: GRPCInferenceService,
    ) -> None:
        self._pages = pages = Pages(state, access, settings.insecure)
        self.history = pages.history
        # A request has a thread only once it is within its limit, and its body has come.
        threads = sum(limit.size for limit in dispatcher.limits.values())
        self._gateway = gateway = Gateway(
            dispatcher, access, settings, ThreadPoolExecutor(threads, "ndwire-http-rpc"), {}
        )
        application = Application(
            [
                ("/v2(?:/.*)?", InferenceHandler, {"gateway": gateway, "service": inference}),
                (".*", PageHandler, {"pages": pages}),
            ],
            log_function=lambda handler: None,
        )
        self._server = server = _Server(
            application,
            idle_connection_timeout=_IDLE_SECONDS,
            body_timeout=settings.stall_seconds,
            max_body_size=_MAX_PAGE_BODY_BYTES,
            max_buffer_size=_MAX_BUFFER_BYTES,
        )
        server.idle = gateway.idle
        server.certificates = access.certificates if settings.http_tls else None
        family, *_, where = socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM)[0]
        listening = socket.create_server(
            where,
            family=family,
            backlog=_MAX_IDLE_CONNECTIONS,
            dualstack_ipv6=family == socket.AF_INET6,
        )
        listening.setblocking(False)
        scheme = "https" if settings.http_tls else "http"
        self.url = f"{scheme}://{address.rpartition(':')[0]}:{listening.getsockname()[1]}"
        self._loop, self._closing = asyncio.SelectorEventLoop(), asyncio.Event()
        self._thread = threading.Thread(None, self._run, _THREAD, [listening], daemon=True)
        self._thread.start()

    def _run(self, listening: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listening))

    async def _serve(self, listening: socket.socket) -> None:
        self._server.add_socket(listening)
        await self._closing.wait()
        self._server.stop()
        await self._server.close_all_connections()
        # Their work is now cancelled. It still needs this loop to report to.
        for threads in (self._gateway.threads, self._pages.threads):
            await asyncio.to_thread(threads.shutdown)

    def close(self) -> None:
        """Cuts every connection, and waits for the work that they began."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
