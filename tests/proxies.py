"""A connection that breaks."""

import socket
import threading
from collections import Counter
from contextlib import contextmanager, suppress


@contextmanager
def cutting_proxy(targets, after, cuts=1):
    """Cuts each of its first connections after some bytes. Later ones go to the last target."""
    passed = Counter()

    def pump(source, sink, count):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and (count >= cuts or passed[count] <= after):
                passed[count] += len(data)
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            for count in range(cuts + 20):
                near = listener.accept()[0]
                far = socket.create_connection(
                    targets[0 if count < cuts else -1].address.split(":")
                )
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=(*ends, count), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
