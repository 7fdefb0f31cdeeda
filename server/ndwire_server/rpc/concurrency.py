"""Limits on how many RPCs of a kind are open at once."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from ndwire.errors import error
from ndwire_server.base.quotas import Quota, Quotas

# When a limit is reached, an RPC whose client has been silent for this long makes way.
_EVICTION_SECONDS = 2.0
_SHORTEST_HINT, _LONGEST_HINT = 0.05, 2.0


class _Open(Protocol):
    began: float
    waiting_since: float

    def drop(self) -> None: ...


Rpc = TypeVar("Rpc", bound=_Open)


class ConcurrencyLimit(Generic[Rpc]):
    """Bounds one kind of RPC, so that no kind and no tenant can take the threads of another.

    `limit_in` picks the limit for this kind, if any, from a tenant's quota.
    """

    def __init__(
        self, size: int, what: str, quotas: Quotas, limit_in: Callable[[Quota], int | None]
    ) -> None:
        self.size = size
        self.open: dict[Rpc, str] = {}
        """Each with its tenant."""
        self._what = what
        self._quotas, self._limit_in = quotas, limit_in
        self._counts = Counter[str]()
        self._usual_seconds = 0.0
        self._lock = threading.Lock()

    def enter(self, rpc: Rpc, tenant: str) -> None:
        """Counts the RPC in, or refuses it with a hint of when to try again."""
        with self._lock:
            if not self._admits(tenant):
                # If there is room for others, only the tenant's own stalled RPCs are in its way.
                has_room = len(self.open) < self.size
                self._drop_stalled(_EVICTION_SECONDS, 1, tenant if has_room else None)
                if not self._admits(tenant):
                    whose = f"{self._counts[tenant]} of this tenant's" if has_room else self.size
                    refusal = error("SERVER_BUSY", f"{whose} {self._what} are open; try again")
                    refusal.retry_after = min(
                        max(self._usual_seconds, _SHORTEST_HINT), _LONGEST_HINT
                    )
                    raise refusal
            self.open[rpc] = tenant
            self._counts[tenant] += 1

    def leave(self, rpc: Rpc) -> None:
        with self._lock:
            if (tenant := self.open.pop(rpc, None)) is not None:
                self._counts[tenant] -= 1
            self._usual_seconds += (time.monotonic() - rpc.began - self._usual_seconds) / 16

    def drop_stalled(self, seconds: float) -> None:
        """Cuts off the RPCs that have waited that long for their clients."""
        with self._lock:
            self._drop_stalled(seconds, None, None)

    def _admits(self, tenant: str) -> bool:
        quotas, free = self._quotas, self.size - len(self.open)
        return quotas.admits(self._limit_in(quotas.of(tenant)), self._counts[tenant], free)

    def _drop_stalled(self, seconds: float, most: int | None, only: str | None) -> None:
        since = time.monotonic() - seconds
        stalled = [
            x for x, of in self.open.items() if x.waiting_since < since and only in (None, of)
        ]
        for rpc in sorted(stalled, key=lambda each: each.waiting_since)[:most]:
            self._counts[self.open.pop(rpc)] -= 1
            rpc.drop()
