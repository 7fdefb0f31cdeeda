"""A client's lanes. They are opened beside its calls, which take gRPC until one is ready."""

import socket
import threading
import time
from contextlib import suppress
from typing import Any

import grpc
from google.rpc import status_pb2

from ndwire._channel import Channel
from ndwire._deadline import Deadline
from ndwire.errors import DeadlineExceeded, Error
from ndwire.v1 import lane_pb2
from ndwire.wire import offer
from ndwire.wire.address import split_address
from ndwire.wire.lane import FAILURE, Broken, Lane
from ndwire.wire.status import read_status

# More threads than this share one connection's gRPC.
_MOST = 16
# Twice what a server puts in one.
_MAX_RESPONSE_BYTES = 8 << 20
# A connection may take this long, and a few of the offer's round trips. A firewall never answers.
_CONNECT_SECONDS = 0.2
# After a server has given no lane, it is not asked again for this long.
_REFUSAL_SECONDS = 60.0
# The most that a transfer or a session waits for one to be opened.
_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.05


class OpenLane:
    """A lane, and the RPC that it lasts as long as."""

    def __init__(self, lane: Lane, rpc: Any) -> None:
        self.lane = lane
        self.rpc = rpc
        self.has_ended = threading.Event()
        if not rpc.add_callback(self.has_ended.set):
            self.has_ended.set()

    def reply(self) -> bytes:
        """The server's next message. Its failure is raised."""
        try:
            kind, message, _, _ = self.lane.receive(_MAX_RESPONSE_BYTES)
        except Error:
            raise Broken from None
        if kind == FAILURE:
            raise read_status(status_pb2.Status.FromString(message)) or Broken
        return message

    def close(self) -> None:
        """Cancels the work on it too."""
        self.lane.end()
        self.rpc.cancel()
        self.has_ended.set()


def _is_own(host: str) -> bool:
    """Whether the address is one of this machine's."""
    with suppress(OSError, UnicodeError):
        family, kind, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(address)
        return True
    return False


class Lanes:
    def __init__(self, channel: Channel, shared_memory: bool) -> None:
        self._channel = channel
        self._host, self._port = split_address(channel.address)
        self._shared_memory = shared_memory
        self._idle: list[OpenLane] = []
        self._all: set[OpenLane] = set()
        # Reentrant, since a finalizer may close them in the middle of anything.
        self._lock = threading.RLock()
        self._opened: threading.Event | None = None
        """Is set when the attempt under way ends."""
        self._failures = 0
        self._refused_at: float | None = None
        self._closed = not offer.AVAILABLE

    def take(self) -> OpenLane | None:
        """A lane for the caller alone, until it is given back."""
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def give_back(self, held: OpenLane) -> None:
        self._idle.append(held)
        if held.has_ended.is_set():
            self._forget(held)

    def await_one(self, deadline: Deadline) -> OpenLane | None:
        """The same, for work that is worth a wait while one is opened."""
        end = time.monotonic() + min(deadline.left, _PATIENCE_SECONDS)
        while not (held := self.take()):
            failures, opened = self._failures, self.grow()
            if not opened or self._refused_at is not None:
                break
            # Another thread may take the one that this waits for.
            while not opened.wait(_POLL_SECONDS) and time.monotonic() < end:
                deadline.check_abort()
            if self._failures != failures or time.monotonic() >= end:
                return self.take()
        return held

    def grow(self) -> threading.Event | None:
        """Has one more opened, if that may be. The event is set when it is, or has failed."""
        with self._lock:
            refused_at = self._refused_at
            is_refused = refused_at is not None and time.monotonic() < refused_at + _REFUSAL_SECONDS
            if not (self._opened or self._closed or is_refused or len(self._all) >= _MOST):
                opened = threading.Event()
                # With no thread to be had, as at the interpreter's exit, gRPC will do.
                with suppress(RuntimeError):
                    threading.Thread(None, self._keep, "ndwire-lane", [opened], daemon=True).start()
                    self._opened = opened
            return self._opened

    def explain(self, held: OpenLane, deadline: Deadline) -> None:
        """Raises why a lane broke, unless it is something that another try may get past."""
        deadline.check_abort()
        if not deadline.left:
            raise deadline.exceeded()
        if held.rpc.done() and held.rpc.code() != grpc.StatusCode.OK:
            failure = self._channel.translate(held.rpc, deadline)
            if isinstance(failure, DeadlineExceeded):
                raise failure

    def close(self) -> None:
        if self._channel.is_inherited:
            return
        with self._lock:
            self._closed = True
            lanes = list(self._all)
        for held in lanes:
            held.close()
        self._idle.clear()

    def _keep(self, opened: threading.Event) -> None:
        """Opens a lane, and ends it when its RPC ends.

        That is how a silent server is noticed. It also keeps a forked child, where this thread's
        frame is never freed, from cancelling its parent's RPC.
        """
        held = None
        try:
            # The client may be closed meanwhile.
            with suppress(Error, ValueError):
                held = self._open()
        finally:
            with self._lock:
                if held and self._closed:
                    held.close()
                elif held:
                    self._all.add(held)
                    self._idle.append(held)
                self._failures += not held
                self._opened = None
            opened.set()
        if held:
            held.has_ended.wait()
            held.lane.end()
            self._forget(held)

    def _forget(self, held: OpenLane) -> None:
        with self._lock, suppress(ValueError):
            self._all.discard(held)
            self._idle.remove(held)

    def _open(self) -> OpenLane | None:
        same_host = self._shared_memory and _is_own(self._host)
        request = lane_pb2.OpenLaneRequest(port=self._port, same_host=same_host)
        start = self._channel.method("OpenLane", "unary_stream")
        began, rpc = time.monotonic(), start(request.SerializeToString())
        try:
            offered = lane_pb2.OpenLaneResponse.FromString(next(rpc, b""))
        except grpc.RpcError as cause:
            if cause.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                self._refused_at = time.monotonic()
            return None
        if not same_host:
            offered.unix_name = b""
        if self._channel.has_tls:
            # A server behind a proxy that ends TLS knows nothing of it.
            offered.tcp_port = 0
        lane = offer.take(offered, self._host, _CONNECT_SECONDS + 4 * (time.monotonic() - began))
        self._refused_at = None if lane else time.monotonic()
        if lane:
            lane.keep_alive(self._channel.timeout)
            return OpenLane(lane, rpc)
        rpc.cancel()
        return None
