"""Limits on how many RPCs of a kind are open at once."""

import threading
import time
from typing import Generic, Protocol, TypeVar

from ndwire.errors import error

# When a limit is reached, an RPC whose client has been silent for this long makes way.
_EVICTION_SECONDS = 2.0
_SHORTEST_HINT, _LONGEST_HINT = 0.05, 2.0


class _Open(Protocol):
    began: float
    waiting_since: float

    def drop(self) -> None: ...


Rpc = TypeVar("Rpc", bound=_Open)


class ConcurrencyLimit(Generic[Rpc]):
    """Bounds one kind of RPC, so that no kind can take the threads of another."""

    def __init__(self, size: int, what: str) -> None:
        self.size = size
        self.open: set[Rpc] = set()
        self._what = what
        self._usual_seconds = 0.0
        self._lock = threading.Lock()

    def enter(self, rpc: Rpc) -> None:
        with self._lock:
            if len(self.open) >= self.size and not self._drop_stalled(_EVICTION_SECONDS, 1):
                refusal = error("SERVER_BUSY", f"{self.size} {self._what} are open; try again")
                refusal.retry_after = min(max(self._usual_seconds, _SHORTEST_HINT), _LONGEST_HINT)
                raise refusal
            self.open.add(rpc)

    def leave(self, rpc: Rpc) -> None:
        with self._lock:
            self.open.discard(rpc)
            self._usual_seconds += (time.monotonic() - rpc.began - self._usual_seconds) / 16

    def drop_stalled(self, seconds: float) -> None:
        """Cuts off the RPCs that have waited that long for their clients."""
        with self._lock:
            self._drop_stalled(seconds, None)

    def _drop_stalled(self, seconds: float, most: int | None) -> bool:
        since = time.monotonic() - seconds
        stalled = [rpc for rpc in self.open if rpc.waiting_since < since]
        for rpc in sorted(stalled, key=lambda each: each.waiting_since)[:most]:
            self.open.discard(rpc)
            rpc.drop()
        return bool(stalled)
