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

    def __init__(self, owner: object, tidy: Callable[[], bool]) -> None:
        self._tidy = weakref.WeakMethod(tidy)
        self.alarm: SimpleQueue[object] = SimpleQueue()
        """Anything that is put here is a request."""
        weakref.finalize(owner, self.alarm.put, None).atexit = False
        threading.Thread(target=self._serve, name="ndwire-chores", daemon=True).start()

    def request(self) -> None:
        self.alarm.put(None)

    def _serve(self) -> None:
        while True:
            self.alarm.get()
            time.sleep(_DELAY_SECONDS)
            while not self.alarm.empty():
                self.alarm.get()
            tidy = self._tidy()
            if tidy is None:
                return
            if tidy():
                self.request()
            del tidy
