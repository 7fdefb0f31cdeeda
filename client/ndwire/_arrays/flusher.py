"""The thread that sends what a session's own threads have left behind."""

import threading
import time
import weakref
from collections.abc import Callable
from queue import SimpleQueue

_DELAY_SECONDS = 0.05


class Flusher:
    """Calls a method shortly after each request, until its object is gone, and otherwise sleeps.

    The method returns whether it wants to be called again.
    """

    def __init__(self, owner: object, flush: Callable[[], bool]) -> None:
        self._flush = weakref.WeakMethod(flush)
        self.requests: SimpleQueue[object] = SimpleQueue()
        """Anything that is put here is a request."""
        weakref.finalize(owner, self.requests.put, None).atexit = False
        threading.Thread(target=self._serve, name="ndwire-flusher", daemon=True).start()

    def request(self) -> None:
        self.requests.put(None)

    def _serve(self) -> None:
        while True:
            self.requests.get()
            time.sleep(_DELAY_SECONDS)
            while not self.requests.empty():
                self.requests.get()
            flush = self._flush()
            if flush is None:
                return
            if flush():
                self.request()
            del flush
