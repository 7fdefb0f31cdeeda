"""The gRPC channel: its options, its life, and the RPCs that are started on it."""

import os
from functools import partial
from typing import Any

import grpc

from ndwire._deadline import LONGEST_SECONDS, Deadline
from ndwire._transport import failures
from ndwire._transport.carrier import Rpc
from ndwire._transport.credentials import Credentials
from ndwire._transport.fork import ForkSafeChannel
from ndwire.errors import Cancelled, Error
from ndwire.wire.address import grpc_target
from ndwire.wire.services import PATHS


def _options(timeout: float) -> list[tuple[str, int | str]]:
    """Returns gRPC's channel options for a client with that `connect(timeout=)`."""
    milliseconds = max(int(min(timeout, LONGEST_SECONDS) * 1000), 200)
    return [
        # http_proxy would otherwise apply to loopback too.
        ("grpc.enable_http_proxy", 0),
        # gRPC's own retries stop at 256 KiB, and keep a copy of each request.
        ("grpc.enable_retries", 0),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 400),
        # Despite its name, this is how long a connection may take to open.
        ("grpc.min_reconnect_backoff_ms", milliseconds),
        # Pings find a dead connection. They say nothing of a server behind a proxy.
        ("grpc.keepalive_time_ms", milliseconds // 2),
        ("grpc.keepalive_timeout_ms", milliseconds // 2),
        ("grpc.http2.ping_timeout_ms", milliseconds // 2),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def _open(target: str, timeout: float, tls: grpc.ChannelCredentials | None) -> grpc.Channel:
    options = _options(timeout)
    if target.startswith("unix:"):
        # The name that a certificate must have. gRPC would otherwise use the path.
        options.append(("grpc.default_authority", "localhost"))
    if tls:
        return grpc.secure_channel(target, tls, options)
    return grpc.insecure_channel(target, options)


class Channel:
    """A gRPC channel for serialised messages, which is opened at its first use.

    A `cardinality` is the name of one of gRPC's four kinds of method, such as "unary_stream".
    """

    def __init__(self, address: str, timeout: float, credentials: Credentials) -> None:
        self.address = address
        self.timeout = timeout
        self.credentials = credentials
        self.is_closed = False
        opener = partial(_open, grpc_target(address), timeout, credentials.channel)
        self._channel = ForkSafeChannel(opener)

    @property
    def is_inherited(self) -> bool:
        """Whether it was opened by a process that this one is a fork of."""
        return self._channel.pid not in (0, os.getpid())

    def close(self) -> None:
        self.is_closed = True
        self._channel.close()

    def start(self, rpc: Rpc, cardinality: str, request: object) -> Any:
        """Starts an RPC, and returns its stream of responses, or the future of its only one."""
        return self._channel.start(
            PATHS[rpc.method], cardinality, request, **self._call_options(rpc)
        )

    def call(self, rpc: Rpc, cardinality: str, request: object) -> Any:
        """Makes an RPC, and waits for its only response."""
        if not rpc.deadline.abort:
            reply = self._channel.call(
                PATHS[rpc.method], cardinality, request, **self._call_options(rpc)
            )
            if reply is not None:
                return reply
        # A future is slower, as one of gRPC's threads completes it, but an abort can cancel it.
        future = self.start(rpc, cardinality, request)
        try:
            with rpc.deadline.on_abort(future.cancel):
                return future.result()
        except grpc.FutureCancelledError:
            raise Cancelled("the call was cancelled") from None
        finally:
            future.cancel()

    def translate(self, cause: grpc.RpcError, deadline: Deadline) -> Error:
        """Converts a gRPC error to the SDK's exception."""
        # A failed future is its own exception. Its traceback would make a reference cycle, which
        # would keep the callers' arrays alive.
        cause.with_traceback(None)
        if failure := failures.reported(cause):
            return failure
        if self.is_closed:
            return failures.closed()
        if cause.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return deadline.exceeded()
        return failures.from_network(cause, self.address, self.timeout)

    def _call_options(self, rpc: Rpc) -> dict[str, object]:
        metadata = self.credentials.metadata + (("ndwire-retry", "1"),) * rpc.is_repeat
        if rpc.headers:
            metadata += rpc.headers.metadata()
        return {"timeout": rpc.deadline.for_grpc(), "metadata": metadata}
