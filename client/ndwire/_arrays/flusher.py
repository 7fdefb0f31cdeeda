"""The background thread that sends a session's queued work when no caller does."""

import threading
import time
import weakref
from collections.abc import Callable
from contextvars import Context
from queue import SimpleQueue

_DELAY_SECONDS = 0.05


class Flusher:
    """Calls `flush` on its own thread, shortly after each request.

    `flush` is a method of `owner`, and returns True to be called again. Only a weak reference to
    the owner is kept, and the thread ends when that is collected.
    """

    def __init__(self, owner: object, flush: Callable[[], bool]) -> None:
        self._flush = weakref.WeakMethod(flush)
        self.requests: SimpleQueue[object] = SimpleQueue()
        """Putting any object here requests a flush, so its `put` can be a weakref callback."""
        weakref.finalize(owner, self.requests.put, None).atexit = False
        # A thread may inherit its maker's span, which has nothing to do with later work.
        threading.Thread(None, Context().run, "ndwire-flusher", [self._serve], daemon=True).start()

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
