"""What the SDK measures of itself while a profile is being taken."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Literal, Self, TypeAlias

from ndwire.v1.profile_pb2 import ProfileTag

Kind: TypeAlias = Literal["wait", "compile", "fallback", "traffic", "record"]


class Event:
    """Something that this process did, for the lines in `labels`."""

    def __init__(self, kind: Kind, name: str, labels: Sequence[str]) -> None:
        self.kind, self.name, self.labels = kind, name, labels
        self.count = self.round_trips = self.sent = self.received = 0
        self.start = self.seconds = 0.0
        """Its seconds leave out those of the events inside it."""
        self.stop: float | None = None
        """None if it took no time."""


class Span(Event):
    """An event that lasts from now until `end`, or the end of a `with` block."""

    def __init__(self, probe: "Probe", kind: Kind, name: str, labels: Sequence[str]) -> None:
        super().__init__(kind, name, labels)
        self._probe, self.count = probe, 1
        probe.begin(self)

    def end(self) -> None:
        self._probe.end(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.end()


class _Open(threading.local):
    spans: tuple[Span, ...] = ()
    """Those that this thread is inside, innermost last."""


class Probe:
    """Takes events from any thread, and hands each to `keep` as it ends.

    `locate` gives the line of the program that the calling thread is working for, or "".
    `profile_id` is 0 if the server measures nothing.
    """

    def __init__(
        self, profile_id: int, locate: Callable[[], str], keep: Callable[[Event], None]
    ) -> None:
        self._id, self._locate, self._keep = profile_id, locate, keep
        self.batch_tag = ProfileTag(id=profile_id) if profile_id else None
        """The tag for recorded ops, which have their own lines, whichever line sends them."""
        self.waited = 0.0
        """The seconds in which any thread was waiting for the server."""
        self._waiting, self._waiting_since = 0, 0.0
        self._open = _Open()
        self._lock = threading.RLock()

    def tag(self, omit_labels: bool = False) -> ProfileTag | None:
        """Makes the tag for work that the current line asks for."""
        if not self._id:
            return None
        return ProfileTag(id=self._id, origin=self._locate(), omit_labels=omit_labels)

    def span(self, kind: Kind, name: str, labels: Sequence[str] | None = None) -> Span:
        """Starts an event, which by default is the current line's."""
        return Span(self, kind, name, [self._locate()] if labels is None else labels)

    def count(
        self,
        name: str,
        labels: Sequence[str] | None = None,
        count: int = 0,
        sent: int = 0,
        received: int = 0,
    ) -> None:
        """Counts bytes on a session's stream, which by default are the current line's."""
        event = Event("traffic", name, [self._locate()] if labels is None else labels)
        event.count, event.sent, event.received = count, sent, received
        self._hand_in(event)

    def recorded(self, labels: Iterable[str]) -> list[str]:
        """Counts a recorded op for each label, and returns the different ones."""
        counts = Counter(labels)
        for label, count in counts.items():
            event = Event("record", "recorded ops", [label])
            event.count = count
            self._keep(event)
        return list(counts)

    def begin(self, span: Span) -> None:
        self._open.spans += (span,)
        span.start = perf_counter()
        if span.kind == "wait":
            with self._lock:
                self._waiting += 1
                if self._waiting == 1:
                    self._waiting_since = span.start

    def end(self, span: Span) -> None:
        span.stop = now = perf_counter()
        span.seconds += now - span.start
        if span.kind == "wait":
            with self._lock:
                self._waiting -= 1
                if not self._waiting:
                    self.waited += now - self._waiting_since
        spans = self._open.spans
        self._open.spans = outer = spans[: spans.index(span)]
        if outer:
            outer[-1].seconds -= now - span.start
        self._hand_in(span)

    def _hand_in(self, event: Event) -> None:
        """Keeps an event. What moves during a fallback counts as the fallback's."""
        for outer in self._open.spans:
            if outer.kind == "fallback" and event.labels:
                outer.round_trips += event.round_trips
                outer.sent += event.sent
                outer.received += event.received
                event.round_trips = event.sent = event.received = 0
                break
        self._keep(event)
