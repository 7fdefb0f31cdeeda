"""A loopback proxy that makes each round trip longer."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue


def _carry(source: socket.socket, sink: socket.socket, seconds: float) -> None:
    """Delays every byte by the same time, so that data still flows while earlier data waits."""
    under_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

    def deliver() -> None:
        with suppress(OSError):
            while (item := under_way.get())[1]:
                time.sleep(max(item[0] - time.monotonic(), 0))
                sink.sendall(item[1])
            sink.shutdown(socket.SHUT_WR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=deliver, daemon=True).start()
    with suppress(OSError):
        while data := source.recv(1 << 16):
            under_way.put((time.monotonic() + seconds, data))
    under_way.put((0, b""))


@contextmanager
def delayed(address: str, round_trip_seconds: float) -> Iterator[str]:
    """An address that leads one connection to `address`."""
    host, _, port = address.rpartition(":")

    def connect() -> None:
        near, far = listener.accept()[0], socket.create_connection((host, int(port)))
        for ends in ((near, far), (far, near)):
            arguments = (*ends, round_trip_seconds / 2)
            threading.Thread(target=_carry, args=arguments, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=connect, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
