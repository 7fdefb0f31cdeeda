"""How a lane's two ends find each other, by a secret that came through an authenticated RPC."""

import hashlib
import hmac
import os
import secrets
import selectors
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import cast

from ndwire.v1 import lane_pb2
from ndwire.wire import segment
from ndwire.wire.lane import Lane
from ndwire.wire.segment import Segment

AVAILABLE = sys.platform == "linux"
"""Only Linux has abstract sockets and sealed memory."""

_PROOF_BYTES = 32
_NAME_BYTES = 16
_OFFER_SECONDS = 5.0
_POLL_SECONDS = 0.1
# Connections that have yet to show the ticket. The oldest makes way for a new one.
_STRANGERS = 8


def _proof(secret: bytes, side: bytes) -> bytes:
    # A hash, so that a server cannot make its client send bytes of its choosing to another program.
    return hashlib.sha256(secret + side).digest()


def _unix_address(name: bytes) -> str:
    # The prefix keeps a server from pointing its clients at any other program's socket.
    return f"\0ndwire-{name[:_NAME_BYTES].hex()}"


class Offer(ExitStack):
    """Sockets that listen for one client: a Unix one, and one for TCP on `host`, if it is given."""

    def __init__(self, on_unix: bool, host: str | None) -> None:
        super().__init__()
        self.message = lane_pb2.OpenLaneResponse()
        self._listeners: list[socket.socket] = []
        if on_unix:
            name = secrets.token_bytes(_NAME_BYTES)
            with suppress(OSError):
                self._listen(socket.create_server(_unix_address(name), family=socket.AF_UNIX))
                self.message.unix_name = name
        if host is not None:
            with suppress(OSError):
                family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
                listener = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
                self.message.tcp_port = self._listen(listener).getsockname()[1]
        if self._listeners:
            self.message.secret = secrets.token_bytes(_PROOF_BYTES)

    def _listen(self, listener: socket.socket) -> socket.socket:
        self._listeners.append(self.enter_context(listener))
        listener.setblocking(False)
        return listener

    def accept(
        self, is_cancelled: Callable[[], bool], may_share: Callable[[], bool]
    ) -> Lane | None:
        """The lane of the first connection that shows the ticket, if one does in time."""
        with suppress(OSError), ExitStack() as stack:
            if connection := self._listeners and self._find_client(is_cancelled):
                stack.enter_context(connection)
                descriptors, shared = [], None
                if connection.family == socket.AF_UNIX and may_share():
                    with suppress(OSError), ExitStack() as unused:
                        unused.callback(os.close, descriptor := segment.create())
                        descriptors, shared = [descriptor], Segment(descriptor)
                        stack.push(unused.pop_all())
                lane, greeting = (
                    Lane(connection.dup(), shared),
                    _proof(self.message.secret, b"server"),
                )
                if descriptors:
                    socket.send_fds(connection, [greeting], descriptors)
                else:
                    connection.sendall(greeting)
                return lane
        return None

    def _find_client(self, is_cancelled: Callable[[], bool]) -> socket.socket | None:
        ticket, end = _proof(self.message.secret, b"client"), time.monotonic() + _OFFER_SECONDS
        strangers: list[socket.socket] = []
        try:
            while time.monotonic() < end and not is_cancelled():
                for ready in _readable([*self._listeners, *strangers]):
                    with suppress(BlockingIOError, ConnectionError):
                        if ready in self._listeners:
                            strangers.append(ready.accept()[0])
                            continue
                        strangers.remove(ready)
                        with ready:
                            shown = ready.recv(_PROOF_BYTES, socket.MSG_DONTWAIT)
                            if hmac.compare_digest(shown, ticket):
                                return ready.dup()
                while len(strangers) > _STRANGERS:
                    strangers.pop(0).close()
            return None
        finally:
            for stranger in strangers:
                stranger.close()


def _readable(sockets: list[socket.socket]) -> list[socket.socket]:
    with selectors.PollSelector() as selector:
        for each in sockets:
            selector.register(each, selectors.EVENT_READ)
        return [cast(socket.socket, key.fileobj) for key, _ in selector.select(_POLL_SECONDS)]


def take(offer: lane_pb2.OpenLaneResponse, host: str, seconds: float) -> Lane | None:
    """None if neither socket is within reach. A connection over TCP may take `seconds`."""
    if offer.unix_name:
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(seconds)
            connection.connect(_unix_address(offer.unix_name))
            return _greet(connection, offer.secret)
    if 0 < offer.tcp_port < 1 << 16:
        with suppress(OSError), socket.create_connection((host, offer.tcp_port), seconds) as tcp:
            return _greet(tcp, offer.secret)
    return None


def _greet(connection: socket.socket, secret: bytes) -> Lane | None:
    connection.settimeout(_OFFER_SECONDS)
    connection.sendall(_proof(secret, b"client"), socket.MSG_NOSIGNAL)
    greeting, descriptors, flags, _ = socket.recv_fds(connection, _PROOF_BYTES, 1)
    try:
        # A descriptor is dropped if this process has no room for it.
        if flags & socket.MSG_CTRUNC or not hmac.compare_digest(
            greeting, _proof(secret, b"server")
        ):
            return None
        shared = Segment(descriptors[0]) if descriptors else None
        return Lane(connection.dup(), shared)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
