"""The gRPC server object: its options, its port and its services."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from ndwire.errors import Unavailable
from ndwire.wire.address import split_address
from ndwire.wire.services import SERVICES
from ndwire_server.access import Access, Tokens
from ndwire_server.rpc.grpc_visit import GrpcVisit
from ndwire_server.rpc.handlers import Door
from ndwire_server.rpc.lanes import LaneService
from ndwire_server.rpc.service import TensorService
from ndwire_server.rpc.standard import Health, Reflection
from ndwire_server.settings import Settings

# Threads beyond the rooms' places, which only ever refuse.
_RESERVE = 32
# Enough for the last replies to leave.
_GRACE_SECONDS = 1.0


class Listener:
    """Each servicer's class has the name of its service."""

    def __init__(
        self,
        settings: Settings,
        access: Access,
        stopping: Event,
        service: TensorService,
        *others: object,
    ) -> None:
        address = settings.listen
        self.door = Door(access, service.limits, stopping)
        # A lane over TCP is not encrypted.
        has_tcp_lanes = settings.lanes == "all" and not access.certificates
        host = split_address(address)[0] if has_tcp_lanes else None
        lanes = LaneService(service, self.door, settings.lanes != "off", host)
        places = sum(room.size for room in self.door.rooms.values())
        self._threads = ThreadPoolExecutor(places + _RESERVE, "ndwire-rpc")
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
        servicers: dict[Any, object] = {
            SERVICES[type(s).__name__]: s for s in (service, lanes, *others)
        }
        health = health_pb2.DESCRIPTOR.services_by_name["Health"]
        reflection = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]
        servicers[health] = Health([each.full_name for each in servicers], stopping)
        servicers[reflection] = Reflection([each.full_name for each in (*servicers, reflection)])
        for descriptor, servicer in servicers.items():
            self.door.register(self._server, descriptor, servicer)
        try:
            if tls := access.certificates:
                credentials = grpc.ssl_server_credentials(
                    [(tls.key, tls.chain)], tls.client_ca, bool(tls.client_ca)
                )
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except RuntimeError:
            raise Unavailable(f"cannot listen on {address}; choose another --listen") from None
        self.address = f"{address.rpartition(':')[0]}:{port}"
        lanes.port = port
        self._server.start()

    def in_flight(self) -> int:
        """Calls and transfers."""
        return sum(len(self.door.rooms[what].visits) for what in ("requests", "transfers"))

    def drop_stalled(self, seconds: float) -> None:
        for room in self.door.rooms.values():
            room.drop_stalled(seconds)

    def drop_revoked(self, tokens: Tokens) -> None:
        for room in self.door.rooms.values():
            for visit in room.visits.copy():
                # An RPC on a lane ends with the one that opened it.
                if isinstance(visit, GrpcVisit):
                    visit.check_again(tokens)

    def stop(self) -> Event:
        """Takes no more RPCs. The event is set once those under way have ended or been cut."""
        stopped = self._server.stop(_GRACE_SECONDS)
        self.door.rooms["lanes"].drop_stalled(0)
        return stopped
