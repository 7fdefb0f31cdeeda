"""RPCs by plain gRPC, for a server or a proxy that takes no tunnels."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import grpc

from ndwire._transport import failures
from ndwire._transport.carrier import Carrier, CarrierProvider, Duplex, Progress, Rpc
from ndwire._transport.channel import Channel
from ndwire.wire import chunks
from ndwire.wire.services import METHODS
from ndwire.wire.tensors import Array


def _counted(messages: Iterable[bytes], progress: Progress) -> Iterator[bytes]:
    for message in messages:
        progress(len(message))
        yield message


@contextmanager
def _translating(channel: Channel, rpc: Rpc) -> Iterator[None]:
    """Turns gRPC's errors inside a `with` block into the SDK's."""
    try:
        yield
    except grpc.RpcError as cause:
        rpc.deadline.check_abort()
        # In a variable, the error would make a cycle that keeps the callers' arrays alive.
        raise (
            failures.too_old(cause, rpc.method, channel.address)
            or channel.translate(cause, rpc.deadline)
        ) from None
    except ValueError:
        # gRPC raises ValueError for a channel that another thread has just closed.
        if not channel.is_closed:
            raise
        raise failures.closed() from None


class _GrpcDuplex(Duplex):
    """A streaming gRPC call, whose later requests come from a queue."""

    def __init__(self, channel: Channel, rpc: Rpc) -> None:
        self._channel, self._rpc = channel, rpc
        self._requests: SimpleQueue[bytes | None] = SimpleQueue()
        later = iter(self._requests.get, None) if METHODS[rpc.method].client_streaming else ()
        with _translating(channel, rpc):
            self._call = channel.start(rpc, "stream_stream", itertools.chain([rpc.request], later))

    def send(self, message: bytes) -> None:
        self._requests.put(message)

    def responses(self) -> Generator[bytes | None, None, None]:
        with _translating(self._channel, self._rpc):
            yield from self._call

    def cancel(self) -> None:
        self._call.cancel()
        self._requests.put(None)


class GrpcCarrier(Carrier, CarrierProvider):
    """Carries RPCs on the gRPC channel. Any number can share it, so it is its own provider."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def acquire(self, rpc: Rpc) -> Carrier:
        return self

    def close(self) -> None:
        self._channel.close()

    def unary(self, rpc: Rpc) -> bytes:
        with _translating(self._channel, rpc):
            reply: bytes = self._channel.call(rpc, "unary_unary", rpc.request)
        return reply

    def upload(self, rpc: Rpc, array: Array, progress: Progress) -> bytes:
        messages = itertools.chain([rpc.request], _counted(chunks.frames(array), progress))
        with _translating(self._channel, rpc):
            reply: bytes = self._channel.call(rpc, "stream_unary", messages)
        return reply

    def download(self, rpc: Rpc, array: Array, progress: Progress) -> bytes:
        with _translating(self._channel, rpc):
            stream = self._channel.start(rpc, "unary_stream", rpc.request)
            try:
                with rpc.deadline.on_abort(stream.cancel):
                    first: bytes = next(stream, b"")
                    chunks.fill(array, _counted(stream, progress))
            finally:
                stream.cancel()
        return first

    def stream(self, rpc: Rpc, read: Callable[[Iterator[bytes]], object]) -> None:
        with _translating(self._channel, rpc):
            stream = self._channel.start(rpc, "unary_stream", rpc.request)
            try:
                with rpc.deadline.on_abort(stream.cancel):
                    read(stream)
                    deque(stream, maxlen=0)
            finally:
                stream.cancel()

    def open_duplex(self, rpc: Rpc) -> Duplex:
        return _GrpcDuplex(self._channel, rpc)
