"""RPCs, by gRPC or on a lane: their retries, deadlines, counters, and failures as exceptions."""

import itertools
import math
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import Message
from grpc_status import rpc_status

from ndwire import errors
from ndwire._credentials import Credentials
from ndwire._deadline import LONGEST_SECONDS, Deadline, check_timeout
from ndwire._info import Stats
from ndwire._lanes import Lanes, OpenLane
from ndwire.wire import chunks
from ndwire.wire.lane import MAX_FIRST_BYTES, METHODS, Broken, frame
from ndwire.wire.services import PATHS
from ndwire.wire.status import exception_for, read_status
from ndwire.wire.tensors import Array

Result = TypeVar("Result")
Reply = TypeVar("Reply", bound=Message)

DEFAULT_TIMEOUT = 30.0

# The waits between attempts. Together they outlast gRPC's own pause between reconnections.
_BACKOFF_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8)
# How gRPC words an unanswered ping, and an unanswered connection.
_SILENCE = ("ping timeout", "keepalive", "timed out", "timeout occurred")
_NOBODY = ("connection refused", "resolv", "unreachable", "no route")
# The most that a transfer or a session waits for a lane to be opened.
_LANE_SECONDS = 2.0


def _channel_options(timeout: float) -> list[tuple[str, int]]:
    whole = max(int(min(timeout, LONGEST_SECONDS) * 1000), 200)
    return [
        # http_proxy would otherwise apply to loopback too.
        ("grpc.enable_http_proxy", 0),
        # gRPC's own retries stop at 256 KiB, and keep a copy of each request.
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 400),
        # Despite its name, this is how long a connection may take to open.
        ("grpc.min_reconnect_backoff_ms", whole),
        # The sign of life: a ping after half the timeout in silence, answered in the other half.
        ("grpc.keepalive_time_ms", whole // 2),
        ("grpc.keepalive_timeout_ms", whole // 2),
        ("grpc.http2.ping_timeout_ms", whole // 2),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _invoke(method: Any, request: object, deadline: Deadline) -> Any:
    if not deadline.abort:
        return method(request, timeout=deadline.for_grpc())
    # A future can be cancelled from another thread, but takes a thread of gRPC's to complete.
    future = method.func.future(request, timeout=deadline.for_grpc(), **method.keywords)
    with deadline.on_abort(future.cancel), suppress(grpc.FutureCancelledError):
        return future.result()
    raise errors.Cancelled("the call was cancelled")


def _close_lanes(lanes: Lanes, pid: int) -> None:
    if os.getpid() == pid:
        lanes.close()


def pause_after(refusal: errors.Error, otherwise: float) -> float:
    """No shorter than the server asks, and uneven, so that refused clients come back apart."""
    return max(otherwise, refusal.retry_after or 0) * random.uniform(1, 1.25)


class Transport:
    def __init__(
        self, address: str, timeout: float, shared_memory: bool, credentials: Credentials
    ) -> None:
        self._lanes = Lanes(address, shared_memory)
        self._credentials = credentials
        self.address = address
        self.timeout = check_timeout(timeout)
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._pid = 0
        self._closed = False
        self._methods: dict[str, Any] = {}
        self._round_trips = self._sent = self._received = 0

    def stats(self) -> Stats:
        with self._lock:
            return Stats(self._round_trips, self._sent, self._received)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._channel and self._pid == os.getpid():
            self._lanes.close()
            self._channel.close()

    def unary(self, name: str, request: Message, reply: type[Reply], deadline: Deadline) -> Reply:
        return reply.FromString(self.exchange(name, request.SerializeToString(), deadline))

    def exchange(self, name: str, request: bytes, deadline: Deadline) -> bytes:
        return self._retry(partial(self._unary, name, request, deadline), deadline)

    def upload(self, header: bytes, array: Array, deadline: Deadline) -> bytes:
        def send(held: OpenLane, _: bytes) -> bytes:
            self._count(0, sum(held.lane.send_elements(array)), 0)
            return self.came(held.reply())

        def attempt(is_repeat: bool) -> bytes:
            if held := self.await_lane(deadline):
                with suppress(Broken):
                    return self._by_lane(held, "Upload", header, deadline, is_repeat, send)
            method = self._method("Upload", "stream_unary", is_repeat)
            messages = itertools.chain([header], chunks.frames(array))
            return self.came(_invoke(method, map(self.went, messages), deadline))

        return self._retry(attempt, deadline)

    def download(self, request: bytes, array: Array, deadline: Deadline) -> None:
        """Fills the array. The first response only repeats its spec."""

        def receive(held: OpenLane, _: bytes) -> bytes:
            try:
                self._count(0, 0, sum(held.lane.receive_elements(array)))
            except errors.Error:
                raise Broken from None
            return held.reply()

        def attempt(is_repeat: bool) -> None:
            if held := self.await_lane(deadline):
                with suppress(Broken):
                    self._by_lane(held, "Download", request, deadline, is_repeat, receive)
                    return
            method = self._method("Download", "unary_stream", is_repeat)
            stream = method(self.went(request), timeout=deadline.for_grpc())
            try:
                with deadline.on_abort(stream.cancel):
                    chunks.fill(array, itertools.islice(map(self.came, stream), 1, None))
            finally:
                stream.cancel()

        self._retry(attempt, deadline)

    def await_lane(self, deadline: Deadline) -> OpenLane | None:
        return self._lanes.await_one(self._start_lane, min(deadline.left, _LANE_SECONDS))

    def explain(self, held: OpenLane, deadline: Deadline) -> None:
        """Raises why a lane broke, unless it is something that another try may get past."""
        deadline.check_abort()
        if not deadline.left:
            raise deadline.exceeded()
        if held.rpc.done() and held.rpc.code() != grpc.StatusCode.OK:
            failure = self._translate(held.rpc, deadline)
            if self._closed or isinstance(failure, errors.DeadlineExceeded):
                raise failure

    @contextmanager
    def converse(self, frames: Iterable[bytes]) -> Iterator[Any]:
        """One `Session` call, with no retry. Its frames are not counted."""
        try:
            yield self._method("Session", "stream_stream")(frames)
        except grpc.RpcError as cause:
            raise self._translate(cause, Deadline()) from None
        except ValueError:
            raise errors.Cancelled("the client is closed") from None

    def count_round_trip(self) -> None:
        self._count(1, 0, 0)

    def check_process(self) -> None:
        """Call it before taking any lock, since a fork may have copied one that was held."""
        if self._pid not in (0, os.getpid()):
            raise errors.Unavailable(
                "this client was in use before a fork, which a gRPC channel does not survive; "
                "start child processes with spawn"
            )

    def _unary(self, name: str, payload: bytes, deadline: Deadline, is_repeat: bool) -> bytes:
        suits_lane = name in METHODS and len(payload) <= MAX_FIRST_BYTES
        if suits_lane and (held := self._lanes.take()):
            try:
                return self._by_lane(held, name, payload, deadline, is_repeat)
            except Broken:
                pass
        method = self._method(name, "unary_unary", is_repeat)
        reply = self.came(_invoke(method, self.went(payload), deadline))
        # A client that makes one call has no use for a lane.
        if suits_lane and self._round_trips > 1:
            self._lanes.grow(self._start_lane)
        return reply

    def _by_lane(
        self,
        held: OpenLane,
        name: str,
        request: bytes,
        deadline: Deadline,
        is_repeat: bool,
        go_on: Callable[[OpenLane, bytes], bytes] | None = None,
    ) -> bytes:
        """The RPC's first response, or what `go_on` makes of it. `Broken` asks for another try."""
        lane, seconds, reply, is_sound = held.lane, deadline.left, b"", False
        try:
            with deadline.on_abort(held.close):
                lane.allow(seconds if seconds <= LONGEST_SECONDS else math.inf)
                lane.write(frame(METHODS[name], request, is_repeat, seconds))
                reply = held.reply()
                result, is_sound = go_on(held, reply) if go_on else reply, True
            return result
        except errors.Error:
            is_sound = True
            raise
        except Broken:
            self.explain(held, deadline)
            raise
        finally:
            if is_sound:
                self._lanes.give_back(held)
            else:
                held.close()
            self._count(1, len(request), len(reply))

    def went(self, message: bytes) -> bytes:
        self._count(0, len(message), 0)
        return message

    def came(self, message: bytes) -> bytes:
        self._count(0, 0, len(message))
        return message

    def _count(self, round_trips: int, sent: int, received: int) -> None:
        with self._lock:
            self._round_trips += round_trips
            self._sent += sent
            self._received += received

    def _start_lane(self, request: bytes) -> Any:
        return self._method("OpenLane", "unary_stream", is_counted=False)(request)

    def _method(
        self, name: str, shape: str, is_repeat: bool = False, is_counted: bool = True
    ) -> Any:
        """Counts one round trip, and opens the channel for the first."""
        with self._lock:
            if self._closed:
                raise errors.Cancelled("the client is closed")
            if self._channel is None:
                options, tls = _channel_options(self.timeout), self._credentials.channel
                self._channel = (
                    grpc.secure_channel(self.address, tls, options)
                    if tls
                    else grpc.insecure_channel(self.address, options)
                )
                self._pid = os.getpid()
                weakref.finalize(self, _close_lanes, self._lanes, self._pid)
            if name not in self._methods:
                self._methods[name] = getattr(self._channel, shape)(PATHS[name])
            self._round_trips += is_counted
            metadata = self._credentials.metadata + (("ndwire-retry", "1"),) * is_repeat
            return partial(self._methods[name], metadata=metadata)

    def _retry(self, attempt: Callable[[bool], Result], deadline: Deadline) -> Result:
        """Every RPC is safe to repeat, so it is while the server is away or busy."""
        self.check_process()
        began, pauses = time.monotonic(), iter(_BACKOFF_SECONDS)
        for tried in itertools.count():
            try:
                return attempt(bool(tried))
            except grpc.RpcError as cause:
                failure = self._translate(cause, deadline)
            except errors.Error as cause:
                failure = errors.within("", cause)
            except ValueError:
                # gRPC's word for a channel that another thread has just closed.
                if not self._closed:
                    raise
                failure = errors.Cancelled("the client is closed")
            deadline.check_abort()
            pause = math.inf
            if isinstance(failure, errors.Unavailable) and failure.reason in (
                None,
                "SHUTTING_DOWN",
            ):
                pause = pause_after(failure, next(pauses, math.inf))
            elif failure.reason == "SERVER_BUSY" and time.monotonic() - began < self.timeout:
                pause = pause_after(
                    failure, _BACKOFF_SECONDS[min(tried, len(_BACKOFF_SECONDS) - 1)]
                )
            if pause >= deadline.left:
                break
            time.sleep(pause)
        raise failure

    def _translate(self, cause: grpc.RpcError, deadline: Deadline) -> errors.Error:
        code, details = cause.code().name, cause.details() or ""
        kind = exception_for(code)
        if reported := _reported(cause):
            return reported
        if self._closed:
            return errors.Cancelled("the client is closed")
        if kind is errors.DeadlineExceeded:
            return deadline.exceeded()
        if kind is errors.Unavailable and any(sign in details.lower() for sign in _SILENCE):
            return errors.DeadlineExceeded(
                f"the server at {self.address} gave no sign of life for {self.timeout:g} s"
            )
        # gRPC's text is a chain of causes, of which the last says the most.
        why = " ".join(details.rpartition(": ")[2].split())
        if kind in (errors.Unavailable, errors.Cancelled):
            hint = "is `ndwire serve` running?"
            if not any(sign in details.lower() for sign in _NOBODY):
                hint = "is it running, and do both sides agree on TLS and its certificates?"
            return errors.Unavailable(f"cannot reach a server at {self.address} ({why}); {hint}")
        if code == "UNIMPLEMENTED":
            return errors.Error(f"the server at {self.address} is not an ndwire server ({why})")
        return kind(f"{self.address} answered {code}: {details}")


def _reported(cause: grpc.RpcError) -> errors.Error | None:
    try:
        status = rpc_status.from_call(cast(grpc.Call, cause))
    except ValueError:
        # The call was cancelled here just as the server ended it with another status.
        return None
    return read_status(status) if status else None
