"""Shares the CPU's cores: all of them for one big op, and one each for many small ones.

A BLAS thread limit is process-wide, so it cannot differ between two ops that run at once. BLAS is
therefore held to one thread, and kernels split their own work over helper threads. Only SciPy's
solvers and matrix-vector products borrow idle cores for threads of its own.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
from threadpoolctl import OpenBLASController, ThreadpoolController

from ndwire_server.backends.queueing import Result, Turns
from ndwire_server.kernels.device import Part

_NO_PART = object()
_QUIET = ContextVar("ndwire.quiet", default=False)


def ignore_float_errors() -> None:
    """Overflow and NaN are results, not warnings. NumPy keeps that setting for each context."""
    if not _QUIET.get():
        np.seterr(all="ignore")
        _QUIET.set(True)


def _set_threads(libraries: ThreadpoolController, count: int) -> None:
    for library in libraries.lib_controllers:
        library.set_num_threads(count)
    # Otherwise no other thread could change it, for as long as this one lives.
    OpenBLASController.clear_controlling_thread()


class Cores:
    """Make it after SciPy's LAPACK is loaded, since only loaded libraries can be limited."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._idle = count
        self._lock = threading.Lock()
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
        self._turns = Turns(count)
        self._requests: SimpleQueue[tuple[Callable[[], None], SimpleQueue[None]]] = SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._assist, name="ndwire-helper", daemon=True).start()

    def _prepare_thread(self) -> None:
        ignore_float_errors()
        # A BLAS that is built on OpenMP keeps a limit for each thread.
        for library in self._blas.lib_controllers:
            if getattr(library, "threading_layer", "") not in ("pthreads", ""):
                library.set_num_threads(1)

    def run(
        self, task: Callable[[], Result], cancelled: threading.Event, beside: bool = False
    ) -> Result:
        """Runs a task on this thread with a core of its own, after those that came before it.

        One that runs `beside` the others starts at once, and leaves them every core to borrow.
        """
        if beside:
            self._prepare_thread()
            return task()

        with self._turns.take(cancelled):
            self._prepare_thread()
            with self._lock:
                self._idle -= 1
            try:
                return task()
            finally:
                self._give_back(1)

    def each(self, work: Callable[[Part], object], parts: Sequence[Part], threads: int) -> None:
        """Works through the parts on this thread, helped by the cores that are idle."""
        queue = deque(parts)
        failures: list[BaseException] = []
        finished: SimpleQueue[None] = SimpleQueue()

        def drain() -> None:
            try:
                for part in iter(take, _NO_PART):
                    work(part)
            except BaseException as failure:
                queue.clear()
                failures.append(failure)

        def take() -> Any:
            try:
                return queue.popleft()
            except IndexError:
                return _NO_PART

        borrowed = self._borrow(min(threads, len(parts)) - 1)
        for _ in range(borrowed):
            self._requests.put((drain, finished))
        drain()
        for _ in range(borrowed):
            finished.get()
        if failures:
            del failures[1:]
            raise failures.pop()

    def _assist(self) -> None:
        """A helper's life. A pool's futures would cost as much as a part of a small product."""
        self._prepare_thread()
        while True:
            drain, finished = self._requests.get()
            drain()
            # What the work refers to must be freed by the time that its caller goes on.
            del drain
            self._give_back(1)
            finished.put(None)

    def call_lapack(self, threaded: bool, call: Callable[..., Result], *args: object) -> Result:
        """Calls SciPy's LAPACK or BLAS. `threaded` lends it the idle cores, unless it is busy.

        Its thread count is left as it is afterwards, unless NumPy shares the library, since a
        change takes longer than some calls do. So every call goes through here.
        """
        if not self._solver.acquire(blocking=False):
            return call(*args)
        borrowed = self._borrow(self.count - 1) if threaded else 0
        try:
            self._use_lapack_threads(borrowed + 1)
            return call(*args)
        finally:
            if self._shares_blas:
                self._use_lapack_threads(1)
            self._give_back(borrowed)
            self._solver.release()

    def _use_lapack_threads(self, count: int) -> None:
        if count != self._lapack_threads:
            self._lapack_threads = count
            _set_threads(self._lapack, count)

    def _borrow(self, most: int) -> int:
        with self._lock:
            count = max(min(most, self._idle), 0)
            self._idle -= count
        return count

    def _give_back(self, count: int) -> None:
        with self._lock:
            self._idle += count
