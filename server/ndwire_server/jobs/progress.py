"""How fast an unfinished job is going, and what holds it up."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ndwire.errors import Error

RETRY_SECONDS = 1.0
# A job is reported as held up once it has been short of memory for this long.
_MEMORY_WAIT_SECONDS = 60.0
# The estimate of the time left goes by this many of a job's latest units.
_RECENT_UNITS = 64


class JobStatus(NamedTuple):
    seconds_left: float | None = None
    obstacle: Error | None = None
    """What holds the job up."""


@dataclass
class Progress:
    """What is known of a job in this run of the server."""

    samples: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_RECENT_UNITS))
    """Times, and how many items were done by each."""
    obstacle: Error | None = None
    retry_at: float = 0
    is_serial: bool = False
    """Its items have been short of memory, so only one unit of them runs at a time."""
    short_of_memory_since: float | None = None
    pause_at: float = math.inf
    """Items from this index on wait for the job's results to be written to its output."""
    output_obstacle: Error | None = None

    def advance(self, done: int) -> None:
        """Records that `done` items are done, which ends any wait of the job."""
        self.samples.append((time.monotonic(), done))
        self.obstacle, self.retry_at, self.short_of_memory_since = None, 0, None

    def hold_up(self, cause: Error, running: int) -> None:
        """Has the job wait before it is tried again, given how many of its units are running."""
        now = time.monotonic()
        self.retry_at = now + RETRY_SECONDS
        if cause.reason == "MEMORY_BUSY":
            if running > 1 or not self.is_serial:
                self.is_serial, self.retry_at = True, 0
            # Memory usually comes back as other work ends, and nobody needs to act.
            self.short_of_memory_since = self.short_of_memory_since or now
            if now - self.short_of_memory_since < _MEMORY_WAIT_SECONDS:
                return
        self.obstacle = cause
        self.samples.clear()

    def seconds_left(self, items: int) -> float | None:
        """Estimates the time until `items` are done. None means that there is no rate yet."""
        if len(self.samples) < 2:
            return None
        (began, before), (_, done) = self.samples[0], self.samples[-1]
        return (items - done) * (time.monotonic() - began) / (done - before)
