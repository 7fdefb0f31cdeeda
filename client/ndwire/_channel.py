"""The gRPC channel: its options, its life, and its failures as exceptions."""

import os
from functools import partial
from typing import Any, NamedTuple, cast

import grpc
from grpc_status import rpc_status

from ndwire import errors
from ndwire._credentials import Credentials
from ndwire._deadline import LONGEST_SECONDS, Deadline
from ndwire._fork import ForkSafeChannel
from ndwire.wire.services import PATHS
from ndwire.wire.status import exception_for, read_status

# How gRPC words an unanswered ping, and an unanswered connection.
_SILENCE = ("ping timeout", "keepalive", "timed out", "timeout occurred")
_NOBODY = ("connection refused", "resolv", "unreachable", "no route")


def _options(timeout: float) -> list[tuple[str, int]]:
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


def _open(address: str, timeout: float, tls: grpc.ChannelCredentials | None) -> grpc.Channel:
    options = _options(timeout)
    if tls:
        return grpc.secure_channel(address, tls, options)
    return grpc.insecure_channel(address, options)


class Method(NamedTuple):
    """An RPC of a channel, with the metadata that it is sent with."""

    channel: ForkSafeChannel
    path: str
    shape: str
    metadata: tuple[tuple[str, str], ...]

    def __call__(self, request: object, timeout: float | None = None) -> Any:
        """Starts it, and returns its stream of responses, or the future of its only one."""
        channel, path, shape, metadata = self
        return channel.start(path, shape, request, timeout=timeout, metadata=metadata)


def invoke(method: Method, request: object, deadline: Deadline) -> Any:
    """Waits for an RPC's only response."""
    channel, path, shape, metadata = method
    if not deadline.abort:
        reply = channel.call(path, shape, request, timeout=deadline.for_grpc(), metadata=metadata)
        if reply is not None:
            return reply
    # A future can be cancelled from another thread, but takes a thread of gRPC's to complete.
    future = method(request, deadline.for_grpc())
    try:
        with deadline.on_abort(future.cancel):
            return future.result()
    except grpc.FutureCancelledError:
        raise errors.Cancelled("the call was cancelled") from None
    finally:
        future.cancel()


class Channel:
    """It is opened at its first use."""

    def __init__(self, address: str, timeout: float, credentials: Credentials) -> None:
        self.address = address
        self.timeout = timeout
        self.has_tls = credentials.channel is not None
        self.is_closed = False
        self._credentials = credentials
        self._channel = ForkSafeChannel(partial(_open, address, timeout, credentials.channel))

    @property
    def is_inherited(self) -> bool:
        """Whether it was opened by a process that this one is a fork of."""
        return self._channel.pid not in (0, os.getpid())

    def close(self) -> None:
        self.is_closed = True
        self._channel.close()

    def method(self, name: str, shape: str, is_repeat: bool = False) -> Method:
        """It takes and gives serialised messages. `shape` is such as "unary_stream"."""
        if self.is_closed:
            raise errors.Cancelled("the client is closed")
        metadata = self._credentials.metadata + (("ndwire-retry", "1"),) * is_repeat
        return Method(self._channel, PATHS[name], shape, metadata)

    def translate(self, cause: grpc.RpcError, deadline: Deadline) -> errors.Error:
        code, details = cause.code().name, cause.details() or ""
        kind = exception_for(code)
        if reported := _reported(cause):
            return reported
        if self.is_closed:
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
