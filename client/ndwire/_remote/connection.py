"""One connection of a session: a lane if there is one to be had, and otherwise a gRPC stream."""

import itertools
import math
import threading
from collections.abc import Callable, Generator
from contextlib import closing
from queue import SimpleQueue

from ndwire._deadline import Deadline
from ndwire._lanes import OpenLane
from ndwire._transport import Transport
from ndwire.v1 import stream_pb2
from ndwire.wire.lane import MESSAGE, METHODS, Broken, Lane, frame


class Connection:
    """`send` never waits. One thread may call it at a time, also before the connection is made."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._queue: SimpleQueue[tuple[bytes, bool] | None] = SimpleQueue()
        """Messages, or if flagged the rest of a frame that has begun to go."""
        self._queued = self._written = 0
        self._lane: Lane | None = None

    def send(self, message: bytes) -> None:
        lane = self._lane
        self._transport.went(message)
        if not lane or self._queued != self._written:
            self._queued += 1
            self._queue.put((message, False))
            return
        try:
            if rest := lane.write_some(frame(MESSAGE, message)):
                self._queued += 1
                self._queue.put((rest, True))
        except BaseException:
            # Ctrl-C may have left half a frame. The stream is resumed, and nothing is lost.
            lane.end()
            raise

    def responses(
        self, session_id: str, started: Callable[[Callable[[], object]], None]
    ) -> Generator[bytes, None, None]:
        """Connects. `started` is handed the means to cancel the connection."""
        transport = self._transport
        hello = transport.went(stream_pb2.SessionRequest(session_id=session_id).SerializeToString())
        try:
            if held := transport.lanes.await_one(Deadline()):
                with closing(held):
                    started(held.close)
                    yield from self._by_lane(held, hello)
                return
            messages = (message for message, _ in iter(self._queue.get, None))
            with transport.converse(itertools.chain([hello], messages)) as call:
                started(call.cancel)
                yield from map(transport.came, call)
        finally:
            self._queue.put(None)

    def _by_lane(self, held: OpenLane, hello: bytes) -> Generator[bytes, None, None]:
        self._transport.count_round_trip()
        lane = held.lane
        try:
            lane.allow(math.inf)
            lane.write(frame(METHODS["Session"], hello))
            self._lane = lane
            threading.Thread(None, self._write, "ndwire-writer", [lane], daemon=True).start()
            while True:
                yield self._transport.came(held.reply())
        except Broken:
            self._transport.lanes.explain(held, Deadline())

    def _write(self, lane: Lane) -> None:
        """Writes whatever has had to wait."""
        try:
            for data, is_framed in iter(self._queue.get, None):
                lane.write(data if is_framed else frame(MESSAGE, data))
                self._written += 1
        except Broken:
            lane.end()
