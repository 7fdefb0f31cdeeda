"""The Open Inference Protocol over HTTP: its paths, and its messages as JSON."""

import asyncio
import json
import math
import re
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, cast
from urllib.parse import unquote

from google.protobuf.message import Message
from tornado.http1connection import HTTP1Connection
from tornado.web import HTTPError, stream_request_body

from ndwire.errors import error
from ndwire.wire.services import MAX_REQUEST_BYTES
from ndwire_server.http import bodies
from ndwire_server.http.context import Gateway, HttpContext, status_of
from ndwire_server.http.handler import JSON, Handler, Reply
from ndwire_server.rpc.context import RpcContext
from ndwire_server.rpc.inference import inference_pb2 as messages
from ndwire_server.rpc.inference.service import GRPCInferenceService

_MODEL = "/v2/models/(?P<name>[^/]+(?:/[^/]+)??)(?:/versions/(?P<version>[^/]+))?"
# The first that matches wins. So "ada/ready" needs its slash escaped, and "ada/embed" does not.
_PATHS = {
    "ModelInfer": ("POST", re.compile(f"{_MODEL}/infer")),
    "ModelReady": ("GET", re.compile(f"{_MODEL}/ready")),
    "ModelConfig": ("GET", re.compile(f"{_MODEL}/config")),
    "ModelMetadata": ("GET", re.compile(_MODEL)),
    "ServerLive": ("GET", re.compile("/v2/health/live")),
    "ServerReady": ("GET", re.compile("/v2/health/ready")),
    "ServerMetadata": ("GET", re.compile("/v2/?")),
    "RepositoryIndex": ("POST", re.compile("/v2/repository/index")),
}
# A refused body is read to its end, up to this size, or its client would never see the refusal.
_MAX_REFUSED_BYTES = 16 * MAX_REQUEST_BYTES


def _plain(value: Any) -> Any:
    """Converts a message for JSON. Protobuf's own converter would write sizes as strings."""
    if isinstance(value, Message):
        fields = {each.name: getattr(value, each.name) for each in value.DESCRIPTOR.fields}
        if "data_type" in fields:
            fields["data_type"] = messages.DataType.Name(fields["data_type"])
        return {name: _plain(each) for name, each in fields.items()}
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    return list(map(_plain, value)) if is_list else value


@stream_request_body
class InferenceHandler(Handler):
    """Serves a path under `/v2` as the RPC that it stands for."""

    def initialize(self, gateway: Gateway, service: GRPCInferenceService) -> None:
        self._gateway, self._service = gateway, service
        self._rpc: HttpContext | None = None
        self._is_dispatched = False
        self._allowed = ""
        self._json_bytes: int | None = None

    async def prepare(self) -> None:
        """Admits the request, when only its headers have come."""
        request = self.request
        cast(HTTP1Connection, request.connection).set_max_body_size(_MAX_REFUSED_BYTES)
        if not (method := self._find()):
            return
        is_infer = method == "ModelInfer"
        serve = self._infer if is_infer else self._describe
        route = self._gateway.dispatcher.routes[method]
        route = route._replace(serve=serve, parse=bytes, serialise=bytes)
        self._rpc = rpc = HttpContext(route, request, self._gateway, reads_body=is_infer)
        rpc.enter()
        if rpc.refusal and request.headers.get("Expect") == "100-continue":
            self.set_header("Connection", "close")
            await self.post()

    def _find(self) -> str | None:
        """Finds the RPC, and notes the function's name and version if its path has those."""
        for method, (verb, pattern) in _PATHS.items():
            if found := pattern.fullmatch(self.request.path):
                if self.request.method not in (verb, verb.replace("GET", "HEAD")):
                    self._allowed = verb
                    break
                self._target = {key: unquote(text) for key, text in found.groupdict("").items()}
                return method
        return None

    def data_received(self, chunk: bytes) -> None:
        if self._rpc:
            self._rpc.receive(chunk)

    def on_connection_close(self) -> None:
        if rpc := self._rpc:
            rpc.cancelled.set()
            if not self._is_dispatched:
                self._gateway.dispatcher.dispatch(rpc)
                self._end(rpc)
        super().on_connection_close()

    async def post(self) -> None:
        if not (rpc := self._rpc):
            raise HTTPError(405 if self._allowed else 404)
        self._is_dispatched, dispatch = True, self._gateway.dispatcher.dispatch
        try:
            # Neither a refusal nor a health check can block.
            if rpc.refusal or not rpc.route.needs_caller:
                dispatch(rpc)
            else:
                rpc.waiting_since = math.inf
                await asyncio.wrap_future(self._gateway.threads.submit(dispatch, rpc))
            reply = self._reply(rpc)
            rpc.begin_sending()
            await self.send(reply)
            rpc.end_sending(len(reply.body))
        finally:
            self._end(rpc)

    get = head = put = patch = delete = options = post

    def _end(self, rpc: HttpContext) -> None:
        """Takes the RPC out of its limit, and breaks the cycle that would keep its response."""
        if self._rpc:
            self._rpc, rpc.response = None, b""
            rpc.route.limit.leave(rpc)

    def _reply(self, rpc: HttpContext) -> Reply:
        self.set_header("Ndwire-Request-Id", rpc.request_id)
        if failure := rpc.outcome:
            if failure.reason:
                self.set_header("Ndwire-Reason", failure.reason)
            if failure.retry_after:
                self.set_header("Retry-After", math.ceil(failure.retry_after))
            return Reply(status_of(failure), JSON, json.dumps({"error": str(failure)}).encode())
        if self._json_bytes is None:
            return Reply(HTTPStatus.OK, JSON, rpc.response)
        self.set_header(bodies.JSON_LENGTH, self._json_bytes)
        return Reply(HTTPStatus.OK, "application/octet-stream", rpc.response)

    def write_error(self, status_code: int, **details: Any) -> None:
        message = HTTPStatus(status_code).phrase.lower()
        if status_code == HTTPStatus.NOT_FOUND:
            message = "the inference protocol has no such path here; try /v2/models/NAME/infer"
        elif self._allowed:
            self.set_header("Allow", self._allowed)
            message = f"this path takes {self._allowed}"
        self.finish({"error": message})

    def _describe(self, body: bytes, rpc: RpcContext) -> bytes:
        """Serves any method but `ModelInfer`, whose requests are all in their paths."""
        service, target = self._service, self._target
        if rpc.method == "ModelReady":
            # gRPC answers that an unknown function is not ready, and HTTP has a status for it.
            service.find(target["name"], target["version"], rpc)
        request = getattr(messages, f"{rpc.method}Request")(**target)
        answer = _plain(getattr(service, rpc.method)(request, rpc))
        if answer.get("ready") is False:
            raise error("SHUTTING_DOWN", "the server is stopping, and takes no new work")
        if rpc.method == "ModelReady":
            answer["name"] = target["name"]
        # These two go without the message that wraps them in gRPC.
        return json.dumps(answer.get("config", answer.get("models", answer))).encode()

    def _infer(self, body: bytes, rpc: RpcContext) -> bytes:
        service, name = self._service, self._target["name"]
        published = service.find(name, self._target["version"], rpc)
        text, binary = bodies.split(body, self.request.headers.get(bodies.JSON_LENGTH))
        with service.reserve(bodies.parsing_bytes(text), "reading the request's JSON", rpc):
            request = bodies.read(text, binary)
        outputs = service.infer(published, request.inference, rpc)
        head = {"model_name": name, "model_version": str(published.version)}
        with service.reserve(bodies.writing_bytes(request, outputs), "the response", rpc):
            response, self._json_bytes = bodies.write(head, request, outputs)
        return response
