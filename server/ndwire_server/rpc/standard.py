"""gRPC's own health and reflection services, in the form that ndwire's handlers take."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from threading import Event
from typing import Any, cast

from google.protobuf import descriptor_pool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha import reflection, reflection_pb2

from ndwire.errors import error
from ndwire_server.rpc.grpc_context import GrpcContext
from ndwire_server.rpc.inference import inference_pb2

_POLL_SECONDS = 0.25


class Health:
    """Answers health checks. Every service has the state of the whole server."""

    def __init__(self, services: Sequence[str], stopping: Event) -> None:
        self._services = {"", *services}
        self._stopping = stopping

    def _answer(self, service: str) -> HealthCheckResponse:
        status = "NOT_SERVING" if self._stopping.is_set() else "SERVING"
        return HealthCheckResponse(
            status=cast(Any, status if service in self._services else "SERVICE_UNKNOWN")
        )

    def Check(self, request: HealthCheckRequest, rpc: GrpcContext) -> HealthCheckResponse:
        if request.service not in self._services:
            raise error("NO_SUCH_SERVICE", "the server has no service of that name")
        return self._answer(request.service)

    def Watch(self, request: HealthCheckRequest, rpc: GrpcContext) -> None:
        last = None
        while not rpc.cancelled.is_set():
            if (answer := self._answer(request.service)) != last:
                rpc.respond((last := answer).SerializeToString())
            (rpc.cancelled if self._stopping.is_set() else self._stopping).wait(_POLL_SECONDS)


def _find(lookup: str, name: str) -> Any:
    with suppress(KeyError):
        return getattr(inference_pb2.DESCRIPTOR.pool, lookup)(name)
    return getattr(descriptor_pool.Default(), lookup)(name)


class _Symbols:
    """The server's descriptor pools as one, which finds methods too, as `grpcurl describe` does."""

    def __getattr__(self, name: str) -> Any:
        return getattr(descriptor_pool.Default(), name)

    def FindFileByName(self, name: str) -> Any:
        return _find("FindFileByName", name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        with suppress(KeyError):
            symbol = _find("FindMethodByName", symbol).containing_service.full_name
        return _find("FindFileContainingSymbol", symbol)


class Reflection:
    """Describes the services to tools such as grpcurl."""

    def __init__(self, services: Sequence[str]) -> None:
        self._servicer = reflection.ReflectionServicer(services, cast(Any, _Symbols()))

    def ServerReflectionInfo(self, stream: Iterator[bytes], rpc: GrpcContext) -> None:
        requests = map(reflection_pb2.ServerReflectionRequest.FromString, stream)
        for response in self._servicer.ServerReflectionInfo(requests, rpc.context):
            rpc.respond(response.SerializeToString())
