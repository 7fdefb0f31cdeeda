"""A unit's results, as the message that is stored for it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ndwire.errors import Error
from ndwire.v1 import job_pb2, stream_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire_server.jobs.store import JobStore
from ndwire_server.scheduler.batching import UNIT_RESULT_BYTES
from ndwire_server.storage.blobs import Blob, Blobs
from ndwire_server.storage.tables import FinishedUnit, Job

MAX_MESSAGE_BYTES = 1000


class InlineRoom:
    """Decides which of a unit's outputs, taken in order, go inside its message."""

    def __init__(self) -> None:
        self._left = 2 * UNIT_RESULT_BYTES

    def take(self, size: int) -> bool:
        if fits := size <= min(self._left, UNIT_RESULT_BYTES):
            self._left -= size
        return fits


class Results:
    """Collects a unit's results. An output too large for the message becomes a blob."""

    def __init__(self, blobs: Blobs, tenant: str, first: int, keys: Sequence[str]) -> None:
        self.message = job_pb2.ResultBatch(first_index=first, keys=keys)
        self.job_blobs: dict[tuple[str, str], Blob] = {}
        self._blobs = blobs
        self._tenant = tenant
        self._room = InlineRoom()

    def fail(self, positions: Sequence[int], cause: Error) -> None:
        text = str(cause).encode()[:MAX_MESSAGE_BYTES].decode(errors="ignore")
        for position in positions:
            failure = self.message.failures.add(position=position).failure
            failure.reason, failure.message = (cause.reason or "")[:64], text

    def add(
        self,
        name: str,
        graph: job_pb2.JobGraph,
        positions: Sequence[int],
        outputs: Sequence[wire.Array],
    ) -> None:
        """Records items that succeeded. Each output has a first axis for the positions."""
        described = self.message.graphs[name]
        described.outputs[:], described.layout = graph.outputs, graph.layout
        group = self.message.groups.add(graph=name, positions=positions, stacked=len(positions) > 1)
        for stacked in outputs:
            array, result = stacked if group.stacked else stacked[0, ...], group.outputs.add()
            if self._room.take(array.nbytes):
                wire.write_bytes(result.tensor, array)
            else:
                blob = self._blobs.write(array, self._tenant)
                self.job_blobs["result", str(blob.key)] = blob
                result.held.handle.id = blob.key
                result.held.spec.CopyFrom(wire.encode_spec(blob.spec))


def outputs_of(batch: job_pb2.ResultBatch) -> Iterator[tensor_pb2.Result]:
    return (each for group in batch.groups for each in group.outputs)


def stored_results(blobs: Blobs, unit: FinishedUnit) -> job_pb2.ResultBatch:
    """Reads a unit's message. If that is damaged, its items fail, with their indices as keys."""
    try:
        return job_pb2.ResultBatch.FromString(blobs.get(unit.blob).read_bytes())
    except Error as cause:
        if cause.reason != "DATA_LOSS":
            raise
        keys = [str(index) for index in range(unit.first, unit.first + unit.items)]
        lost = Results(blobs, "", unit.first, keys)
        lost.fail(range(unit.items), cause)
        return lost.message


def lost_results(blobs: Blobs, unit: FinishedUnit, cause: Error) -> job_pb2.ResultBatch:
    """Makes the message for a unit whose outputs cannot be read."""
    batch = stored_results(blobs, unit)
    lost = Results(blobs, "", unit.first, batch.keys)
    lost.message.failures.extend(batch.failures)
    lost.fail([position for group in batch.groups for position in group.positions], cause)
    return lost.message


class FailedItem(NamedTuple):
    item: int
    """Its index in the job."""
    key: str
    failure: stream_pb2.Failure


def failures_of(job_store: JobStore, job: Job, unit: FinishedUnit) -> list[FailedItem]:
    """Lists a unit's failed items, in order."""
    # Under the lock, an output's writer cannot swap the unit's results meanwhile.
    with job_store.changed:
        batch = stored_results(job_store.blobs, job_store.latest(job, unit))
    return [
        FailedItem(unit.first + each.position, batch.keys[each.position], each.failure)
        for each in sorted(batch.failures, key=lambda each: each.position)
    ]
