"""Asks for a lane on a socket, and connects to the one that the server offers."""

import hashlib
import hmac
import os
import socket
from contextlib import suppress

from ndwire._transport.channel import Channel
from ndwire.v1.lane_pb2 import OpenLaneRequest, OpenLaneResponse
from ndwire.wire.address import split_address, unix_path
from ndwire.wire.handshake import OFFER_SECONDS, PROOF_BYTES, proof, unix_address
from ndwire.wire.lane import Lane
from ndwire.wire.pipes import Broken, SocketPipe, TlsPipe
from ndwire.wire.segment import Segment


def _is_local_host(host: str) -> bool:
    """Returns whether a host name resolves to one of this machine's addresses."""
    with suppress(OSError, UnicodeError):
        family, kind, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
        return True
    return False


def lane_request(channel: Channel, shared_memory: bool) -> OpenLaneRequest:
    """Builds the `OpenLane` request, which says how the client reached the server."""
    if unix_path(channel.address):
        return OpenLaneRequest(same_host=shared_memory)
    host, port = split_address(channel.address)
    return OpenLaneRequest(port=port, same_host=shared_memory and _is_local_host(host))


def connect(
    offer: OpenLaneResponse, requested: OpenLaneRequest, channel: Channel, seconds: float
) -> Lane | None:
    """Connects to the lane that the server offers, by a Unix socket if it can, or else by TCP.

    Connecting may take `seconds`. Returns None if neither socket can be reached.
    """
    if offer.unix_name and requested.same_host:
        with suppress(OSError, Broken):
            return _over_unix(offer, seconds)
    # A server behind a proxy that ends TLS knows nothing of it, and offers a plain port.
    port = offer.tls_port or (0 if channel.credentials.channel else offer.tcp_port)
    if requested.port and 0 < port < 1 << 16:
        with suppress(OSError, Broken):
            connection = socket.create_connection(
                (split_address(channel.address)[0], port), seconds
            )
            return _over_tcp(connection, offer, channel)
    return None


def _over_unix(offer: OpenLaneResponse, seconds: float) -> Lane | None:
    """Opens a lane on the offered Unix socket, with the shared memory that the server passes."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(seconds)
        connection.connect(unix_address(offer.unix_name))
        connection.settimeout(OFFER_SECONDS)
        connection.sendall(proof(offer.secret, "client"), socket.MSG_NOSIGNAL)
        greeting, descriptors, flags, _ = socket.recv_fds(connection, PROOF_BYTES, 1)
        try:
            # A descriptor is dropped if this process has no room for it.
            if flags & socket.MSG_CTRUNC or not _is_genuine(greeting, offer):
                return None
            segment = Segment(descriptors[0]) if descriptors else None
            return Lane(SocketPipe(connection.dup()), segment)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)


def _over_tcp(connection: socket.socket, offer: OpenLaneResponse, channel: Channel) -> Lane | None:
    """Opens a lane on a TCP connection. Returns None if the peer is not the offering server."""
    context = channel.credentials.for_lanes() if offer.tls_port else None
    pipe = TlsPipe(connection, context) if context else SocketPipe(connection)
    pipe.set_deadline(OFFER_SECONDS)
    pipe.keep_alive(channel.timeout)
    # The digest came through gRPC, which has checked who the server is.
    if (
        isinstance(pipe, TlsPipe)
        and hashlib.sha256(pipe.handshake()).digest() != offer.certificate_sha256
    ):
        return None
    pipe.write(proof(offer.secret, "client"))
    lane = Lane(pipe)
    return lane if _is_genuine(lane.read(PROOF_BYTES), offer) else None


def _is_genuine(greeting: bytes, offer: OpenLaneResponse) -> bool:
    """Returns whether the peer's greeting proves that it knows the offer's secret."""
    return hmac.compare_digest(greeting, proof(offer.secret, "server"))
