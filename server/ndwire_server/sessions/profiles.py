"""The open profiles, which gather the tallies of tagged work until their clients read them."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ndwire.errors import error
from ndwire.ops.record import Step
from ndwire.v1 import profile_pb2
from ndwire.v1.profile_pb2 import ProfileTag, ReadProfileRequest, ReadProfileResponse
from ndwire_server.base.stopwatch import labels_of, measuring
from ndwire_server.base.tally import Activity, Kind, Tally, on_worker
from ndwire_server.base.timing import Timing

_MAX_PER_TENANT = 16
# One that has not been read for this long makes room for a new one.
_IDLE_SECONDS = 10.0
# These keep a response well within 4 MiB.
_MAX_INTERVALS, _MAX_ACTIVITY_BYTES = 50_000, 1 << 20
_MAX_LABELS, _MAX_LABEL_CHARACTERS = 256, 300
_PHASES: dict[str, tuple[Kind, str]] = {
    "queue": ("queue", "queue for"),
    "transfer": ("transfer", "copy"),
    "compute": ("plan", "run"),
}


class _Profile:
    """What has been measured since the last read, in the message that will carry it."""

    def __init__(self) -> None:
        self._opened = self.last_read = time.monotonic()
        self._number, self._answer = -1, ReadProfileResponse()
        self._works = itertools.count()
        self._room = _MAX_INTERVALS
        self._lock = threading.Lock()
        self._clear()

    def _clear(self) -> None:
        self._pending, self._bytes = ReadProfileResponse(), 0
        self._places: dict[tuple[Activity, str], int] = {}

    def add(self, tally: Tally, origin: str, omit_labels: bool) -> None:
        with self._lock:
            pending, places, zero = self._pending, {}, self._opened
            # Another thread may still be adding to the tally of a merged call that was cancelled.
            every_time = tally.times.copy()
            for activity, (count, seconds) in tally.totals.copy().items():
                shown = activity._replace(labels=()) if omit_labels else activity
                places[activity] = place = self._place(shown, origin)
                pending.activities[place].count += count
                pending.activities[place].seconds += seconds
            intervals = pending.intervals
            times = every_time[: max(self._room - len(intervals.starts), 0)]
            pending.dropped_intervals += tally.dropped + len(every_time) - len(times)
            intervals.activities.extend([places[each] for each, _, _ in times])
            intervals.works.extend([next(self._works)] * len(times))
            intervals.starts.extend([start - zero for _, start, _ in times])
            intervals.ends.extend([end - zero for _, _, end in times])

    def _place(self, activity: Activity, origin: str) -> int:
        """Finds an activity in the pending message, or adds it."""
        if len(activity.labels) > _MAX_LABELS or any(map(_is_long, activity.labels)):
            cut = [label[:_MAX_LABEL_CHARACTERS] for label in activity.labels[:_MAX_LABELS]]
            activity = activity._replace(labels=tuple(cut))
        if (activity, origin) not in self._places and self._bytes > _MAX_ACTIVITY_BYTES:
            activity, origin = Activity(activity.kind, "other"), ""
        if (place := self._places.get((activity, origin))) is None:
            place = self._places[activity, origin] = len(self._places)
            kind = profile_pb2.ActivityKind.Value(f"ACTIVITY_KIND_{activity.kind.upper()}")
            fields = activity._asdict() | {"kind": kind, "origin": origin}
            # The rest is for its count and its seconds.
            self._bytes += self._pending.activities.add(**fields).ByteSize() + 64
        return place

    def read(self, request: ReadProfileRequest) -> ReadProfileResponse:
        received = self.last_read = time.monotonic()
        with self._lock:
            if request.number == self._number + 1:
                self._number, self._answer = request.number, self._pending
                self._clear()
            elif request.number != self._number:
                raise error("BAD_MESSAGE", f"read {request.number} came after {self._number}")
            self._room = 0 if request.omit_intervals else _MAX_INTERVALS
            answer = ReadProfileResponse(received=received - self._opened)
            answer.MergeFrom(self._answer)
        answer.answered = time.monotonic() - self._opened
        return answer


def _is_long(label: str) -> bool:
    return len(label) > _MAX_LABEL_CHARACTERS


class Profiled(NamedTuple):
    """One piece of work's place in a profile."""

    profile: _Profile
    origin: str
    omit_labels: bool

    def begin(self, timing: Timing) -> None:
        """Has the work measured, on the threads that are `measuring` it."""
        timing.tally = Tally()
        timing.tally.deliver = self._add
        if timing.intervals is None:
            timing.intervals = []

    def end(self, timing: Timing, steps: Sequence[Step] = ()) -> None:
        """Adds the work to the profile. Its waits and copies go under the labels of all `steps`."""
        assert timing.tally
        tally, timing.tally, labels = timing.tally, None, labels_of(steps)
        for phase, start, end, details in timing.intervals or ():
            # The client measures its own messages.
            if phase in _PHASES and "bytes" not in details:
                device = on_worker(details.get("device", ""), details.get("worker", ""))
                kind, verb = _PHASES[phase]
                activity = Activity(kind, f"{verb} {details['what']}", device, (), labels)
                tally.add(activity, start, end, end - start)
        self._add(tally)

    @contextmanager
    def whole(self, timing: Timing) -> Iterator[None]:
        """Measures work that begins and ends on this thread."""
        self.begin(timing)
        try:
            with measuring(timing):
                yield
        finally:
            self.end(timing)

    def _add(self, tally: Tally) -> None:
        self.profile.add(tally, self.origin, self.omit_labels)


class Profiles:
    """Opens, finds and closes each tenant's profiles."""

    def __init__(self) -> None:
        self._open: dict[str, dict[int, _Profile]] = {}
        self._lock = threading.Lock()

    def find(self, tenant: str, tag: ProfileTag) -> Profiled | None:
        """Returns the place for work with a tag, or None if its profile is not open."""
        if not (profile := self._open.get(tenant, {}).get(tag.id)):
            return None
        return Profiled(profile, tag.origin[:_MAX_LABEL_CHARACTERS], tag.omit_labels)

    def read(self, tenant: str, request: ReadProfileRequest) -> ReadProfileResponse:
        with self._lock:
            own = self._open.setdefault(tenant, {})
            if request.close:
                own.pop(request.id, None)
                return ReadProfileResponse()
            if not request.number and request.id not in own:
                _make_room(own)
                own[request.id] = _Profile()
            profile = own.get(request.id)
        if not profile:
            raise error(
                "NO_SUCH_PROFILE",
                "there is no such profile: it was closed or left unread, or the server restarted",
            )
        return profile.read(request)


def _make_room(own: dict[int, _Profile]) -> None:
    if len(own) >= _MAX_PER_TENANT:
        oldest = min(own, key=lambda key: own[key].last_read)
        if time.monotonic() - own[oldest].last_read < _IDLE_SECONDS:
            raise error("SERVER_BUSY", f"{len(own)} of this tenant's profiles are open; end one")
        del own[oldest]
