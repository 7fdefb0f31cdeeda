"""Times the steps and the compiling that a thread does for work that is being profiled."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ndwire.ops.record import Step
from ndwire_server.base.tally import Activity, Tally
from ndwire_server.base.timing import Timing


class Stopwatch:
    """Gives each activity its own time, without that of its waits and of the activities in it."""

    def __init__(self, timing: Timing, tally: Tally, device: str) -> None:
        self.tally, self.device = tally, device
        self.is_compiling = False
        self._timing, self._counted = timing, 0.0

    def start(self) -> tuple[float, float]:
        """Returns what `stop` needs."""
        timing = self._timing
        return self._counted + timing.queue + timing.transfer, time.monotonic()

    def stop(self, activity: Activity, started: tuple[float, float]) -> None:
        now, timing, (before, start) = time.monotonic(), self._timing, started
        own = max(now - start - (self._counted + timing.queue + timing.transfer - before), 0.0)
        self._counted += own
        self.tally.add(activity, start, now, own)

    @contextmanager
    def timing(self, activity: Activity) -> Iterator[None]:
        started = self.start()
        try:
            yield
        finally:
            self.stop(activity, started)


class _Current(threading.local):
    stopwatch: Stopwatch | None = None


current = _Current()


@contextmanager
def measuring(timing: Timing, device: str = "cpu") -> Iterator[None]:
    """Says that this thread works for `timing` meanwhile, whether or not that has a tally."""
    outer = current.stopwatch
    current.stopwatch = Stopwatch(timing, timing.tally, device) if timing.tally else None
    try:
        yield
    finally:
        current.stopwatch = outer


def labels_of(steps: Sequence[Step]) -> tuple[str, ...]:
    return tuple(filter(None, dict.fromkeys([step.label for step in steps])))


@contextmanager
def compiling(name: str, steps: Sequence[Step] = ()) -> Iterator[list[Step]]:
    """Times some compiling, if this thread's work is profiled and is not compiling already.

    It yields a list, for steps that are known only afterwards.
    """
    later: list[Step] = []
    if not (stopwatch := current.stopwatch) or stopwatch.is_compiling:
        yield later
        return
    stopwatch.is_compiling, started = True, stopwatch.start()
    try:
        yield later
    finally:
        stopwatch.is_compiling = False
        stopwatch.stop(Activity("compile", name, labels=labels_of([*steps, *later])), started)


@contextmanager
def compiling_for(
    deliver: Callable[[Tally], None] | None, name: str, steps: Sequence[Step]
) -> Iterator[None]:
    """Times compiling that some work asked for, on that work's thread or in the background."""
    start = time.monotonic()
    with compiling(name, steps):
        yield
    if deliver and not current.stopwatch:
        tally, end = Tally(), time.monotonic()
        tally.add(Activity("background", name, labels=labels_of(steps)), start, end, end - start)
        deliver(tally)
