"""Registers servicers' methods, each behind the same door: identity, a place, parsing, statuses."""

from collections.abc import Callable, Iterator
from operator import methodcaller
from threading import Event
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from ndwire.errors import Error, error
from ndwire.v1 import server_pb2
from ndwire.wire.chunks import frames
from ndwire_server.access import Access
from ndwire_server.meter import METER
from ndwire_server.rpc.grpc_visit import GrpcVisit
from ndwire_server.rpc.visit import Room

HEALTH = "grpc.health.v1.Health"

_ROOMS = {
    "requests": ("Call", "Run", "SaveTensor", "SubmitJob"),
    "transfers": ("Upload", "Download"),
    "waits": ("WaitJob", "ListJobResults"),
    "streams": ("Session",),
    "lanes": ("OpenLane",),
    "health checks": ("Check",),
    "health watches": ("Watch",),
}
_SHORT_PLACES = 256
# A reply up to this size leaves whether or not the client reads.
_WINDOW_BYTES = 60_000


def codec(method: MethodDescriptor) -> tuple[Callable[[bytes], Any], Callable[[Any], bytes]]:
    """How a lone request is parsed and a lone response serialised. `Call` does its own."""
    if method.name == "Call":
        return bytes, bytes
    return GetMessageClass(method.input_type).FromString, methodcaller("SerializeToString")


class Door:
    def __init__(self, access: Access, limits: server_pb2.Limits, stopping: Event) -> None:
        self.stopping = stopping
        self._access = access
        sizes = dict.fromkeys(("requests", "transfers", "waits"), limits.max_requests)
        sizes["streams"] = limits.max_streams
        sizes["lanes"] = limits.max_streams + limits.max_requests
        self.rooms = {
            what: Room(sizes.get(what, _SHORT_PLACES), what) for what in (*_ROOMS, "short requests")
        }

    def room_for(self, method: str) -> Room:
        return self.rooms[next((k for k in _ROOMS if method in _ROOMS[k]), "short requests")]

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
        """Streams stay serialised to and from the servicer, and an array in one goes as chunks.

        Every request is taken as a stream, so that none is read before its caller is admitted.
        """
        name, (parse, serialise) = method.name, codec(method)
        access = None if method.containing_service.full_name == HEALTH else self._access
        room = self.room_for(name)

        def start(visit: GrpcVisit, messages: Iterator[bytes]) -> Any:
            visit.admit(access)
            visit.is_last = self.stopping.is_set()
            messages = visit.read(messages, may_idle=name == "Session")
            if method.client_streaming:
                return serve(messages, visit)
            if (message := next(messages, None)) is None:
                raise error("BAD_MESSAGE", f"{name} takes one message, but none came")
            return serve(parse(message), visit)

        def reply(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
            visit = GrpcVisit(name, context, room)
            try:
                response = serialise(start(visit, messages))
            except Exception as cause:
                visit.finish(visit.report(cause))
                return b""
            METER.moved("sent", len(response), 0)
            visit.finish(None, len(response) > _WINDOW_BYTES)
            return response

        def stream(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            visit = GrpcVisit(name, context, room)
            failure: Error | None = error("CANCELLED", "the client stopped reading")
            try:
                for response in start(visit, messages):
                    for message in [response] if isinstance(response, bytes) else frames(response):
                        visit.begin_sending()
                        yield message
                        visit.end_sending(len(message))
                failure = None
            except Exception as cause:
                failure = visit.report(cause)
            finally:
                visit.finish(failure)

        if method.server_streaming:
            return grpc.stream_stream_rpc_method_handler(stream)
        return grpc.stream_unary_rpc_method_handler(reply)
