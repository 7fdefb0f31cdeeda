"""The floor for TCP: a count and raw bytes, with every buffer used again and no checks."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from peers import Floats, Negate, announce, child


@cache
def _buffer(size: int) -> Floats:
    return np.empty(size, np.float32)


def _answer(listener: socket.socket) -> None:
    with listener.accept()[0] as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while count := connection.recv(8, socket.MSG_WAITALL):
            x = _buffer(int.from_bytes(count))
            connection.recv_into(x.data, x.nbytes, socket.MSG_WAITALL)
            connection.sendall(np.negative(x, out=x).data)


def _serve() -> None:
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_answer, args=[listener], daemon=True).start()
    announce(listener.getsockname()[1])


@contextmanager
def negation() -> Iterator[Negate]:
    with child(__name__) as port, socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

        def negate(x: Floats) -> Floats:
            connection.sendmsg([x.size.to_bytes(8), x.data])
            out = _buffer(x.size)
            connection.recv_into(out.data, out.nbytes, socket.MSG_WAITALL)
            return out

        yield negate


if __name__ == "__main__":
    _serve()
