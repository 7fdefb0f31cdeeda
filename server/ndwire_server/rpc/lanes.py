"""`LaneService`: it offers lanes, and serves the RPCs that come on them."""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, Literal

from ndwire.errors import Error, error
from ndwire.v1 import lane_pb2
from ndwire.wire import lane as wire
from ndwire.wire.lane import FAILURE, MESSAGE, Broken, Lane, frame
from ndwire.wire.offer import AVAILABLE, Offer
from ndwire.wire.segment import Segment
from ndwire.wire.services import SERVICES
from ndwire.wire.status import write_status
from ndwire.wire.tensors import Array
from ndwire_server import logs
from ndwire_server.meter import METER
from ndwire_server.rpc.handlers import Door, codec
from ndwire_server.rpc.service import TensorService
from ndwire_server.rpc.visit import Room, Visit

# No limit counts their memory. A lane beyond these moves its elements through its socket.
_SEGMENTS = 64
# A reply up to this size gives up its place before it is sent.
_SHORT_BYTES = 1 << 14


class LaneVisit(Visit):
    """An RPC on a lane. Its caller is whoever opened that, and cutting it ends the lane."""

    responds_at_once = True

    def __init__(self, method: str, room: Room, seconds: float, opener: Visit, lane: Lane) -> None:
        # The comparison also turns NaN away.
        super().__init__(method, room, seconds if seconds >= 0 else 0)
        self.caller = opener.caller
        self.is_moving_elements = False
        """No frame can be sent meanwhile."""
        self._opener = opener
        self._lane = lane
        self._writing = threading.Lock()

    def cut(self) -> None:
        self._opener.cut()

    def when_ended(self, callback: Callable[[], None]) -> bool:
        return self._opener.when_ended(callback)

    def fill(self, array: Array, messages: Iterator[bytes]) -> None:
        self.respond(b"")
        self._move("received", self._lane.receive_elements(array))

    def respond(self, response: bytes | Array) -> None:
        if isinstance(response, bytes):
            with self._writing:
                self.begin_sending()
                self._lane.write(frame(MESSAGE, response))
                self.end_sending(len(response))
        else:
            self._move("sent", self._lane.send_elements(response))

    def conclude(self, last: bytes) -> None:
        """Sends the last frame. A long one keeps its place until the client has read it."""
        if is_short := len(last) <= _SHORT_BYTES:
            # The client's next RPC, on any connection, must find the place free.
            self._room.leave(self)
        self._opener.waiting_since = self.waiting_since = time.monotonic()
        try:
            with self._writing:
                self._lane.write(last)
            if not is_short:
                self.end_sending(0)
        finally:
            if not is_short:
                self._room.leave(self)

    def later_requests(self, limit: int) -> Iterator[bytes]:
        while True:
            kind, message, _, _ = self._lane.receive(limit)
            if kind != MESSAGE:
                raise error("BAD_MESSAGE", f"a frame of kind {kind} came within an RPC")
            METER.moved("received", len(message), 0)
            yield message

    def _move(self, direction: Literal["received", "sent"], sizes: Iterator[int]) -> None:
        self.is_moving_elements, self.waiting_since = True, time.monotonic()
        for size in sizes:
            since, self.waiting_since = self.waiting_since, time.monotonic()
            METER.moved(direction, size, self.waiting_since - since)
        self.is_moving_elements, self.waiting_since = False, math.inf


class _Route:
    def __init__(self, name: str, service: TensorService, door: Door) -> None:
        method = SERVICES["TensorService"].methods_by_name[name]
        self.name = name
        self.room = door.room_for(name)
        self.serve: Callable[..., Any] = getattr(service, name)
        self.parse, self.serialise = codec(method)
        self.takes_stream, self.gives_stream = method.client_streaming, method.server_streaming


class LaneService:
    """`host` is where it may listen for lanes over TCP, if anywhere."""

    def __init__(self, service: TensorService, door: Door, on_unix: bool, host: str | None) -> None:
        self.port = 0
        """Where gRPC is served, once it is."""
        self._routes: dict[int, _Route] = {
            kind: _Route(name, service, door) for name, kind in wire.METHODS.items()
        }
        self._stopping = door.stopping
        self._limit = service.limits.max_request_bytes
        self._on_unix, self._host = on_unix, host
        self._segments: weakref.WeakSet[Segment] = weakref.WeakSet()

    def OpenLane(self, request: lane_pb2.OpenLaneRequest, visit: Visit) -> Iterator[bytes]:
        visit.refuse_if_last()
        # Another port means a proxy, which is there for a reason.
        is_direct = AVAILABLE and request.port == self.port
        on_unix = is_direct and self._on_unix and request.same_host
        with Offer(on_unix, self._host if is_direct else None) as offer:
            yield offer.message.SerializeToString()
            lane = offer.accept(visit.cancelled.is_set, lambda: len(self._segments) < _SEGMENTS)
        if lane:
            if lane.segment:
                self._segments.add(lane.segment)
            try:
                with suppress(Broken):
                    self._serve(lane, visit)
            finally:
                lane.end()
                _drop_segment(lane)
                logs.current.request_id = visit.request_id

    def _serve(self, lane: Lane, opener: Visit) -> None:
        under_way: list[Visit] = []

        def end() -> None:
            for visit in under_way[:]:
                visit.cancelled.set()
            lane.end()

        goes_on = opener.when_ended(end)
        while goes_on:
            opener.waiting_since = time.monotonic()
            kind, message, is_repeat, seconds = lane.receive(wire.MAX_FIRST_BYTES)
            opener.waiting_since = math.inf
            if not (route := self._routes.get(kind)):
                raise error("BAD_MESSAGE", f"no RPC starts with a frame of kind {kind}")
            if is_repeat:
                METER.retried("client")
            visit = LaneVisit(route.name, route.room, seconds, opener, lane)
            visit.is_last = self._stopping.is_set()
            under_way[:] = [visit]
            goes_on = not opener.cancelled.is_set() and self._perform(route, message, visit, lane)

    def _perform(self, route: _Route, message: bytes, visit: LaneVisit, lane: Lane) -> bool:
        """Serves one RPC. Returns whether the lane can take another."""
        failure: Error | None = None
        is_two_way = route.takes_stream and route.gives_stream
        try:
            route.room.enter(visit)
            if is_two_way:
                _drop_segment(lane)
            if route.takes_stream:
                later = visit.later_requests(self._limit)
                answer = route.serve(itertools.chain([message], later), visit)
            else:
                answer = route.serve(route.parse(message), visit)
            if route.gives_stream:
                with closing(answer):
                    for response in answer:
                        visit.respond(response)
                    response = b""
            else:
                response = route.serialise(answer)
            last = frame(MESSAGE, response)
        except Exception as cause:
            if isinstance(cause, Broken):
                visit.cancelled.set()
            failure = visit.failure(cause)
            last = frame(FAILURE, write_status(failure).SerializeToString())
        visit.record(failure, (len(message), len(last)))
        if visit.is_moving_elements:
            route.room.leave(visit)
            return False
        visit.conclude(last)
        return not is_two_way


def _drop_segment(lane: Lane) -> None:
    if lane.segment:
        lane.segment.release()
        lane.segment = None
