"""The client's end of a tunnel, which opens one gRPC stream after another."""

import math
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from ndwire._deadline import Deadline
from ndwire._transport import failures
from ndwire._transport.affinity import Affinity
from ndwire._transport.carrier import Rpc
from ndwire._transport.channel import Channel
from ndwire._transport.retry import RECONNECT_SECONDS, Backoff, Transient, classify
from ndwire._transport.traffic import Traffic
from ndwire.errors import Error, Unavailable, within
from ndwire.v1.tunnel_pb2 import TunnelOpen, TunnelOpened, TunnelRequest, TunnelResponse
from ndwire.wire.pipes import Broken, Bytes
from ndwire.wire.tunnel import GRACE_SECONDS, HEADER_BYTES, ID_BYTES, Tunnel

_CLOSE = TunnelRequest(close=True).SerializeToString()
_MIN_HEARTBEAT_SECONDS, _MAX_HEARTBEAT_SECONDS = 0.05, 10.0
# A stream that lasts this long shows that the way to the server works.
_STABLE_SECONDS = 0.25
# A stream is misrouted if a proxy sends it to another server. After this many in a row, the
# client's own server is taken to be gone. The limit is higher if the proxy is known to have
# several, since it may pick among them at random.
_MAX_MISROUTED, _MAX_MISROUTED_AMONG_SEVERAL = 16, 200
# How long the server has to confirm the end of a tunnel.
_CLOSE_SECONDS = 2.0
# How long no tunnel is tried after a server was short of room for one, or did not know of them.
_BUSY_SECONDS, _ABSENT_SECONDS = 1.0, 60.0

# nginx's default limit on a request, and that less gRPC's framing and a stream's first message.
_COMMON_LIMIT, _COMMON_MAX_BYTES = 1 << 20, (1 << 20) - 1024
_LOWEST_MAX_BYTES = 4096
_GRPC_FRAME_BYTES = 5
_LIMIT_SECONDS = 600.0


class ProxyByteLimit:
    """How many bytes a proxy lets one stream send, as learnt from its resets."""

    def __init__(self) -> None:
        self._max_bytes, self._learnt_at = math.inf, 0.0

    @property
    def max_bytes(self) -> float:
        """The most to send on one stream. It is infinite if no limit was learnt lately."""
        return self._max_bytes if time.monotonic() < self._learnt_at + _LIMIT_SECONDS else math.inf

    def learn(self, sent: int, delivered: int) -> None:
        """Lowers the limit after a reset stream, from the bytes that it sent and that arrived.

        If more than the common limit arrived, nothing is learnt, since such rare resets cost
        little.
        """
        if sent > _COMMON_LIMIT >= delivered:
            max_bytes = _COMMON_MAX_BYTES
        elif sent >= 2 * _LOWEST_MAX_BYTES and not delivered:
            max_bytes = sent // 2
        else:
            return
        self._max_bytes, self._learnt_at = min(max_bytes, self.max_bytes), time.monotonic()


class TunnelGroup:
    """A client's open tunnels, and what they share."""

    def __init__(self, channel: Channel, affinity: Affinity, traffic: Traffic) -> None:
        self.channel, self.affinity, self.traffic = channel, affinity, traffic
        self.limit = ProxyByteLimit()
        self.open: set[ClientTunnel] = set()
        self.connecting: dict[ClientTunnel, float] = {}
        """The tunnels whose latest stream has had no answer, each with the time that it began."""
        self.idle: list[Any] = []
        """The carriers of the tunnels that are between RPCs."""
        self.messages = 0
        """How many messages all of the tunnels have received."""

    @property
    def lacks_streams(self) -> bool:
        """Whether a tunnel may be waiting for one of the few streams that a proxy allows."""
        since = min(self.connecting.copy().values(), default=math.inf)
        return time.monotonic() > since + _STABLE_SECONDS

    def close_idle(self) -> None:
        """Closes the idle tunnels, which frees their streams for others."""
        with suppress(IndexError):
            while True:
                self.idle.pop().close()

    def fail_over(self, old_id: str, new_id: str) -> None:
        """Makes another server the client's own, and ends the tunnels to the old one."""
        self.affinity.fail_over(old_id, new_id)
        for tunnel in self.open.copy():
            if tunnel.server_id not in ("", self.affinity.server_id):
                tunnel.end(Unavailable(f"{self.channel.address} now leads to another server"))


