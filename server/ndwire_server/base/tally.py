"""What a piece of work did, step by step, if its client is taking a profile.

All moments are by `time.monotonic`.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["step", "compile", "queue", "transfer", "fallback", "plan", "background"]

# A loop may run any number of steps.
_MAX_TIMES = 20_000
# The tasks of one plan on a cluster report on threads of their own.
_ABSORBING = threading.Lock()


class Activity(NamedTuple):
    """Something that the server does. `profile.proto` describes the fields."""

    kind: Kind
    name: str
    device: str = ""
    ops: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()


class Tally:
    """Each activity's count and seconds, and when it happened, for a bounded number of times."""

    def __init__(self) -> None:
        self.totals: dict[Activity, tuple[int, float]] = {}
        self.times: list[tuple[Activity, float, float]] = []
        self.dropped = 0
        """How many times there was no room for."""
        self.deliver: Callable[[Tally], None] | None = None
        """Takes the tally of work in the background, which may outlast this one's."""

    def add(self, activity: Activity, start: float, end: float, seconds: float) -> None:
        """Counts an activity, whose own part of the time between two moments is `seconds`."""
        count, total = self.totals.get(activity, (0, 0.0))
        self.totals[activity] = count + 1, total + seconds
        if len(self.times) < _MAX_TIMES:
            self.times.append((activity, start, end))
        else:
            self.dropped += 1

    def absorb(self, other: "Tally") -> None:
        with _ABSORBING:
            for activity, (count, seconds) in other.totals.items():
                earlier = self.totals.get(activity, (0, 0.0))
                self.totals[activity] = earlier[0] + count, earlier[1] + seconds
            room = max(_MAX_TIMES - len(self.times), 0)
            self.times += other.times[:room]
            self.dropped += other.dropped + len(other.times[room:])

    def report(self, zero: float) -> dict[str, Any]:
        """Puts it in a form that JSON can carry, with moments counted from `zero`."""
        places = {activity: place for place, activity in enumerate(self.totals)}
        return {
            "totals": list(self.totals.items()),
            "times": [(places[each], start - zero, end - zero) for each, start, end in self.times],
            "dropped": self.dropped,
        }

    @classmethod
    def reported(cls, report: Mapping[str, Any], zero: float, worker: str) -> "Tally":
        """Reads a worker's `report`."""
        tally = cls()
        for (kind, name, device, ops, labels), (count, seconds) in report["totals"]:
            activity = Activity(kind, name, on_worker(device, worker), tuple(ops), tuple(labels))
            tally.totals[activity] = count, seconds
        known = list(tally.totals)
        tally.times = [(known[i], zero + start, zero + end) for i, start, end in report["times"]]
        tally.dropped = report["dropped"]
        return tally


def on_worker(device: str, worker: str) -> str:
    """Names a device, with the address of its cluster worker if it has one."""
    return f"{device}@{worker}" if device and worker else device
