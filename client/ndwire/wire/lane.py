"""A Unix socket that carries a `Session` stream's messages when both ends are on one host.

A message through gRPC passes about five threads on its way, and through this socket none. The
stream stays open beside it: that is what names the caller, and what notices a silent peer.
"""

import hmac
import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress

from ndwire.errors import error

AVAILABLE = sys.platform == "linux"
"""Only Linux has abstract sockets, which leave no file behind."""

_PACKET_BYTES = 1 << 16
_LAST, _MORE = b"\0", b"\1"
_SECRET_BYTES = 16
_BACKLOG = 8


def _socket() -> socket.socket:
    # A packet is sent whole or not at all, so Ctrl-C cannot leave half of one behind.
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if made.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) < 2 * _PACKET_BYTES:
        made.close()
        raise OSError("this host's socket buffers are too small for a lane")
    return made


def _address(offer: bytes) -> str:
    # The prefix keeps a server from pointing its clients at any other program's socket.
    return f"\0ndwire-{offer[:_SECRET_BYTES].hex()}"


class Lane:
    """A broken lane drops what is sent, and its reader stops. One thread sends at a time."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setblocking(True)

    def try_send(self, message: bytes) -> bool:
        """Sends a short message, if that needs no wait."""
        try:
            fits = len(message) <= _PACKET_BYTES
            return fits and bool(self._socket.send(_LAST + message, socket.MSG_DONTWAIT))
        except OSError:
            return False

    def send(self, message: bytes) -> None:
        try:
            for start in range(0, max(len(message), 1), _PACKET_BYTES):
                stop = start + _PACKET_BYTES
                self._socket.send((_MORE if stop < len(message) else _LAST) + message[start:stop])
        except OSError:
            # The stream is then resumed, which sends again whatever was lost.
            self.end()

    def messages(self, limit: int) -> Iterator[bytes]:
        parts: list[bytes] = []
        with suppress(OSError):
            while packet := self._socket.recv(_PACKET_BYTES + 1):
                parts.append(packet[1:])
                if len(parts) > limit // _PACKET_BYTES + 1:
                    raise error("BAD_MESSAGE", f"a message is longer than {limit} bytes")
                if packet[:1] == _LAST:
                    yield b"".join(parts)
                    parts.clear()

    def end(self, *ignored: object) -> None:
        """Wakes both ends. The descriptor stays until no thread refers to the lane."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()


class Offer:
    """A socket for one client. `secret` is its name, which others can see, and then a ticket."""

    def __init__(self) -> None:
        self.secret = secrets.token_bytes(2 * _SECRET_BYTES)
        self._listener = _socket()
        self._listener.setblocking(False)
        self._listener.bind(_address(self.secret))
        self._listener.listen(_BACKLOG)

    def accept(self) -> Lane | None:
        """The connection that has already sent the ticket, if there is one."""
        for _ in range(_BACKLOG + 1):
            with suppress(BlockingIOError, ConnectionError):
                connection = self._listener.accept()[0]
                lane = Lane(connection)
                ticket = connection.recv(len(self.secret), socket.MSG_DONTWAIT)
                if hmac.compare_digest(ticket, self.secret):
                    return lane
        return None

    def close(self) -> None:
        self._listener.close()


def take_offer(secret: bytes) -> Lane | None:
    """None if the socket is out of reach, as it is from another machine or container."""
    try:
        lane = Lane(connection := _socket())
        connection.setblocking(False)
        connection.connect(_address(secret))
        connection.setblocking(True)
        connection.send(secret)
    except OSError:
        return None
    return lane