class ClientTunnel(Tunnel):
    """The client's end of a tunnel.

    Its thread opens gRPC streams, reads them, and resumes after a break. It can be written to
    before the first stream is open.
    """

    def __init__(self, group: TunnelGroup) -> None:
        super().__init__(
            min(max(group.channel.timeout / 4, _MIN_HEARTBEAT_SECONDS), _MAX_HEARTBEAT_SECONDS)
        )
        self.server_id = ""
        """The id of the server at the other end, once one has answered."""
        self.refused_for = 0.0
        """If no server would take it, the seconds before another is worth trying."""
        self.busy_since = math.inf
        """When the call or transfer that it is carrying began."""
        self.thread = threading.Thread(target=self._run, name="ndwire-tunnel", daemon=True)
        self._group = group
        self._channel, self._affinity, self._limit = group.channel, group.affinity, group.limit
        self._id = secrets.token_bytes(ID_BYTES)
        self._outbox: SimpleQueue[Bytes | None] = SimpleQueue()
        """The data for the current stream to send. None ends that stream."""
        self._is_attached = True
        self._stream_bytes = self._bytes_at_reset = self._delivered = 0
        self._misrouted = self._missed_heartbeats = self._group_messages = 0
        self._call: Any = None
        self._heartbeat_at = 0.0

    def end(self, failure: Error | None = None) -> None:
        super().end(failure)
        self._outbox.put(None)

    def _send(self, data: Bytes) -> None:
        if self._is_attached:
            self._outbox.put(data)

    def _heartbeat(self) -> None:
        """Sends a heartbeat, or ends the tunnel if too many have gone unanswered.

        It counts heartbeats and not seconds, so that a stall of this process is not blamed on the
        server.
        """
        if (now := time.monotonic()) - self._heartbeat_at < self._heartbeat_seconds / 2:
            return
        self._heartbeat_at, self._missed_heartbeats = now, self._missed_heartbeats + 1
        timeout, group = self._channel.timeout, self._group
        if self in group.connecting:
            # It may be queued for one of a proxy's few streams. If other tunnels are hearing from
            # the server, that is not silence.
            self._missed_heartbeats *= self._group_messages == group.messages
            self._group_messages = group.messages
            group.close_idle()
        if self._missed_heartbeats >= max(timeout / self._heartbeat_seconds, 2):
            self.end(failures.silence(self._channel.address, timeout))
            self._cancel_stream()
            raise Broken
        with self._send_lock:
            self._send(b"")

    def _cancel_stream(self) -> None:
        if call := self._call:
            call.cancel()

    def _backoff(self) -> Backoff:
        """Returns the backoff for reconnecting.

        If a call has been running for a while, it lasts as long as the server keeps that call's
        work.
        """
        is_long = time.monotonic() > self.busy_since + _STABLE_SECONDS
        seconds = GRACE_SECONDS if is_long else RECONNECT_SECONDS
        return Backoff(dict.fromkeys((Transient.UNREACHABLE, Transient.BUSY), seconds))

    def _run(self) -> None:
        """The tunnel's thread: runs its streams, and then ends it with their failure."""
        failure = None
        try:
            self._run_streams()
        except Error as cause:
            failure = within("", cause)
        except DecodeError:
            failure = Error(f"the server at {self._channel.address} is not an ndwire server")
        except RuntimeError:
            # gRPC can start no thread, as at the interpreter's exit.
            self.refused_for = _BUSY_SECONDS
        finally:
            self.end(failure or self._lost())
            self._group.open.discard(self)

    def _run_streams(self) -> None:
        """Runs one stream after another until the tunnel ends. Raises if it cannot be resumed."""
        backoff, last_progress = self._backoff(), None
        while True:
            began, was_ended = time.monotonic(), self.has_ended
            try:
                if not self._run_stream() or was_ended:
                    return
            except grpc.RpcError as cause:
                failure = self._channel.translate(cause, Deadline())
                progress = self._delivered, self.received, self._limit.max_bytes
                if self._is_attached and (
                    progress != last_progress or time.monotonic() - began > _STABLE_SECONDS
                ):
                    backoff, last_progress = self._backoff(), progress
                # A tunnel that has ended gets one more stream, if a proxy may have lost its close.
                is_over = was_ended or (self.has_ended and not failures.is_reset(cause))
                if is_over or (pause := self._pause_after(cause, failure, backoff)) is None:
                    raise failure from None
                time.sleep(pause)
            except ValueError:
                # The channel was closed, or a fork has made it reconnect.
                if self._channel.is_closed:
                    raise failures.closed() from None
            with self._send_lock:
                self._is_attached, self._outbox = False, SimpleQueue()
            self._group.traffic.count(round_trips=1)

    def _pause_after(self, cause: grpc.RpcError, failure: Error, backoff: Backoff) -> float | None:
        """Returns the seconds to wait before resuming, or None if the tunnel is lost."""
        if not failure.reason and failures.is_reset(cause) and not self._channel.is_closed:
            self._bytes_at_reset = self._stream_bytes
            return backoff.pause_after(Unavailable(str(failure)))
        if self.server_id:
            return backoff.pause_after(failure)
        if classify(failure) is Transient.BUSY:
            self.refused_for = _BUSY_SECONDS
        elif not failure.reason and failures.lacks_method(cause):
            self.refused_for = _ABSENT_SECONDS
        return None

    def _run_stream(self) -> bool:
        """Runs one stream to its end, and returns whether the tunnel needs another."""
        outbox, expected = self._outbox, self.server_id or self._affinity.server_id
        opening = TunnelOpen(
            id=self._id,
            resume=bool(self.server_id),
            received=self.received,
            server_id=expected,
            heartbeat_seconds=self._heartbeat_seconds,
        )
        first = TunnelRequest(open=opening, consumed=self._consumed).SerializeToString()
        rpc = Rpc("Tunnel", first, Deadline())
        is_over = threading.Event()
        requests = self._requests(first, outbox, is_over)
        self._call = call = self._channel.start(rpc, "stream_stream", requests)
        self._group.connecting[self] = time.monotonic()
        try:
            response = TunnelResponse.FromString(next(call, b""))
            del self._group.connecting[self]
            self._missed_heartbeats = 0
            if not self._is_expected_server(response.opened, expected):
                return self._on_misrouted(response.opened.server_id, expected)
            is_open = not response.close
            if is_open:
                self._attach(response)
            else:
                self.end(self._lost())
            for message in call:
                self._missed_heartbeats = 0
                self._group.messages += 1
                if not self._accept(message, TunnelResponse):
                    is_open = False
                    self.end(self._lost())
            return is_open
        finally:
            self._group.connecting.pop(self, None)
            self._call = None
            call.cancel()
            is_over.set()
            outbox.put(None)

    def _lost(self) -> Error:
        return Unavailable(f"the server at {self._channel.address} ended the connection")

    def _is_expected_server(self, opened: TunnelOpened, expected: str) -> bool:
        """Records which server answered, and returns whether the tunnel may use it."""
        if not opened.server_id:
            raise DecodeError
        is_own = self._affinity.observe(opened.server_id, opened.uptime_seconds)
        return opened.server_id == expected if expected else is_own

    def _on_misrouted(self, server_id: str, expected: str) -> bool:
        """Handles a stream that reached the wrong server, and returns whether to try another.

        A proxy may pick the right server next time. After too many misses, the client fails over.
        """
        if not expected:
            # This server has begun the work, but another thread has meanwhile chosen another
            # server.
            return False
        self._misrouted += 1
        limit = _MAX_MISROUTED_AMONG_SEVERAL if self._affinity.has_seen_several else _MAX_MISROUTED
        if self._misrouted >= limit:
            self._misrouted = 0
            self._group.fail_over(expected, server_id)
        return not self.server_id or self.server_id == self._affinity.server_id

    def _attach(self, response: TunnelResponse) -> None:
        """Takes a new stream into use, and resends the bytes that the server has not received."""
        received = response.opened.received
        self.server_id, self._misrouted = response.opened.server_id, 0
        if self._is_attached:
            return
        self._limit.learn(self._bytes_at_reset, received - self._delivered)
        self._bytes_at_reset, self._delivered = 0, received
        self._release(response.consumed)
        with self._send_lock:
            self._is_attached = True
            self._resend(received)
            # An acknowledgement may have been dropped since this stream's first message.
            self._send(b"")

    def _requests(
        self, first: bytes, outbox: SimpleQueue[Bytes | None], is_over: threading.Event
    ) -> Iterator[bytes]:
        """Yields a stream's messages, and stops short of the proxy's limit."""
        self._stream_bytes = sent = 0
        yield first
        while not self.has_ended and (data := outbox.get()) is not None:
            sent += _GRPC_FRAME_BYTES + HEADER_BYTES
            if is_last := sent + len(data) >= (max_bytes := self._limit.max_bytes):
                data = memoryview(data)[: max(int(max_bytes) - sent, 0)]
            self._stream_bytes = sent = sent + len(data)
            yield self._message(data)
            del data
            if is_last:
                return
        if self.has_ended:
            yield _CLOSE
            if not is_over.wait(_CLOSE_SECONDS):
                self._cancel_stream()
