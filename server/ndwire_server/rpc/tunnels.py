"""`TunnelService`: lanes inside gRPC streams, which go on when a proxy resets a stream."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import grpc

from ndwire.errors import Error, error
from ndwire.v1.tunnel_pb2 import TunnelOpen, TunnelOpened, TunnelRequest, TunnelResponse
from ndwire.wire.lane import Lane
from ndwire.wire.pipes import Broken, Bytes
from ndwire.wire.tunnel import GRACE_SECONDS, ID_BYTES, Tunnel
from ndwire_server.rpc.context import Cancellable
from ndwire_server.rpc.dispatcher import Dispatcher
from ndwire_server.rpc.grpc_context import GrpcContext
from ndwire_server.rpc.lane_context import failure_frame, serve_lane

# A client that waits for an answer is taken to have vanished after this many missed heartbeats,
# if that is also longer than the stall timeout.
_MISSED_HEARTBEATS = 4
# A session's client gets this many times as long, since its arrays are at stake and it may only be
# holding the GIL. One that has a lane on a socket is watched there.
_SILENCE_FACTORS = {"Session": 5.0, "OpenLane": math.inf}
_LONGEST_HEARTBEAT = 60.0
_CLOSE = TunnelResponse(close=True).SerializeToString()


class _ServerTunnel(Tunnel, Cancellable):
    """The server's end of a tunnel. It belongs to the caller of its first stream."""

    def __init__(self, first: GrpcContext, heartbeat_seconds: float) -> None:
        Tunnel.__init__(self)
        Cancellable.__init__(self, "Tunnel", threading.Event(), first.headers)
        self.caller, self.authorization = first.caller, first.authorization
        is_sane = 0 < heartbeat_seconds < _LONGEST_HEARTBEAT
        self._heartbeat_seconds = heartbeat_seconds if is_sane else _LONGEST_HEARTBEAT
        self._reader: GrpcContext | None = None
        """The stream whose messages count."""
        self._writer: GrpcContext | None = None
        """The same, once what the client has missed can be sent on it."""
        self._heard_at = self._sent_at = self._detached_at = self.began
        self._silence_factor = 1.0
        self._callbacks: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def cut(self) -> None:
        with self._lock:
            self.cancelled.set()
            callbacks, self._callbacks = self._callbacks, []
        self.end()
        for callback in callbacks:
            callback()

    def when_ended(self, callback: Callable[[], None]) -> bool:
        with self._lock:
            if is_open := not self.cancelled.is_set():
                self._callbacks.append(callback)
        return is_open

    def allow_idling(self, method: str) -> None:
        self._silence_factor = _SILENCE_FACTORS[method]

    def is_abandoned(self, stall_seconds: float) -> bool:
        now = time.monotonic()
        if not self._reader:
            return now > self._detached_at + GRACE_SECONDS
        longest = max(stall_seconds, _MISSED_HEARTBEATS * self._heartbeat_seconds)
        return now > self._heard_at + self._silence_factor * longest

    def serve(self, dispatcher: Dispatcher) -> None:
        """Serves its lane to the end, and then tells the client that it is over."""
        try:
            serve_lane(Lane(self), self, dispatcher)
        except Error as failure:
            with suppress(Broken):
                self.write(failure_frame(failure))
        finally:
            self.cut()
            dispatcher.limits["tunnels"].leave(self)
            with self._send_lock:
                if stream := self._writer:
                    self._close_stream(stream)

    def carry(
        self, stream: GrpcContext, first: TunnelRequest, rest: Iterator[bytes], opened: TunnelOpened
    ) -> None:
        """Makes the stream the tunnel's own, and reads it until it ends or is replaced."""
        with self._lock:
            earlier, self._reader, opened.received = self._reader, stream, self.received
            self._heard_at, self.headers = time.monotonic(), stream.headers
        if earlier:
            earlier.cut()
        try:
            self._attach(stream, first, opened)
            for message in rest:
                with self._lock:
                    if self._reader is not stream:
                        return
                    self._heard_at, goes_on = time.monotonic(), self._accept(message, TunnelRequest)
                del message
                if not goes_on:
                    self.cut()
                    return
                self._heartbeat()
        except Error:
            self.cut()
            raise
        finally:
            self._detach(stream)

    def _attach(self, stream: GrpcContext, first: TunnelRequest, opened: TunnelOpened) -> None:
        with self._send_lock:
            if self._reader is not stream:
                raise Broken
            self._release(first.consumed)
            stream.respond(
                TunnelResponse(opened=opened, consumed=self._consumed).SerializeToString()
            )
            self._writer, self._sent_at = stream, time.monotonic()
            self._resend(first.open.received)
            if self.has_ended:
                self._close_stream(stream)

    def _detach(self, stream: GrpcContext) -> None:
        with self._lock:
            if self._reader is stream:
                self._reader, self._detached_at = None, time.monotonic()
        with self._send_lock:
            if self._writer is stream and self.has_ended:
                self._close_stream(stream)
            elif self._writer is stream:
                self._writer = None

    def _close_stream(self, stream: GrpcContext) -> None:
        self._writer = None
        with suppress(Broken):
            stream.respond(_CLOSE)
        # The client must now end the stream, or be cut off as one that has stalled.
        stream.waiting_since = time.monotonic()

    def _heartbeat(self) -> None:
        is_due = time.monotonic() > self._sent_at + self._heartbeat_seconds / 2
        # If another thread is sending, that is a sign of life already.
        if is_due and self._send_lock.acquire(blocking=False):
            try:
                self._send(b"")
            finally:
                self._send_lock.release()

    def _send(self, data: Bytes) -> None:
        if stream := self._writer:
            self._sent_at = time.monotonic()
            try:
                stream.respond(self._message(data))
            except Broken:
                self._writer = None


