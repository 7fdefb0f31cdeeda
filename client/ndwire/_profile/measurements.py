"""Turns both sides' measurements into totals and slices, in bounded memory."""

import threading

from ndwire._profile.rows import Key, Totals, lines_of
from ndwire._profile.trace import CLIENT, SERVER, Slice
from ndwire._transport.probe import Event
from ndwire.graph.gradient import GRADIENT_OF
from ndwire.v1 import profile_pb2

_MAX_SLICES = 200_000
# For each kind of event or activity: its category in a trace, and the amount that its time is.
_EVENTS = {"wait": "wait_seconds", "compile": "compile_seconds", "fallback": "fallback_seconds"}
_ACTIVITIES = {
    profile_pb2.ACTIVITY_KIND_STEP: ("step", "compute_seconds"),
    profile_pb2.ACTIVITY_KIND_COMPILE: ("compile", "compile_seconds"),
    profile_pb2.ACTIVITY_KIND_BACKGROUND: ("background", "background_seconds"),
    profile_pb2.ACTIVITY_KIND_QUEUE: ("queue", "queue_seconds"),
    profile_pb2.ACTIVITY_KIND_TRANSFER: ("transfer", "transfer_seconds"),
    profile_pb2.ACTIVITY_KIND_FALLBACK: ("fallback", ""),
}


def _key(activity: profile_pb2.Activity) -> Key:
    name, labels = activity.name, tuple(activity.labels)
    if activity.ops:
        name += f"({', '.join(activity.ops)})"
    is_step = activity.kind == profile_pb2.ACTIVITY_KIND_STEP
    if is_step and labels and all(label.startswith(GRADIENT_OF) for label in labels):
        name += " in a gradient"
    return Key(name, lines_of(labels) or lines_of((activity.origin,)), activity.device)


class Measurements:
    """All that a profile has gathered. Any thread may add to it."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.slices: list[Slice] = []
        self.dropped_slices = 0
        self.server_overflowed = False
        """Whether the server has added some activities up without their names and lines."""
        self.lock = threading.RLock()

    @property
    def is_full(self) -> bool:
        """Whether it keeps no more slices."""
        return len(self.slices) >= _MAX_SLICES

    def add_event(self, event: Event) -> None:
        key = Key(event.name, lines_of(tuple(event.labels)), "")
        amounts: dict[str, float] = {
            "recorded_ops" if event.kind == "record" else "count": event.count,
            "round_trips": event.round_trips,
            "bytes_sent": event.sent,
            "bytes_received": event.received,
            "fallbacks": int(event.kind == "fallback"),
        }
        with self.lock:
            if event.stop is not None:
                amounts[_EVENTS[event.kind]] = event.seconds
                thread, moved = threading.current_thread(), event.sent + event.received
                where = CLIENT, thread.name, thread.ident or 0
                self._keep(Slice(*where, event.start, event.stop, event.kind, key, moved))
            self.totals.add(key, **amounts)

    def add_reply(self, reply: profile_pb2.ReadProfileResponse) -> None:
        described = []
        for activity in reply.activities:
            key, (category, amount) = _key(activity), _ACTIVITIES.get(activity.kind, ("plan", ""))
            described.append((key.device or category, category, key))
            self.server_overflowed |= activity.name == "other"
            with self.lock:
                if amount:
                    self.totals.add(key, count=activity.count, **{amount: activity.seconds})
                elif category == "fallback":
                    self.totals.add(key, count=activity.count, fallbacks=activity.count)
        found = reply.intervals
        with self.lock:
            self.dropped_slices += reply.dropped_intervals
            for index, work, start, end in zip(
                found.activities, found.works, found.starts, found.ends, strict=True
            ):
                track, category, key = described[index]
                self._keep(Slice(SERVER, track, work, start, end, category, key))

    def _keep(self, one: Slice) -> None:
        if self.is_full:
            self.dropped_slices += 1
        else:
            self.slices.append(one)
