"""The record of each job, from its submission until it is removed."""

import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from ndwire.errors import Error, error, quote
from ndwire.wire.jobs import FINAL, STATES
from ndwire_server.storage.blobs import Blob, Blobs
from ndwire_server.storage.sqlite.database import SqliteDatabase
from ndwire_server.storage.tables import FinishedUnit, Job, JobOptions

JobBlobs: TypeAlias = Mapping[tuple[str, str], Blob]
"""Blobs by role and name. The roles are graph, shared, scalar, input and result."""

Found = TypeVar("Found")

_POLL_SECONDS = 0.25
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


def input_name(batch_first: int, blob: Blob) -> tuple[str, str]:
    return "input", f"{batch_first}/{blob.key}"


def lost_submission() -> Error:
    return error("NO_SUCH_JOB", "the submission was deleted or has expired; start it again")


class JobStore:
    def __init__(self, directory: SqliteDatabase, blobs: Blobs) -> None:
        self.database = directory
        self.blobs = blobs
        self.changed = threading.Condition(directory.lock)
        self.on_end: list[Callable[[int], None]] = []
        """Each is told of each job that becomes final or is removed."""
        self._unpurged = {
            seq
            for (seq,) in directory.query(
                "SELECT job FROM job_blobs WHERE role != 'result' UNION "
                "SELECT job FROM (SELECT job FROM units UNION SELECT job FROM job_blobs "
                "EXCEPT SELECT seq FROM jobs) "
                f"EXCEPT SELECT seq FROM jobs WHERE state NOT IN ({', '.join('?' * len(FINAL))})",
                *FINAL,
            )
        }
        """Jobs that are final or removed, and still have rows to drop."""

    @contextmanager
    def change(self, durable: bool = True) -> Iterator[None]:
        with self.changed:
            with self.database.transaction(durable):
                yield
            self.changed.notify_all()

    def _where(self, condition: str, *values: object) -> Job | None:
        row = self.database.first(f"SELECT * FROM jobs WHERE {condition}", *values)
        return Job(*row) if row else None

    def by_request(self, tenant: str, request_id: str) -> Job | None:
        return self._where("owner = ? AND request_id = ?", tenant, request_id)

    def get(self, tenant: str | None, job_id: str) -> Job:
        """None is any owner."""
        if job := self._where("owner = coalesce(?, owner) AND id = ?", tenant, job_id):
            return job
        raise error("NO_SUCH_JOB", f"there is no job {quote(job_id)}; it may have been deleted")

    def newest(
        self, tenant: str | None, states: Collection[str], count: int, before: int = 2**63 - 1
    ) -> list[Job]:
        rows = self.database.query(
            "SELECT * FROM jobs WHERE +owner = coalesce(?, owner) "
            f"AND +state IN ({', '.join('?' * len(states))}) AND seq < ? ORDER BY seq DESC LIMIT ?",
            *(tenant, *states, before, count),
        )
        return [Job(*row) for row in rows]

    def count_by_state(self) -> tuple[dict[str, int], dict[str, int]]:
        """The jobs by state, and their items by state."""
        jobs = dict.fromkeys(STATES, 0)
        items = dict.fromkeys(("waiting", "running", "succeeded", "failed", "cancelled"), 0)
        with self.changed:
            for state, count, total, succeeded, failed in self.database.query(
                "SELECT state, count(), sum(items), sum(succeeded), sum(failed) FROM jobs "
                "GROUP BY state"
            ):
                jobs[state] = count
                items["succeeded"] += succeeded
                items["failed"] += failed
                items["cancelled" if state in FINAL else "waiting"] += total - succeeded - failed
            sql = "SELECT coalesce(sum(count), 0) FROM units WHERE state = 'running'"
            items["running"] = self.database.first(sql)[0]
        items["waiting"] -= items["running"]
        return jobs, items

    def submit(
        self, tenant: str, request_id: str, options: JobOptions, part: SubmissionPart
    ) -> Job:
        """Adds a part to a job, which its first part creates."""
        query, now = self.database.query, time.time()
        with self.change():
            job = self.by_request(tenant, request_id)
            if job is None and part.first:
                raise lost_submission()
            if job is None:
                (row,) = query(
                    "INSERT INTO jobs (id, owner, request_id, name, priority, device, state, "
                    "created, updated, bookmark) VALUES (?, ?, ?, ?, ?, ?, 'submitting', ?, ?, ?) "
                    "RETURNING *",
                    *(secrets.token_hex(8), tenant, request_id, *options, now, now, part.bookmark),
                )
                job = Job(*row)
            if job.state == "submitting" and job.items == part.first:
                self._add(job, part)
        return self.get(tenant, job.id)

    def _add(self, job: Job, part: SubmissionPart) -> None:
        self.hold(job.seq, part.job_blobs)
        if part.batch:
            self.database.query(
                "UPDATE jobs SET bookmark = ? WHERE seq = ?", part.bookmark, job.seq
            )
            self.hold(job.seq, {input_name(part.first, part.batch): part.batch})
            self.database.query(
                "INSERT INTO units (job, first, count, batch_first, blob, state) "
                "VALUES (?1, ?2, ?3, ?2, ?4, 'waiting')",
                *(job.seq, part.first, part.items, part.batch.key),
            )
        self.database.query(
            "UPDATE jobs SET items = items + ?, state = ?, updated = ? WHERE seq = ?",
            *(part.items, "queued" if part.is_last else "submitting", time.time(), job.seq),
        )
        if part.is_last and not job.items + part.items:
            self.finish(job.seq, "succeeded")

    def hold(self, seq: int, job_blobs: JobBlobs) -> None:
        """Gives blobs to a job, in a transaction. A name keeps the first that it is given."""
        for (role, name), blob in job_blobs.items():
            sql = "INSERT OR IGNORE INTO job_blobs VALUES (?, ?, ?, ?) RETURNING 1"
            if self.database.query(sql, seq, role, name, blob.key):
                self.blobs.keep(blob)

    def find_blob(self, seq: int, role: str, name: str) -> int | None:
        sql = "SELECT blob FROM job_blobs WHERE job = ? AND role = ? AND name = ?"
        row = self.database.first(sql, seq, role, name)
        return row[0] if row else None

    def finish(self, seq: int, state: str) -> None:
        """Makes a job final, in a durable transaction. All that it keeps is its results."""
        query = self.database.query
        query("UPDATE jobs SET state = ?, updated = ? WHERE seq = ?", state, time.time(), seq)
        query("DELETE FROM units WHERE state IN ('waiting', 'running') AND job = ?", seq)
        self._purge_some(seq)
        self._announce_end(seq)

    def release_batch(self, seq: int, first: int) -> None:
        """Drops the inputs of a batch that is done, in a durable transaction."""
        # "0" is the character after "/".
        self._release(seq, "role = 'input' AND name > ? AND name < ?", f"{first}/", f"{first}0")

    def _announce_end(self, seq: int) -> None:
        for listener in self.on_end:
            self.database.after_commit(partial(listener, seq))

    def _release(self, seq: int, condition: str, *values: object, limit: int = -1) -> int:
        """Drops the job's blobs that fit the condition, and returns how many."""
        rows = self.database.query(
            "DELETE FROM job_blobs WHERE job = ?1 AND (role, name) IN (SELECT role, name "
            f"FROM job_blobs WHERE job = ?1 AND {condition} LIMIT ?) RETURNING blob",
            *(seq, *values, limit),
        )
        self.blobs.release(key for (key,) in rows)
        return len(rows)

    def _purge_some(self, seq: int) -> None:
        """Drops rows that a final or removed job no longer needs, in a durable transaction."""
        is_kept = self._where("seq = ?", seq) is not None
        blobs = self._release(seq, "role != 'result'" if is_kept else "1", limit=_PURGE_BLOBS)
        units = self.database.query(
            "DELETE FROM units WHERE job = ?1 AND first IN "
            "(SELECT first FROM units WHERE job = ?1 LIMIT ?2) RETURNING 1",
            *(seq, 0 if is_kept else _PURGE_UNITS),
        )
        has_more = blobs == _PURGE_BLOBS or len(units) == _PURGE_UNITS
        note = self._unpurged.add if has_more else self._unpurged.discard
        self.database.after_commit(partial(note, seq))

    def _purge(self) -> None:
        """Drops the rest of those rows. What a failing disk leaves, `expire` tries again."""

        def step() -> None:
            with self.change():
                if self._unpurged:
                    self._purge_some(min(self._unpurged))

        with suppress(Error):
            while self._unpurged:
                self.database.with_reserve(step)

    def cancel(self, tenant: str, job_id: str) -> Job:
        job = self.database.with_reserve(partial(self._cancel, tenant, job_id))
        self._purge()
        return job

    def _cancel(self, tenant: str, job_id: str) -> Job:
        with self.change():
            if (job := self.get(tenant, job_id)).state not in FINAL:
                self.finish(job.seq, "cancelled")
            return self.get(tenant, job_id)

    def delete(self, tenant: str, job_id: str) -> bool:
        existed = self._remove("owner = ? AND id = ?", tenant, job_id)
        self._purge()
        return existed

    def expire(self, submission_seconds: float, retention_seconds: float) -> None:
        ages = {"submitting": submission_seconds} | dict.fromkeys(FINAL, retention_seconds)
        for state, seconds in ages.items():
            self._remove("state = ? AND updated < ?", state, time.time() - seconds)
        self._purge()

    def _remove(self, condition: str, *values: object) -> bool:
        """Removes one job, if any fits."""
        with self.changed:
            if job := self._where(condition, *values):
                self.database.with_reserve(partial(self._drop, job.seq))
        return job is not None

    def _drop(self, seq: int) -> None:
        with self.change():
            self.database.query("DELETE FROM jobs WHERE seq = ?", seq)
            self.database.query("DELETE FROM units WHERE state = 'running' AND job = ?", seq)
            self._purge_some(seq)
            self._announce_end(seq)

    def results(self, job: Job, start: int, count: int) -> Iterable[FinishedUnit]:
        """The finished units from the one that has item `start`, up to the first that is not."""
        rows = self.database.query(
            "SELECT first, count, blob, size, state FROM units LEFT JOIN blobs ON blob = id "
            "WHERE job = ?1 AND first + count > ?2 AND first >= "
            "coalesce((SELECT max(first) FROM units WHERE job = ?1 AND first <= ?2), 0) "
            "ORDER BY first LIMIT ?3",
            *(job.seq, start, count),
        )
        for first, items, blob, size, state in rows:
            if state != "done":
                return
            yield FinishedUnit(first, items, blob, size or 0)

    def poll(
        self, look: Callable[[], tuple[bool, Found]], seconds: float, gone: Callable[[], bool]
    ) -> Found:
        """Looks after each change, until it says to stop, the time is up or the caller is gone."""
        end = time.monotonic() + seconds
        with self.changed:
            while True:
                stop, found = look()
                if stop or gone() or (left := end - time.monotonic()) <= 0:
                    return found
                self.changed.wait(min(left, _POLL_SECONDS))
