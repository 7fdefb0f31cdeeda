"""The process's running totals, which metrics and the dashboard are read from.

They are plain numbers, since a labelled Prometheus counter takes several times as long to add to.
Every key comes from a fixed set: methods, statuses, reasons, ops, mounts and kinds of device.
"""

import threading
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from ndwire.errors import REASONS
from ndwire_server.base.distribution import Distribution
from ndwire_server.base.ledger import LEDGER, PHASES

BUCKETS = (
    *(float(f"{digits}e{power}") for power in range(-4, 1) for digits in (1, 1.5, 2, 3, 4, 5, 7)),
    *(10, 15, 20, 30, 45, 60, 90, 120, 180, 300),
)
"""The upper bounds of request durations for Prometheus, in seconds."""

WORK = ("Call", "Run", "Session.run", "CallFunction", "ModelInfer")
"""The methods whose durations say how fast work is. Streams and waits last as long as asked."""

SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, 4096)
BATCH_BUCKETS: dict[str, Sequence[float]] = {
    "rows": SIZE_BUCKETS,
    "calls": SIZE_BUCKETS,
    "wait_seconds": BUCKETS,
}
"""The upper bounds of each measure of batched functions."""

REFUSALS = ("RESOURCE_EXHAUSTED", "UNAUTHENTICATED", "PERMISSION_DENIED")
"""The statuses that mean a limit or a check of credentials was doing its work."""
RETRIES = ("client", "job", "cluster")
# Requests and runs are added up this many at a time, while the tables are in the cache.
_BATCH = 64


class OpShare(NamedTuple):
    """One op's part in a plan."""

    op: str
    steps: int
    share: float
    """Of a plan's estimated time."""


class Totals:
    """The counters, as they stand at one moment."""

    def __init__(self) -> None:
        self.requests: dict[tuple[str, str], int] = defaultdict(int)
        """By method and status."""
        self.durations: dict[str, list[int]] = defaultdict(lambda: [0] * (len(BUCKETS) + 1))
        self.request_seconds: dict[str, float] = defaultdict(float)
        self.work_durations = Distribution()
        self.errors: dict[tuple[str, str], int] = defaultdict(int)
        """By what failed, a `request` or a job's `item`, and the reason. Refusals are apart."""
        self.ops: dict[tuple[str, str], int] = defaultdict(int)
        """By op and device."""
        self.op_seconds: dict[tuple[str, str], float] = defaultdict(float)
        self.seconds: dict[str, float] = dict.fromkeys(PHASES, 0.0)
        self.bytes = {"received": 0, "sent": 0}
        self.mount_bytes: dict[tuple[str, str], int] = defaultdict(int)
        """By mount, and whether they were read or written."""
        self.refusals: dict[str, int] = defaultdict(int)
        self.retries = dict.fromkeys(RETRIES, 0)
        self.items = {"succeeded": 0, "failed": 0}
        self.jit: dict[str, float] = {"plans": 0, "seconds": 0.0, "runs": 0}
        self.batches: dict[tuple[str, int], int] = defaultdict(int)
        """By measure, and the index of its bucket."""
        self.batch_sums: dict[str, float] = defaultdict(float)


class Meter:
    """Counts requests, ops, bytes and time, from any thread."""

    def __init__(self) -> None:
        self.is_on = True
        self._totals = Totals()
        self._requests: deque[tuple[str, str, float, str]] = deque()
        self._runs: deque[tuple[Iterable[OpShare], str, float, int]] = deque()
        self._lock = threading.Lock()

    def request(self, method: str, status: str, seconds: float, reason: str) -> None:
        """Counts a request. With a reason, it is an error or a refusal too."""
        if self.is_on:
            self._requests.append((method, status, seconds, reason))
            if len(self._requests) > _BATCH:
                self._add_up()

    def mounted(self, mount: str, direction: Literal["read", "written"], size: int) -> None:
        with self._lock:
            self._totals.mount_bytes[mount, direction] += size

    def ran(self, shares: Iterable[OpShare], device: str, seconds: float, runs: int) -> None:
        """Counts runs of a plan, and splits their time among its ops as their estimates do."""
        if self.is_on:
            self._runs.append((shares, device, seconds, runs))
            if len(self._runs) > _BATCH:
                self._add_up()

    def _add_up(self) -> None:
        totals = self._totals
        with self._lock:
            for _ in range(len(self._requests)):
                method, status, seconds, reason = self._requests.popleft()
                totals.requests[method, status] += 1
                totals.durations[method][bisect_left(BUCKETS, seconds)] += 1
                totals.request_seconds[method] += seconds
                if method in WORK:
                    totals.work_durations.add(seconds)
                if reason and status in REFUSALS:
                    totals.refusals[reason] += 1
                elif reason:
                    totals.errors["request", reason] += 1
            for _ in range(len(self._runs)):
                shares, device, seconds, runs = self._runs.popleft()
                for op, steps, share in shares:
                    totals.ops[op, device] += steps * runs
                    totals.op_seconds[op, device] += seconds * share

    def retried(self, kind: Literal["client", "job", "cluster"]) -> None:
        with self._lock:
            self._totals.retries[kind] += 1

    def compiled(self, **counts: float) -> None:
        """Counts the loop compiler's `plans` and `seconds`, or `runs` of its code."""
        with self._lock:
            for name, count in counts.items():
                self._totals.jit[name] += count

    def batched(self, **measures: float) -> None:
        """Counts the `rows` and `calls` of a batched function's run, or a call's `wait_seconds`."""
        if self.is_on:
            with self._lock:
                for name, value in measures.items():
                    self._totals.batches[name, bisect_left(BATCH_BUCKETS[name], value)] += 1
                    self._totals.batch_sums[name] += value

    def finished_items(self, succeeded: int, reasons: Sequence[str]) -> None:
        """Counts a job's items. There is a reason for each that failed."""
        with self._lock:
            self._totals.items["succeeded"] += succeeded
            self._totals.items["failed"] += len(reasons)
        for reason, count in Counter(reasons).items():
            self.failed_items(reason, count)

    def failed_items(self, reason: str, count: int) -> None:
        with self._lock:
            # A client may submit an item as failed already, with any text for its reason.
            self._totals.errors["item", reason if reason in REASONS else "UNKNOWN"] += count

    def read(self) -> Totals:
        self._add_up()
        copy = Totals()
        with self._lock:
            for name, table in vars(self._totals).items():
                getattr(copy, name).update(table)
            copy.durations = {method: list(row) for method, row in copy.durations.items()}
        copy.seconds, copy.bytes = LEDGER.read()
        return copy

    def drain(self) -> list[Any]:
        """Returns and resets a cluster worker's counts and times, for a server's `merge`."""
        self._add_up()
        totals = self._totals
        with self._lock:
            ops = [(*key, count, totals.op_seconds[key]) for key, count in totals.ops.items()]
            mounted = [(*key, size) for key, size in totals.mount_bytes.items() if size]
            totals.mount_bytes.clear()
            totals.ops.clear()
            totals.op_seconds.clear()
        return [ops, mounted]

    def merge(self, counted: list[Any]) -> None:
        ops, mounted = counted
        with self._lock:
            for mount, direction, size in mounted:
                # A worker does not know which names the server keeps to itself.
                is_shown = (mount, direction) in self._totals.mount_bytes
                self._totals.mount_bytes[mount if is_shown else "", direction] += size
            for op, device, count, op_seconds in ops:
                self._totals.ops[op, device] += count
                self._totals.op_seconds[op, device] += op_seconds


METER = Meter()
