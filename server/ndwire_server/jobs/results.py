"""A unit's results, as the message that is stored for it."""

from collections.abc import Sequence

from ndwire.errors import Error
from ndwire.v1 import job_pb2
from ndwire.wire import tensors as wire
from ndwire_server.scheduler.batching import UNIT_RESULT_BYTES
from ndwire_server.storage.blobs import Blob, Blobs

MAX_MESSAGE_BYTES = 1000


class Results:
    """Collects a unit's results. An output too large for the message becomes a blob."""

    def __init__(self, blobs: Blobs, tenant: str, first: int, keys: Sequence[str]) -> None:
        self.message = job_pb2.ResultBatch(first_index=first, keys=keys)
        self.job_blobs: dict[tuple[str, str], Blob] = {}
        self._blobs = blobs
        self._tenant = tenant
        self._room = 2 * UNIT_RESULT_BYTES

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
            if array.nbytes <= min(self._room, UNIT_RESULT_BYTES):
                self._room -= array.nbytes
                wire.write_bytes(result.tensor, array)
            else:
                blob = self._blobs.write(array, self._tenant)
                self.job_blobs["result", str(blob.key)] = blob
                result.held.handle.id = blob.key
                result.held.spec.CopyFrom(wire.encode_spec(blob.spec))
