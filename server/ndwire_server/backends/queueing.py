"""Waiting for a worker's thread or core, for as long as anybody wants the result."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Event, Lock
from typing import TypeVar

from ndwire.errors import Error, error
from ndwire_server.base.meter import METER

Result = TypeVar("Result")

_POLL_SECONDS = 0.05


def _gave_up() -> Error:
    return error("CANCELLED", "the work was cancelled while it was queued")


class Turns:
    """Lets a few threads work at once, in the order that they came."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: deque[Event] = deque()
        self._lock = Lock()

    @contextmanager
    def take(self, cancelled: Event) -> Iterator[None]:
        with self._lock:
            if turn := None if self._free else Event():
                self._waiting.append(turn)
            else:
                self._free -= 1
        if turn:
            with METER.timing("queue"):
                self._await(turn, cancelled)
        try:
            yield
        finally:
            with self._lock:
                if self._waiting:
                    self._waiting.popleft().set()
                else:
                    self._free += 1

    def _await(self, turn: Event, cancelled: Event) -> None:
        while not turn.wait(_POLL_SECONDS):
            with self._lock:
                if cancelled.is_set() and not turn.is_set():
                    self._waiting.remove(turn)
                    raise _gave_up()


def run_queued(threads: ThreadPoolExecutor, task: Callable[[], Result], cancelled: Event) -> Result:
    """A task that is cancelled before its turn leaves at once, and lets go of its tensors."""
    tasks, began = [task], time.monotonic()

    def start() -> Result:
        METER.spent("queue", time.monotonic() - began)
        return tasks.pop()()

    # Each is popped from its list, so that neither the queue nor an exception keeps it alive.
    futures = [threads.submit(start)]
    while not wait(futures, _POLL_SECONDS).done:
        if cancelled.is_set() and futures[0].cancel():
            tasks.clear()
            raise _gave_up()
    return futures.pop().result()
