"""Waiting for a worker's thread, for as long as anybody wants the result."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event
from typing import TypeVar

from ndwire.errors import error

Result = TypeVar("Result")

_POLL_SECONDS = 0.05


def run_queued(threads: ThreadPoolExecutor, task: Callable[[], Result], cancelled: Event) -> Result:
    """A task that is cancelled before its turn leaves at once, and lets go of its tensors."""
    tasks = [task]
    # Each is popped from its list, so that neither the queue nor an exception keeps it alive.
    futures = [threads.submit(lambda: tasks.pop()())]
    while not wait(futures, _POLL_SECONDS).done:
        if cancelled.is_set() and futures[0].cancel():
            tasks.clear()
            raise error("CANCELLED", "the work was cancelled while it was queued")
    return futures.pop().result()
