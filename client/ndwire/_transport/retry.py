"""The one retry policy: which failures may pass, and how long to pause before the next try."""

import math
import random
import time
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import TypeAlias, TypeVar

from ndwire._deadline import Deadline
from ndwire.errors import DeadlineExceeded, Error, SessionLost, Unavailable

Result = TypeVar("Result")


class Transient(Enum):
    """A kind of failure that another try may get past."""

    UNREACHABLE = auto()
    """The server cannot be reached, or is stopping."""
    SILENT = auto()
    """The server has given no sign of life for the client's timeout."""
    BUSY = auto()
    """The server has too many requests or sessions."""
    MEMORY = auto()
    """Other clients' tensors are in the way."""
    SESSION_LOST = auto()


RetryBudget: TypeAlias = dict[Transient, float]
"""The kinds of failure to retry, each with the seconds to keep trying after its first.

For `SESSION_LOST` the number is a count of retries instead.
"""

RECONNECT_SECONDS = 1.5
"""How long an unreachable server is retried. It outlasts gRPC's pause between reconnections."""
WHILE_MEMORY_IS_BUSY: RetryBudget = {Transient.MEMORY: 10.0}

_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_MEMORY_PAUSE = 0.05, 0.8, 2.0


def through_restarts(seconds: float) -> RetryBudget:
    """Returns a budget that retries every kind of failure, even a restart, for `seconds`.

    It suits only work that can start again from nothing.
    """
    # A session that is lost again and again belongs to a remote operand, and is gone for good.
    return dict.fromkeys(Transient, seconds) | {Transient.SESSION_LOST: 3}


def classify(failure: Error) -> Transient | None:
    """Returns the kind of a transient failure, or None if another try would fail too."""
    if isinstance(failure, SessionLost):
        return Transient.SESSION_LOST
    if failure.reason == "SERVER_BUSY":
        return Transient.BUSY
    # The server gives no hint of when to try again if the caller's own session is in the way.
    if failure.reason == "MEMORY_BUSY" and failure.retry_after:
        return Transient.MEMORY
    if failure.reason in (None, "SHUTTING_DOWN", "STREAM_ENDED"):
        if isinstance(failure, Unavailable):
            return Transient.UNREACHABLE
        if isinstance(failure, DeadlineExceeded):
            return Transient.SILENT
    return None


class Backoff:
    """Exponential backoff with jitter, for one series of failures."""

    def __init__(self, budget: RetryBudget) -> None:
        self._budget = budget
        self._counts = Counter[Transient]()
        self._began: dict[Transient, float] = {}

    def pause_after(self, failure: Error) -> float | None:
        """Returns the seconds to wait before the next try, or None if the budget allows none."""
        kind, now = classify(failure), time.monotonic()
        if kind not in self._budget:
            return None
        count, began = self._counts[kind], self._began.setdefault(kind, now)
        if (count if kind is Transient.SESSION_LOST else now - began) >= self._budget[kind]:
            return None
        self._counts[kind] += 1
        doubled = _FIRST_PAUSE * 2 ** min(count, 16)
        if kind is Transient.MEMORY:
            # Full jitter, so that requests that compete for memory do not collide again.
            pause = random.uniform(0, min(2 * doubled, _LONGEST_MEMORY_PAUSE))
        else:
            pause = min(doubled / 2, _LONGEST_PAUSE) if count else 0
        return max(pause, failure.retry_after or 0) * random.uniform(1, 1.25)


def retry(attempt: Callable[[], Result], budget: RetryBudget, deadline: Deadline) -> Result:
    """Calls `attempt` until it succeeds, or fails in a way that the budget does not cover."""
    backoff = None
    while True:
        try:
            return attempt()
        except Error as failure:
            if failure.__suppress_context__:
                # Dask has exceptions pickled with their contexts, and gRPC's cannot be.
                failure.__context__ = None
            backoff = backoff or Backoff(budget)
            if (pause := backoff.pause_after(failure)) is None:
                raise
            deadline.check_abort()
            if pause >= deadline.remaining:
                # An unlimited budget ends only at the deadline, so that is the error to report.
                if math.inf in budget.values() and not isinstance(failure, DeadlineExceeded):
                    raise DeadlineExceeded(f"{deadline.exceeded()}: {failure}") from None
                raise
        time.sleep(pause)
        deadline.check_abort()
