"""Where one piece of work's time went: to waiting in a queue, to transfers, or to computing.

All moments are by `time.monotonic`.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ndwire.ops.spec import Form, Spec
from ndwire_server.base.ledger import LEDGER, Direction, Payer, Phase
from ndwire_server.base.tally import Tally

# Chunks that follow one another this closely make one interval.
_GAP_SECONDS = 1e-3


class Interval(NamedTuple):
    """A stretch of a piece of work's time. One may lie inside another."""

    name: str
    """A phase, or whatever else was noted."""
    start: float
    end: float
    details: dict[str, Any]
    """Values that JSON can hold. A phase has `what`, and `compute` has `device` too."""


class HasOps(Protocol):
    """A graph that can name its ops."""

    @property
    def op_names(self) -> Sequence[str]:
        """The costliest come first."""


class Timing(Payer):
    """The record of an RPC, a session's run, a job's unit, a merged batch or a cluster's task."""

    queue = transfer = compute = 0.0
    """The seconds of each phase so far, without the spans that are still open."""
    device = ""
    """Where it last computed."""
    worker = ""
    """The address of the cluster's worker that has that device, if one has."""
    ledger = LEDGER
    """Where its time is added up."""
    blocked = 0.0
    """How long a session's run waited for its inputs, which is time that other runs answer for."""
    subject: tuple[str | HasOps, Sequence[Spec | Form]] = "", ()
    """Its op, function or graph, and its inputs. `slow.describe` puts them in words."""
    intervals: list[Interval] | None = None
    """Set it to a list to have intervals kept. Each is added as it ends."""
    end_span: "Callable[[Timing, str, str], None] | None" = None
    """If the request is traced, this ends its span, given the record, a status and a reason."""
    tally: Tally | None = None
    """Set for a profile, to have each step and any compiling measured too."""

    def __init__(self, tenant: str = "", request_id: str = "") -> None:
        self.tenant, self.request_id, self.began = tenant, request_id, time.monotonic()

    def note(self, name: str, start: float, end: float, **details: Any) -> None:
        """Keeps an interval, if any are kept. It adds to no phase."""
        if self.intervals is not None:
            self.intervals.append(Interval(name, start, end, details))

    def moved(self, direction: Direction, size: int, since: float = 0, now: float = 0) -> None:
        """Counts bytes from or to the client, and their time between two moments as transfer."""
        seconds, received = max(now - since, 0), size if direction == "received" else 0
        self.transfer += seconds
        self.ledger.moved(self.tenant, received, size - received, seconds, 0)
        if (intervals := self.intervals) is not None and seconds:
            last = intervals[-1] if intervals else None
            if last and last.details.get("what") == direction and since - last.end < _GAP_SECONDS:
                since, size = last.start, size + intervals.pop().details["bytes"]
            self.note("transfer", since, now, what=direction, bytes=size)

    def absorb(self, other: "Timing") -> None:
        """Takes in the record of work that was done for it, and that has been counted already."""
        self.queue += other.queue
        self.transfer += other.transfer
        self.compute += other.compute
        if other.device:
            self.device, self.worker = other.device, other.worker
        if self.intervals is not None:
            self.intervals += other.intervals or ()
        if (tally := self.tally) and other.tally:
            tally.absorb(other.tally)

    def report(self) -> dict[str, Any]:
        """Puts a finished record in a form that JSON can carry to another process."""
        return {
            "seconds": time.monotonic() - self.began,
            "ended": time.time(),
            "phases": [self.queue, self.transfer, self.compute],
            "intervals": [
                (name, start - self.began, end - self.began, details)
                for name, start, end, details in self.intervals or ()
            ],
            "tally": self.tally and self.tally.report(self.began),
        }

    @classmethod
    def reported(cls, report: Mapping[str, Any], sent: float, **details: Any) -> "Timing":
        """Reads a `report` on work that was sent away at that moment, and adds to its details.

        Whatever the other machine's clock says, the work is placed between then and now.
        """
        timing, now = cls(), time.monotonic()
        ended = now - max(time.time() - report["ended"], 0)
        timing.began = began = max(ended - report["seconds"], sent)
        timing.queue, timing.transfer, timing.compute = report["phases"]
        timing.intervals = [
            Interval(name, began + start, began + end, own | details)
            for name, start, end, own in report["intervals"]
        ]
        if report["tally"]:
            timing.tally = Tally.reported(report["tally"], began, details["worker"])
        return timing


class _Current(threading.local):
    span: "Span | None" = None


_current = _Current()


class Span:
    """Counts the time from now until `end` as one phase of a piece of work.

    `what` says in a word or two what is waited for or moved. With a `device`, the time is also the
    tenant's use of that. Any thread may end it. In a `with` block, it stops the clock of the block
    around it on its thread, so that work which gives way is not computing meanwhile.
    """

    __slots__ = ("_began", "_device", "_outer", "_phase", "_since", "_timing", "_what")

    def __init__(self, timing: Timing, phase: Phase, what: str, device: str = "") -> None:
        self._timing, self._phase, self._what, self._device = timing, phase, what, device
        self._began = now = time.monotonic()
        self._since: float | None = now
        timing.ledger.start(self, now, phase, device, timing)

    def __enter__(self) -> None:
        outer = self._outer = _current.span
        _current.span = self
        if outer:
            outer._stop(self._began)

    def __exit__(self, *_: object) -> None:
        self.end()
        outer = _current.span = self._outer
        if outer:
            outer._since = now = time.monotonic()
            outer._timing.ledger.start(outer, now, outer._phase, outer._device, outer._timing)

    def end(self) -> None:
        """Ends it. A second call does nothing."""
        now, timing = time.monotonic(), self._timing
        if self._stop(now) and timing.intervals is not None:
            where = {"device": self._device} if self._device else {}
            timing.note(self._phase, self._began, now, what=self._what, **where)

    def _stop(self, now: float) -> bool:
        since, self._since = self._since, None
        if since is None:
            return False
        timing = self._timing
        timing.ledger.stop(self, now)
        if self._phase == "compute":
            timing.compute += now - since
            timing.device = self._device
        elif self._phase == "queue":
            timing.queue += now - since
        else:
            timing.transfer += now - since
        return True
