"""Has the cluster carry out tasks and give up tensors, through losses, with a short lineage."""

import json
import logging
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ndwire.errors import Error, error, received
from ndwire.v1 import tensor_pb2
from ndwire.wire.chunks import pieces
from ndwire.wire.tensors import Array, spec_of, write_bytes
from ndwire_server.backends.dask.attempt import (
    Attempt,
    RetryableLoss,
    crashed,
    load,
    lost,
)
from ndwire_server.backends.dask.lineage import (
    ClusterArray,
    Lineage,
    Replica,
    Submission,
    TaskOutput,
    retained_bytes,
)
from ndwire_server.backends.dask.members import Members
from ndwire_server.backends.dask.priorities import Priorities
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.base.meter import METER
from ndwire_server.base.tensor import Location, Tensor
from ndwire_server.base.timing import Span, Timing
from ndwire_server.storage.blobs import Blob, Blobs

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_TRIES = 3
# An attempt is no try if a worker was retired meanwhile, or the scheduler went away.
_MAX_ATTEMPTS = 20
# A value is spooled, and starts afresh, once it descends from this many tasks, or once they keep
# this many times its size.
_MAX_ANCESTRY = 32
_RETAINED_SHARE = 4
_PIECE_BYTES = 64 << 20
# What a task may carry through the scheduler. Larger inputs go straight to a worker.
_INLINE_BYTES = 2 << 20


class TaskReply(NamedTuple):
    """A finished task's results."""

    tensors: list[Tensor | None]
    """The kept ones, and then those that came to the server."""
    notes: Any
    """Which results failed, as `_run_once` or `_flattened` in `node.py` gives that."""
    device: str
    address: str


class _LacksInput(RetryableLoss):
    """A lost input was computed again, and that failed."""


