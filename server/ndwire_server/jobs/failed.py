"""The items that failed, as a job keeps them for a retry.

Each unit that has failures leaves an `ItemBatch` of those items alone, under the role `failed`.
The large inputs that it refers to are held under `failed input`.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from ndwire.errors import DataLoss
from ndwire.v1 import job_pb2
from ndwire.wire import tensors as wire
from ndwire_server.jobs.store import JobBlobs, JobStore
from ndwire_server.storage.blobs import Blob, Blobs


class Kept(NamedTuple):
    """The failed items of one unit."""

    name: str
    """FIRST:ITEMS, where FIRST is the unit's, with leading zeros so that names are in order."""
    blob: int

    @property
    def items(self) -> int:
        return int(self.name.partition(":")[2])

    def read(self, blobs: Blobs) -> job_pb2.ItemBatch:
        return job_pb2.ItemBatch.FromString(blobs.get(self.blob).read_bytes())


def kept_after(job_store: JobStore, seq: int, name: str = "") -> Iterator[Kept]:
    """Yields what a job keeps of each unit, in order, from the one after `name`."""
    return map(Kept._make, job_store.blobs_in_role(seq, "failed", name))


def keep_failed(
    blobs: Blobs,
    tenant: str,
    read_batch: Callable[[], job_pb2.ItemBatch],
    start: int,
    results: job_pb2.ResultBatch,
) -> JobBlobs:
    """Writes the failed items of a unit, which begins at the position `start` of its batch.

    An item whose inputs are lost is kept as its failure.
    """
    if not results.failures:
        return {}
    failures = {start + each.position: each.failure for each in results.failures}
    places = {position: place for place, position in enumerate(sorted(failures))}
    kept = job_pb2.ItemBatch(keys=[results.keys[position - start] for position in places])
    job_blobs = dict[tuple[str, str], Blob]()
    batch = job_pb2.ItemBatch()
    with suppress(DataLoss):
        batch = read_batch()
    for group in batch.groups:
        if rows := [row for row, position in enumerate(group.positions) if position in places]:
            with suppress(DataLoss):
                for blob in stored_inputs(group, blobs):
                    job_blobs["failed input", str(blob.key)] = blob
                kept.groups.extend(_some_rows(group, rows, places))
    unsent = {each.position: each for each in batch.failures}
    has_inputs = {place for group in kept.groups for place in group.positions}
    for position, place in places.items():
        if place not in has_inputs:
            kept.failures.append(
                unsent.get(position) or job_pb2.ItemFailure(failure=failures[position])
            )
            kept.failures[-1].position = place
    name = f"{results.first_index:019}:{len(places)}"
    return {**job_blobs, ("failed", name): blobs.write(kept.SerializeToString(), tenant)}


def stored_inputs(group: job_pb2.ItemGroup, blobs: Blobs) -> list[Blob]:
    """Finds the blobs that a stored group refers to."""
    return [blobs.get(int(each.stored)) for each in group.inputs if each.HasField("stored")]


def _some_rows(
    group: job_pb2.ItemGroup, rows: list[int], places: Mapping[int, int]
) -> Iterator[job_pb2.ItemGroup]:
    """Yields groups of some of a group's items, with the positions that `places` gives them."""
    runs = [rows]
    if any(each.HasField("file") for each in group.inputs):
        # A file's rows are named by a range, which has no gaps.
        gaps = groupby(enumerate(rows), lambda pair: pair[1] - pair[0])
        runs = [[row for _, row in run] for _, run in gaps]
    for run in runs:
        some = job_pb2.ItemGroup(
            graph=group.graph,
            positions=[places[group.positions[row]] for row in run],
            stacked=group.stacked,
        )
        for operand in group.inputs:
            if group.stacked and operand.HasField("tensor"):
                wire.write_bytes(some.inputs.add().tensor, wire.read_tensor(operand.tensor)[run])
                continue
            some.inputs.append(operand)
            if group.stacked:
                file = some.inputs[-1].file
                file.rows.start += run[0]
                file.rows.stop, file.spec.shape[0] = file.rows.start + len(run), len(run)
        yield some
