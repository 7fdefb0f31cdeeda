"""One connection of a session: a gRPC stream, or on one host the lane that is opened through it."""

import threading
from collections.abc import Callable, Generator, Iterator
from queue import SimpleQueue

from ndwire._transport import Transport
from ndwire.v1 import stream_pb2
from ndwire.wire.lane import Lane, take_offer

# Twice what a server puts in one.
_MAX_RESPONSE_BYTES = 8 << 20


class Connection:
    """`send` never waits. One thread may call it at a time, also before the connection is made."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._queued = self._written = 0
        self._lane: Lane | None = None
        self._settled = threading.Event()

    def send(self, frame: bytes) -> None:
        if self._lane and self._queued == self._written and self._lane.try_send(frame):
            self._transport.went(frame)
        else:
            self._queued += 1
            self._queue.put(frame)

    def responses(
        self, session_id: str, started: Callable[[Callable[[], object]], None]
    ) -> Generator[bytes, None, None]:
        """Connects. `started` is handed the means to cancel the connection."""
        transport, port = self._transport, self._transport.local_port
        hello = stream_pb2.SessionRequest(session_id=session_id, local_port=port)
        try:
            with transport.converse(self._requests(hello)) as call:
                started(call.cancel)
                if port and (offer := stream_pb2.SessionResponse.FromString(next(call, b"")).lane):
                    self._lane = take_offer(offer)
                self._settled.set()
                if self._lane:
                    call.add_done_callback(self._lane.end)
                    yield from map(transport.came, self._lane.messages(_MAX_RESPONSE_BYTES))
                yield from map(transport.came, call)
        finally:
            self._settled.set()
            self._queue.put(None)

    def _requests(self, hello: stream_pb2.SessionRequest) -> Iterator[bytes]:
        """Runs on a thread of gRPC's, which also writes to the lane whatever has to wait."""
        went = self._transport.went
        yield went(hello.SerializeToString())
        self._settled.wait()
        if hello.local_port:
            yield went(stream_pb2.SessionRequest(uses_lane=bool(self._lane)).SerializeToString())
        for frame in map(went, iter(self._queue.get, None)):
            if self._lane:
                self._lane.send(frame)
                self._written += 1
            else:
                yield frame
