"""Decides which plans repay compiling, and compiles them on a thread that nothing waits for."""

import atexit
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from queue import SimpleQueue

from ndwire.errors import Unavailable
from ndwire_server.base.meter import METER
from ndwire_server.compiler.loops.machine_code import TooMuchCode

log = logging.getLogger(__name__)

# Work is compiled once it has taken about as long as that would: so much, and more for each step.
_PLAN_SECONDS, _STEP_SECONDS = 2e-3, 2e-5
# Work that has not been seen again may never be, so it has to be longer.
_FIRST_RUN_SECONDS = 0.02
_BYTES_PER_SECOND = 5e9
# Lowering is Python, and other threads would otherwise wait 5 ms for the GIL after each NumPy call.
_SWITCH_SECONDS = 3e-4
_MAX_WAITING = 64
# After a burst of that many seconds, the compiler works only this share of the time.
_BURST_SECONDS, _SHARE = 5.0, 0.25


class Compiler:
    """The thread that compiles, and its bounded queue."""

    def __init__(self) -> None:
        self.mode = "auto" if find_spec("llvmlite") else "off"
        """As `--jit` has it."""
        self._queue: SimpleQueue[weakref.WeakMethod[Callable[[], None]]] = SimpleQueue()
        self._working = threading.Lock()
        self._unstarted = [
            threading.Thread(target=self._serve, name="ndwire-compiler", daemon=True)
        ]

    def configure(self, mode: str) -> None:
        """Applies `--jit`. Without the extra, only "eager" is an error."""
        if not find_spec("llvmlite") and mode != "off":
            lack = "compiled loops need llvmlite: install ndwire with its `jit` extra"
            if mode == "eager":
                raise Unavailable(lack)
            log.info("%s", lack)
        else:
            self.mode = mode

    def submit(self, work: Callable[[], None]) -> bool:
        """Queues a bound method, which is skipped if its object goes. False means no room."""
        if self.mode != "auto":
            if self.mode == "eager":
                self._attempt(work)
            return True
        if self._queue.qsize() >= _MAX_WAITING:
            return False
        self._queue.put(weakref.WeakMethod(work))
        with suppress(IndexError):
            thread = self._unstarted.pop()
            # LLVM must not be at work while the process unloads it.
            atexit.register(self._working.acquire)
            thread.start()
        return True

    def _attempt(self, work: Callable[[], None]) -> None:
        with self._working:
            began, interval = time.monotonic(), sys.getswitchinterval()
            sys.setswitchinterval(_SWITCH_SECONDS)
            try:
                work()
                METER.compiled(plans=1, seconds=time.monotonic() - began)
            except TooMuchCode:
                log.debug("a plan stays uncompiled, since the room for machine code is full")
            except Exception:
                log.exception("a plan could not be compiled, and runs as it is")
            finally:
                sys.setswitchinterval(interval)

    def _serve(self) -> None:
        credit, then = _BURST_SECONDS, time.monotonic()
        while True:
            work = self._queue.get()()
            began = time.monotonic()
            if work:
                self._attempt(work)
            del work
            credit = min(credit + (began - then) * _SHARE, _BURST_SECONDS)
            then = time.monotonic()
            credit -= (then - began) * (1 - _SHARE)
            time.sleep(max(-credit / _SHARE, 0))


COMPILER = Compiler()


class Heat:
    """Adds up the time that some work has taken, to have it compiled once that would repay."""

    __slots__ = ("_is_long", "_seconds", "_worth", "is_settled")

    def __init__(self, steps: int, nbytes: float) -> None:
        self._worth = _PLAN_SECONDS + _STEP_SECONDS * steps
        self._is_long = nbytes / _BYTES_PER_SECOND > self._worth + _FIRST_RUN_SECONDS
        self._seconds = 0.0
        self.is_settled = False
        """Whether there is no more to decide."""

    def before_run(self, compile: Callable[[], None]) -> None:
        """Starts on work that is plainly long, so that it is ready for its second run."""
        if not self.is_settled and (self._is_long or COMPILER.mode == "eager"):
            self._request(compile)

    def after_run(self, seconds: float, compile: Callable[[], None]) -> None:
        is_first, self._seconds = not self._seconds, self._seconds + seconds
        if self._seconds >= self._worth + _FIRST_RUN_SECONDS * is_first:
            self._request(compile)

    def _request(self, compile: Callable[[], None]) -> None:
        self.is_settled = True
        self.is_settled = COMPILER.submit(compile)
