"""The pages for monitoring: the dashboard, `/metrics` and `/healthz`."""

import asyncio
import json
import mimetypes
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from importlib.resources import files
from urllib.parse import parse_qs

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from tornado.httputil import HTTPServerRequest
from tornado.web import HTTPError

from ndwire.errors import Error, Unauthenticated
from ndwire_server.access import ANONYMOUS, Access, Caller
from ndwire_server.http import metrics
from ndwire_server.http.handler import JSON, TEXT, Handler, Reply, names_this_machine
from ndwire_server.http.history import History
from ndwire_server.http.snapshot import snapshot
from ndwire_server.http.state import ServerState

_THREADS = 4


class Pages:
    """Makes the pages. Those that read the database have threads that no function can take."""

    def __init__(self, state: ServerState, access: Access, is_insecure: bool) -> None:
        self.history = History(state)
        self.threads = ThreadPoolExecutor(_THREADS, "ndwire-http-page")
        self._state, self._access, self._is_insecure = state, access, is_insecure
        self._registry = metrics.registry(state)
        self._files = {
            "/" if file.name == "index.html" else f"/_dashboard/{file.name}": Reply(
                HTTPStatus.OK,
                f"{mimetypes.MimeTypes().guess_type(file.name)[0]}; charset=utf-8",
                file.read_bytes(),
            )
            for file in (files(__package__) / "dashboard").iterdir()
        }

    async def answer(self, request: HTTPServerRequest) -> Reply:
        if request.path == "/healthz":
            if self._state.stopping.is_set():
                return Reply(HTTPStatus.SERVICE_UNAVAILABLE, TEXT, b"stopping\n")
            return Reply(HTTPStatus.OK, TEXT, b"ok\n")
        if make := {"/metrics": self._metrics, "/_dashboard/snapshot": self._snapshot}.get(
            request.path
        ):
            return await asyncio.wrap_future(self.threads.submit(make, request))
        missing = Reply(HTTPStatus.NOT_FOUND, TEXT, b"there are /, /metrics, /healthz and /v2\n")
        return self._files.get(request.path, missing)

    def _metrics(self, request: HTTPServerRequest) -> Reply:
        return Reply(HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(self._registry))

    def _snapshot(self, request: HTTPServerRequest) -> Reply:
        since = float(parse_qs(request.query).get("since", ["0"])[0])
        found = snapshot(self._state, self.history, since, self._caller(request))
        found["takes_tokens"] = bool(self._access.tokens)
        return Reply(HTTPStatus.OK, JSON, json.dumps(found).encode())

    def _caller(self, request: HTTPServerRequest) -> Caller | None:
        access, authorization = self._access, request.headers.get("Authorization")
        if access.tokens:
            return access.tokens.identify(authorization) if authorization else None
        is_direct = self._is_insecure or names_this_machine(request.headers.get("Host", ""))
        return ANONYMOUS if access.is_open and is_direct else None


class PageHandler(Handler):
    """Serves every path that is not the inference protocol's."""

    def initialize(self, pages: Pages) -> None:
        self._pages = pages

    def prepare(self) -> None:
        if self.request.method not in ("GET", "HEAD"):
            raise HTTPError(HTTPStatus.NOT_IMPLEMENTED)

    async def get(self) -> None:
        try:
            reply = await self._pages.answer(self.request)
        except Unauthenticated as cause:
            reply = Reply(HTTPStatus.UNAUTHORIZED, TEXT, f"{cause}\n".encode())
        except ValueError:
            reply = Reply(HTTPStatus.BAD_REQUEST, TEXT, b"the address is malformed\n")
        except Error as cause:
            reply = Reply(HTTPStatus.SERVICE_UNAVAILABLE, TEXT, f"{cause}\n".encode())
        await self.send(reply)

    head = get
