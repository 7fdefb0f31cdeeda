"""One connection of a session: a lane if there is one to be had, and otherwise a gRPC stream."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from queue import Empty, SimpleQueue

from ndwire._deadline import Deadline
from ndwire._lanes import OpenLane
from ndwire._transport import Transport
from ndwire.v1 import stream_pb2
from ndwire.wire.lane import MESSAGE, METHODS, Broken, Lane, frame

# How long a thread that waits listens for itself, and how long it is then expected back.
_DIRECT_SECONDS, _ASIDE_SECONDS = 0.005, 0.02
_ANY_SIZE = 2**32


class Connection:
    """`send` never waits. One thread may call it at a time, also before the connection is made."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._queue: SimpleQueue[tuple[bytes, bool] | None] = SimpleQueue()
        """Messages, or if flagged the rest of a frame that has begun to go."""
        self._queued = self._written = 0
        self._lane: Lane | None = None
        self._reader: object = None
        """Who is reading the lane. It is no lock, which Ctrl-C could leave held."""
        self._aside_until = 0.0
        self._recall: SimpleQueue[None] = SimpleQueue()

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

    def read_directly(self, take: Callable[[bytes], None]) -> bool:
        """Hands `take` a response on this thread, if one comes soon, which saves a hand-off.

        The connection's own thread then stands aside for a while. After False, it is reading.
        """
        lane, me, has_read = self._lane, object(), False
        if not lane:
            return False
        self._aside_until = time.monotonic() + _ASIDE_SECONDS
        if self._reader is self:
            return False
        try:
            # Python switches threads and delivers Ctrl-C only around calls and loops.
            if self._reader is None:
                self._reader = me
                if lane.has_message(_DIRECT_SECONDS):
                    take(self._transport.came(lane.receive(_ANY_SIZE)[1]))
                    has_read = True
        except Broken:
            lane.end()
        except BaseException:
            # A response may have been lost. The stream is resumed, and it comes again.
            lane.end()
            raise
        finally:
            if self._reader is me:
                self._reader = None
            if not has_read:
                self.recall()
        return has_read

    def recall(self) -> None:
        """Has the connection's own thread go on reading."""
        if self._aside_until:
            self._aside_until = 0.0
            self._recall.put(None)

    def responses(
        self, session_id: str, started: Callable[[Callable[[], object]], None]
    ) -> Generator[bytes | None, None, None]:
        """Connects. `started` is handed the means to cancel the connection.

        None says that it is standing aside, so that those who wait can recall it.
        """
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

    def _by_lane(self, held: OpenLane, hello: bytes) -> Generator[bytes | None, None, None]:
        self._transport.count_round_trip()
        lane = held.lane
        try:
            lane.allow(math.inf)
            lane.write(frame(METHODS["Session"], hello))
            self._lane = lane
            threading.Thread(None, self._write, "ndwire-writer", [lane], daemon=True).start()
            while True:
                if self._reader is None:
                    self._reader = self
                    yield self._transport.came(held.reply())
                    self._reader = None
                while self._reader or time.monotonic() < self._aside_until:
                    # The reader may be under a signal handler that is waiting for this to end.
                    if self._reader and held.has_ended.is_set():
                        raise Broken
                    yield None
                    with suppress(Empty):
                        self._recall.get(
                            timeout=_DIRECT_SECONDS if self._reader else _ASIDE_SECONDS
                        )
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
