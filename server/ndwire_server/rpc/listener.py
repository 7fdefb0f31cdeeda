"""The gRPC server object: its options, its port and its services."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from ndwire.errors import Unavailable
from ndwire.wire.address import grpc_target, unix_path
from ndwire.wire.handshake import HAS_SOCKET_LANES
from ndwire.wire.services import SERVICES
from ndwire_server.access import Access
from ndwire_server.base.settings import Settings
from ndwire_server.certificates import Certificates
from ndwire_server.rpc.dispatcher import Dispatcher
from ndwire_server.rpc.grpc_context import handler
from ndwire_server.rpc.inference import inference_pb2
from ndwire_server.rpc.lane_listener import LaneListener
from ndwire_server.rpc.lanes import LaneService
from ndwire_server.rpc.service import TensorService
from ndwire_server.rpc.standard import Health, Reflection
from ndwire_server.rpc.tunnels import TunnelService

# Threads beyond those that the limits allow for, which only ever refuse.
_SPARE_THREADS = 32
# Enough for the last replies to leave.
_GRACE_SECONDS = 1.0


def _credentials(certificates: Certificates) -> grpc.ServerCredentials:
    """Makes TLS credentials that follow the certificate as it is reloaded.

    gRPC asks for the configuration at each handshake, and is given one if it has changed.
    """
    served = certificates.current

    def configuration() -> Any:
        nonlocal served
        served = certificates.current
        pairs = [(served.key, served.chain)]
        return grpc.ssl_server_certificate_configuration(pairs, served.client_ca)

    def changed() -> Any:
        return None if served is certificates.current else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), changed, bool(served.client_ca))


class Listener:
    """Serves gRPC and lanes from when it is made. Each servicer's class has its service's name."""

    def __init__(
        self,
        settings: Settings,
        access: Access,
        stopping: Event,
        service: TensorService,
        *others: object,
    ) -> None:
        self.dispatcher = dispatcher = Dispatcher(service.limits, access.quotas, stopping)
        on_unix = HAS_SOCKET_LANES and settings.lanes != "off"
        self._sockets = LaneListener(on_unix, settings.lane_address, access.certificates)
        lanes = LaneService(dispatcher, self._sockets, bool(settings.lane_listen))
        self._tunnels = TunnelService(dispatcher, service.identify)
        threads = sum(limit.size for limit in dispatcher.limits.values()) + _SPARE_THREADS
        self._server = grpc.server(
            ThreadPoolExecutor(threads, "ndwire-rpc"),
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
        self._register((service, lanes, self._tunnels, *others), access, stopping)
        self.address = address = settings.listen
        port = self._bind(address, access.certificates)
        if not unix_path(address):
            self.address, lanes.port = f"{address.rpartition(':')[0]}:{port}", port
        self._server.start()

    def _register(self, own: tuple[object, ...], access: Access, stopping: Event) -> None:
        described = {**SERVICES, **inference_pb2.DESCRIPTOR.services_by_name}
        servicers: dict[Any, object] = {described[type(each).__name__]: each for each in own}
        health = health_pb2.DESCRIPTOR.services_by_name["Health"]
        reflection = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
        servicers[health] = Health([each.full_name for each in servicers], stopping)
        servicers[reflection] = Reflection([each.full_name for each in (*servicers, reflection)])
        for service, servicer in servicers.items():
            handlers = {
                route.name: handler(route, self.dispatcher, access if route.needs_caller else None)
                for route in self.dispatcher.register(service, servicer)
            }
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service.full_name, handlers)]
            )

    def _bind(self, address: str, certificates: Certificates | None) -> int:
        try:
            if certificates:
                return self._server.add_secure_port(
                    grpc_target(address), _credentials(certificates)
                )
            return self._server.add_insecure_port(grpc_target(address))
        except RuntimeError:
            raise Unavailable(f"cannot listen on {address}; choose another --listen") from None

    def drop_stalled(self, seconds: float) -> None:
        """Cuts off the clients that have been waited for that long, or that have vanished."""
        self.dispatcher.drop_stalled(seconds)
        self._tunnels.drop_abandoned(seconds)

    def stop(self) -> Event:
        """Takes no more RPCs. The event is set once those under way have ended or been cut."""
        stopped = self._server.stop(_GRACE_SECONDS)
        self._sockets.close()
        for idle in ("lanes", "tunnels"):
            self.dispatcher.limits[idle].drop_stalled(0)
        return stopped
