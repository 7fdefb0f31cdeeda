"""Which items run next, and what becomes of those that were running when the server died.

A unit is a run of consecutive items from one submitted batch. Units are split but never merged, and
each is marked done in the transaction that stores its results, so an item has exactly one.

Tenants are served round robin, and each may run the same number of units at once. The scheduler
shares the cores among the units that are running, so the queue knows no weights.
"""

import logging
import math
import threading
import time
from dataclasses import dataclass, field

from ndwire.errors import Error, error, within
from ndwire_server.base.meter import METER
from ndwire_server.jobs.progress import RETRY_SECONDS, JobStatus, Progress
from ndwire_server.jobs.round_robin import RoundRobin
from ndwire_server.jobs.store import JobBlobs, JobStore
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.tables import Job, UnitRow

log = logging.getLogger(__name__)

MAX_CRASHES = 3
# The square root of the most items in a unit, so that a crash costs this many runs at most.
_PIECE_ITEMS = 64
_POLL_SECONDS = 0.25
# A unit that has run for this long keeps no other tenant waiting, since it may never end.
_EXCLUSIVE_SECONDS = 10.0


@dataclass(eq=False, kw_only=True)
class Unit:
    """Items that have been claimed, and end in `Queue.complete` or `Queue.put_back`."""

    job: Job
    first: int
    items: int
    batch_first: int
    batch: int
    alone: bool
    """It is a few items that were running at a crash. They run one at a time, apart from others."""
    crashes: int
    """How many crashes came while its first item ran alone."""
    is_sized: bool = False
    """The items that do not fit in one unit have been split off."""
    reads_ahead: bool = False
    """It reads files before it computes, so two such units keep one core busy."""
    started: float = 0
    """When it was claimed, by `time.monotonic`."""
    cancelled: threading.Event = field(default_factory=threading.Event)

    @property
    def row(self) -> UnitRow:
        return UnitRow._make(getattr(self, name) for name in UnitRow._fields)


_NOT_STARTED = Progress()


def _check_not_cancelled(unit: Unit) -> None:
    if unit.cancelled.is_set():
        raise error("CANCELLED", "the job has ended, or the server is stopping")