class TunnelService:
    """Opens and resumes tunnels. `identify` gives the server's id and its uptime."""

    def __init__(self, dispatcher: Dispatcher, identify: Callable[[], tuple[str, float]]) -> None:
        self._dispatcher, self._identify = dispatcher, identify
        self._open: dict[tuple[object, bytes], _ServerTunnel] = {}
        """By caller and id, so that nobody can resume another's."""
        self._lock = threading.Lock()

    def Tunnel(self, requests: Iterator[bytes], rpc: GrpcContext) -> None:
        rpc.is_metered = False
        first = TunnelRequest.FromString(next(requests, b""))
        if len(first.open.id) != ID_BYTES or first.data:
            raise error("BAD_MESSAGE", f"a tunnel's stream starts with an id of {ID_BYTES} bytes")
        server_id, uptime = self._identify()
        opened = TunnelOpened(server_id=server_id, uptime_seconds=uptime)
        if first.open.server_id in ("", server_id) and (tunnel := self._find(first.open, rpc)):
            # A stream that is cut is no failure: the tunnel waits for the next.
            with suppress(Broken, grpc.RpcError):
                tunnel.carry(rpc, first, requests, opened)
        else:
            rpc.respond(TunnelResponse(opened=opened, close=True).SerializeToString())

    def drop_abandoned(self, stall_seconds: float) -> None:
        for tunnel in self._open.copy().values():
            if tunnel.is_abandoned(stall_seconds):
                tunnel.cut()

    def _find(self, opening: TunnelOpen, rpc: GrpcContext) -> _ServerTunnel | None:
        """The tunnel that the stream resumes, or a new one."""
        key = rpc.caller, opening.id
        with self._lock:
            if (tunnel := self._open.get(key)) or opening.resume:
                return tunnel
            tunnel = _ServerTunnel(rpc, opening.heartbeat_seconds)
            self._dispatcher.limits["tunnels"].enter(tunnel, rpc.tenant)
            self._open[key] = tunnel

        def forget() -> None:
            self._open.pop(key, None)

        tunnel.when_ended(forget)
        threading.Thread(
            None, tunnel.serve, "ndwire-tunnel", [self._dispatcher], daemon=True
        ).start()
        return tunnel
