"""Orders the tasks in Dask's queues fairly among tenants, by start-time fair queueing.

This decides which task a worker starts next. The worker's own scheduler then shares its cores.
"""

import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ndwire_server.backends.dask.task import Task
from ndwire_server.scheduler.fair_queue import length_class

# Work that has had no turn yet starts this far before the rest, in seconds over weight.
_HEAD_START = 1e-3


class Rank(NamedTuple):
    """A task's place in Dask's queues."""

    priority: float
    """Dask starts the highest first."""
    flow: int
    """It is the same for one tenant's tasks of about one length, which run in order."""


class Priorities:
    """Ranks each task by its virtual start time among those under way."""

    def __init__(self) -> None:
        self._open: dict[object, tuple[str, int, float, float]] = {}
        """The tenant, the flow, and the virtual start and end of each task that is under way."""
        self._lock = threading.Lock()

    @contextmanager
    def rank(self, task: Task, seconds: float) -> Iterator[Rank]:
        """Ranks a task that should take that long, for as long as it is under way."""
        kind = "job" if task.is_job else length_class(seconds)
        flow, key = zlib.crc32(f"{kind} {task.tenant}".encode()), object()
        with self._lock:
            others = self._open.values()
            first = min((start for _, _, start, _ in others), default=0.0) - _HEAD_START
            start = max((end for _, each, _, end in others if each == flow), default=first)
            # A tenant's flows share its weight.
            flows = {each for tenant, each, _, _ in others if tenant == task.tenant} | {flow}
            end = start + seconds * len(flows) / task.weight
            self._open[key] = task.tenant, flow, start, end
        try:
            yield Rank(-start, flow)
        finally:
            with self._lock:
                del self._open[key]
