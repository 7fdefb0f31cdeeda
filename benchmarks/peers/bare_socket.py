"""The floor for TCP: a count and raw bytes, with every buffer used again and no checks."""

import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from peers import Floats, Negate, announce, child, own_pem
from routes import DIRECT, Route

# Less than this goes in one write with its count.
_JOINED_BYTES = 1 << 14


@cache
def _buffer(size: int) -> Floats:
    return np.empty(size, np.float32)


def _fill(connection: socket.socket, x: Floats) -> Floats:
    # TLS gives one record at a time, and takes no flags.
    rest, flags = (
        x.data.cast("B"),
        0 if isinstance(connection, ssl.SSLSocket) else socket.MSG_WAITALL,
    )
    while rest:
        rest = rest[connection.recv_into(rest, len(rest), flags) :]
    return x


def _answer(listener: socket.socket) -> None:
    connection = listener.accept()[0]
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if pem := own_pem():
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        connection = context.wrap_socket(connection, server_side=True)
    with connection:
        while count := connection.recv(8):
            x = _fill(connection, _buffer(int.from_bytes(count)))
            connection.sendall(np.negative(x, out=x).data.cast("B"))


def _serve() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_answer, args=[listener], daemon=True).start()
    announce(listener.getsockname()[1])


@contextmanager
def negation(route: Route = DIRECT) -> Iterator[Negate]:
    with child(__name__, route) as port:
        connection = socket.create_connection(("127.0.0.1", port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if route.ca:
            context = ssl.create_default_context(cafile=route.ca)
            connection = context.wrap_socket(connection, server_hostname="127.0.0.1")

        def negate(x: Floats) -> Floats:
            if x.nbytes < _JOINED_BYTES:
                connection.sendall(x.size.to_bytes(8) + x.tobytes())
            else:
                connection.sendall(x.size.to_bytes(8))
                connection.sendall(x.data.cast("B"))
            return _fill(connection, _buffer(x.size))

        with connection:
            yield negate


if __name__ == "__main__":
    _serve()
