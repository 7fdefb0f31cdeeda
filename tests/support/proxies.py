"""Proxies that break connections, and that lose requests or replies."""

import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import grpc

from ndwire.v1 import stream_pb2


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


class LossyProxy(grpc.GenericRpcHandler):
    """Fails each RPC `times` times as UNAVAILABLE, and then lets it pass. It refuses lanes.

    `loses` is "request", "reply" or None, and `only` limits that to some methods. A session's
    stream fails at its first command, or at its first answer to a fetch.
    """

    def __init__(self, server):
        self.lose(None)
        self._channel = server.raw.channel
        self._server = grpc.server(ThreadPoolExecutor(16), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def lose(self, loses, times=1, only=None):
        self._loses, self._times, self._only = loses, times, only
        self._calls, self.losses = Counter(), Counter()

    def service(self, details):
        if not details.method.endswith(("/OpenLane", "/Tunnel")):
            return grpc.stream_stream_rpc_method_handler(partial(self._forward, details.method))
        return None

    def _is_lost(self, name, part):
        if part != self._loses or name not in (self._only or [name]):
            return False
        self._calls[name] += 1
        is_lost = self._calls[name] % (self._times + 1) > 0
        self.losses[name] += is_lost
        return is_lost

    def _forward(self, path, requests, context):
        name = path.rpartition("/")[2]
        fail = partial(context.abort, grpc.StatusCode.UNAVAILABLE, "lost by the proxy")
        if self._is_lost(name, "request"):
            if name == "Session":
                next((r for r in requests if stream_pb2.SessionRequest.FromString(r).commands), 0)
            fail()
        loses_reply = self._is_lost(name, "reply")
        replies = self._channel.stream_stream(path)(_until_cancelled(requests))
        context.add_callback(replies.cancel)
        try:
            for reply in replies:
                if loses_reply and (name != "Session" or _answers_a_fetch(reply)):
                    fail()
                yield reply
        except grpc.RpcError as refusal:
            if loses_reply:
                fail()
            context.set_trailing_metadata(refusal.trailing_metadata() or ())
            context.abort(refusal.code(), refusal.details())

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *failure):
        self._server.stop(0).wait()


def _answers_a_fetch(reply):
    return stream_pb2.SessionResponse.FromString(reply).HasField("fetched")


def _until_cancelled(requests):
    with suppress(grpc.RpcError):
        yield from requests
