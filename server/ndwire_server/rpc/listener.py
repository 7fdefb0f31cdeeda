"""The gRPC server object: its options, its port, health and reflection."""

import ipaddress
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, cast

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ndwire.errors import InvalidArgument, Unavailable
from ndwire.wire.address import split_address
from ndwire.wire.services import SERVICES
from ndwire_server.rpc.handlers import register
from ndwire_server.rpc.service import TensorService

# Threads that calls and transfers never take, for health, sessions and the catalogue.
_RESERVE = 16


def check_address(address: str, insecure: bool) -> None:
    """Says why the server cannot listen there. gRPC would only log it, at length."""
    host, port = split_address(address)
    try:
        for family, _, _, _, where in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[:1]:
            if not insecure and not ipaddress.ip_address(where[0]).is_loopback:
                raise InvalidArgument(
                    f"{address} is not loopback, and anyone who reaches it could use this server; "
                    "pass --insecure if the network is trusted"
                )
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(where)
    except (OSError, UnicodeError) as cause:
        why = getattr(cause, "strerror", None) or cause
        raise Unavailable(f"cannot listen on {address}: {why}; choose another --listen") from None


class _Symbols:
    """The default descriptor pool, made to find methods by name too, as `grpcurl describe` does."""

    def __getattr__(self, name: str) -> Any:
        return getattr(descriptor_pool.Default(), name)

    def FindFileContainingSymbol(self, symbol: str) -> Any:
        with suppress(KeyError):
            symbol = self.FindMethodByName(symbol).containing_service.full_name
        return descriptor_pool.Default().FindFileContainingSymbol(symbol)


class Listener:
    def __init__(self, address: str, service: TensorService, *others: object) -> None:
        # As many long polls as requests.
        threads = 2 * service.limits.max_requests + service.limits.max_streams + _RESERVE
        self._threads = ThreadPoolExecutor(threads, "ndwire-rpc")
        self._server = grpc.server(
            self._threads,
            options=[
                # Otherwise a second server would share a taken port in silence.
                ("grpc.so_reuseport", 0),
                ("grpc.max_receive_message_length", service.limits.max_request_bytes),
                # Clients ping as often as their timeout needs, and are never sent away for it.
                ("grpc.http2.max_ping_strikes", 0),
                # A client that vanishes in mid-request must not hold its memory for ever.
                ("grpc.keepalive_time_ms", 60_000),
                ("grpc.keepalive_timeout_ms", 60_000),
            ],
        )
        register(self._server, (service, *others), service.limits)
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [each.full_name for each in SERVICES.values()]
        for name in names:
            self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        names += [health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server, cast(Any, _Symbols()))
        try:
            port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise Unavailable(f"cannot listen on {address}; choose another --listen") from None
        self.address = f"{address.rpartition(':')[0]}:{port}"
        service.port = port
        self._server.start()

    def stop(self, grace_seconds: float, end_streams: Callable[[], None]) -> None:
        self._health.enter_graceful_shutdown()
        stopped = self._server.stop(grace_seconds)
        end_streams()
        stopped.wait()
        self._threads.shutdown(wait=False, cancel_futures=True)
