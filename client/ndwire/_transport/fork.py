"""A gRPC channel that keeps every thread out of gRPC's core while the process forks.

gRPC prepares itself for a fork only if no thread is inside it. Otherwise the child inherits waiters
whose stacks are gone, and aborts when it wakes one. Two kinds of thread wait there:

- A channel's event thread serves its streams and futures, and runs their callbacks. It is given a
  callback that blocks until the fork is over, which disturbs no RPC.
- A thread in a blocking call, which takes half as long as a future. The fork waits for it briefly,
  and then breaks the connection, so that the call is retried as a future.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import grpc

from ndwire._transport import failures
from ndwire.errors import Unavailable

_CALL_SECONDS, _PAUSE_SECONDS, _POLL_SECONDS = 1.0, 5.0, 0.001
# gRPC reads this variable once, when it is imported, so a later change would not count.
_SUPPORT = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower()


class ForkSafeChannel:
    """A gRPC channel that can be paused for a fork. It is opened at its first use.

    A `cardinality` is the name of one of gRPC's four kinds of method, such as "unary_stream".
    """

    def __init__(self, open_channel: Callable[[], grpc.Channel]) -> None:
        self.pid = 0
        """The process that opened it."""
        self._open = open_channel
        self._channel: grpc.Channel | None = None
        self._stubs: dict[str, Any] = {}
        self._is_closed = False
        self._may_block = True
        self._blocked: set[int] = set()
        """The threads that are in blocking calls."""

    def start(self, path: str, cardinality: str, request: object, **options: Any) -> Any:
        """Starts an RPC, and returns its stream of responses, or the future of its only one."""
        with _GUARD.lock:
            stub = self._stub(path, cardinality)
            return getattr(stub, "future", stub)(request, **options)

    def call(self, path: str, cardinality: str, request: object, **options: Any) -> Any:
        """Makes a blocking RPC, and returns its only response.

        Returns None once a fork has had to interrupt such a call. The caller must then use `start`.
        """
        thread = threading.get_ident()
        try:
            with _GUARD.lock:
                if not self._may_block:
                    return None
                stub = self._stub(path, cardinality)
                self._blocked.add(thread)
            return stub(request, **options)
        except ValueError:
            # A fork has closed the channel just before the call began.
            if self._may_block:
                raise
            return None
        finally:
            self._blocked.discard(thread)

    def close(self) -> None:
        with _GUARD.lock:
            self._is_closed = True
            if self.pid == os.getpid():
                self._disconnect()

    def pause(self, forked: threading.Event) -> bool:
        """Keeps its threads out of gRPC until the event is set. Returns whether that worked."""
        if not self._calls_end(_CALL_SECONDS):
            self._may_block = False
            self._disconnect()
        if not self._channel:
            return self._calls_end(_PAUSE_SECONDS)
        paused = threading.Event()

        def block() -> None:
            paused.set()
            forked.wait()

        while True:
            # This RPC exists only to run `block` on the event thread. It has already expired, so it
            # may end before the callback is added, and is then made again.
            expired = self.start("/grpc.health.v1.Health/Check", "unary_unary", b"", timeout=-1)
            if expired.add_callback(block):
                return paused.wait(_PAUSE_SECONDS)

    def _stub(self, path: str, cardinality: str) -> Any:
        if self._is_closed:
            raise failures.closed()
        if self._channel is None:
            _GUARD.check()
            self._channel, self.pid = self._open(), os.getpid()
            _GUARD.add(self)
        if path not in self._stubs:
            self._stubs[path] = getattr(self._channel, cardinality)(path)
        return self._stubs[path]

    def _disconnect(self) -> None:
        channel, self._channel, self._stubs = self._channel, None, {}
        if channel:
            channel.close()

    def _calls_end(self, seconds: float) -> bool:
        """Waits for other threads' blocking calls, and returns whether they ended in time."""
        end = time.monotonic() + seconds
        # If this thread is listed, a signal handler is forking, and it is outside gRPC meanwhile.
        while self._blocked - {threading.get_ident()}:
            if time.monotonic() > end:
                return False
            time.sleep(_POLL_SECONDS)
        return True


class _ForkGuard:
    """The process's open channels, and its handlers for a fork."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held to open or close a channel, to start an RPC, and throughout a fork.

        It is reentrant, since a signal handler may close a client while its thread holds this.
        """
        self._channels: weakref.WeakSet[ForkSafeChannel] = weakref.WeakSet()
        self._forked = threading.Event()
        self._has_connected = False
        self._are_paused = True
        self._fault = ""
        """Why gRPC would hang or abort in this process."""

    def add(self, channel: ForkSafeChannel) -> None:
        self._channels.add(channel)
        self._has_connected = True

    def check(self) -> None:
        """Raises if a fork has left gRPC unusable in this process."""
        if self._fault:
            raise Unavailable(
                f"gRPC cannot be used after this fork, since {self._fault}; start child processes "
                'with multiprocessing.get_context("spawn") or "forkserver"'
            )

    def before(self) -> None:
        self.lock.acquire()
        # Ctrl-C may cut this short, and the fork then goes ahead.
        self._forked, self._are_paused = threading.Event(), False
        self._are_paused = all(channel.pause(self._forked) for channel in list(self._channels))

    def after_in_parent(self) -> None:
        self._forked.set()
        self.lock.release()

    def after_in_child(self) -> None:
        if self._has_connected and _SUPPORT in ("0", "false", "no"):
            self._fault = "GRPC_ENABLE_FORK_SUPPORT is off"
        elif not self._are_paused:
            self._fault = "the parent's threads could not be paused for it"
        self.lock, self._channels = threading.RLock(), weakref.WeakSet()


_GUARD = _ForkGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_GUARD.after_in_child)
    # If it is set, gRPC either pauses its event threads itself, or does nothing at a fork.
    if not _SUPPORT:
        os.register_at_fork(before=_GUARD.before, after_in_parent=_GUARD.after_in_parent)
