"""Registers servicers' methods, each behind the same door: identity, a place, parsing, statuses."""

import logging
import traceback
from collections.abc import Callable, Iterator
from threading import Event
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from ndwire.errors import Error, error, within
from ndwire.v1 import server_pb2
from ndwire_server.access import Access
from ndwire_server.meter import METER
from ndwire_server.rpc.visit import Room, Visit
from ndwire_server.workers.host_memory import out_of_memory

log = logging.getLogger(__name__)

HEALTH = "grpc.health.v1.Health"

_ROOMS = {
    "requests": ("Call", "Run", "SaveTensor", "SubmitJob"),
    "transfers": ("Upload", "Download"),
    "waits": ("WaitJob", "ListJobResults"),
    "streams": ("Session",),
    "health checks": ("Check",),
    "health watches": ("Watch",),
}
_SHORT_PLACES = 256
# A status is metadata, of which clients accept 8 KB. The message is in it twice, once escaped.
_MAX_MESSAGE_BYTES = 1200
# A reply up to this size leaves whether or not the client reads.
_WINDOW_BYTES = 60_000
_HINT_SECONDS = {"SERVER_BUSY": 0.5, "MEMORY_BUSY": 0.25}


def _as_error(cause: Exception, method: str) -> Error:
    if isinstance(cause, Error):
        return within("", cause)
    if isinstance(cause, DecodeError):
        return error("BAD_MESSAGE", f"the request is not a valid {method} message")
    if isinstance(cause, MemoryError):
        return out_of_memory()
    if isinstance(cause, grpc.RpcError):
        return error("CANCELLED", "the request's stream was cut")
    log.error("%s failed", method, exc_info=cause)
    return error("INTERNAL", f"{method} failed inside the server: see its log")


def _report(cause: Exception, visit: Visit) -> Error:
    """Sets the status. `abort` would raise, and its traceback would hold the request's tensors."""
    failure = _as_error(cause, visit.method)
    traceback.clear_frames(cause.__traceback__)
    status = status_pb2.Status(
        code=grpc.StatusCode[failure.code].value[0],
        message=str(failure).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore"),
    )
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=failure.reason, domain="ndwire"))
    status.details.add().Pack(error_details_pb2.RequestInfo(request_id=visit.request_id))
    trailers = [("ndwire-request-id", visit.request_id)]
    if seconds := failure.retry_after or _HINT_SECONDS.get(failure.reason or ""):
        hint = error_details_pb2.RetryInfo()
        hint.retry_delay.FromMilliseconds(round(seconds * 1000))
        status.details.add().Pack(hint)
        # This is the form that gRPC's own retry policies obey.
        trailers.append(("grpc-retry-pushback-ms", str(round(seconds * 1000))))
    packed = rpc_status.to_status(status)
    visit.context.set_code(packed.code)
    visit.context.set_details(packed.details)
    visit.context.set_trailing_metadata((*packed.trailing_metadata, *trailers))
    return failure


class Door:
    def __init__(self, access: Access, limits: server_pb2.Limits, stopping: Event) -> None:
        self._stopping = stopping
        self._access = access
        sizes = dict.fromkeys(("requests", "transfers", "waits"), limits.max_requests)
        sizes["streams"] = limits.max_streams
        self.rooms = {
            what: Room(sizes.get(what, _SHORT_PLACES), what) for what in (*_ROOMS, "short requests")
        }

    def register(self, server: grpc.Server, service: ServiceDescriptor, servicer: object) -> None:
        handlers = {
            name: self._handler(method, getattr(servicer, name))
            for name, method in service.methods_by_name.items()
            if hasattr(servicer, name)
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.full_name, handlers)]
        )

    def _handler(
        self, method: MethodDescriptor, serve: Callable[..., Any]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        """Streams stay serialised to and from the servicer, which frames chunks itself.

        Every request is taken as a stream, so that none is read before its caller is admitted.
        """
        name, parse = method.name, GetMessageClass(method.input_type).FromString
        access = None if method.containing_service.full_name == HEALTH else self._access
        room = self.rooms[next((k for k in _ROOMS if name in _ROOMS[k]), "short requests")]

        def start(visit: Visit, messages: Iterator[bytes]) -> Any:
            visit.admit(access)
            visit.is_last = self._stopping.is_set()
            messages = visit.read(messages, may_idle=name == "Session")
            if method.client_streaming:
                return serve(messages, visit)
            if (message := next(messages, None)) is None:
                raise error("BAD_MESSAGE", f"{name} takes one message, but none came")
            return serve(parse(message), visit)

        def reply(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            visit = Visit(name, context, room)
            try:
                response = bytes(start(visit, messages).SerializeToString())
            except Exception as cause:
                visit.finish(_report(cause, visit))
                return b""
            METER.moved("sent", len(response), 0)
            visit.finish(None, len(response) > _WINDOW_BYTES)
            return response

        def stream(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            visit = Visit(name, context, room)
            failure: Error | None = error("CANCELLED", "the client stopped reading")
            try:
                for response in start(visit, messages):
                    visit.begin_sending()
                    yield response
                    visit.end_sending(len(response))
                failure = None
            except Exception as cause:
                failure = _report(cause, visit)
            finally:
                visit.finish(failure)

        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.stream_unary_rpc_method_handler(reply)
