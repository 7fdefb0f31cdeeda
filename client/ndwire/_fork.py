"""Keeps every thread out of gRPC's core while the process forks.

gRPC prepares itself for a fork only if no thread is inside it. Otherwise the child inherits waiters
whose stacks are gone, and aborts when it wakes one. A channel with a stream or a future under way
has one thread that waits there for events, and runs their callbacks. So before a fork, each channel
is given a callback that blocks until the fork is over. No RPC is disturbed.
"""

import os
import threading
import weakref
from contextlib import suppress
from typing import Any

import grpc

from ndwire.errors import Unavailable

_PAUSE_SECONDS = 5.0
# gRPC reads it as it is imported. If it is on, gRPC pauses those threads itself, within a second.
_SUPPORT = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "").lower()
_IS_ON, _IS_OFF = _SUPPORT in ("1", "true", "yes"), _SUPPORT in ("0", "false", "no")


class _ForkGuard:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Is held to open or close a channel, to start an RPC, and throughout a fork.

        It is reentrant, since a signal handler may close a client in the middle of anything.
        """
        self.channels: weakref.WeakSet[grpc.Channel] = weakref.WeakSet()
        self._forked = threading.Event()
        self._child_fault = ""
        """Why a child of the fork under way will be unable to use gRPC."""
        self._fault = ""
        """Why this process is."""

    def check(self) -> None:
        """Raises if this process is a child in which gRPC would hang or abort."""
        if self._fault:
            raise Unavailable(
                f"gRPC cannot be used after this fork, since {self._fault}; start child processes "
                'with multiprocessing.get_context("spawn") or "forkserver"'
            )

    def before(self) -> None:
        self.lock.acquire()
        self._forked = threading.Event()
        self._child_fault = "the parent's threads could not be paused for it"
        if _IS_OFF and self.channels:
            self._child_fault = "GRPC_ENABLE_FORK_SUPPORT is off"
        elif _IS_ON or all(map(self._pause, list(self.channels))):
            self._child_fault = ""

    def after_in_parent(self) -> None:
        self._forked.set()
        self.lock.release()

    def after_in_child(self) -> None:
        self.lock, self.channels = threading.RLock(), weakref.WeakSet()
        self._fault = self._fault or self._child_fault

    def _pause(self, channel: grpc.Channel) -> bool:
        """Blocks the channel's event thread until the fork is over. Returns whether it did."""
        paused, forked = threading.Event(), self._forked

        def block() -> None:
            paused.set()
            forked.wait()

        # A closed channel has no thread.
        with suppress(ValueError):
            # Its deadline has passed, so it ends at once, at times before it has its callback.
            start: Any = channel.unary_unary("/grpc.health.v1.Health/Check").future
            expired = start(b"", timeout=-1)
            while not expired.add_callback(block):
                expired = start(b"", timeout=-1)
            return paused.wait(_PAUSE_SECONDS)
        return True


GUARD = _ForkGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=GUARD.before,
        after_in_parent=GUARD.after_in_parent,
        after_in_child=GUARD.after_in_child,
    )
