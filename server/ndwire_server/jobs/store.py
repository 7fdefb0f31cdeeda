"""The durable record of each job, from its submission until it is removed."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from ndwire.errors import Error, error, quote
from ndwire.wire.jobs import FINAL, STATES
from ndwire_server.storage.blobs import Blob, Blobs
from ndwire_server.storage.database import Database
from ndwire_server.storage.tables import FinishedUnit, Job, JobFilter, JobOptions, UnitRow

JobBlobs: TypeAlias = Mapping[tuple[str, str], Blob]
"""Blobs by role and name. `docs/data-directory.md` lists the roles."""

T = TypeVar("T")

_POLL_SECONDS = 0.25
_PAGE_ROWS = 1024
# One transaction drops at most this many of a job's rows, so that it fits in the disk's reserve.
_PURGE_BLOBS, _PURGE_UNITS = 256, 16384


class SubmissionPart(NamedTuple):
    """What one request adds to a submission."""

    first: int
    items: int
    batch: Blob | None
    job_blobs: JobBlobs
    is_last: bool
    bookmark: str = ""
    replaced: JobBlobs | None = None
    """For a page of a job's files, what takes the place of the last page's blobs."""


def input_name(batch_first: int, blob: Blob) -> tuple[str, str]:
    """The role and name under which a job holds an input of the batch that starts there."""
    return "input", f"{batch_first}/{blob.key}"


def lost_submission() -> Error:
    return error("NO_SUCH_JOB", "the submission was deleted or has expired; start it again")


class JobStore:
    """Submits, finds, ends and removes jobs. `Queue` decides when their units run.

    A job that ends keeps its results, and what a retry needs if it completed with failures. One
    that is removed keeps nothing. Dropping the other rows is called purging, and may take several
    transactions.
    """

    def __init__(self, database: Database, blobs: Blobs) -> None:
        self.database = database
        self.blobs = blobs
        self.changed = threading.Condition(database.lock)
        """Notified after each transaction that may concern a waiter."""
        self.on_queued: list[Callable[[Job], None]] = []
        """Each is told of each job whose submission is complete."""
        self.on_stored: list[Callable[[Job, int, int, int], None]] = []
        """Each is told the job as it was, and the first index, items and bytes of a done unit."""
        self.on_end: list[Callable[[int], None]] = []
        """Each is told the `seq` of each job that becomes final or is removed."""
        self._unpurged = database.jobs.unpurged()

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        """Runs a transaction of the database, and then notifies `changed`."""
        with self.changed:
            with self.database.transaction(durable):
                yield
            self.changed.notify_all()

    def by_request(self, tenant: str, request_id: str) -> Job | None:
        return self.database.jobs.by_request(tenant, request_id)

    def get(self, tenant: str | None, job_id: str) -> Job:
        """Finds a tenant's job, or raises NO_SUCH_JOB. A tenant of None means any."""
        job = self.database.jobs.by_id(job_id)
        if job and tenant in (None, job.tenant):
            return job
        raise error("NO_SUCH_JOB", f"there is no job {quote(job_id)}; it may have been deleted")

    def newest(self, wanted: JobFilter, count: int, before: int = 2**63 - 1) -> list[Job]:
        """Lists up to `count` jobs whose `seq` is below `before`, newest first."""
        return self.database.jobs.newest(wanted, count, before)

    def find_blob(self, seq: int, role: str, name: str) -> int | None:
        """The key of the blob that a job has under a role and name, if any."""
        return self.database.job_blobs.get(seq, role, name)

    def blobs_in_role(self, seq: int, role: str, after: str = "") -> Iterator[tuple[str, int]]:
        """Yields the name and key of each blob that a job has in a role, by name, after `after`."""
        while page := self.database.job_blobs.page(seq, role, after, _PAGE_ROWS):
            yield from page
            after = page[-1][0]

    def results(self, job: Job, start: int, count: int) -> list[FinishedUnit]:
        """Lists up to `count` units, from the one with item `start` until one is not done."""
        return self.database.units.finished(job.seq, start, count)

    def latest(self, job: Job, unit: FinishedUnit) -> FinishedUnit:
        """Finds a unit again, since its results are replaced as they go to an output folder."""
        return next(iter(self.results(job, unit.first, 1)), unit)

    def count_by_state(self) -> tuple[dict[str, int], dict[str, int]]:
        """Counts the jobs by state, and their items by state."""
        with self.changed:
            totals, running = self.database.jobs.totals(), self.database.units.running_items()
        jobs = dict.fromkeys(STATES, 0)
        items = {"waiting": -running, "running": running}
        items |= dict.fromkeys(("succeeded", "failed", "cancelled"), 0)
        for each in totals:
            jobs[each.state] = each.jobs
            items["succeeded"] += each.succeeded
            items["failed"] += each.failed
            rest = each.items - each.succeeded - each.failed
            items["cancelled" if each.state in FINAL else "waiting"] += rest
        return jobs, items

    def poll(
        self, check: Callable[[], tuple[bool, T]], seconds: float, is_cancelled: Callable[[], bool]
    ) -> T:
        """Calls `check` after each change until it says to stop, and returns the value beside that.

        After `seconds`, or once the caller is cancelled, it returns the latest value.
        """
        end = time.monotonic() + seconds
        with self.changed:
            while True:
                stop, value = check()
                if stop or is_cancelled() or (left := end - time.monotonic()) <= 0:
                    return value
                self.changed.wait(min(left, _POLL_SECONDS))

    def submit(
        self, tenant: str, request_id: str, options: JobOptions, part: SubmissionPart
    ) -> Job:
        """Adds a part to a job, which its first part creates. A repeated part changes nothing."""
        with self.transaction():
            job = self.by_request(tenant, request_id)
            if job is None and part.first:
                raise lost_submission()
            if job is None:
                job = self.database.jobs.insert(
                    job_id=secrets.token_hex(8),
                    tenant=tenant,
                    request_id=request_id,
                    options=options,
                    bookmark=part.bookmark,
                )
            if job.state == "submitting" and job.items == part.first:
                self._add(job, part)
            elif job.state == "submitting" and part.replaced is not None:
                # Another request listed this page meanwhile, but this one's graphs are not resent.
                self.attach(job, part.job_blobs)
        return self.get(tenant, job.id)

    def _add(self, job: Job, part: SubmissionPart) -> None:
        database = self.database
        self.attach(job, part.job_blobs)
        for role, name in part.replaced or ():
            if key := self.find_blob(job.seq, role, name):
                database.job_blobs.delete(job.seq, role, name)
                self.blobs.release([key], job.tenant)
        self.attach(job, part.replaced or {})
        if part.batch or part.replaced:
            database.jobs.add_items(job.seq, part.items, part.bookmark)
        if batch := part.batch:
            self.attach(job, {input_name(part.first, batch): batch})
            unit = UnitRow(
                first=part.first, items=part.items, batch_first=part.first, batch=batch.key
            )
            database.units.put(job.seq, unit)
        if not part.is_last:
            database.jobs.set_state(job.seq, "submitting")
        elif job.items + part.items or job.output:
            database.jobs.set_queued(job.seq)
            for listener in self.on_queued:
                database.after_commit(partial(listener, job))
        else:
            self.finish(job, "succeeded")

    def attach(self, job: Job, job_blobs: JobBlobs) -> None:
        """Gives blobs to a job, in a transaction. A name keeps the first that it is given."""
        for (role, name), blob in job_blobs.items():
            if self.database.job_blobs.insert(job.seq, role, name, blob.key):
                self.blobs.keep(blob, job.tenant)

    def release_batch(self, job: Job, batch_first: int) -> None:
        """Drops the inputs of a batch that is done, in a durable transaction."""
        self.blobs.release(self.database.job_blobs.delete_inputs(job.seq, batch_first), job.tenant)

    def finish(self, job: Job, state: str) -> None:
        """Makes a job final, in a durable transaction."""
        self.database.jobs.set_state(job.seq, state)
        self.database.units.delete_in_states(job.seq, "waiting", "running")
        self._end(job)

    def cancel(self, tenant: str, job_id: str) -> Job:
        """Cancels a job unless it is final, even on a full disk."""
        job = self.database.with_reserve(partial(self._cancel, tenant, job_id))
        self._purge()
        return job

    def _cancel(self, tenant: str, job_id: str) -> Job:
        with self.transaction():
            if (job := self.get(tenant, job_id)).state not in FINAL:
                self.finish(job, "cancelled")
            return self.get(tenant, job_id)

    def delete(self, tenant: str, job_id: str) -> bool:
        """Removes a job, even on a full disk, and returns whether it existed."""
        with self.changed:
            job = self.database.jobs.by_id(job_id)
            existed = job is not None and job.tenant == tenant
            if job and existed:
                self.database.with_reserve(partial(self._remove, job))
        self._purge()
        return existed

    def expire(self, submission_seconds: float, retention_seconds: float) -> None:
        """Removes an abandoned submission, and an old job of each final state, if there are any."""
        ages = {"submitting": submission_seconds} | dict.fromkeys(FINAL, retention_seconds)
        for state, seconds in ages.items():
            with self.changed:
                if job := self.database.jobs.updated_before(state, time.time() - seconds):
                    self.database.with_reserve(partial(self._remove, job))
        self._purge()

    def _remove(self, job: Job) -> None:
        with self.transaction():
            self.database.jobs.delete(job.seq)
            self.database.units.delete_in_states(job.seq, "running")
            self._end(job)

    def _end(self, job: Job) -> None:
        """Starts to purge a job that has become final or been removed, and tells the listeners."""
        self._purge_some(job.seq, job.tenant)
        for listener in self.on_end:
            self.database.after_commit(partial(listener, job.seq))

    def _purge_some(self, seq: int, tenant: str) -> None:
        """Purges as much of a job as fits in the current transaction, which must be durable."""
        database = self.database
        keys = database.job_blobs.delete_unneeded(seq, _PURGE_BLOBS)
        self.blobs.release(keys, tenant)
        units = (
            database.units.delete_some(seq, _PURGE_UNITS) if not database.jobs.by_seq(seq) else 0
        )
        if len(keys) == _PURGE_BLOBS or units == _PURGE_UNITS:
            database.after_commit(lambda: self._unpurged.setdefault(seq, tenant))
        else:
            database.after_commit(lambda: self._unpurged.pop(seq, None))

    def _purge(self) -> None:
        """Finishes purging every job. What a failing disk leaves, `expire` tries again."""

        def step() -> None:
            with self.transaction():
                if self._unpurged:
                    self._purge_some(*min(self._unpurged.items()))

        with suppress(Error):
            while self._unpurged:
                self.database.with_reserve(step)
