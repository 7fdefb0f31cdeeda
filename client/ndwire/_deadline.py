"""Deadlines and cancellation for the SDK's blocking calls."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from numbers import Real

from ndwire.errors import Cancelled, DeadlineExceeded, InvalidArgument, quote

# gRPC takes milliseconds as 32-bit integers.
LONGEST_SECONDS = 2e6


class AbortSignal:
    """Cancels a blocking call from another thread, as `ndwire.aio` does for a cancelled task."""

    def __init__(self) -> None:
        self.fired = False
        self.callbacks: set[Callable[[], object]] = set()
        self.lock = threading.Lock()

    def fire(self) -> None:
        with self.lock:
            self.fired = True
            callbacks = list(self.callbacks)
        for callback in callbacks:
            callback()

    @contextmanager
    def subscribe(self, callback: Callable[[], object]) -> Iterator[None]:
        """Calls `callback` if the signal fires during a `with` block, or has already fired."""
        with self.lock:
            self.callbacks.add(callback)
        try:
            if self.fired:
                callback()
            yield
        finally:
            with self.lock:
                self.callbacks.discard(callback)


_NO_SUBSCRIPTION = nullcontext()
ABORT: ContextVar[AbortSignal | None] = ContextVar("ndwire.abort", default=None)
"""The signal that deadlines made in this context obey."""


def check_timeout(timeout: float) -> float:
    if not isinstance(timeout, Real) or not float(timeout) > 0:
        raise InvalidArgument(f"timeout must be a positive number of seconds, not {quote(timeout)}")
    return float(timeout)


class Deadline:
    """The time limit and abort signal of one call, which all its RPCs and retries share.

    With `abortable=False` it ignores the signal, as cleanup after a cancellation must.
    """

    def __init__(self, timeout: float | None = None, abortable: bool = True) -> None:
        self.timeout = math.inf if timeout is None else check_timeout(timeout)
        self.abort = ABORT.get() if abortable else None
        self._end = time.monotonic() + self.timeout

    @property
    def remaining(self) -> float:
        """The seconds left, which are infinite if there is no timeout."""
        return max(self._end - time.monotonic(), 0.0)

    def for_grpc(self) -> float | None:
        """Returns the seconds left as gRPC's `timeout`, or None if it is too long for gRPC."""
        return None if self.timeout > LONGEST_SECONDS else self.remaining

    def exceeded(self) -> DeadlineExceeded:
        """Returns the error to raise when the time is up."""
        return DeadlineExceeded(f"the call did not finish within its timeout of {self.timeout:g} s")

    def check_abort(self) -> None:
        """Raises `Cancelled` if the call has been aborted."""
        if self.abort and self.abort.fired:
            raise Cancelled("the call was cancelled")

    def on_abort(self, callback: Callable[[], object]) -> AbstractContextManager[None]:
        """Returns a context in which an abort calls `callback`, to interrupt a wait."""
        return self.abort.subscribe(callback) if self.abort else _NO_SUBSCRIPTION
