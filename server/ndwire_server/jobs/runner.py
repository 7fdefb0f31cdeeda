"""Takes units from the job queue, has the scheduler compute them, and stores their results."""

import logging
import threading
import time
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ndwire._cache import SizedCache
from ndwire.errors import Error, error, received, within
from ndwire.ops.spec import Spec
from ndwire.v1 import job_pb2
from ndwire.wire.jobs import MAX_TEXT_BYTES
from ndwire_server.base.context import RunContext
from ndwire_server.base.timing import Timing
from ndwire_server.jobs.batch import Input, StoredGroup, read_groups, read_inputs
from ndwire_server.jobs.failed import keep_failed
from ndwire_server.jobs.group import GROUP_SECONDS, Group, JobFunction
from ndwire_server.jobs.queue import MAX_CRASHES, Queue, Unit
from ndwire_server.jobs.results import MAX_MESSAGE_BYTES, Results
from ndwire_server.jobs.store import JobBlobs, JobStore
from ndwire_server.scheduler.batching import TRANSIENT, UNIT_RESULT_BYTES
from ndwire_server.scheduler.reading import FileReader, run_unit
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.storage.mounts.mounts import Mounts

log = logging.getLogger(__name__)

_CACHE_BYTES = 32 << 20
# A parsed message may take this many times its bytes.
_PARSED_GROWTH = 16
# What a parsed batch takes for each item, besides the message's bytes.
_ITEM_BYTES = 256
# Any item may fail, and its key and message must then fit in the unit's one reply.
_TEXT_BYTES = UNIT_RESULT_BYTES + (UNIT_RESULT_BYTES >> 1)
_FAILURE_BYTES = MAX_MESSAGE_BYTES + 96
# A result's dtype, shape and framing take less than this.
_OUTPUT_BYTES = 400


class _Batch(NamedTuple):
    message: job_pb2.ItemBatch
    keys: list[str]
    groups: list[StoredGroup]
    members: list[int | Error]
    """For each position, the index of its group, or its failure."""


