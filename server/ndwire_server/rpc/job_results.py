"""Fills one reply to `ListJobResults`, from the data directory or from the job's output folder."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ndwire.errors import Error
from ndwire.ops.spec import Spec
from ndwire.v1 import job_pb2, run_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire_server.base.tensor import Tensor
from ndwire_server.jobs.outputs.references import ShardTensor, read_small
from ndwire_server.jobs.results import InlineRoom, failures_of, lost_results, outputs_of
from ndwire_server.jobs.store import JobStore
from ndwire_server.rpc.operands import Operands
from ndwire_server.rpc.results import ENTRY_BYTES, pack_results
from ndwire_server.sessions.session import Session
from ndwire_server.storage.lazy import LazyTensor
from ndwire_server.storage.mounts.store import cancelled_by
from ndwire_server.storage.tables import FinishedUnit, Job

_PAGE_UNITS = 256
# More is added only up to this. A unit's own results may take nearly a whole reply.
_FULL_BYTES = wire.MAX_REPLY_BYTES // 2
# What a batch leaves free for the job and for framing.
_SPARE_BYTES = 16 << 10
# An item's position and framing take less than this.
_ITEM_BYTES = 32


class _Unit(NamedTuple):
    batch: job_pb2.ResultBatch
    large: list[LazyTensor]
    """The outputs that are not in the batch, in order."""


def next_units(
    job_store: JobStore, job: Job, start: int, only_failures: bool
) -> list[FinishedUnit]:
    """Lists some done units, from the one with item `start` until one is not done."""
    if only_failures:
        return job_store.database.units.with_failures(job.seq, start, _PAGE_UNITS)
    return job_store.results(job, start, _PAGE_UNITS)


class ResultPage:
    """Adds batches to `response` while they fit. The handles among them share one new session."""

    def __init__(self, job_store: JobStore, job: Job, operands: Operands) -> None:
        self.response = job_pb2.ListJobResultsResponse()
        self._store, self._job, self._operands = job_store, job, operands
        self._resources = operands.resources
        self._size = 0
        self._session: Session | None = None

    def _add(self, batch: job_pb2.ResultBatch) -> None:
        self._size += batch.ByteSize() + _ITEM_BYTES
        self.response.batches.append(batch)

    def _fits(self, size: int) -> bool:
        return not self.response.batches or (self._size + size <= _FULL_BYTES and not self._session)

    def add_failures(self, units: Sequence[FinishedUnit], start: int) -> None:
        """Adds a batch for each run of consecutive failed items."""
        for unit in units:
            failures = failures_of(self._store, self._job, unit)
            wanted = enumerate(each for each in failures if each.item >= start)
            for _, run in groupby(wanted, lambda pair: pair[1].item - pair[0]):
                batch = job_pb2.ResultBatch()
                for position, (_, each) in enumerate(run):
                    batch.first_index = each.item - position
                    batch.keys.append(each.key)
                    batch.failures.add(position=position, failure=each.failure)
                if not self._fits(batch.ByteSize()):
                    return
                self._add(batch)

    def add_results(
        self, units: Sequence[FinishedUnit], start: int, form: run_pb2.ResultForm.ValueType
    ) -> None:
        for unit in units:
            if not self._fits(unit.size):
                return
            read = self._read(unit)
            if form in (run_pb2.RESULT_FORM_NUMBERS, run_pb2.RESULT_FORM_HANDLE):
                skipped = max(start - unit.first, 0)
                stop, size = _fitting(read.batch, skipped, form == run_pb2.RESULT_FORM_NUMBERS)
                if not self._fits(size):
                    return
                self._add(self._converted(read, range(skipped, stop), form))
                if stop < unit.items:
                    return
            elif self._fits(read.batch.ByteSize()):
                held = (each for each in outputs_of(read.batch) if each.HasField("held"))
                for result, tensor in zip(held, read.large, strict=True):
                    result.held.handle.CopyFrom(self._hold(0, tensor))
                self._add(read.batch)
            else:
                return

    def _read(self, unit: FinishedUnit) -> _Unit:
        blobs = self._store.blobs
        try:
            batch = job_pb2.ResultBatch.FromString(blobs.get(unit.blob).read_bytes())
            held = [each for each in outputs_of(batch) if each.HasField("held")]
            if held and held[0].held.handle.session_id:
                return _Unit(batch, self._read_from_shard(held))
            return _Unit(batch, [blobs.get(each.held.handle.id) for each in held])
        except Error as cause:
            if cause.reason != "DATA_LOSS":
                raise
            # Its results may have gone to the output folder since it was listed.
            if (latest := self._store.latest(self._job, unit)) != unit:
                return self._read(latest)
            return _Unit(lost_results(blobs, unit, cause), [])

    def _read_from_shard(self, results: list[tensor_pb2.Result]) -> list[LazyTensor]:
        """Puts the small outputs back in their messages, and returns the others."""
        folder = self._resources.mounts.resolve(self._job.tenant, self._job.output)
        memory, room = self._resources.scheduler.memory, InlineRoom()
        tensors = [ShardTensor(result, folder, memory) for result in results]
        with cancelled_by(self._operands.context.cancelled):
            small = read_small([each for each in tensors if room.take(each.spec.nbytes)])
        for result, tensor in zip(results, tensors, strict=True):
            if tensor in small:
                wire.write_bytes(result.tensor, small[tensor])
        return [each for each in tensors if each not in small]

    def _converted(
        self, unit: _Unit, wanted: range, form: run_pb2.ResultForm.ValueType
    ) -> job_pb2.ResultBatch:
        """Makes a batch of the items at some of a unit's positions, with outputs in that form."""
        old, large, values = unit.batch, iter(unit.large), list[Tensor | LazyTensor]()
        batch = job_pb2.ResultBatch(
            first_index=old.first_index + wanted.start, keys=old.keys[wanted.start : wanted.stop]
        )
        for each in old.failures:
            if each.position in wanted:
                batch.failures.add(position=each.position - wanted.start, failure=each.failure)
        for group in old.groups:
            rows = [row for row, position in enumerate(group.positions) if position in wanted]
            outputs = [next(large) if x.HasField("held") else x.tensor for x in group.outputs]
            if rows:
                positions = [group.positions[row] - wanted.start for row in rows]
                new = batch.groups.add(
                    graph=group.graph, positions=positions, stacked=group.stacked
                )
                batch.graphs[group.graph].CopyFrom(old.graphs[group.graph])
                for output in outputs:
                    new.outputs.add()
                    values.append(self._value(output, rows if group.stacked else None))
        packed = pack_results(values, form, batch.ByteSize() + _SPARE_BYTES, self._hold)
        for result, value in zip(outputs_of(batch), packed, strict=True):
            assert isinstance(value, tensor_pb2.Result)
            result.CopyFrom(value)
        return batch

    def _value(
        self, output: tensor_pb2.Tensor | LazyTensor, rows: list[int] | None
    ) -> Tensor | LazyTensor:
        if not isinstance(output, LazyTensor):
            array = wire.read_tensor(output)
        elif rows is None:
            return output
        else:
            array = output.load(self._operands.context)
        return Tensor(array if rows is None else array[rows])

    def _hold(self, _: int, value: Tensor | LazyTensor) -> tensor_pb2.Handle:
        tenant = self._job.tenant
        if isinstance(value, Tensor):
            self._resources.scheduler.memory.admit(value.array, "a job's result", tenant)
        self._session = session = self._session or self._resources.sessions.open(tenant)
        self.response.session_id = session.id
        return tensor_pb2.Handle(session_id=session.id, id=session.hold(value))


def _item_specs(group: job_pb2.ResultGroup) -> Iterator[Spec]:
    for result in group.outputs:
        whole = result.held.spec if result.HasField("held") else result.tensor
        yield Spec(wire.decode_dtype(whole.dtype), whole.shape[group.stacked :])


def _fitting(batch: job_pb2.ResultBatch, first: int, as_numbers: bool) -> tuple[int, int]:
    """Finds where the items that fit in a reply end, and their most bytes. One always fits."""
    sizes = [_ITEM_BYTES + len(key.encode()) for key in batch.keys]
    for each in batch.failures:
        sizes[each.position] += each.ByteSize()
    for group in batch.groups:
        positions = [position for position in group.positions if position >= first]
        size = sum(map(wire.numbers_size, _item_specs(group))) if as_numbers else 0
        for position in positions:
            sizes[position] += size
        if positions:
            described = batch.graphs[group.graph].ByteSize() + 2 * len(group.graph.encode())
            sizes[positions[0]] += described + ENTRY_BYTES * len(group.outputs)
    stop, total = first + 1, sizes[first]
    while stop < len(sizes) and total + sizes[stop] <= _FULL_BYTES:
        stop, total = stop + 1, total + sizes[stop]
    return stop, total
