"""The sockets that lanes connect to, and the matching of each connection with its offer."""

import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue

from ndwire.errors import Unavailable
from ndwire.v1.lane_pb2 import OpenLaneResponse
from ndwire.wire import segment
from ndwire.wire.address import split_address
from ndwire.wire.handshake import NAME_BYTES, OFFER_SECONDS, PROOF_BYTES, proof, unix_address
from ndwire.wire.lane import Lane
from ndwire.wire.pipes import Broken, SocketPipe, TlsPipe
from ndwire.wire.segment import Segment
from ndwire_server.certificates import Certificates

_POLL_SECONDS = 0.1
# Connections that have yet to show a ticket. The oldest makes way for a new one.
_MAX_HANDSHAKES = 64
# No limit counts their memory. A lane beyond these moves its elements through its socket.
_MAX_SEGMENTS = 64


class Offer:
    """An invitation to one client to connect a lane, with the secret that identifies it."""

    def __init__(self) -> None:
        self.message = OpenLaneResponse(carries_every_method=True)
        self.lanes: SimpleQueue[Lane] = SimpleQueue()

    def accept(self, cancelled: threading.Event) -> Lane | None:
        """The lane of the connection that shows the ticket, if one does in time."""
        end = time.monotonic() + OFFER_SECONDS
        while self.message.secret and time.monotonic() < end and not cancelled.is_set():
            with suppress(Empty):
                return self.lanes.get(timeout=_POLL_SECONDS)
        return None


class LaneListener:
    """Listens on an abstract Unix socket if `on_unix`, and at a TCP address if one is given."""

    def __init__(
        self, on_unix: bool, address: str | None, certificates: Certificates | None
    ) -> None:
        self._certificates = certificates
        self._unix_name, self._port = b"", 0
        self._listeners: list[socket.socket] = []
        self._offers: dict[bytes, Offer] = {}
        """By the ticket that each one's client will show."""
        self._handshakes: dict[SocketPipe, None] = {}
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()
        self._lock = threading.Lock()
        if address:
            self._port = self._listen_on_tcp(address)
        if on_unix:
            name = secrets.token_bytes(NAME_BYTES)
            with suppress(OSError):
                self._listen(socket.create_server(unix_address(name), family=socket.AF_UNIX))
                self._unix_name = name

    @contextmanager
    def offer(self, on_unix: bool, on_tcp: bool) -> Iterator[Offer]:
        """Makes an offer, which can be taken up until the `with` block ends."""
        offer = Offer()
        message, port = offer.message, self._port if on_tcp else 0
        message.unix_name = self._unix_name if on_unix else b""
        if port and self._certificates:
            message.tls_port, message.certificate_sha256 = port, self._certificates.current.sha256
        else:
            message.tcp_port = port
        ticket = b""
        if port or message.unix_name:
            message.secret = secrets.token_bytes(PROOF_BYTES)
            self._offers[ticket := proof(message.secret, "client")] = offer
        try:
            yield offer
        finally:
            self._offers.pop(ticket, None)

    def close(self) -> None:
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener.shutdown(socket.SHUT_RDWR)

    def _listen_on_tcp(self, address: str) -> int:
        host, port = split_address(address)
        try:
            family, *_, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(where, family=family, dualstack_ipv6=host == "::")
        except OSError as cause:
            raise Unavailable(
                f"cannot listen for lanes on {address}: {cause.strerror}; "
                "choose another --lane-listen"
            ) from None
        self._listen(listener)
        return int(listener.getsockname()[1])

    def _listen(self, listener: socket.socket) -> None:
        self._listeners.append(listener)
        threading.Thread(None, self._accept, "ndwire-lanes", [listener], daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while listener in self._listeners:
                try:
                    self._start_handshake(listener.accept()[0])
                except (OSError, RuntimeError):
                    # There may be no descriptor or thread to be had for the moment.
                    time.sleep(_POLL_SECONDS)

    def _start_handshake(self, connection: socket.socket) -> None:
        """Starts a handshake on its own thread, so a silent connection holds up no other."""
        if self._certificates and connection.family != socket.AF_UNIX:
            pipe: SocketPipe = TlsPipe(connection, self._certificates.current.for_lanes)
        else:
            pipe = SocketPipe(connection)
        with self._lock:
            if len(self._handshakes) >= _MAX_HANDSHAKES:
                del self._handshakes[oldest := next(iter(self._handshakes))]
                oldest.end()
            self._handshakes[pipe] = None
        threading.Thread(None, self._handshake, "ndwire-greeting", [pipe], daemon=True).start()

    def _handshake(self, pipe: SocketPipe) -> None:
        """Reads a connection's ticket, and gives its lane to that offer, or closes it."""
        lane, offer = Lane(pipe), None
        pipe.set_deadline(OFFER_SECONDS)
        with suppress(Broken):
            if isinstance(pipe, TlsPipe):
                pipe.handshake()
            offer = self._offers.pop(lane.read(PROOF_BYTES), None)
        with self._lock:
            self._handshakes.pop(pipe, None)
        with suppress(Broken, OSError):
            if offer:
                self._answer(lane, pipe, proof(offer.message.secret, "server"))
                pipe.set_deadline(float("inf"))
                offer.lanes.put(lane)
                return
        pipe.end()

    def _answer(self, lane: Lane, pipe: SocketPipe, greeting: bytes) -> None:
        """Sends the greeting, and on a Unix socket a segment with it, if there is one to be had."""
        with ExitStack() as stack:
            if pipe.socket.family == socket.AF_UNIX and len(self._segments) < _MAX_SEGMENTS:
                with suppress(OSError):
                    stack.callback(os.close, descriptor := segment.create())
                    lane.segment = Segment(descriptor)
            if lane.segment:
                self._segments.add(lane.segment)
                socket.send_fds(pipe.socket, [greeting], [descriptor])
            else:
                pipe.write(greeting)
