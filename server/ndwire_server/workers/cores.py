"""Shares the CPU's cores: all of them for one big op, and one each for many small ones.

A BLAS thread limit is process-wide, so it cannot differ between two ops that run at once. BLAS is
therefore held to one thread, and kernels split their own work over helper threads.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from threadpoolctl import ThreadpoolController

from ndwire_server.kernels.device import Part
from ndwire_server.workers.queueing import Result, run_queued


class Cores:
    """Make it after SciPy's LAPACK is loaded, since only loaded libraries can be limited."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._idle = count
        self._lock = threading.Lock()
        self._solver = threading.Lock()
        self._blas = ThreadpoolController().select(user_api="blas")
        # From threadpoolctl 3.8, only the thread that set a limit may change it while it lives.
        setter = threading.Thread(target=self._blas.limit, kwargs={"limits": 1})
        setter.start()
        setter.join()
        # The wheels of NumPy and SciPy each bring a BLAS, and only SciPy's runs the solvers.
        numpy_folder = str(Path(np.__file__).resolve().parent)
        paths = [library["filepath"] for library in self._blas.info()]
        self._lapack = self._blas.select(
            filepath=[path for path in paths if not path.startswith(numpy_folder)]
        )
        self._runners = ThreadPoolExecutor(count, "ndwire-cpu", self._prepare_thread)
        self._helpers = ThreadPoolExecutor(count, "ndwire-helper", self._prepare_thread)

    def _prepare_thread(self) -> None:
        np.seterr(all="ignore")
        # A BLAS that is built on OpenMP keeps a limit for each thread.
        for library in self._blas.lib_controllers:
            if library.threading_layer != "pthreads":
                library.set_num_threads(1)

    def run(self, task: Callable[[], Result], cancelled: threading.Event) -> Result:
        """Runs a task on a core of its own, after those that came before it."""

        def occupy() -> Result:
            with self._lock:
                self._idle -= 1
            try:
                return task()
            finally:
                self._give_back(1)

        return run_queued(self._runners, occupy, cancelled)

    def each(self, work: Callable[[Part], object], parts: Sequence[Part], lanes: int) -> None:
        """Works through the parts on this thread, helped by the cores that are idle."""
        queue = deque(parts)

        def drain() -> None:
            while True:
                try:
                    part = queue.popleft()
                except IndexError:
                    return
                try:
                    work(part)
                except BaseException:
                    queue.clear()
                    raise

        def assist() -> None:
            try:
                drain()
            finally:
                self._give_back(1)

        borrowed = self._borrow(min(lanes, len(parts)) - 1)
        helpers = [self._helpers.submit(assist) for _ in range(borrowed)]
        try:
            drain()
            while helpers:
                helpers.pop().result()
        finally:
            wait(helpers)
            helpers.clear()

    @contextmanager
    def threaded_lapack(self) -> Iterator[None]:
        """Lends the idle cores to a solver, whose work a kernel cannot split."""
        with ExitStack() as undo:
            if self._solver.acquire(blocking=False):
                undo.callback(self._solver.release)
                borrowed = self._borrow(self.count - 1)
                undo.callback(self._give_back, borrowed)
                undo.enter_context(self._lapack.limit(limits=borrowed + 1))
            yield

    def close(self) -> None:
        self._runners.shutdown(wait=False, cancel_futures=True)
        self._helpers.shutdown(wait=False)

    def _borrow(self, most: int) -> int:
        with self._lock:
            count = max(min(most, self._idle), 0)
            self._idle -= count
        return count

    def _give_back(self, count: int) -> None:
        with self._lock:
            self._idle += count
