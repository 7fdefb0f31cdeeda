"""RPCs that come on a lane, whether that runs on a socket or in a tunnel."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from google.protobuf.message import DecodeError

from ndwire.errors import Error, error
from ndwire.v1 import headers_pb2
from ndwire.wire.headers import Headers, from_message
from ndwire.wire.lane import FAILURE, HEADERS, KINDS, MESSAGE, Lane, frame
from ndwire.wire.pipes import Broken
from ndwire.wire.services import MAX_REQUEST_BYTES
from ndwire.wire.status import write_status
from ndwire.wire.tensors import Array
from ndwire_server.base.ledger import Direction
from ndwire_server.base.meter import METER
from ndwire_server.rpc.context import Cancellable, Route, RpcContext
from ndwire_server.rpc.dispatcher import Dispatcher

_METHODS = {kind: name for name, kind in KINDS.items()}
# A reply up to this size leaves its limit before it is sent.
_SHORT_BYTES = 1 << 14
_MAX_HEADERS_BYTES = 4096


def failure_frame(failure: Error) -> bytes:
    return frame(FAILURE, write_status(failure).SerializeToString())


class LaneContext(RpcContext):
    """An RPC on a lane. Its caller is whoever opened that, and cutting it ends the lane.

    Its first message, of `size` bytes, is still to be read.
    """

    responds_at_once = True

    def __init__(
        self,
        route: Route,
        seconds: float,
        cancelled: threading.Event,
        size: int,
        lane: Lane,
        opener: Cancellable,
        headers: Headers | None,
    ) -> None:
        # The comparison also turns NaN away.
        super().__init__(route, seconds if seconds >= 0 else 0, cancelled, headers)
        self.caller = opener.caller
        self.is_moving_elements = False
        """No frame can be sent meanwhile."""
        self._lane, self._opener = lane, opener
        self._size = self._unread = size

    def cut(self) -> None:
        self._opener.cut()

    def when_ended(self, callback: Callable[[], None]) -> bool:
        return self._opener.when_ended(callback)

    def admit(self) -> None:
        self.route.limit.enter(self, self.caller.tenant)
        if self.route.may_idle:
            self._opener.allow_idling(self.method)
            self._lane.drop_segment()

    def request(self) -> bytes:
        self.waiting_since, self._unread = self.began, 0
        message = self._lane.read(self._size)
        self.waiting_since = math.inf
        if self._size > _SHORT_BYTES:
            self.timing.moved("received", 0, self.began, time.monotonic())
        return message

    def requests(self) -> Iterator[bytes]:
        yield self.request()
        while True:
            kind, message = self._lane.receive(MAX_REQUEST_BYTES)
            if kind != MESSAGE:
                raise error("BAD_MESSAGE", f"a frame of kind {kind} came within an RPC")
            self.timing.moved("received", len(message))
            yield message

    def fill(self, array: Array, requests: Iterator[bytes]) -> None:
        self.respond(b"")
        self._move("received", self._lane.receive_elements(array))

    def respond(self, response: bytes | Array) -> None:
        if isinstance(response, bytes):
            self.begin_sending()
            self._lane.pipe.write(frame(MESSAGE, response))
            self.end_sending(len(response))
        else:
            self._move("sent", self._lane.send_elements(response))

    def finish(self, response: bytes, failure: Error | None) -> None:
        """Writes the RPC's last frame, which is its failure or its response.

        A long response stays in its limit until the client has read it.
        """
        last = failure_frame(failure) if failure else frame(MESSAGE, response)
        self.record(failure, (self._size, len(last)))
        # The client's next RPC, on any connection, must find that this one has left.
        if is_short := len(last) <= _SHORT_BYTES:
            self.route.limit.leave(self)
        self._opener.waiting_since = self.waiting_since = time.monotonic()
        try:
            if self.is_moving_elements:
                raise Broken
            if self._unread:
                self._lane.skip(self._unread)
            self._lane.pipe.write(last)
            if not is_short:
                self.end_sending(0)
        finally:
            if not is_short:
                self.route.limit.leave(self)

    def _move(self, direction: Direction, sizes: Iterator[int]) -> None:
        self.is_moving_elements, self.waiting_since = True, time.monotonic()
        for size in sizes:
            since, self.waiting_since = self.waiting_since, time.monotonic()
            self.timing.moved(direction, size, since, self.waiting_since)
        self.is_moving_elements, self.waiting_since = False, math.inf


def _read_headers(lane: Lane, size: int) -> headers_pb2.Headers:
    if size > _MAX_HEADERS_BYTES:
        raise error("BAD_MESSAGE", f"an RPC's headers are longer than {_MAX_HEADERS_BYTES} bytes")
    try:
        return headers_pb2.Headers.FromString(lane.read(size))
    except DecodeError:
        raise error("BAD_MESSAGE", "an RPC's headers are not a valid Headers message") from None


def serve_lane(lane: Lane, opener: Cancellable, dispatcher: Dispatcher) -> None:
    """Serves the lane's RPCs one by one, until it or its opener ends. Raises for a bad frame."""
    cancelled = threading.Event()

    def end() -> None:
        cancelled.set()
        lane.pipe.end()

    goes_on = opener.when_ended(end)
    with suppress(Broken):
        while goes_on:
            # Each RPC's own event is made while its client is still busy.
            cancelled, opener.waiting_since = threading.Event(), time.monotonic()
            kind, is_repeat, size, seconds = lane.read_header(MAX_REQUEST_BYTES)
            headers = opener.headers
            if kind == HEADERS:
                headers = from_message(_read_headers(lane, size), headers)
                kind, is_repeat, size, seconds = lane.read_header(MAX_REQUEST_BYTES)
            opener.waiting_since = math.inf
            if opener.cancelled.is_set():
                return
            if kind not in _METHODS:
                raise error("BAD_MESSAGE", f"no RPC starts with a frame of kind {kind}")
            if is_repeat:
                METER.retried("client")
            route = dispatcher.routes[_METHODS[kind]]
            dispatcher.dispatch(LaneContext(route, seconds, cancelled, size, lane, opener, headers))
            goes_on = not route.may_idle
