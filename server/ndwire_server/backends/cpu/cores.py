"""Shares the CPU's cores: all of them for one big op, and one each for many small ones.

A BLAS thread limit is process-wide, so it cannot differ between two ops that run at once. BLAS is
therefore held to one thread, and kernels split their own work over helper threads. Only SciPy's
solvers and matrix-vector products borrow idle cores for threads of its own.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

import numpy as np
from threadpoolctl import OpenBLASController, ThreadpoolController

from ndwire_server.backends.interface import Turn
from ndwire_server.kernels.device import Part

Result = TypeVar("Result")
_Request: TypeAlias = tuple[Callable[[Turn], None], Turn, SimpleQueue[None]]

_NO_PART = object()
_QUIET = ContextVar("ndwire.quiet", default=False)


def ignore_float_errors() -> None:
    """Turns off NumPy's warnings of overflow and NaN, which it sets for each thread."""
    if not _QUIET.get():
        np.seterr(all="ignore")
        _QUIET.set(True)


def _set_threads(libraries: ThreadpoolController, count: int) -> None:
    for library in libraries.lib_controllers:
        library.set_num_threads(count)
    # Otherwise no other thread could change it, for as long as this one lives.
    OpenBLASController.clear_controlling_thread()


class _Current(threading.local):
    turn: Turn | None = None
    """That of the plan which this thread is running."""


class Cores:
    """The helper threads and BLAS's own, which kernels spread their work over.

    Make it after SciPy's LAPACK is loaded, since only loaded libraries can be limited.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._current = _Current()
        self._solver = threading.Lock()
        self._lapack_threads = 1
        self._blas = ThreadpoolController().select(user_api="blas")
        _set_threads(self._blas, 1)
        # The wheels of NumPy and SciPy each bring a BLAS, and only SciPy's runs the solvers.
        numpy_folder = str(Path(np.__file__).resolve().parent)
        paths = [library["filepath"] for library in self._blas.info()]
        self._lapack = self._blas.select(
            filepath=[path for path in paths if not path.startswith(numpy_folder)]
        )
        self._shares_blas = len(self._lapack.lib_controllers) == len(paths)
        self._requests: SimpleQueue[_Request] = SimpleQueue()
        self._idle_helpers = threading.Semaphore(0)

    def _prepare_thread(self) -> None:
        ignore_float_errors()
        # A BLAS that is built on OpenMP keeps a limit for each thread.
        for library in self._blas.lib_controllers:
            if getattr(library, "threading_layer", "") not in ("pthreads", ""):
                library.set_num_threads(1)

    @contextmanager
    def using(self, turn: Turn, cancelled: threading.Event) -> Iterator[Callable[[], bool]]:
        """Readies this thread to run kernels in its turn. Yields the `poll` of their device."""
        self._prepare_thread()
        current = self._current

        def poll() -> bool:
            # A helper finishes the part that it has begun, or the others would wait for it.
            if turn.must_yield and current.turn is turn:
                turn.give_way()
            return cancelled.is_set()

        current.turn = turn
        try:
            yield poll
        finally:
            current.turn = None

    def each(self, work: Callable[[Part], object], parts: Sequence[Part], threads: int) -> None:
        """Works through the parts on this thread, helped by the cores that it can borrow."""
        queue = deque(parts)
        failures: list[BaseException] = []

        def drain(helper: Turn | None) -> None:
            try:
                while not (helper and helper.must_yield) and (part := take()) is not _NO_PART:
                    work(part)
            except BaseException as failure:
                queue.clear()
                failures.append(failure)

        def take() -> Any:
            try:
                return queue.popleft()
            except IndexError:
                return _NO_PART

        with self.helped(drain, min(threads, len(parts)) - 1):
            drain(None)
        if failures:
            del failures[1:]
            raise failures.pop()

    @contextmanager
    def helped(self, work: Callable[[Turn], None], most: int) -> Iterator[None]:
        """Starts `work` on up to that many borrowed cores, and waits for it at the block's end."""
        finished: SimpleQueue[None] = SimpleQueue()
        borrowed = self._borrow(most)
        for turn in borrowed:
            try:
                self._start_helper((work, turn, finished))
            except RuntimeError:
                # The system has no more threads, so the caller does without.
                turn.end()
                finished.put(None)
        try:
            yield
        finally:
            for _ in borrowed:
                finished.get()

    def _start_helper(self, request: _Request) -> None:
        """Hands the request to an idle helper, or to a new one if displaced ones are still busy."""
        if not self._idle_helpers.acquire(blocking=False):
            threading.Thread(target=self._assist, name="ndwire-helper", daemon=True).start()
        self._requests.put(request)

    def _assist(self) -> None:
        """Serves requests for help. A pool's futures would cost as much as a small product."""
        self._prepare_thread()
        while True:
            drain, turn, finished = self._requests.get()
            drain(turn)
            turn.end()
            # What the work refers to must be freed by the time that its caller goes on.
            del drain, turn
            self._idle_helpers.release()
            finished.put(None)

    def call_lapack(self, threaded: bool, call: Callable[..., Result], *args: object) -> Result:
        """Calls SciPy's LAPACK or BLAS. `threaded` lends it the idle cores, unless it is busy.

        Its thread count is left as it is afterwards, unless NumPy shares the library, since a
        change takes longer than some calls do. So every call goes through here.
        """
        if not self._solver.acquire(blocking=False):
            return call(*args)
        borrowed = self._borrow(self.count - 1) if threaded else []
        try:
            self._use_lapack_threads(len(borrowed) + 1)
            return call(*args)
        finally:
            if self._shares_blas:
                self._use_lapack_threads(1)
            for turn in borrowed:
                turn.end()
            self._solver.release()

    def _use_lapack_threads(self, count: int) -> None:
        if count != self._lapack_threads:
            self._lapack_threads = count
            _set_threads(self._lapack, count)

    def _borrow(self, most: int) -> list[Turn]:
        turn = self._current.turn
        return turn.borrow(most) if turn and most > 0 else []
