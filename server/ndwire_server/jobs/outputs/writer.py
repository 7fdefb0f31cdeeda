"""Moves one job's results to its folder, so that a crash at any moment leaves each item there once.

A shard takes three steps. A transaction records where it ends. The file is written, atomically.
Another transaction swaps the units' results for references to it. After a crash between those, the
same bytes are written under the same name again.
"""

import json
import logging
import threading
from collections.abc import Iterator
from functools import partial

from ndwire.errors import Error, error
from ndwire.wire.jobs import FINAL
from ndwire_server.base.meter import METER
from ndwire_server.jobs.outputs import backlog as limits
from ndwire_server.jobs.outputs.backlog import Backlog
from ndwire_server.jobs.outputs.folder import Folder, shard_name
from ndwire_server.jobs.outputs.names import Names
from ndwire_server.jobs.outputs.shard import LostResults, Shard
from ndwire_server.jobs.results import failures_of, lost_results, outputs_of, stored_results
from ndwire_server.jobs.store import JobStore
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.output_table import OutputRow
from ndwire_server.storage.tables import FinishedUnit, Job

log = logging.getLogger(__name__)

_PAGE_UNITS = 256


class Writer:
    """One thread at a time calls `step`. The rest is used under the database's lock."""

    def __init__(self, job_store: JobStore, job: Job, row: OutputRow) -> None:
        self.job = job
        """As it was when it was queued, or when it ended."""
        self.backlog = Backlog(row.written)
        self.is_computed = False
        """No more of its items will be done."""
        self.stopped = threading.Event()
        """Set when the job is deleted, or the server stops."""
        self.obstacle: Error | None = None
        self.retry_at = 0.0
        self._store, self._database = job_store, job_store.database
        self._names: Names | None = None
        self._shard: Shard | None = None
        """The shard that has been laid out, and is yet to be written."""
        for unit in self._done_units(row.written):
            self.backlog.add(unit.first, unit.items, unit.size)
        # The size of large outputs is not known here, so what was left is written at once.
        self._has_leftovers = bool(self._database.units.next_done(job.seq, row.written, 1))

    @property
    def has_work(self) -> bool:
        is_owed = self._has_leftovers or self.obstacle is not None
        return is_owed or self.is_computed or self.backlog.has_shard

    def _done_units(self, start: int) -> Iterator[FinishedUnit]:
        while page := self._database.units.next_done(self.job.seq, start, _PAGE_UNITS):
            yield from page
            start = page[-1].first + page[-1].items

    def _current(self) -> tuple[Job, OutputRow]:
        with self._database.lock:
            seq = self.job.seq
            job, row = self._database.jobs.by_seq(seq), self._database.outputs.get(seq)
        if self.stopped.is_set() or not (job and row):
            raise error("CANCELLED", "the job was deleted, or the server is stopping")
        return job, row

    def step(self, folder: Folder) -> bool:
        """Writes the next shard, or after the last one the index. Returns whether it is done."""
        job, row = self._current()
        is_computed = job.state in FINAL or job.succeeded + job.failed == job.items
        if job.state == "cancelled" and _leaves_folder_alone(job, folder):
            self._database.with_reserve(partial(self._end, job.state))
            return True
        try:
            shard = self._shard = self._shard or self._lay_out(folder, job, row)
            if shard:
                self._write(folder, shard, row)
        except LostResults as lost:
            self._shard = self._names = None
            self._fail_unit(lost.unit, lost.cause)
            return False
        self._shard, self._has_leftovers = None, False
        if shard or not is_computed:
            return False
        self._close(folder, job, row)
        return True

    def _lay_out(self, folder: Folder, job: Job, row: OutputRow) -> Shard | None:
        """Chooses the next shard's units, and names their tensors. None if no unit is ready."""
        name, end, shard = shard_name(row.shards, job.id), row.written, None
        # Until the shard is whole, the names are not those of the folder's files.
        names, self._names = self._names, None
        for unit in self._done_units(end):
            # Only a cancelled job's gaps stay open.
            if unit.first > end and job.state not in FINAL:
                break
            names = names or self._read_names(folder, row.shards, name)
            shard = shard or Shard(name, self._store.blobs, names)
            shard.add(unit)
            end = unit.first + unit.items
            if end >= row.planned if row.planned > row.written else self._is_full(shard, row):
                break
        self._names = names
        return shard

    @staticmethod
    def _read_names(folder: Folder, count: int, draft: str) -> Names:
        names = Names()
        for shard in folder.shards(count, draft):
            names.add(folder.contents(shard)[0])
        return names

    def _is_full(self, shard: Shard, row: OutputRow) -> bool:
        last = shard.units[-1].unit
        return (
            shard.nbytes >= self.backlog.shard_bytes
            or max(shard.tensors, last.first + last.items - row.written) >= limits.SHARD_TENSORS
            or shard.name_length >= limits.SHARD_NAME_LENGTH
            or len(shard.units) >= limits.SHARD_UNITS
        )

    def _write(self, folder: Folder, shard: Shard, row: OutputRow) -> None:
        store, outputs, job = self._store, self._database.outputs, self.job
        end = shard.units[-1].unit.first + shard.units[-1].unit.items
        if row.planned != end:
            with store.transaction():
                outputs.plan(job.seq, end)
        if shard.tensors:
            (folder.path / shard.name).write(shard.pieces())
        swaps = [
            (unit, store.blobs.write(batch.SerializeToString(), job.tenant), held)
            for unit, batch, held in shard.units
            if batch.groups
        ]
        with store.transaction():
            self._current()
            for swap in swaps:
                self._replace(*swap)
            outputs.advance(job.seq, end, row.shards + bool(shard.tensors))
            self._database.after_commit(partial(self.backlog.remove_before, end))

    def _replace(self, unit: FinishedUnit, results: Blob, held: list[int]) -> None:
        """Gives a unit other results in place of its message and `held`, in a transaction."""
        job, old = self.job, [unit.blob, *held]
        self._store.attach(job, {("result", str(results.key)): results})
        self._database.units.set_done(job.seq, unit.first, results.key)
        for key in old:
            self._database.job_blobs.delete(job.seq, "result", str(key))
        self._store.blobs.release(old, job.tenant)

    def _fail_unit(self, unit: FinishedUnit, cause: Error) -> None:
        """Makes failures of the items whose results were damaged before they were written."""
        log.error("job %s has lost the results of %d items: %s", self.job.id, unit.items, cause)
        blobs = self._store.blobs
        old = stored_results(blobs, unit)
        held = [each.held.handle.id for each in outputs_of(old) if each.HasField("held")]
        stored = blobs.write(lost_results(blobs, unit, cause).SerializeToString(), self.job.tenant)
        with self._store.transaction():
            job, _ = self._current()
            self._replace(unit, stored, held)
            self._database.units.set_has_failures(job.seq, unit.first)
            # If the message itself is lost, so is the count of those that had failed already.
            count = min(sum(len(x.positions) for x in old.groups) or unit.items, job.succeeded)
            self._database.jobs.add_results(job.seq, succeeded=-count, failed=count)
        METER.failed_items(cause.reason or "", count)

    def _failure_lines(self) -> Iterator[bytes]:
        start = 0
        while units := self._database.units.with_failures(self.job.seq, start, _PAGE_UNITS):
            for unit in units:
                records = (
                    {"index": index, "key": key, "reason": cause.reason, "message": cause.message}
                    for index, key, cause in failures_of(self._store, self.job, unit)
                )
                yield "".join(f"{json.dumps(record)}\n" for record in records).encode()
            start = units[-1].first + units[-1].items

    def _close(self, folder: Folder, job: Job, row: OutputRow) -> None:
        ended = "completed_with_failures" if job.failed else "succeeded"
        state = job.state if job.state in FINAL else ended
        shards = folder.shards(row.shards)
        folder.check_index_is_ours()
        folder.write_failures(self._failure_lines() if job.failed else None)
        folder.write_index(shards, {"job": job.id, "state": state, "failed": job.failed})
        self._database.with_reserve(partial(self._end, state))

    def _end(self, state: str) -> None:
        with self._store.transaction():
            job, _ = self._current()
            self._database.outputs.close(job.seq)
            if job.state not in FINAL:
                self._store.finish(job, state)


def _leaves_folder_alone(job: Job, folder: Folder) -> bool:
    """Whether a cancelled job writes no more: it did nothing, or it is a retry.

    A retry's index would have the items that it never ran neither as results nor as failures, and
    no job could run them. The job that it retries still can, while the index is that job's.
    """
    return not job.succeeded + job.failed or folder.has_index_of_another(job.id)