class Queue:
    """Hands out units to run, and records what became of them."""

    def __init__(self, job_store: JobStore) -> None:
        self._store = job_store
        self._database = database = job_store.database
        self._changed = job_store.changed
        self._order = RoundRobin(database.jobs.runnable())
        self._running: set[Unit] = set()
        self._progress: dict[int, Progress] = {}
        self._closed = False
        self._concurrency = -1
        """Negative until the server runs jobs."""
        job_store.on_queued.append(self._order.add)
        job_store.on_end.append(self._forget)
        self._requeue_failure: Error | None = None
        self._requeue()

    def _requeue(self) -> None:
        """Puts back the units that were running at a crash. No job runs until that is recorded."""
        try:
            self._database.with_reserve(self._record_crash)
            self._requeue_failure = None
        except Error as cause:
            self._requeue_failure = within("", cause)

    def _record_crash(self) -> None:
        with self._store.transaction():
            running = self._database.units.running()
            for seq, row in running:
                self._narrow(seq, row._replace(crashes=row.crashes + row.alone))
        if count := sum(row.items for _, row in running):
            log.warning("%d job items were running at a crash, and will run in pieces", count)

    def _narrow(self, seq: int, row: UnitRow) -> None:
        """Has a unit that was running at a crash wait again, so that the next one says more.

        A large unit is cut into ordinary ones, and a small one will run alone.
        """
        end, alone = row.first + row.items, row.items <= _PIECE_ITEMS
        for first in range(row.first, end, _PIECE_ITEMS):
            piece = row._replace(first=first, items=min(_PIECE_ITEMS, end - first), alone=alone)
            self._database.units.put(seq, piece)

    def set_concurrency(self, count: int) -> None:
        """Sets the most units that run at once for each tenant."""
        if count != self._concurrency:
            self._concurrency = count
            self.retry_now()

    def claim(self) -> Unit | None:
        """Waits until a unit may run, and marks it as running. None means that the queue closed."""
        with self._changed:
            while not self._closed:
                if self._requeue_failure:
                    self._changed.wait(RETRY_SECONDS)
                    if self._requeue_failure and not self._closed:
                        self._requeue()
                    continue
                unit = self._next()
                # No later tenant may pass a unit that waits here, or its wait might never end.
                if unit and not self._is_excluded_for_now(unit):
                    try:
                        return self._start(unit)
                    except Error as cause:
                        self._hold_up(unit, cause)
                is_timed = unit or any(x.obstacle or x.retry_at for x in self._progress.values())
                self._changed.wait(_POLL_SECONDS if is_timed else None)
        return None

    def _next(self) -> Unit | None:
        """Picks the next unit of the first tenant whose own running units leave room for it."""
        running: dict[str, list[Unit]] = {}
        for each in self._running:
            running.setdefault(each.job.tenant, []).append(each)
        for tenant in self._order.tenants():
            own = running.get(tenant, [])
            places = sum(0.5 if each.reads_ahead else 1 for each in own)
            if places < self._concurrency and not any(each.alone for each in own):
                unit = self._next_of(tenant, own)
                if unit and not (unit.alone and own):
                    return unit
        return None

    def _next_of(self, tenant: str, running: list[Unit]) -> Unit | None:
        """Picks the first waiting unit among a tenant's jobs, given the units that it runs."""
        now = time.monotonic()
        for seq in self._order.jobs(tenant):
            progress = self._progress.get(seq, _NOT_STARTED)
            own = [each for each in running if each.job.seq == seq]
            if progress.retry_at > now or (progress.is_serial and own):
                continue
            row = self._database.units.first_waiting(seq)
            if row and row.first < progress.pause_at and (job := self._database.jobs.by_seq(seq)):
                return Unit(job=job, **row._asdict())
            if not all(each.is_sized for each in own):
                # It may be about to have more, which must not lose their place to a later job.
                break
        return None

    def _is_excluded_for_now(self, unit: Unit) -> bool:
        """Whether a unit must wait for one that started recently, as one of them runs alone."""
        recent = time.monotonic() - _EXCLUSIVE_SECONDS
        return any((unit.alone or each.alone) and each.started > recent for each in self._running)

    def _start(self, unit: Unit) -> Unit:
        job = unit.job
        with self._database.transaction(durable=False):
            self._database.units.set_state(job.seq, unit.first, "running")
            self._database.jobs.set_state(job.seq, "running")
            if job.state == "queued":
                self._database.jobs.set_started(job.seq)
            if unit.alone:
                self._split(unit, 1)
        unit.items = 1 if unit.alone else unit.items
        unit.started = time.monotonic()
        progress = self._progress.setdefault(job.seq, Progress())
        if not progress.samples:
            progress.samples.append((unit.started, job.succeeded + job.failed))
        self._running.add(unit)
        self._order.move_to_back(job)
        return unit

    def _split(self, unit: Unit, items: int) -> None:
        """Moves all but a unit's first `items` to a new unit, in a transaction."""
        if items < unit.items:
            rest = unit.row._replace(first=unit.first + items, items=unit.items - items, crashes=0)
            self._database.units.set_items(unit.job.seq, unit.first, items)
            self._database.units.put(unit.job.seq, rest)

    def shorten(self, unit: Unit, items: int) -> None:
        """Cuts a running unit down to its first `items`, and puts the rest back in the queue."""
        with self._changed:
            _check_not_cancelled(unit)
            if items < unit.items:
                with self._database.transaction(durable=False):
                    self._split(unit, items)
                unit.items = items
            unit.is_sized = True
            self._changed.notify_all()

    def complete(self, unit: Unit, results: Blob, job_blobs: JobBlobs, reasons: list[str]) -> None:
        """Stores a unit's results, and ends its job if they are the last.

        `job_blobs` are the outputs that `results` refers to, and `reasons` are its failed items'.
        """
        failed = len(reasons)
        store, database, seq = self._store, self._database, unit.job.seq
        with self._changed:
            _check_not_cancelled(unit)
            job, progress = store.get(unit.job.tenant, unit.job.id), self._progress[seq]
            done = job.succeeded + job.failed + unit.items
            ends_batch = database.units.is_last_of_batch(seq, unit.first, unit.batch_first)
            # Files whose rows a power cut undid could not be told from the only copy of a result.
            has_files = any(blob.data is None for blob in (results, *job_blobs.values()))
            with store.transaction(durable=ends_batch or has_files):
                store.attach(job, {**job_blobs, ("result", str(results.key)): results})
                database.units.set_done(seq, unit.first, results.key)
                if failed:
                    database.units.set_has_failures(seq, unit.first)
                database.jobs.add_results(seq, succeeded=unit.items - failed, failed=failed)
                # A job with an output is ended by its writer, once the index is there.
                if done == job.items and not job.output:
                    has_failures = job.failed + failed > 0
                    store.finish(job, "completed_with_failures" if has_failures else "succeeded")
                elif ends_batch:
                    store.release_batch(job, unit.batch_first)
            held = (blob for (role, _), blob in job_blobs.items() if role == "result")
            size = sum(blob.spec.nbytes for blob in (results, *held))
            for listener in store.on_stored:
                listener(job, unit.first, unit.items, size)
            METER.finished_items(unit.items - failed, reasons)
            progress.advance(done)
            self._running.discard(unit)

    def put_back(self, unit: Unit, cause: Error) -> None:
        """Returns a unit to the queue, after a failure that is no fault of its items.

        Its job is held up for a while. If workers died under it, it is narrowed down instead.
        """
        with self._changed:
            if not unit.cancelled.is_set():
                METER.retried("job")
            if is_suspect := cause.reason == "CRASHED":
                log.warning(
                    "workers died under %d items of job %s, which will run in pieces",
                    *(unit.items, unit.job.id),
                )
            elif not unit.cancelled.is_set():
                self._hold_up(unit, cause)
            while not self._closed:
                try:
                    with self._store.transaction(durable=False):
                        # A job that has ended has no such row, and must not get it back.
                        if is_suspect and not unit.cancelled.is_set():
                            self._narrow(unit.job.seq, unit.row)
                        else:
                            self._database.units.set_state(unit.job.seq, unit.first, "waiting")
                    break
                except Error:
                    self._changed.wait(RETRY_SECONDS)
            self._running.discard(unit)

    def _hold_up(self, unit: Unit, cause: Error) -> None:
        """Has a unit's job wait before it is tried again, and records why."""
        progress = self._progress.setdefault(unit.job.seq, Progress())
        was_held_up = progress.obstacle is not None
        progress.hold_up(cause, sum(each.job.seq == unit.job.seq for each in self._running))
        if progress.obstacle and not was_held_up:
            log.warning("job %s is held up: %s", unit.job.id, cause)

    def pause(self, seq: int, index: int | None, obstacle: Error | None) -> None:
        """Has an unfinished job's items from `index` on wait for its output. None lets all run."""
        with self._changed:
            progress = self._progress.setdefault(seq, Progress())
            progress.pause_at = math.inf if index is None else index
            progress.output_obstacle = obstacle
            self._changed.notify_all()

    def retry_now(self) -> None:
        """Lets the jobs that are held up try again at once, as after a delete has made room."""
        with self._changed:
            for progress in self._progress.values():
                progress.obstacle, progress.retry_at = None, 0
            self._changed.notify_all()

    def status(self, job: Job) -> JobStatus:
        """Estimates the time that an unfinished job has left, or says what holds it up."""
        with self._changed:
            progress = self._progress.get(job.seq, _NOT_STARTED)
            if progress.output_obstacle:
                return JobStatus(obstacle=progress.output_obstacle)
            if self._concurrency == 0:
                return JobStatus(obstacle=error("NO_WORKERS", "the cluster has no worker"))
            if (seconds_left := progress.seconds_left(job.items)) is None:
                return JobStatus(obstacle=progress.obstacle or self._requeue_failure)
            return JobStatus(seconds_left)

    def count_held_up(self, unfinished: int) -> int:
        """Counts the jobs that have an obstacle, which is all `unfinished` if none can run."""
        with self._changed:
            held_up = sum(bool(x.obstacle or x.output_obstacle) for x in self._progress.values())
        return unfinished if self._concurrency == 0 or self._requeue_failure else held_up

    def obstacles(self) -> set[str]:
        """The reasons for which jobs are held up, other than a lack of workers. It never waits."""
        jobs = list(self._progress.values())
        found = [self._requeue_failure, *(x.output_obstacle or x.obstacle for x in jobs)]
        return {each.reason or each.code for each in found if each}

    def _forget(self, seq: int) -> None:
        self._order.remove(seq)
        self._progress.pop(seq, None)
        for unit in self._running:
            if unit.job.seq == seq:
                unit.cancelled.set()

    def close(self) -> None:
        """Cancels the running units and puts them back, so that they do not count as a crash."""
        with self._changed:
            self._closed = True
            for unit in self._running:
                unit.cancelled.set()
            if not self._requeue_failure:
                self._database.with_reserve(self._put_all_back)

    def _put_all_back(self) -> None:
        with self._store.transaction():
            self._database.units.requeue_running()
