"""Makes the checking, lowering and compiling of a function share the CPU and the host's memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ndwire.errors import error
from ndwire_server.backends.interface import Turn
from ndwire_server.base.allowance import Allowance
from ndwire_server.base.context import RunContext
from ndwire_server.base.timing import Span
from ndwire_server.scheduler.scheduler import Scheduler

# The queue corrects this guess once work has taken much longer.
_GUESSED_SECONDS = 0.05
# Most functions need less than the first, and so are not refused while other work fills the memory.
_UNCOUNTED_BYTES, _STEP_BYTES = 4 << 20, 1 << 20


class Preparation(Allowance):
    """One call's allowance. Its memory stays reserved until it is closed.

    It never waits for memory, since two that had each reserved some could wait for each other.
    """

    def __init__(self, scheduler: Scheduler, context: RunContext) -> None:
        self._scheduler, self._context = scheduler, context
        self._turn: Turn | None = None
        self._reservations = ExitStack()
        self._used, self._room = 0, _UNCOUNTED_BYTES

    @contextmanager
    def running(self) -> Iterator[None]:
        """Waits for a turn on the CPU, and has it for the block."""
        self._turn = self._scheduler.cpu_turn(self._context, _GUESSED_SECONDS)
        try:
            with Span(self._context.timing, "compute", "preparing a function", "cpu"):
                yield
        finally:
            self._turn.end()

    def checkpoint(self) -> None:
        if self._turn and self._turn.must_yield and not self._turn.has_ended:
            self._turn.give_way()
        if self._context.cancelled.is_set():
            raise error("CANCELLED", "the call was cancelled while its function was prepared")

    def spend(self, nbytes: int) -> None:
        if (lack := self._used + nbytes - self._room) > 0:
            size, memory = max(lack, _STEP_BYTES), self._scheduler.memory
            room = memory.reserve_or_refuse(size, "lowering the model", self._context.tenant)
            self._reservations.enter_context(room)
            self._room += size
        self._used += nbytes

    @contextmanager
    def paused(self) -> Iterator[None]:
        assert self._turn
        self._turn.end()
        self.close()
        try:
            yield
        finally:
            self._turn = self._scheduler.cpu_turn(self._context, _GUESSED_SECONDS)
        self.spend(0)

    def close(self) -> None:
        self._reservations.close()
        self._room = _UNCOUNTED_BYTES