class Cluster:
    """Runs tasks and fetches tensors. Those that it holds are marked with `location`."""

    def __init__(
        self,
        members: Members,
        blobs: Blobs,
        memory: HostMemory,
        location: Location,
        wait_seconds: float,
    ) -> None:
        self.members = members
        self._location = location
        self._priorities = Priorities()
        self._blobs = blobs
        self._memory = memory
        self._wait_seconds = wait_seconds
        self._stored: dict[int, Replica] = {}
        """Named tensors and jobs' shared values stay on the workers until they are deleted."""
        blobs.on_remove.append(lambda key: self._stored.pop(key, None))

    def has_room(self) -> bool:
        """Whether half of the server's memory is free, once it has let go of spooled tensors."""
        memory = self._memory
        while memory.used >= memory.limit // 2:
            if not memory.evict(None):
                return False
        return True

    def adopt(self, blob: Blob) -> Tensor:
        """Makes a blob a tensor of the cluster. It goes to a worker when work there needs it."""
        replica = self._stored.setdefault(blob.key, Replica()) if blob.keep_cached else None
        return Tensor(ClusterArray(blob.spec, blob, replica), self._location)

    def spool(self, array: Array, tenant: str) -> Tensor:
        """Writes an array to the server's disk, from which workers are given it."""
        return Tensor(
            ClusterArray(spec_of(array), self._blobs.spool(array, tenant)), self._location
        )

    def operands(
        self, tensors: Sequence[Tensor], tenant: str, lasting: bool
    ) -> tuple[list[Lineage | bytes], list[Tensor]]:
        """A task's inputs, and what must be held while it runs. `lasting` ones join a lineage."""
        room, inputs, held = _INLINE_BYTES, list[Lineage | bytes](), []
        for tensor in tensors:
            array = tensor.array
            if not tensor.location and array.nbytes <= room:
                room -= array.nbytes
                write_bytes(message := tensor_pb2.Tensor(), array)
                inputs.append(message.SerializeToString())
                continue
            if not tensor.location:
                tensor = (
                    self.spool(array, tenant)
                    if lasting
                    else Tensor(ClusterArray(spec_of(array), array))
                )
            held.append(tensor)
            inputs.append(tensor.array.lineage)
        return inputs, held

    def perform(
        self, submission: Submission, returned_bytes: int, what: object, context: RunContext
    ) -> TaskReply:
        """Runs a task, trying again after losses, and charges its results to the tenant."""
        if submission.kept:
            self._shorten(submission, context)

        def run(attempt: Attempt) -> TaskReply:
            copies, payload = attempt.run(submission)
            report = json.loads(payload.report)
            if report.get("lacks_input"):
                _forget_computed(submission.lineages)
                raise _LacksInput
            METER.merge(report["counted"])
            self.members.tally.count(report["reading"])
            _take_in(report, attempt.sent, context.timing)
            if failure := report["failure"]:
                # Dask may have taken the task away, and then asked for it after all.
                raise RetryableLoss if failure[0] == "CANCELLED" else received(*failure)
            kept = []
            for index, (spec, copy) in enumerate(zip(submission.kept, copies, strict=True)):
                kept.append(remote := ClusterArray(spec, TaskOutput(submission, index)))
                remote.replica.copy = copy._replace(address=report["address"])
                remote.lineage.on_gpu = report["on_gpu"][index]
                self._memory.charge(remote, context.tenant)
            submission.replicas = [weakref.ref(remote.replica) for remote in kept]
            for tensor in filter(None, payload.tensors):
                self._memory.charge(tensor.array, context.tenant)
            tensors = [*(Tensor(remote, self._location) for remote in kept), *payload.tensors]
            return TaskReply(tensors, report["notes"], report["device"], report["address"])

        kept_bytes = sum(spec.nbytes for spec in submission.kept)
        reserve = partial(self._memory.reserve, returned_bytes, what, context, (), kept_bytes)
        return self._retry(run, context, reserve, crashed)

    def fetch(self, lineage: Lineage, context: RunContext) -> Array:
        if isinstance(blob := lineage.origin, Blob):
            return load(blob, context)
        return self._gather(lineage, context)

    def _gather(self, lineage: Lineage, context: RunContext, span: range | None = None) -> Array:
        def gather(attempt: Attempt) -> Array:
            if not (tensor := attempt.fetch(lineage, span).tensors[0]):
                _forget_computed([lineage])
                raise _LacksInput
            array: Array = tensor.array
            self._memory.charge(array, context.tenant)
            return array

        otherwise = partial(lost, "workers keep dying as it is computed again")
        size = len(span) * lineage.spec.dtype.itemsize if span else lineage.spec.nbytes
        reserve = partial(self._memory.reserve, size, f"fetching {lineage.spec}", context)
        with Span(context.timing, "transfer", "from a worker"):
            return self._retry(gather, context, reserve, otherwise)

    def _retry(
        self,
        work: Callable[[Attempt], Value],
        context: RunContext,
        reserve: Callable[[], AbstractContextManager[None]],
        otherwise: Callable[[], Error],
    ) -> Value:
        """Calls `work` with a new attempt after each loss, up to `_TRIES` times.

        `otherwise` gives the error for when the tries run out and workers have died.
        """
        members, tries, deaths = self.members, 0, self.members.deaths
        for attempts in range(_MAX_ATTEMPTS):
            # A job's unit can go back to its queue, but would then lose count of its tries.
            wait_seconds = 0 if context.is_job and not attempts else self._wait_seconds
            retirements = members.retirements
            try:
                with Attempt(members, self._priorities, context, wait_seconds, reserve) as attempt:
                    return work(attempt)
            except RetryableLoss as loss:
                METER.retried("cluster")
                why, lacks_input = str(loss), isinstance(loss, _LacksInput)
                log.info("work met a loss on the cluster: %s", why or "a worker left")
            # The list of workers may not show the loss yet.
            if context.cancelled.wait(0.6):
                raise error("CANCELLED", "it was cancelled")
            if (tries := tries + (members.retirements == retirements)) == _TRIES:
                break
        if lacks_input:
            raise lost("computing it again fails")
        if members.deaths > deaths:
            raise otherwise()
        raise error("CLUSTER_FAILED", f"the server cannot exchange data with its workers: {why}")

    def _shorten(self, submission: Submission, context: RunContext) -> None:
        """Spools the inputs whose lineage is too long or too heavy, so that it starts afresh.

        Inputs are cut, not results, so a value that a loop keeps reading is cut only once.
        """
        is_long = len(submission.ancestry()) > _MAX_ANCESTRY
        made: dict[Submission, list[Lineage]] = {}
        for lineage in dict.fromkeys(submission.lineages):
            if isinstance(origin := lineage.origin, TaskOutput):
                made.setdefault(origin.submission, []).append(lineage)
        ancestries = {parent: parent.ancestry() for parent in made}
        for parent in sorted(made, key=lambda each: -len(ancestries[each])):
            size = sum(lineage.spec.nbytes for lineage in made[parent])
            is_heavy = retained_bytes(ancestries[parent]) > max(
                _RETAINED_SHARE * size, _INLINE_BYTES
            )
            if is_heavy or (is_long and len(submission.ancestry()) > _MAX_ANCESTRY // 2):
                for lineage in made[parent]:
                    self._cut(lineage, context)

    def _cut(self, lineage: Lineage, context: RunContext) -> None:
        """Spools a value to the server's disk, and makes that its origin."""
        spec = lineage.spec
        if self._blobs.is_large(spec):
            count = min(self._memory.limit // 8, _PIECE_BYTES) // spec.dtype.itemsize + 1
            spans = (range(i, min(i + count, spec.size)) for i in range(0, spec.size, count))
            parts = (
                part for span in spans for part in pieces(self._gather(lineage, context, span))
            )
            lineage.origin = self._blobs.spool_pieces(spec, parts, context.tenant)
        else:
            lineage.origin = self._blobs.spool(self.fetch(lineage, context), context.tenant)
        # The scheduler remembers the ancestors of a key for as long as it is in use.
        if replica := lineage.replica():
            replica.copy = None


def _take_in(report: dict[str, Any], sent: float, timing: Timing) -> None:
    """Adds a task to its work's record, with the wait before it and its results' way back."""
    task, now = Timing.reported(report["timing"], sent, worker=report["address"]), time.monotonic()
    task.device, task.worker = report["device"], report["address"]
    timing.absorb(task)
    ended = min(task.began + report["timing"]["seconds"], now)
    # The ledger has that wait already, from the workers' counts of queued tasks.
    timing.queue += task.began - sent
    timing.note("queue", sent, task.began, what="a worker")
    timing.transfer += now - ended
    timing.ledger.add("transfer", now - ended)
    timing.note("transfer", ended, now, what="from a worker")


def _forget_computed(lineages: Sequence[Lineage]) -> None:
    """Drops the copies of computed values and their ancestors, to have them recomputed."""
    seen, stack = set(), list(lineages)
    while stack:
        lineage = stack.pop()
        if lineage not in seen and isinstance(origin := lineage.origin, TaskOutput):
            seen.add(lineage)
            stack += origin.submission.lineages
            if replica := lineage.replica():
                replica.copy = None
