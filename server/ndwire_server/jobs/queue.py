"""Which items run next, and what becomes of those that were running when the server died.

A unit is a run of consecutive items from one submitted batch. Units are split but never merged, and
each is marked done in the transaction that stores its results, so an item has exactly one.
"""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from ndwire.errors import Error, error, within
from ndwire.wire.jobs import MAX_ITEMS
from ndwire_server.base.meter import METER
from ndwire_server.jobs.store import JobBlobs, JobStore
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.tables import Job

log = logging.getLogger(__name__)

MAX_CRASHES = 3
_RETRY_SECONDS = 1.0
_MEMORY_PATIENCE_SECONDS = 60.0
# The estimate of the time left goes by this many of a job's latest units.
_RECENT_UNITS = 64


@dataclass(eq=False)
class Unit:
    job: Job
    first: int
    items: int
    batch_first: int
    batch: int
    alone: bool
    """It was running at a crash, so its items run one at a time, with nothing beside them."""
    crashes: int
    """Those that came while its first item ran alone."""
    is_sized: bool = False
    """What does not fit in its turn has been split off."""
    cancelled: threading.Event = field(default_factory=threading.Event)


@dataclass
class _Progress:
    """What is known of a job in this run of the server."""

    marks: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_RECENT_UNITS))
    """Times, and how many items were done by each."""
    obstacle: Error | None = None
    retry_at: float = 0
    is_cramped: bool = False
    """Its items have been short of memory, so only one unit of them runs at a time."""
    short_since: float | None = None


def _require_wanted(unit: Unit) -> None:
    if unit.cancelled.is_set():
        raise error("CANCELLED", "the job has ended, or the server is stopping")


