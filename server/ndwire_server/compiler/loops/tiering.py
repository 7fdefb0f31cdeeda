"""Decides which plans repay compiling, and compiles them on a thread that nothing waits for."""

import atexit
import logging
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import count
from operator import attrgetter
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from ndwire.errors import Unavailable
from ndwire.ops.record import Step
from ndwire_server.base.meter import METER
from ndwire_server.base.stopwatch import compiling_for, current
from ndwire_server.base.tally import Tally
from ndwire_server.compiler.loops.machine_code import TooMuchCode
from ndwire_server.kernels.device import KernelCompiler, TooManyKernels

log = logging.getLogger(__name__)

Code = TypeVar("Code")

_USES = count()
# Work is compiled once it has taken about as long as that would: so much, and more for each step.
_PLAN_SECONDS, _STEP_SECONDS = 2e-3, 2e-5
# Work that has not been seen again may never be, so it has to be longer.
_FIRST_RUN_SECONDS = 0.02
_BYTES_PER_SECOND = 5e9
_GPU_PLAN_SECONDS, _GPU_BYTES_PER_SECOND = 0.01, 5e11
# Lowering is Python, and other threads would otherwise wait 5 ms for the GIL after each NumPy call.
_SWITCH_SECONDS = 3e-4
_MAX_WAITING = 64
# After a burst of that many seconds, the compiler works only this share of the time.
_BURST_SECONDS, _SHARE = 5.0, 0.25


class Compiler:
    """The thread that compiles, and its bounded queue."""

    def __init__(self) -> None:
        self.mode = "auto"
        """As `--jit` has it."""
        self.compiles_for_cpu = bool(find_spec("llvmlite"))
        self.holders: weakref.WeakSet[Tiered[Any]] = weakref.WeakSet()
        """Whatever keeps compiled code alive."""
        self._queue: SimpleQueue[weakref.WeakMethod[Callable[[], None]]] = SimpleQueue()
        self._working = threading.Lock()
        self._unstarted = [
            threading.Thread(target=self._serve, name="ndwire-compiler", daemon=True)
        ]

    def configure(self, mode: str, has_gpu: bool) -> None:
        """Applies `--jit`. Only the CPU needs the extra, and only "eager" insists on that."""
        self.mode, self.compiles_for_cpu = mode, mode != "off" and bool(find_spec("llvmlite"))
        if mode != "off" and not self.compiles_for_cpu:
            lack = "compiled loops on the CPU need llvmlite: install ndwire with its `jit` extra"
            if mode == "eager" and not has_gpu:
                raise Unavailable(lack)
            log.info("%s", lack)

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
                self._with_room(work)
                METER.compiled(plans=1, seconds=time.monotonic() - began)
            except (TooMuchCode, TooManyKernels):
                log.debug("a plan stays uncompiled, since the room for machine code is full")
            except Exception:
                log.exception("a plan could not be compiled, and runs as it is")
            finally:
                sys.setswitchinterval(interval)

    def _with_room(self, work: Callable[[], None]) -> None:
        """Does the work. While there is too much code, the half that was used longest ago goes."""
        while holders := self.holders:
            try:
                return work()
            except TooMuchCode:
                for holder in sorted(holders, key=attrgetter("last_use"))[: len(holders) // 2 + 1]:
                    holder.forget()
                    holders.discard(holder)
        return work()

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


class OnDemand(Generic[Code]):
    """Fixed machine code for the CPU, which is compiled once, when it is first wanted."""

    def __init__(self, compile: Callable[[], Code | None]) -> None:
        self._compile = compile
        self._code: Code | None = None
        self._is_requested = False

    def get(self) -> Code | None:
        """Gives the code if it is ready, and otherwise asks for it."""
        if not self._is_requested and COMPILER.compiles_for_cpu:
            self._is_requested = COMPILER.submit(self._install)
        return self._code

    def _install(self) -> None:
        self._code = self._code or self._compile()


class Tiered(Generic[Code]):
    """The compiled form of some work, which it asks for once the work's runs would repay that.

    `compile` is a bound method, which is given `gpu`, and gives None if there is nothing to gain.
    """

    def __init__(
        self,
        compile: Callable[[KernelCompiler | None], Code | None],
        steps: Sequence[Step],
        nbytes: float = 0,
        gpu: KernelCompiler | None = None,
    ) -> None:
        self._compile, self._gpu = weakref.WeakMethod(compile), gpu
        self._worth = (_GPU_PLAN_SECONDS if gpu else _PLAN_SECONDS) + _STEP_SECONDS * len(steps)
        self._steps = steps
        self._deliver: Callable[[Tally], None] | None = None
        """Takes the time of compiling, if the run that asked for it was profiled."""
        seconds = nbytes / (_GPU_BYTES_PER_SECOND if gpu else _BYTES_PER_SECOND)
        self._is_long = seconds > self._worth + _FIRST_RUN_SECONDS
        self.last_use = 0
        self.forget()

    def forget(self) -> None:
        """Drops the code, which has to be earned again."""
        self._code: Code | None = None
        self._seconds, self._is_requested = 0.0, False

    def before_run(self) -> Code | None:
        """Gives the code if it is ready. Work that is plainly long asks for it at once."""
        if not self._is_requested and (self._is_long or COMPILER.mode == "eager"):
            self._request()
        self.last_use = next(_USES)
        return self._code

    def after_run(self, seconds: float) -> None:
        if not self._is_requested:
            is_first = not self._seconds
            # A first run on a GPU may be slow only because CuPy compiles its own kernels.
            self._seconds += min(seconds, self._worth) if is_first and self._gpu else seconds
            if self._seconds >= self._worth + _FIRST_RUN_SECONDS * is_first:
                self._request()

    def _request(self) -> None:
        # Another thread may come here while an eager compiler is at work.
        self._is_requested = True
        self._deliver = current.stopwatch.tally.deliver if current.stopwatch else None
        self._is_requested = COMPILER.submit(self._install)

    def _install(self) -> None:
        deliver, self._deliver = self._deliver, None
        compile = self._compile()
        with compiling_for(deliver, "compile loops", self._steps):
            code = compile(self._gpu) if compile else None
        if code:
            self._code = code
            # Dropping a GPU's kernels would make no room for the CPU's loops.
            if not self._gpu:
                COMPILER.holders.add(self)
