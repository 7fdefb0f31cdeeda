"""Registers the servicer's methods, with parsing, error statuses and a cap on long requests."""

import logging
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from ndwire.errors import Error, error
from ndwire.v1 import server_pb2
from ndwire.wire.services import SERVICES
from ndwire_server.workers.host_memory import out_of_memory

log = logging.getLogger(__name__)

# Each of these holds a pool thread for as long as its work or transfer takes.
_LONG = ("Call", "Run", "Upload", "Download", "SaveTensor", "SubmitJob")
_POLLS = ("WaitJob", "ListJobResults")
# A status is metadata, of which clients accept 8 KB. The message is in it twice, once escaped.
_MAX_MESSAGE_BYTES = 1200


def _status(cause: Exception, method: str) -> grpc.Status:
    if isinstance(cause, DecodeError):
        cause = error("BAD_MESSAGE", f"the request is not a valid {method} message")
    elif isinstance(cause, MemoryError):
        cause = out_of_memory()
    elif isinstance(cause, grpc.RpcError):
        cause = error("CANCELLED", "the request's stream was cut")
    if not isinstance(cause, Error):
        log.error("%s failed", method, exc_info=cause)
        cause = error("INTERNAL", f"{method} failed inside the server: see its log")
    status = status_pb2.Status(
        code=grpc.StatusCode[cause.code].value[0],
        message=str(cause).encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore"),
    )
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=cause.reason, domain="ndwire"))
    return rpc_status.to_status(status)


def _report(cause: Exception, method: str, context: grpc.ServicerContext) -> None:
    """Sets the status. `abort` would raise, and its traceback would hold the request's tensors."""
    status = _status(cause, method)
    context.set_code(status.code)
    context.set_details(status.details)
    context.set_trailing_metadata(status.trailing_metadata)
    traceback.clear_frames(cause.__traceback__)


class _Slots:
    """Keeps long requests from taking every pool thread, so that health still answers."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._free = threading.Semaphore(count)

    def __enter__(self) -> None:
        if not self._free.acquire(blocking=False):
            raise error("SERVER_BUSY", f"{self._count} requests are in flight; try again")

    def __exit__(self, *failure: object) -> None:
        self._free.release()


def _handler(
    method: MethodDescriptor, serve: Callable[..., Any], slot: AbstractContextManager[None]
) -> "grpc.RpcMethodHandler[Any, Any]":
    """Streams stay serialised on their way to and from the servicer, which frames chunks itself."""
    name = method.name
    parse = GetMessageClass(method.input_type).FromString

    def reply(request: Any, context: grpc.ServicerContext) -> bytes:
        try:
            with slot:
                response = serve(request if method.client_streaming else parse(request), context)
                return bytes(response.SerializeToString())
        except Exception as cause:
            _report(cause, name, context)
            return b""

    def stream(request: Any, context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            with slot:
                yield from serve(request if method.client_streaming else parse(request), context)
        except Exception as cause:
            _report(cause, name, context)

    if method.server_streaming and method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(stream)
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(stream)
    if method.client_streaming:
        return grpc.stream_unary_rpc_method_handler(reply)
    return grpc.unary_unary_rpc_method_handler(reply)


def register(server: grpc.Server, servicers: Iterable[object], limits: server_pb2.Limits) -> None:
    """Each servicer's class has the name of its service."""
    slots = dict.fromkeys(_LONG, _Slots(limits.max_requests))
    slots |= dict.fromkeys(_POLLS, _Slots(limits.max_requests))
    slots["Session"] = _Slots(limits.max_streams)
    for servicer in servicers:
        service = SERVICES[type(servicer).__name__]
        handlers = {
            name: _handler(method, getattr(servicer, name), slots.get(name, nullcontext()))
            for name, method in service.methods_by_name.items()
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.full_name, handlers)]
        )
