"""The last quarter of an hour, second by second, so that the dashboard opens with full charts."""

import time
from collections import Counter, deque
from math import ceil
from typing import Any

from ndwire_server.base.meter import METER, Totals
from ndwire_server.base.requests import HEALTH_METHODS
from ndwire_server.http.state import ServerState

_SECONDS = 900


def _counts(totals: Totals) -> dict[str, float]:
    errors = totals.errors.items()
    return {
        "requests": sum(n for key, n in totals.requests.items() if key[0] not in HEALTH_METHODS),
        "ops": sum(totals.ops.values()),
        "items": sum(totals.items.values()),
        "errors": sum(n for (source, _), n in errors if source == "request"),
        "failed_items": sum(n for (source, _), n in errors if source == "item"),
        "refusals": sum(totals.refusals.values()),
        **totals.bytes,
        **totals.seconds,
    }


def _reasons(totals: Totals) -> Counter[tuple[str, str]]:
    return Counter(totals.errors | {("refusal", k): n for k, n in totals.refusals.items()})


class History:
    """The samples behind the dashboard's charts, one for each second.

    A sample has rates over its `seconds`, the buckets of work's durations with their sums in
    microseconds, the counts of errors and refusals by reason, and the memory in use at its end.
    """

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
        old, seconds = _counts(before), round(now - then, 3)
        durations = totals.work_durations.since(before.work_durations)
        memory = self._state.scheduler.memory
        self._samples.append(
            {
                "time": round(time.time(), 3),
                "seconds": seconds,
                **{k: round((v - old[k]) / seconds, 6) for k, v in _counts(totals).items()},
                # Percentiles cannot be joined, so the page works them out for each of its points.
                "durations": [(bucket, n, ceil(1e6 * total)) for bucket, n, total in durations],
                "reasons": [(*k, n) for k, n in (_reasons(totals) - _reasons(before)).items()],
                "held": memory.held,
                "reserved": memory.reserved,
                "held_elsewhere": memory.held_elsewhere,
            }
        )
