"""The gRPC channel: its options, retries, deadlines, counters, and failures as exceptions."""

import itertools
import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Any, TypeVar, cast

import grpc
from google.protobuf.message import Message
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from ndwire import errors
from ndwire._info import Stats

Result = TypeVar("Result")
Reply = TypeVar("Reply", bound=Message)

_SERVICE = "/ndwire.v1.TensorService/"
# The waits between attempts. Together they outlast gRPC's own pause between reconnections.
_BACKOFF_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8)
# gRPC takes milliseconds as 32-bit integers.
_LONGEST_SECONDS = 2e6
# How gRPC words an unanswered ping, and an unanswered connection.
_SILENCE = ("ping timeout", "keepalive", "timed out", "timeout occurred")
_BY_CODE: dict[str, type[errors.Error]] = {
    kind.code: kind for kind in errors.Error.__subclasses__()
}


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, Real) or not float(timeout) > 0:
        raise errors.InvalidArgument(
            f"timeout must be a positive number of seconds, not {errors.quote(timeout)}"
        )
    return float(timeout)


class Deadline:
    """The end of a call's time, which all of its RPCs and their retries share."""

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = math.inf if timeout is None else check_timeout(timeout)
        self._end = time.monotonic() + self.timeout

    @property
    def left(self) -> float:
        return max(self._end - time.monotonic(), 0.0)

    def for_grpc(self) -> float | None:
        return None if self.timeout > _LONGEST_SECONDS else self.left


def _channel_options(timeout: float) -> list[tuple[str, int]]:
    whole = max(int(min(timeout, _LONGEST_SECONDS) * 1000), 200)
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


class Transport:
    def __init__(self, address: str, timeout: float) -> None:
        self.address = address
        self._timeout = check_timeout(timeout)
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
        return reply.FromString(self._retry(lambda: self._unary(name, payload, deadline), deadline))

    def upload(self, frames: Callable[[], Iterable[bytes]], deadline: Deadline) -> bytes:
        def attempt() -> bytes:
            method = self._method("Upload", "stream_unary")
            return self._came(method(map(self._went, frames()), timeout=deadline.for_grpc()))

        return self._retry(attempt, deadline)

    def download(
        self, request: Message, read: Callable[[Iterator[bytes]], None], deadline: Deadline
    ) -> None:
        def attempt() -> None:
            method = self._method("Download", "unary_stream")
            stream = method(self._went(request.SerializeToString()), timeout=deadline.for_grpc())
            try:
                read(map(self._came, stream))
            finally:
                stream.cancel()

        self._retry(attempt, deadline)

    def _unary(self, name: str, payload: bytes, deadline: Deadline) -> bytes:
        method = self._method(name, "unary_unary")
        return self._came(method(self._went(payload), timeout=deadline.for_grpc()))

    def _went(self, frame: bytes) -> bytes:
        with self._lock:
            self._sent += len(frame)
        return frame

    def _came(self, frame: bytes) -> bytes:
        with self._lock:
            self._received += len(frame)
        return frame

    def _method(self, name: str, shape: str) -> Any:
        """Counts one round trip, and opens the channel for the first."""
        if self._pid not in (0, os.getpid()):
            raise errors.Unavailable(
                "this client was in use before a fork, which a gRPC channel does not survive; "
                "start child processes with spawn"
            )
        with self._lock:
            if self._closed:
                raise errors.Cancelled("the client is closed")
            if self._channel is None:
                self._channel = grpc.insecure_channel(self.address, _channel_options(self._timeout))
                self._pid = os.getpid()
            if name not in self._methods:
                self._methods[name] = getattr(self._channel, shape)(_SERVICE + name)
            self._round_trips += 1
            return self._methods[name]

    def _retry(self, attempt: Callable[[], Result], deadline: Deadline) -> Result:
        """Every RPC is safe to repeat, so it is while the server is away or busy."""
        for pause in itertools.chain(_BACKOFF_SECONDS, [math.inf]):
            try:
                return attempt()
            except grpc.RpcError as cause:
                failure = self._translate(cause, deadline)
            except ValueError:
                # gRPC's word for a channel that another thread has just closed.
                if not self._closed:
                    raise
                failure = errors.Cancelled("the client is closed")
            away = isinstance(failure, errors.Unavailable) and failure.reason is None
            if not (away or failure.reason == "SERVER_BUSY") or pause >= deadline.left:
                break
            time.sleep(pause * random.uniform(0.8, 1.0))
        raise failure

    def _translate(self, cause: grpc.RpcError, deadline: Deadline) -> errors.Error:
        code, details = cause.code().name, cause.details() or ""
        kind = _BY_CODE.get(code, errors.Error)
        if reason := _reason(cause):
            return errors.REASONS.get(reason, [kind])[0](details, reason)
        if self._closed:
            return errors.Cancelled("the client is closed")
        if kind is errors.DeadlineExceeded:
            return kind(f"the call did not finish within its timeout of {deadline.timeout:g} s")
        if kind is errors.Unavailable and any(sign in details.lower() for sign in _SILENCE):
            return errors.DeadlineExceeded(
                f"the server at {self.address} gave no sign of life for {self._timeout:g} s"
            )
        # gRPC's text is a chain of causes, of which the last says the most.
        why = " ".join(details.rpartition(": ")[2].split())
        if kind in (errors.Unavailable, errors.Cancelled):
            return errors.Unavailable(
                f"cannot reach a server at {self.address} ({why}); is `ndwire serve` running?"
            )
        if code == "UNIMPLEMENTED":
            return errors.Error(f"the server at {self.address} is not an ndwire server ({why})")
        return kind(f"{self.address} answered {code}: {details}")


def _reason(cause: grpc.RpcError) -> str:
    info = error_details_pb2.ErrorInfo()
    status = rpc_status.from_call(cast(grpc.Call, cause))
    for detail in status.details if status else ():
        if detail.Unpack(info) and info.domain == "ndwire":
            return str(info.reason)
    return ""
