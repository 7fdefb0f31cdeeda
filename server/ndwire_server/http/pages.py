"""The pages for monitoring: the dashboard, `/metrics` and `/healthz`."""

import asyncio
import json
import mimetypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import parse_qsl

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from tornado.httputil import HTTPServerRequest
from tornado.web import HTTPError

from ndwire.errors import Error, error
from ndwire_server.access import Access
from ndwire_server.http import jobs, metrics
from ndwire_server.http.connecting import connection
from ndwire_server.http.context import status_of
from ndwire_server.http.functions import list_functions
from ndwire_server.http.handler import JSON, TEXT, Handler, Reply
from ndwire_server.http.history import History
from ndwire_server.http.slow import slowest_requests
from ndwire_server.http.snapshot import snapshot
from ndwire_server.http.state import ServerState
from ndwire_server.http.usage import delete_disk_item, disk_items, tenants_usage
from ndwire_server.http.viewers import Question, Viewers

_THREADS = 4


class Route(NamedTuple):
    """Something that only a known viewer may ask for."""

    answer: Callable[[ServerState, Question], object]
    """Returns what is sent as JSON. It must itself check whose data the viewer may have."""
    acts: bool = False
    """It changes something, so it is asked by POST, and from the dashboard's own page alone."""


_ROUTES: dict[str, Route] = {
    "slow": Route(slowest_requests),
    "usage": Route(tenants_usage),
    "disk": Route(disk_items),
    "disk/delete": Route(delete_disk_item, acts=True),
    "functions": Route(list_functions),
    "jobs": Route(jobs.list_jobs),
    "job": Route(jobs.show_job),
    "job/cancel": Route(jobs.cancel_job, acts=True),
    "job/retry": Route(jobs.retry_job, acts=True),
}
"""By their paths under `/_dashboard/`."""


class Pages:
    """Makes the pages. Those that read the database have threads that no function can take."""

    def __init__(self, state: ServerState, access: Access, is_insecure: bool) -> None:
        self.history = History(state)
        self.threads = ThreadPoolExecutor(_THREADS, "ndwire-http-page")
        self._state, self._access = state, access
        self._viewers = Viewers(access, is_insecure)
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
        route = _ROUTES.get(request.path.removeprefix("/_dashboard/"))
        if request.method not in (["POST"] if route and route.acts else ["GET", "HEAD"]):
            raise HTTPError(HTTPStatus.NOT_IMPLEMENTED)
        if route:
            return await asyncio.wrap_future(self.threads.submit(self._follow, route, request))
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
        query = dict(parse_qsl(request.query))
        since, host = float(query.get("since", 0)), query.get("host", "localhost")
        found = snapshot(self._state, self.history, since, self._viewers.identify(request.headers))
        found["takes_tokens"] = takes_tokens = bool(self._access.tokens)
        address, certificates = self._state.address, self._state.certificates
        found["connection"] = connection(address, host, takes_tokens, certificates)._asdict()
        return Reply(HTTPStatus.OK, JSON, json.dumps(found).encode())

    def _follow(self, route: Route, request: HTTPServerRequest) -> Reply:
        if route.acts:
            self._viewers.refuse_other_sites(request.headers)
        if not (caller := self._viewers.identify(request.headers)):
            raise error("NO_TOKEN", "the server cannot tell who is asking")
        found = route.answer(self._state, Question(caller, dict(parse_qsl(request.query))))
        return Reply(HTTPStatus.OK, JSON, json.dumps(found).encode())


class PageHandler(Handler):
    """Serves every path that is not the inference protocol's."""

    def initialize(self, pages: Pages) -> None:
        self._pages = pages

    async def get(self) -> None:
        try:
            reply = await self._pages.answer(self.request)
        except Error as cause:
            reply = Reply(status_of(cause), TEXT, f"{cause}\n".encode())
        except ValueError:
            reply = Reply(HTTPStatus.BAD_REQUEST, TEXT, b"the address is malformed\n")
        await self.send(reply)

    head = post = put = patch = delete = options = get
