"""The gRPC channel: its options, retries, deadlines, counters, and failures as exceptions."""

import itertools
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from ndwire import errors
from ndwire._credentials import Credentials, is_loopback
from ndwire._deadline import LONGEST_SECONDS, Deadline, check_timeout
from ndwire._info import Stats
from ndwire.wire import lane
from ndwire.wire.address import split_address
from ndwire.wire.services import PATHS

Result = TypeVar("Result")
Reply = TypeVar("Reply", bound=Message)

DEFAULT_TIMEOUT = 30.0

# The waits between attempts. Together they outlast gRPC's own pause between reconnections.
_BACKOFF_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8)
# How gRPC words an unanswered ping, and an unanswered connection.
_SILENCE = ("ping timeout", "keepalive", "timed out", "timeout occurred")
_NOBODY = ("connection refused", "resolv", "unreachable", "no route")
_BY_CODE: dict[str, type[errors.Error]] = {
    kind.code: kind for kind in errors.Error.__subclasses__()
}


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


def pause_after(refusal: errors.Error, otherwise: float) -> float:
    """No shorter than the server asks, and uneven, so that refused clients come back apart."""
    return max(otherwise, refusal.retry_after or 0) * random.uniform(1, 1.25)


class Transport:
    def __init__(
        self, address: str, timeout: float, shared_memory: bool, credentials: Credentials
    ) -> None:
        is_near = shared_memory and lane.AVAILABLE and is_loopback(address)
        port = split_address(address)[1]
        self.local_port = port if is_near else 0
        """The port by which to ask for a lane, or 0 to stay on TCP."""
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
            self._channel.close()

    def unary(self, name: str, request: Message, reply: type[Reply], deadline: Deadline) -> Reply:
        payload = request.SerializeToString()
        return reply.FromString(
            self._retry(partial(self._unary, name, payload, deadline), deadline)
        )

    def upload(self, frames: Callable[[], Iterable[bytes]], deadline: Deadline) -> bytes:
        def attempt(is_repeat: bool) -> bytes:
            method = self._method("Upload", "stream_unary", is_repeat)
            return self.came(_invoke(method, map(self.went, frames()), deadline))

        return self._retry(attempt, deadline)

    def download(
        self, request: Message, read: Callable[[Iterator[bytes]], None], deadline: Deadline
    ) -> None:
        def attempt(is_repeat: bool) -> None:
            method = self._method("Download", "unary_stream", is_repeat)
            stream = method(self.went(request.SerializeToString()), timeout=deadline.for_grpc())
            try:
                with deadline.on_abort(stream.cancel):
                    read(map(self.came, stream))
            finally:
                stream.cancel()

        self._retry(attempt, deadline)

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
        with self._lock:
            self._round_trips += 1

    def check_process(self) -> None:
        """Call it before taking any lock, since a fork may have copied one that was held."""
        if self._pid not in (0, os.getpid()):
            raise errors.Unavailable(
                "this client was in use before a fork, which a gRPC channel does not survive; "
                "start child processes with spawn"
            )

    def _unary(self, name: str, payload: bytes, deadline: Deadline, is_repeat: bool) -> bytes:
        method = self._method(name, "unary_unary", is_repeat)
        return self.came(_invoke(method, self.went(payload), deadline))

    def went(self, frame: bytes) -> bytes:
        with self._lock:
            self._sent += len(frame)
        return frame

    def came(self, frame: bytes) -> bytes:
        with self._lock:
            self._received += len(frame)
        return frame

    def _method(self, name: str, shape: str, is_repeat: bool = False) -> Any:
        """Counts one round trip, and opens the channel for the first."""
        self.check_process()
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
            if name not in self._methods:
                self._methods[name] = getattr(self._channel, shape)(PATHS[name])
            self._round_trips += 1
            metadata = self._credentials.metadata + (("ndwire-retry", "1"),) * is_repeat
            return partial(self._methods[name], metadata=metadata)

    def _retry(self, attempt: Callable[[bool], Result], deadline: Deadline) -> Result:
        """Every RPC is safe to repeat, so it is while the server is away or busy."""
        began, pauses = time.monotonic(), iter(_BACKOFF_SECONDS)
        for tried in itertools.count():
            try:
                return attempt(bool(tried))
            except grpc.RpcError as cause:
                failure = self._translate(cause, deadline)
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
        kind = _BY_CODE.get(code, errors.Error)
        if reported := _reported(cause, details, kind):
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


def _reported(cause: grpc.RpcError, message: str, kind: type[errors.Error]) -> errors.Error | None:
    """The failure, if it was ndwire that reported it."""
    try:
        status = rpc_status.from_call(cast(grpc.Call, cause))
    except ValueError:
        # The call was cancelled here just as the server ended it with another status.
        return None
    info, request = error_details_pb2.ErrorInfo(), error_details_pb2.RequestInfo()
    hint = error_details_pb2.RetryInfo()
    for detail in status.details if status else ():
        any(map(detail.Unpack, (info, request, hint)))
    if info.domain != "ndwire":
        return None
    failure = errors.received(info.reason, message, kind)
    failure.request_id = request.request_id or None
    failure.retry_after = hint.retry_delay.ToMilliseconds() / 1000 or None
    return failure
