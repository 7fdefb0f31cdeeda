"""A client's pool of lanes on sockets.

Lanes are opened in the background. Until one is ready, RPCs use another carrier.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from ndwire._deadline import Deadline
from ndwire._transport import dial
from ndwire._transport.carrier import Carrier, CarrierProvider, Duplex, Rpc
from ndwire._transport.channel import Channel
from ndwire._transport.lane_carrier import LaneCarrier
from ndwire._transport.retry import Transient, classify
from ndwire.errors import Error, within
from ndwire.v1 import lane_pb2
from ndwire.wire.handshake import HAS_SOCKET_LANES
from ndwire.wire.lane import KINDS, Lane
from ndwire.wire.pipes import Broken
from ndwire.wire.services import MAX_REQUEST_BYTES

# Threads beyond this many use tunnels.
_MAX_LANES = 16
# Connecting may take this long, plus a few round trips. The limit is short because a firewall drops
# the attempt without answering.
_CONNECT_SECONDS = 0.2
# After a server has given no lane, it is not asked again for this long.
_REFUSAL_SECONDS = 60.0
# These RPCs gain so much from a lane that they wait this long for one to open.
_METHODS_THAT_WAIT, _WAIT_SECONDS = frozenset(("Upload", "Download", "Session", "Backup")), 2.0
_POLL_SECONDS = 0.05
# What a server's lanes take, as the highest kind of frame and the longest request. The first
# release took only some methods.
_FIRST_RELEASE = lane_pb2.FRAME_KIND_SESSION, 2 << 20
_EVERY_METHOD = max(KINDS.values()), MAX_REQUEST_BYTES


class _SocketCarrier(LaneCarrier):
    """A lane on a socket, with the `OpenLane` RPC that must stay open for the lane to live."""

    def __init__(self, lane: Lane, opener: Duplex, release: Callable[[LaneCarrier], None]) -> None:
        super().__init__(lane, release)
        self._opener = opener

    def close(self) -> None:
        super().close()
        self._opener.cancel()


class SocketLanes(CarrierProvider):
    """Opens lanes on sockets as they are needed, and keeps the idle ones for reuse.

    `grpc_providers` carry the `OpenLane` RPCs.
    """

    def __init__(
        self, channel: Channel, grpc_providers: Sequence[CarrierProvider], shared_memory: bool
    ) -> None:
        self._channel, self._grpc_providers = channel, grpc_providers
        self._shared_memory = shared_memory
        self._last_kind, self._longest_request = _EVERY_METHOD
        self._idle: list[LaneCarrier] = []
        self._all: set[LaneCarrier] = set()
        # Reentrant, since a finalizer may close them in the middle of anything.
        self._lock = threading.RLock()
        self._opened: threading.Event | None = None
        """While a lane is being opened, an event that is set when that succeeds or fails."""
        self._misses = self._failures = 0
        self._refused_at: float | None = None
        self._is_closed = not HAS_SOCKET_LANES

    def acquire(self, rpc: Rpc) -> Carrier | None:
        if KINDS[rpc.method] > self._last_kind or len(rpc.request) > self._longest_request:
            return None
        if carrier := self._acquire_idle():
            return carrier
        if rpc.method in _METHODS_THAT_WAIT:
            return self._wait_for_lane(rpc.deadline)
        # A client that makes a call or two has no use for a lane.
        self._misses += 1
        if self._misses > 2:
            self._start_opening()
        return None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            carriers = list(self._all)
        for carrier in carriers:
            carrier.close()
        self._idle.clear()

    def _acquire_idle(self) -> LaneCarrier | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _release(self, carrier: LaneCarrier) -> None:
        self._idle.append(carrier)
        if carrier.lane.pipe.has_ended:
            self._discard(carrier)

    def _discard(self, carrier: LaneCarrier) -> None:
        with self._lock, suppress(ValueError):
            self._all.discard(carrier)
            self._idle.remove(carrier)

    def _wait_for_lane(self, deadline: Deadline) -> LaneCarrier | None:
        """Starts opening a lane, and waits briefly for it. Returns None if none comes."""
        end = time.monotonic() + min(deadline.remaining, _WAIT_SECONDS)
        while not (carrier := self._acquire_idle()):
            failures, opened = self._failures, self._start_opening()
            if not opened or self._refused_at is not None:
                break
            # Another thread may take the one that this waits for.
            while not opened.wait(_POLL_SECONDS) and time.monotonic() < end:
                deadline.check_abort()
            if self._failures != failures or time.monotonic() >= end:
                return self._acquire_idle()
        return carrier

    def _start_opening(self) -> threading.Event | None:
        """Starts opening another lane, unless one is being opened or the limit is reached.

        Returns the event of the attempt under way, or None if there is none. After a refusal, it
        makes no attempt for a while.
        """
        refused_at = self._refused_at
        if refused_at is not None and time.monotonic() < refused_at + _REFUSAL_SECONDS:
            return None
        with self._lock:
            if not (self._opened or self._is_closed or len(self._all) >= _MAX_LANES):
                opened = threading.Event()
                # No thread can start at the interpreter's exit. Another carrier then takes the RPC.
                with suppress(RuntimeError):
                    threading.Thread(
                        target=self._run_lane, name="ndwire-lane", args=[opened], daemon=True
                    ).start()
                    self._opened = opened
            return self._opened

    def _run_lane(self, opened: threading.Event) -> None:
        """A lane's thread: opens the lane, and closes it when its `OpenLane` RPC ends.

        That RPC has heartbeats, so this is how a thread that waits on the lane learns of a silent
        server.
        """
        carrier = opener = silence = None
        try:
            request = dial.lane_request(self._channel, self._shared_memory)
            began, opener = time.monotonic(), self._request_offer(request)
            with closing(opener.responses()) as responses:
                offer = lane_pb2.OpenLaneResponse.FromString(next(responses, None) or b"")
                seconds = _CONNECT_SECONDS + 4 * (time.monotonic() - began)
                lane = dial.connect(offer, request, self._channel, seconds)
                self._refused_at = None if lane else time.monotonic()
                if lane:
                    self._last_kind, self._longest_request = (
                        _EVERY_METHOD if offer.carries_every_method else _FIRST_RELEASE
                    )
                    carrier = _SocketCarrier(lane, opener, self._release)
                    carrier.takes_headers = offer.carries_every_method
                    self._finish_opening(carrier, opened)
                    next(responses, None)
        except Error as cause:
            if classify(cause) is Transient.SILENT:
                silence = within("", cause)
            elif not carrier and classify(cause) is not Transient.UNREACHABLE:
                self._refused_at = time.monotonic()
        finally:
            if carrier:
                carrier.lane.pipe.end(silence)
                self._discard(carrier)
            else:
                self._finish_opening(None, opened)
            if opener:
                opener.cancel()

    def _request_offer(self, request: lane_pb2.OpenLaneRequest) -> Duplex:
        """Starts an `OpenLane` RPC, whose first response is the server's offer."""
        rpc = Rpc("OpenLane", request.SerializeToString(), Deadline())
        for provider in self._grpc_providers:
            with suppress(Broken):
                if carrier := provider.acquire(rpc):
                    return carrier.open_duplex(rpc)
        raise AssertionError("plain gRPC takes every RPC")

    def _finish_opening(self, carrier: LaneCarrier | None, opened: threading.Event) -> None:
        """Adds the new lane, if there is one, to the pool, and wakes the threads that wait."""
        with self._lock:
            if carrier and self._is_closed:
                carrier.close()
            elif carrier:
                self._all.add(carrier)
                self._idle.append(carrier)
            self._failures += not carrier
            self._opened = None
        opened.set()
