"""Reads the inputs of a job's items from files, a load at a time, and has each load computed.

A load is some of a unit's items, read into pooled buffers that count against the tenant. The
unit's thread has no turn while it reads, so another unit computes meanwhile.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import groupby
from typing import TypeAlias

from ndwire._formats.dense import Dense
from ndwire._formats.entry import Entry
from ndwire._formats.stamps import Chunked, Stamp, stamp
from ndwire.errors import Error, error, quote, within
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import tensor_pb2
from ndwire.wire.tensors import Array
from ndwire_server.backends.interface import Outcome, Portion
from ndwire_server.base import logs
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory, out_of_memory
from ndwire_server.base.timing import Span
from ndwire_server.scheduler.batching import TRANSIENT, run_portions
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.storage.file_input import Extent, FileInput
from ndwire_server.storage.mounts.mounts import Mounts
from ndwire_server.storage.mounts.store import cancelled_by, checkpoint

Compute: TypeAlias = Callable[[Sequence[Portion]], list[list[Outcome]]]

LOAD_BYTES = 16 << 20
"""A load from a folder is large enough to repay the start of a run."""
FAR_LOAD_BYTES = 32 << 20
"""One that crosses a network is large enough to repay the round trips."""
# Twice as many units as cores have a load, and together they take a quarter of the memory at most.
_LOADS_IN_MEMORY_PER_CORE = 8
_REMOTE_READERS = 16
# Nominal seconds for each extent and for each byte, of a folder and of a remote store.
_NEAR_SECONDS, _FAR_SECONDS = (1e-4, 1 / 4e9), (1e-3, 1 / 1e9)


def file_inputs(portion: Portion) -> list[FileInput]:
    return [each for each in portion.inputs if isinstance(each, FileInput)]


class FileReader:
    """Reads items from the mounts as their job's tenant."""

    def __init__(self, mounts: Mounts, memory: HostMemory, cores: int) -> None:
        self.mounts = mounts
        self._memory = memory
        self._loads = _LOADS_IN_MEMORY_PER_CORE * cores

    def item_seconds(self, files: FileInput, tenant: str) -> float:
        """Estimates the time to read one item. Raises if the tenant may not use its mount."""
        each, per_byte = _FAR_SECONDS if self._is_remote(files, tenant) else _NEAR_SECONDS
        return each * len(files.extents) / len(files) + per_byte * files.spec.nbytes

    def run(
        self,
        portions: Sequence[Portion],
        compute: Compute,
        context: RunContext,
        load_bytes: int,
    ) -> list[list[Outcome]]:
        """Gives each portion's outcomes. `compute` gets portions whose inputs have been read."""
        inputs = [each for portion in portions for each in file_inputs(portion)]
        if not inputs:
            return compute(portions)
        is_remote = any(self._is_remote(each, context.tenant) for each in inputs)
        limit = min(self._memory.limit, self._memory.limit_of(context.tenant) or self._memory.limit)
        most = min(FAR_LOAD_BYTES if is_remote else load_bytes, limit // self._loads)
        outcomes: list[list[Outcome]] = [[] for _ in portions]
        for load in _loads(portions, most):
            for index, outcome in self._run_load(portions, load, compute, context, is_remote):
                outcomes[index].append(outcome)
        return [sorted(each, key=lambda outcome: outcome.rows.start) for each in outcomes]

    def version_here(self, extent: Extent, tenant: str) -> str:
        """Gives the version that the file which was listed has in these mounts."""
        return extent.version

    def blame(self, cause: Error) -> Error:
        """Gives the failure of the items whose extent cannot be read."""
        return within("", cause)

    def _find(self, extent: Extent, out: Array, tenant: str) -> Entry:
        """Finds an extent's tensor. Its header is read only if the listing could not say enough."""
        version, rows = self.version_here(extent, tenant), extent.rows
        if extent.offset is None:
            file = tensor_pb2.FileTensor(path=extent.path, name=extent.name, version=version)
            return self.mounts.entry(tenant, file)
        path, source = self.mounts.resolve(tenant, extent.path), Dense(extent.offset, out.dtype)
        shape = (rows.stop, out.size // len(rows)) if rows else out.shape
        return Entry(path, extent.name, out.dtype, shape, version, source)

    def _reserve(
        self, scratch: int, entry: Entry, part: "_Part", context: RunContext
    ) -> AbstractContextManager[None]:
        if not scratch:
            return nullcontext()
        return self._memory.reserve(scratch, f"reading {quote(entry.key)}", context, part.arrays)

    def _is_remote(self, files: FileInput, tenant: str) -> bool:
        return self.mounts.resolve(tenant, files.mount).is_remote

    def _run_load(
        self,
        portions: Sequence[Portion],
        load: list[tuple[int, range]],
        compute: Compute,
        context: RunContext,
        is_remote: bool,
    ) -> Iterator[tuple[int, Outcome]]:
        """Yields the outcomes of some rows of some portions, each with its portion's index."""
        parts = [_Part(index, portions[index], rows) for index, rows in load]
        reads = [read for part in parts for read in self._plan_reads(part, context)]
        with Span(context.timing, "transfer", "from files"):
            _read_all(reads, is_remote)
        ready: list[tuple[_Part, range]] = []
        for part in parts:
            for rows, failure in part.runs():
                if failure:
                    yield part.index, Outcome(part.rows[rows.start : rows.stop], failure)
                else:
                    ready.append((part, rows))
        computed = compute([part.portion(rows) for part, rows in ready]) if ready else []
        for (part, rows), outcomes in zip(ready, computed, strict=True):
            own = part.rows[rows.start : rows.stop]
            for done, result in outcomes:
                yield part.index, Outcome(own[done.start : done.stop], result)

    def _plan_reads(self, part: "_Part", context: RunContext) -> Iterator[Callable[[], None]]:
        """Gives a part its buffers, and yields a call for each extent that fills them."""
        for position, files in enumerate(part.inputs):
            if not isinstance(files, FileInput):
                continue
            spec, is_stacked = files.spec, position in part.whole.stacked
            spec = Spec(spec.dtype, (len(files), *spec.shape)) if is_stacked else spec
            what = f"reading {quote(files.extents[0].path)}"
            try:
                array = self._memory.allocate(spec, what, context, part.arrays)
            except (Error, MemoryError) as cause:
                part.failures.append((range(len(part.rows)), _own_failure(cause)))
                return
            part.inputs[position] = array
            part.arrays.append(array)
            for rows, extent in files.spans():
                out = array[rows.start : rows.stop] if is_stacked else array
                yield partial(self._read, extent, out, part, rows, context)

    def _read(
        self, extent: Extent, out: Array, part: "_Part", rows: range, context: RunContext
    ) -> None:
        try:
            with cancelled_by(context.cancelled):
                entry = self._find(extent, out, context.tenant)
                spec, scratch = entry.spec(extent.rows), entry.scratch_bytes(extent.rows)
                if (spec.dtype, spec.size) != (out.dtype, out.size):
                    raise invalid(f"{quote(entry.key)} is {spec}, which does not fit its item")
                with self._reserve(scratch, entry, part, context):
                    entry.read(extent.rows, out.reshape(spec.shape), checkpoint)
                if extent.stamp:
                    _require_stamp(entry, extent.stamp)
        except (Error, MemoryError) as cause:
            part.failures.append((rows, self.blame(_own_failure(cause))))


def run_unit(
    scheduler: Scheduler, reader: FileReader, portions: Sequence[Portion], context: RunContext
) -> list[list[Outcome]]:
    """Gives the outcomes of a unit's portions, whose files a backend may read for itself."""

    def read_here(some: Sequence[Portion], load_bytes: int) -> list[list[Outcome]]:
        return reader.run(
            some, partial(run_portions, scheduler, context=context), context, load_bytes
        )

    if any(map(file_inputs, portions)):
        for backend in scheduler.job_backends:
            if (outcomes := backend.run_files(portions, context, read_here)) is not None:
                return outcomes
    return read_here(portions, LOAD_BYTES)


def _read_all(reads: Sequence[Callable[[], None]], is_remote: bool) -> None:
    if is_remote and len(reads) > 1:
        pool = ThreadPoolExecutor(_REMOTE_READERS, "ndwire-read")
        try:
            list(pool.map(logs.for_this_request(lambda read: read()), reads))
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        for read in reads:
            read()


def _require_stamp(entry: Entry, listed: Stamp) -> None:
    source, is_remote = entry.source, entry.path.is_remote
    if isinstance(source, Chunked) and stamp(source, listed.band, is_remote, checkpoint) != listed:
        why = "it has changed since it was listed"
        raise error("FILE_CHANGED", f"cannot read {quote(entry.key)}: {why}")


def _own_failure(cause: Error | MemoryError) -> Error:
    """Gives a failure without its traceback, or raises it if it says nothing about the items."""
    failure = within("", cause) if isinstance(cause, Error) else out_of_memory()
    if failure.reason in TRANSIENT:
        raise within("", failure) from None
    return failure


class _Part:
    """The rows of one portion that are in a load. Its own rows count from 0."""

    def __init__(self, index: int, whole: Portion, rows: range) -> None:
        self.index, self.whole, self.rows = index, whole, rows
        self.inputs = list(whole.only(rows).inputs)
        """Each that is in files is replaced by its buffer."""
        self.arrays: list[Array] = []
        self.failures: list[tuple[range, Error]] = []

    def runs(self) -> list[tuple[range, Error | None]]:
        """Cuts its rows into runs that were read, or that failed alike."""
        if not self.failures:
            return [(range(len(self.rows)), None)]
        failed = {row: failure for rows, failure in self.failures for row in rows}
        runs = ((list(run), cause) for cause, run in groupby(range(len(self.rows)), failed.get))
        return [(range(run[0], run[-1] + 1), cause) for run, cause in runs]

    def portion(self, rows: range) -> Portion:
        return self.whole._replace(inputs=self.inputs).only(rows)


def _loads(portions: Sequence[Portion], most: int) -> Iterator[list[tuple[int, range]]]:
    """Cuts portions into loads of at most that many bytes, or of one item that has more."""
    load: list[tuple[int, range]] = []
    room = most
    for index, portion in enumerate(portions):
        rows, size = portion.rows, _item_bytes(portion)
        while rows:
            if size > room and load:
                yield load
                load, room = [], most
            count = max(room // size, 1) if size else len(rows)
            load.append((index, rows[:count]))
            rows, room = rows[count:], room - size * len(rows[:count])
    yield load


def _item_bytes(portion: Portion) -> int:
    """The memory that an item takes to read and to compute, or 0 if nothing is read."""
    plan, inputs = portion.executable.plan, file_inputs(portion)
    read = sum(each.spec.nbytes for each in inputs)
    return max(read, plan.peak_bytes if plan else 0) if inputs else 0