class Queue:
    def __init__(self, job_store: JobStore) -> None:
        self._job_store = job_store
        self._query = job_store.database.query
        self._running: set[Unit] = set()
        self._progress: dict[int, _Progress] = {}
        self._closed = False
        self._concurrency = -1
        """Negative until the server runs jobs."""
        job_store.on_end.append(self._forget)
        self._requeue_failure: Error | None = None
        self._requeue()

    def _requeue(self) -> None:
        """Puts back the units that were running at a crash. No job runs until that is recorded."""
        try:
            self._job_store.database.with_reserve(self._count_crash)
            self._requeue_failure = None
        except Error as cause:
            self._requeue_failure = within("", cause)

    def _count_crash(self) -> None:
        with self._job_store.change():
            interrupted = self._query(
                "UPDATE units SET state = 'waiting', crashes = crashes + alone, alone = 1 "
                "WHERE state = 'running' RETURNING count"
            )
        if interrupted:
            count = sum(row["count"] for row in interrupted)
            log.warning("%d job items were running at a crash, and will run one at a time", count)

    def set_concurrency(self, count: int) -> None:
        """The most units that may run at once."""
        if count != self._concurrency:
            self._concurrency = count
            self.retry_now()

    def claim(self) -> Unit | None:
        """Waits for work. None means that the queue is closed."""
        with self._job_store.changed:
            while not self._closed:
                if self._requeue_failure:
                    self._job_store.changed.wait(_RETRY_SECONDS)
                    if self._requeue_failure and not self._closed:
                        self._requeue()
                    continue
                unit = self._next() if len(self._running) < self._concurrency else None
                if unit and not (self._running and any(u.alone for u in (unit, *self._running))):
                    try:
                        return self._start(unit)
                    except Error as cause:
                        self._stall(unit, cause)
                stalled = any(each.obstacle or each.retry_at for each in self._progress.values())
                self._job_store.changed.wait(_RETRY_SECONDS / 4 if stalled else None)
        return None

    def _next(self) -> Unit | None:
        """From the job of the highest priority that has gone longest without a turn."""
        # Only a job that is held up or has units running can be passed over.
        held_up = sum(bool(each.retry_at) for each in self._progress.values())
        for row in self._query(
            "SELECT * FROM jobs INDEXED BY jobs_by_turn WHERE state IN ('queued', 'running') "
            "ORDER BY priority DESC, updated LIMIT ?",
            held_up + len(self._running) + 1,
        ):
            job = Job(*row)
            progress = self._progress.get(job.seq) or _NEW
            if progress.retry_at > time.monotonic() or (progress.is_cramped and self._count(job)):
                continue
            if unit := self._job_store.database.first(
                "SELECT first, count, batch_first, blob, alone, crashes FROM units "
                "INDEXED BY units_by_state WHERE state = 'waiting' AND job = ? ORDER BY first",
                job.seq,
            ):
                return Unit(job, *unit)
            if any(each.job.seq == job.seq and not each.is_sized for each in self._running):
                # It may be about to have more, which must not lose their place to a later job.
                break
        return None

    def _count(self, job: Job) -> int:
        return sum(unit.job.seq == job.seq for unit in self._running)

    def _start(self, unit: Unit) -> Unit:
        job = unit.job
        with self._job_store.database.transaction(durable=False):
            self._set_state(unit, "running")
            sql = "UPDATE jobs SET state = 'running', updated = ? WHERE seq = ?"
            self._query(sql, time.time(), job.seq)
            if unit.alone:
                self._split(unit, 1)
        unit.items = 1 if unit.alone else unit.items
        progress = self._progress.setdefault(job.seq, _Progress())
        if not progress.marks:
            progress.marks.append((time.monotonic(), job.succeeded + job.failed))
        self._running.add(unit)
        return unit

    def _set_state(self, unit: Unit, state: str) -> None:
        sql = "UPDATE units SET state = ? WHERE job = ? AND first = ?"
        self._query(sql, state, unit.job.seq, unit.first)

    def _split(self, unit: Unit, items: int) -> None:
        if items < unit.items:
            seq = unit.job.seq
            self._query(
                "UPDATE units SET count = ? WHERE job = ? AND first = ?", items, seq, unit.first
            )
            self._query(
                "INSERT INTO units VALUES (?, ?, ?, ?, ?, 'waiting', ?, 0)",
                *(
                    seq,
                    unit.first + items,
                    unit.items - items,
                    unit.batch_first,
                    unit.batch,
                    unit.alone,
                ),
            )

    def shorten(self, unit: Unit, items: int) -> None:
        """Keeps the first items, and leaves the rest to other threads and later turns."""
        with self._job_store.changed:
            _require_wanted(unit)
            if items < unit.items:
                with self._job_store.change(durable=False):
                    self._split(unit, items)
                unit.items = items
            unit.is_sized = True
            self._job_store.changed.notify_all()

    def complete(self, unit: Unit, results: Blob, job_blobs: JobBlobs, failed: int) -> None:
        job_store, seq = self._job_store, unit.job.seq
        with job_store.changed:
            _require_wanted(unit)
            job, progress = job_store.get(unit.job.tenant, unit.job.id), self._progress[seq]
            done = job.succeeded + job.failed + unit.items
            ends_batch = not job_store.database.first(
                "SELECT 1 FROM units WHERE state IN ('waiting', 'running') AND job = ?1 "
                "AND first >= ?2 AND first < ?2 + ?3 AND batch_first = ?2 AND first != ?4",
                *(seq, unit.batch_first, MAX_ITEMS, unit.first),
            )
            # Files whose rows a power cut undid could not be told from the only copy of a result.
            has_files = any(blob.data is None for blob in (results, *job_blobs.values()))
            with job_store.change(durable=ends_batch or has_files):
                job_store.hold(seq, {**job_blobs, ("result", str(results.key)): results})
                self._query(
                    "UPDATE units SET state = 'done', blob = ? WHERE job = ? AND first = ?",
                    *(results.key, seq, unit.first),
                )
                self._query(
                    "UPDATE jobs SET succeeded = succeeded + ?, failed = failed + ? WHERE seq = ?",
                    *(unit.items - failed, failed, seq),
                )
                if done == job.items:
                    job_store.finish(
                        seq, "completed_with_failures" if job.failed + failed else "succeeded"
                    )
                elif ends_batch:
                    job_store.release_batch(seq, unit.batch_first)
            METER.finished_items(unit.items - failed, failed)
            progress.marks.append((time.monotonic(), done))
            progress.obstacle, progress.retry_at, progress.short_since = None, 0, None
            self._running.discard(unit)

    def put_back(self, unit: Unit, cause: Error) -> None:
        """The unit could not be done just now, through no fault of its items."""
        with self._job_store.changed:
            if not unit.cancelled.is_set():
                METER.retried("job")
            if is_suspect := cause.reason == "CRASHED":
                log.warning(
                    "workers died under %d items of job %s, which will run one at a time",
                    *(unit.items, unit.job.id),
                )
            elif not unit.cancelled.is_set():
                self._stall(unit, cause)
            while not self._closed:
                try:
                    with self._job_store.change(durable=False):
                        self._set_state(unit, "waiting")
                        if is_suspect:
                            sql = "UPDATE units SET alone = 1 WHERE job = ? AND first = ?"
                            self._query(sql, unit.job.seq, unit.first)
                    break
                except Error:
                    self._job_store.changed.wait(_RETRY_SECONDS)
            self._running.discard(unit)

    def _stall(self, unit: Unit, cause: Error) -> None:
        progress = self._progress.setdefault(unit.job.seq, _Progress())
        now = time.monotonic()
        progress.retry_at = now + _RETRY_SECONDS
        if cause.reason == "MEMORY_BUSY":
            if self._count(unit.job) > 1 or not progress.is_cramped:
                progress.is_cramped, progress.retry_at = True, 0
            # Memory usually comes back as other work ends, and nobody needs to act.
            progress.short_since = progress.short_since or now
            if now - progress.short_since < _MEMORY_PATIENCE_SECONDS:
                return
        if not progress.obstacle:
            log.warning("job %s is held up: %s", unit.job.id, cause)
        progress.obstacle = cause
        progress.marks.clear()

    def retry_now(self) -> None:
        """Room has been made."""
        with self._job_store.changed:
            for progress in self._progress.values():
                progress.obstacle, progress.retry_at = None, 0
            self._job_store.changed.notify_all()

    def status(self, job: Job) -> tuple[float | None, Error | None]:
        """The seconds left, and what holds the job up."""
        with self._job_store.changed:
            progress = self._progress.get(job.seq) or _NEW
            if self._concurrency == 0:
                return None, error("NO_WORKERS", "the cluster has no worker")
            if len(progress.marks) < 2:
                return None, progress.obstacle or self._requeue_failure
            (began, before), (_, done) = progress.marks[0], progress.marks[-1]
            return (job.items - done) * (time.monotonic() - began) / (done - before), None

    def count_held_up(self, unfinished: int) -> int:
        with self._job_store.changed:
            held_up = sum(bool(each.obstacle) for each in self._progress.values())
        return unfinished if self._concurrency == 0 or self._requeue_failure else held_up

    def _forget(self, seq: int) -> None:
        self._progress.pop(seq, None)
        for unit in self._running:
            if unit.job.seq == seq:
                unit.cancelled.set()

    def close(self) -> None:
        """Stops the work under way, which does not count as a crash."""
        with self._job_store.changed:
            self._closed = True
            for unit in self._running:
                unit.cancelled.set()
            if not self._requeue_failure:
                self._job_store.database.with_reserve(self._put_all_back)

    def _put_all_back(self) -> None:
        with self._job_store.change():
            self._query("UPDATE units SET state = 'waiting' WHERE state = 'running'")


_NEW = _Progress()
