"""What each published function has done since the server started, for the dashboard."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ndwire_server.base.distribution import Distribution
from ndwire_server.base.meter import METER

MAX_FUNCTIONS = 1000


@dataclass(slots=True)
class _Tally:
    calls: int = 0
    rows: int = 0
    errors: int = 0
    compute: float = 0.0
    durations: Distribution = field(default_factory=Distribution)


class Activity:
    """Counts by owner and name, for all versions together. The longest unused is dropped first."""

    def __init__(self) -> None:
        self._tallies = OrderedDict[tuple[str, str], _Tally]()
        self._totals = {"calls": 0.0, "rows": 0.0, "errors": 0.0, "compute": 0.0}
        self._lock = threading.Lock()

    def called(self, key: tuple[str, str], seconds: float, rows: int, has_failed: bool) -> None:
        if METER.is_on:
            with self._lock:
                tally, totals = self._tally(key), self._totals
                tally.durations.add(seconds)
                tally.calls += 1
                tally.rows += rows
                tally.errors += has_failed
                totals["calls"] += 1
                totals["rows"] += rows
                totals["errors"] += has_failed

    def computed(self, key: tuple[str, str], seconds: float) -> None:
        """Counts one run, however many calls were merged in it."""
        if METER.is_on:
            with self._lock:
                self._tally(key).compute += seconds
                self._totals["compute"] += seconds

    def forget(self, key: tuple[str, str]) -> None:
        with self._lock:
            self._tallies.pop(key, None)

    def totals(self) -> dict[str, float]:
        """Sums up all functions, with those that have been dropped or deleted."""
        with self._lock:
            return dict(self._totals)

    def costliest(self, is_shown: Callable[[str, str], bool], most: int) -> list[dict[str, Any]]:
        """Describes those with the most compute, of the owners and names that `is_shown` passes."""
        with self._lock:
            ranked = sorted(self._tallies.items(), key=lambda each: -each[1].compute)
        described: list[dict[str, Any]] = []
        for (owner, name), tally in ranked:
            if len(described) < most and is_shown(owner, name):
                with self._lock:
                    described.append(
                        {"owner": owner, "name": name}
                        | {each: getattr(tally, each) for each in self._totals}
                        | {f"p{p}": tally.durations.percentile(p) for p in (50, 99)}
                    )
        return described

    def _tally(self, key: tuple[str, str]) -> _Tally:
        if tally := self._tallies.get(key):
            self._tallies.move_to_end(key)
            return tally
        if len(self._tallies) == MAX_FUNCTIONS:
            self._tallies.popitem(last=False)
        return self._tallies.setdefault(key, _Tally())


ACTIVITY = Activity()
