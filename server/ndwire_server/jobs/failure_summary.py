"""A job's failures, grouped by reason.

Failures are stored with each unit's results, so a job of a million takes seconds to go through.
Each request reads for a moment, and the next goes on from there.
"""

import threading
import time
from collections import OrderedDict
from copy import deepcopy
from dataclasses import dataclass, field

from ndwire_server.jobs.results import FailedItem, failures_of
from ndwire_server.jobs.store import JobStore
from ndwire_server.storage.tables import Job

_READ_SECONDS = 0.05
_PAGE_UNITS = 64
_MAX_JOBS = 64
# A client words the failures of the items that it could not send, so even reasons need a bound.
_MAX_REASONS, _MAX_MESSAGES, _MAX_KEYS = 20, 4, 3


@dataclass
class Group:
    """Failed items that have one reason, or one message of it."""

    count: int = 0
    keys: list[str] = field(default_factory=list)
    """Those of the first few."""
    parts: dict[str, "Group"] = field(default_factory=dict)
    """The first few reasons of a job, or messages of a reason. `count` has the others too."""

    def add(self, failed: FailedItem) -> None:
        self.count += 1
        if len(self.keys) < _MAX_KEYS:
            self.keys.append(failed.key)

    def add_to_part(self, name: str, failed: FailedItem, most: int) -> "Group | None":
        """Adds an item to the part so named and returns that, unless there would be too many."""
        if name not in self.parts and len(self.parts) < most:
            self.parts[name] = Group()
        if part := self.parts.get(name):
            part.add(failed)
        return part


@dataclass
class _Summary:
    failures: Group = field(default_factory=Group)
    next_item: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def add(self, failed: FailedItem) -> None:
        self.failures.add(failed)
        if reason := self.failures.add_to_part(failed.failure.reason, failed, _MAX_REASONS):
            reason.add_to_part(failed.failure.message, failed, _MAX_MESSAGES)


class FailureSummaries:
    """Keeps the summaries of the jobs that were last asked about."""

    def __init__(self, job_store: JobStore) -> None:
        self._store = job_store
        self._summaries = OrderedDict[int, _Summary]()
        self._lock = threading.Lock()

    def of(self, job: Job) -> Group:
        """Groups a job's failures by reason and then by message, as far as they have been read."""
        with self._lock:
            summary = self._summaries[job.seq] = self._summaries.pop(job.seq, _Summary())
            if len(self._summaries) > _MAX_JOBS:
                self._summaries.popitem(last=False)
        with summary.lock:
            end = time.monotonic() + _READ_SECONDS
            has_time = self._read_more(job, summary, end, past_gaps=False)
            shown = _Summary(deepcopy(summary.failures), summary.next_item)
        # An item that is not done may yet fail, so what lies beyond it is read afresh each time.
        if has_time:
            self._read_more(job, shown, end, past_gaps=True)
        return shown.failures

    def _read_more(self, job: Job, summary: _Summary, end: float, past_gaps: bool) -> bool:
        """Reads on until the moment `end`, and returns whether it finished before then."""
        table = self._store.database.units
        while summary.failures.count < job.failed and (
            units := table.with_failures(job.seq, summary.next_item, _PAGE_UNITS, past_gaps)
        ):
            for unit in units:
                for failed in failures_of(self._store, job, unit):
                    summary.add(failed)
                summary.next_item = unit.first + unit.items
                if time.monotonic() > end:
                    return False
        return True