class Runner:
    """Runs jobs, from the first call of `resize` until the queue closes."""

    def __init__(
        self, job_store: JobStore, queue: Queue, scheduler: Scheduler, mounts: Mounts
    ) -> None:
        self._job_store = job_store
        self._queue = queue
        self._scheduler = scheduler
        self._reader = FileReader(mounts, scheduler.memory, scheduler.cpu.slots)
        self._unit_seconds = max(backend.unit_seconds for backend in scheduler.job_backends)
        # A batch is read once for all of the units that it is split into.
        self._batches = SizedCache[int, _Batch](_CACHE_BYTES)
        self._functions = SizedCache[tuple[int, str], JobFunction](_CACHE_BYTES)
        job_store.on_end += [lambda seq: self._batches.clear(), lambda seq: self._functions.clear()]
        threading.Thread(target=self._claim_units, name="ndwire-jobs", daemon=True).start()

    def resize(self) -> None:
        """Lets each tenant run as many units at once as the backends now have room for."""
        self._queue.set_concurrency(sum(each.concurrency for each in self._scheduler.job_backends))

    def _claim_units(self) -> None:
        while True:
            try:
                if not (unit := self._queue.claim()):
                    return
                self._scheduler.submit(partial(self._attempt, unit), unit.job.tenant, is_job=True)
            except Exception:
                log.exception("the job queue failed")
                time.sleep(1)

    def _attempt(self, unit: Unit) -> None:
        try:
            results = self._results(unit)
            stored = self._job_store.blobs.write(
                results.message.SerializeToString(), unit.job.tenant
            )
            job_blobs = {**results.job_blobs, **self._keep_failed(unit, results.message)}
            reasons = [each.failure.reason for each in results.message.failures]
            self._queue.complete(unit, stored, job_blobs, reasons)
        except Error as cause:
            self._queue.put_back(unit, within("", cause))
        except Exception:
            log.exception("the results of job %s could not be stored", unit.job.id)
            self._queue.put_back(unit, error("INTERNAL", "storing failed: see the server's log"))

    def _keep_failed(self, unit: Unit, results: job_pb2.ResultBatch) -> JobBlobs:
        batch, start = partial(self._batch, unit.batch), unit.first - unit.batch_first
        blobs = self._job_store.blobs
        return keep_failed(blobs, unit.job.tenant, lambda: batch().message, start, results)

    def _results(self, unit: Unit) -> Results:
        keys = [str(index) for index in range(unit.first, unit.first + unit.items)]
        start = unit.first - unit.batch_first
        try:
            batch = self._batch(unit.batch)
            keys = batch.keys[start:]
            if unit.crashes < MAX_CRASHES:
                return self._compute(unit, batch, start)
            failure = error(
                "CRASHED", f"the server died {MAX_CRASHES} times while this item ran alone"
            )
        except Error as cause:
            # A worker's death is blamed on an item only when that has run alone.
            if cause.reason in TRANSIENT or (cause.reason == "CRASHED" and not unit.alone):
                raise
            failure = within("", cause)
        except Exception:
            log.exception("items of job %s failed", unit.job.id)
            failure = error("INTERNAL", "the item failed inside the server: see its log")
        self._queue.shorten(unit, _TEXT_BYTES // (MAX_TEXT_BYTES + _FAILURE_BYTES))
        results = Results(self._job_store.blobs, unit.job.tenant, unit.first, keys[: unit.items])
        results.fail(range(unit.items), failure)
        return results

    def _compute(self, unit: Unit, batch: _Batch, start: int) -> Results:
        groups: dict[int, Group | Error] = {}
        items = sum(1 for _ in self._fitting(unit, batch, start, groups))
        # A cluster has a second unit waiting at each core in any case.
        unit.reads_ahead = self._scheduler.job_backends[0].slots > 0 and any(
            isinstance(each, Group) and each.files for each in groups.values()
        )
        self._queue.shorten(unit, items)
        stop = start + unit.items
        results = Results(
            self._job_store.blobs, unit.job.tenant, unit.first, batch.keys[start:stop]
        )
        for position, member in enumerate(batch.members[start:stop]):
            if isinstance(member, Error):
                results.fail([position], member)
        context = RunContext(
            unit.cancelled,
            device=unit.job.device,
            is_job=True,
            tenant=unit.job.tenant,
            timing=Timing(unit.job.tenant),
        )
        portions, members = [], []
        for index, group in groups.items():
            message = batch.groups[index]
            positions = [position - start for position in message.positions]
            rows = range(bisect_left(positions, 0), bisect_left(positions, unit.items))
            if rows and isinstance(group, Error):
                results.fail(positions[rows.start : rows.stop], group)
            elif rows and isinstance(group, Group):
                portions.append(group.portion(rows))
                members.append((message.graph, group.job, positions))
        computed = run_unit(self._scheduler, self._reader, portions, context) if portions else []
        for (name, job, positions), outcomes in zip(members, computed, strict=True):
            for done, result in outcomes:
                places = positions[done.start : done.stop]
                if isinstance(result, Error):
                    results.fail(places, result)
                else:
                    results.add(name, job.description, places, result)
        return results

    def _fitting(
        self, unit: Unit, batch: _Batch, start: int, groups: dict[int, Group | Error]
    ) -> Iterator[int]:
        """Yields the positions of the items that fit one unit, and compiles their groups."""
        total, text = 0.0, 0
        shares: dict[int, tuple[float, int]] = {}
        for position in range(start, start + unit.items):
            member = batch.members[position]
            if isinstance(member, int):
                if member not in groups:
                    group = groups[member] = self._prepare(unit, batch.groups[member])
                    total += GROUP_SECONDS / self._unit_seconds
                    shares[member] = 0, 0
                    if isinstance(group, Group):
                        text += group.job.description_bytes
                        # Failures between its items may leave each with a message of its own.
                        outputs = _OUTPUT_BYTES * len(group.job.description.outputs)
                        reading = sum(
                            self._reader.item_seconds(each, unit.job.tenant) for each in group.files
                        )
                        shares[member] = group.share(self._unit_seconds, reading), outputs
                total += shares[member][0]
                text += shares[member][1]
            text += 4 * len(batch.keys[position]) + _FAILURE_BYTES
            if position > start and (total > 1 or text > _TEXT_BYTES):
                return
            yield position

    def _prepare(self, unit: Unit, message: StoredGroup) -> Group | Error:
        seq = unit.job.seq
        try:
            job = self._function(seq, message.graph)
            shared = [self._shared(seq, name) for name in job.shared.values()]
            inputs = read_inputs(message, self._job_store.blobs.get)
            return Group(job, inputs, shared, is_stacked=message.stacked)
        except Error as cause:
            if cause.reason in TRANSIENT:
                raise
            return within("", cause)

    def _shared(self, seq: int, name: str) -> Input:
        scalar = self._job_store.find_blob(seq, "scalar", name)
        blob = self._job_store.blobs.get(
            scalar or self._job_store.find_blob(seq, "shared", name) or 0
        )
        blob.keep_cached = True
        return Input(Spec(blob.spec.dtype, blob.spec.shape, bool(scalar)), blob)

    def _function(self, seq: int, name: str) -> JobFunction:
        if not (function := self._functions.get((seq, name))):
            store = self._job_store
            data = store.blobs.get(store.find_blob(seq, "graph", name) or 0).read_bytes()
            function = JobFunction.of(job_pb2.JobGraph.FromString(data))
            self._functions.put((seq, name), function, 1024 + _PARSED_GROWTH * len(data))
        return function

    def _batch(self, key: int) -> _Batch:
        if batch := self._batches.get(key):
            return batch
        data = self._job_store.blobs.get(key).read_bytes()
        message = job_pb2.ItemBatch.FromString(data)
        members: list[int | Error] = [0] * len(message.keys)
        groups = read_groups(message)
        for index, group in enumerate(groups):
            for position in group.positions:
                members[position] = index
        for each in message.failures:
            members[each.position] = received(each.failure.reason, each.failure.message)
        batch = _Batch(message, list(message.keys), groups, members)
        self._batches.put(key, batch, 2 * len(data) + _ITEM_BYTES * len(members))
        return batch
