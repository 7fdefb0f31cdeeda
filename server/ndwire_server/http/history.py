"""The last quarter of an hour, second by second, so that the dashboard opens with full charts."""

import time
from collections import deque
from typing import Any

from ndwire_server.base.meter import BUCKETS, METER, Totals
from ndwire_server.base.requests import HEALTH_METHODS
from ndwire_server.http.state import ServerState

_SECONDS = 900
WORK = ("Call", "Run", "Session.run", "CallFunction", "ModelInfer")
"""The methods whose durations say how fast work is. Streams and waits last as long as asked."""


def _percentile(counts: list[int], share: float) -> float | None:
    """Estimates a percentile from a histogram, evenly within a bucket, as Prometheus does."""
    rank, below = share * sum(counts), 0
    for count, low, high in zip(counts, (0, *BUCKETS), (*BUCKETS, BUCKETS[-1]), strict=True):
        if count and below + count >= rank:
            return low + (high - low) * (rank - below) / count
        below += count
    return None


def _rates(totals: Totals) -> dict[str, float]:
    requests = {k: n for k, n in totals.requests.items() if k[0] not in HEALTH_METHODS}
    refused = sum(totals.refusals.values())
    failed = sum(n for (_, status), n in requests.items() if status not in ("OK", "CANCELLED"))
    return {
        "requests": sum(requests.values()),
        "ops": sum(totals.ops.values()),
        "items": sum(totals.items.values()),
        "errors": failed - refused,
        "refusals": refused,
        **totals.bytes,
        **totals.seconds,
    }


class History:
    """The samples behind the dashboard's charts, one for each second."""

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._samples: deque[dict[str, Any]] = deque(maxlen=_SECONDS)
        self._last = time.monotonic(), METER.read()

    def since(self, moment: float) -> list[dict[str, Any]]:
        return [sample for sample in list(self._samples) if sample["time"] > moment]

    def tick(self) -> None:
        """Takes a sample, if a second has passed."""
        (then, before), now = self._last, time.monotonic()
        if now - then < 1:
            return
        totals = METER.read()
        self._last = now, totals
        old = _rates(before)
        counts = [0] * (len(BUCKETS) + 1)
        for sign, each in ((1, totals), (-1, before)):
            for row in filter(None, map(each.durations.get, WORK)):
                counts = [total + sign * count for total, count in zip(counts, row, strict=True)]
        memory = self._state.scheduler.memory
        self._samples.append(
            {
                "time": round(time.time(), 3),
                **{k: round((v - old[k]) / (now - then), 4) for k, v in _rates(totals).items()},
                **{f"p{p}": _percentile(counts, p / 100) for p in (50, 95, 99)},
                "held": memory.held,
                "reserved": memory.reserved,
                "held_elsewhere": memory.held_elsewhere,
            }
        )
