"""Submits a new job of another's failed items, a batch at a time.

The new job's bookmark says how far that has come, so a repeated request goes on from there.
"""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from ndwire._formats.cursors import read_cursor
from ndwire._formats.selection import Found
from ndwire.errors import Error, error, quote
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import job_pb2, stream_pb2
from ndwire.wire.jobs import FINAL, MAX_ITEMS
from ndwire.wire.tensors import decode_spec
from ndwire_server.jobs import listing
from ndwire_server.jobs.failed import kept_after, stored_inputs
from ndwire_server.jobs.outputs.registry import Outputs
from ndwire_server.jobs.relisting import FailedItem, Relisting, failed_items, renew_versions
from ndwire_server.jobs.store import JobBlobs, JobStore, SubmissionPart, input_name
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.mounts.mounts import Mounts
from ndwire_server.storage.mounts.store import cancelled_by, checkpoint
from ndwire_server.storage.tables import Job, JobOptions

_DEFINITIONS = ("graph", "shared", "scalar", "files", "choice")
_BATCH_BYTES = 1 << 20


class _Place(NamedTuple):
    """How far a retry's submission has come."""

    retry_of: str
    walk: str
    after: str = ""
    """The name of the last `Kept` that has been added whole."""
    item: int = 0
    """For a job over files, the item of the next `Kept` that is being found again."""
    listed: Sequence[str] = ()
    """The `listing.Place` within that item."""


def _check_retriable(store: JobStore, job: Job) -> None:
    if job.state not in FINAL:
        why = f"is still {job.state}; wait for it to end, and then retry it"
    elif job.state == "cancelled":
        why = "was cancelled, which frees its items; submit them again"
    elif lost := job.failed - sum(each.items for each in kept_after(store, job.seq)):
        why = (
            f"no longer has the inputs of {lost} of its failed items, since they were run by "
            "ndwire 0.1 or lost to damage; submit them again"
        )
    else:
        return
    # If it was deleted meanwhile, that is why its items are gone.
    store.get(job.tenant, job.id)
    raise error("NOT_RETRIABLE", f"job {job.id} {why}")


class Retry:
    """One `RetryJob` request of a tenant."""

    def __init__(
        self, store: JobStore, mounts: Mounts, tenant: str, request: job_pb2.RetryJobRequest
    ) -> None:
        self._store, self._blobs, self._mounts = store, store.blobs, mounts
        self._tenant, self._request = tenant, request
        self._needed: list[Spec] = []

    def submit(self, outputs: Outputs, cancelled: threading.Event) -> tuple[Job, list[Spec]]:
        """Makes the new job, or goes on making it, until it is queued or specs need a graph.

        A failure removes what there is of the new job, unless it is that the caller has gone.
        """
        job = self._store.by_request(self._tenant, self._request.request_id)
        place = self._place_of(job)
        try:
            with cancelled_by(cancelled):
                if job is None or job.state == "submitting":
                    job = self._add_parts(outputs, job, place)
        except Error as cause:
            job = self._store.by_request(self._tenant, self._request.request_id)
            if job and job.state == "submitting" and cause.reason != "CANCELLED":
                self._store.delete(self._tenant, job.id)
            raise
        return job, self._needed

    def _place_of(self, job: Job | None) -> _Place:
        if job is None:
            return _Place(self._request.id, read_cursor("").walk)
        if not job.bookmark.startswith(json.dumps({"retry_of": self._request.id})[:-1]):
            raise invalid(f"the request_id {quote(job.request_id)} names another submission")
        return _Place(**json.loads(job.bookmark))

    def _add_parts(self, outputs: Outputs, job: Job | None, place: _Place) -> Job:
        source = self._store.get(self._tenant, self._request.id)
        _check_retriable(self._store, source)
        # A retry of nothing has nothing to add to the folder.
        output = source.output if source.failed else ""
        options = JobOptions(
            source.name, source.priority, source.device, output, retry_of=source.id
        )
        while True:
            checkpoint()
            try:
                part = self._next_part(source, job, place)
            finally:
                # A deleted job's rows go bit by bit, so what was read of one may be incomplete.
                self._store.get(self._tenant, source.id)
            job = outputs.submit(self._tenant, self._request.request_id, options, part, source)
            if job.state != "submitting" or self._needed:
                return job
            place = self._place_of(job)

    def _next_part(self, source: Job, job: Job | None, place: _Place) -> SubmissionPart:
        job_blobs = dict[tuple[str, str], Blob]()
        for role in () if job else _DEFINITIONS:
            for name, key in self._store.blobs_in_role(source.seq, role):
                job_blobs[role, name] = self._blobs.get(key)
        for choice in self._request.choices:
            if choice.graph and not self._store.find_blob(
                (job or source).seq, "graph", choice.graph
            ):
                raise invalid(f"the job has no graph {quote(choice.graph)}; send it first")
            chosen = self._blobs.write(choice.SerializeToString(), self._tenant)
            job_blobs.setdefault(listing.choice_name(decode_spec(choice.spec)), chosen)
        self._request.ClearField("choices")
        if selection := self._store.find_blob(source.seq, *listing.SELECTION):
            files = job_pb2.FileItems.FromString(self._blobs.get(selection).read_bytes())
            choose = partial(self._choose, files, job or source, job_blobs)
            batch, after = self._find_again(source, files, place, choose)
        else:
            batch, after = self._join(source, place)
            renew_versions(batch, self._mounts, self._tenant)
        first = job.items if job else 0
        for group in batch.groups:
            job_blobs |= {input_name(first, x): x for x in stored_inputs(group, self._blobs)}
        return SubmissionPart(
            first=first,
            items=len(batch.keys),
            batch=self._blobs.write(batch.SerializeToString(), self._tenant)
            if batch.keys
            else None,
            job_blobs=job_blobs,
            is_last=after is None,
            bookmark=json.dumps((after or place)._asdict()),
        )

    def _join(self, source: Job, place: _Place) -> tuple[job_pb2.ItemBatch, _Place | None]:
        """Joins as many units' failed items as fit in one batch. The last has no place after it."""
        batch, size = job_pb2.ItemBatch(), 0
        for kept in kept_after(self._store, source.seq, place.after):
            if len(batch.keys) + kept.items > MAX_ITEMS or size >= _BATCH_BYTES:
                return batch, place
            more = kept.read(self._blobs)
            held = (blob for group in more.groups for blob in stored_inputs(group, self._blobs))
            size += more.ByteSize() + sum(len(blob.data or b"") for blob in held)
            _extend(batch, more)
            place = place._replace(after=kept.name)
        return batch, None

    def _choose(
        self, files: job_pb2.FileItems, job: Job, new: JobBlobs, spec: Spec
    ) -> job_pb2.GraphChoice | None:
        key = self._store.find_blob(job.seq, *(name := listing.choice_name(spec)))
        if chosen := self._blobs.get(key) if key else new.get(name):
            return job_pb2.GraphChoice.FromString(chosen.read_bytes())
        if files.graph:
            return job_pb2.GraphChoice(graph=files.graph)
        why = (
            f"the job's function was never traced for {spec}, and this retry does not have it; "
            "call retry on the Job that submit returned, or submit this file in a new job"
        )
        failure = stream_pb2.Failure(reason="BAD_ARGUMENT", message=why)
        return None if self._request.will_choose else job_pb2.GraphChoice(failure=failure)

    def _find_again(
        self,
        source: Job,
        files: job_pb2.FileItems,
        place: _Place,
        choose: Callable[[Spec], job_pb2.GraphChoice | None],
    ) -> tuple[job_pb2.ItemBatch, _Place | None]:
        """Makes the next batch of a job over files, from those as they are now."""
        globs, filters = list(files.selection.globs), listing.filters_of(files.selection)
        relisting = Relisting(self._mounts, self._tenant, globs, filters, place.walk)
        page = list(islice(self._found(source, relisting, place), MAX_ITEMS))
        batch, listed, self._needed = listing.write_items(
            [found for found, *_ in page], listing.Place(*place.listed), filters.split, choose
        )
        for failure in batch.failures:
            found, item, _ = page[failure.position]
            if not found.place.parts:
                failure.file.CopyFrom(item.file)
        if batch.keys:
            found, _, place = page[len(batch.keys) - 1]
            place = place._replace(listed=listed._replace(cursor=found.cursor))
        return batch, place if self._needed or len(page) == MAX_ITEMS else None

    def _found(
        self, source: Job, relisting: Relisting, place: _Place
    ) -> Iterator[tuple[Found, FailedItem, _Place]]:
        """Yields the new items after a place, each with the failed one that gave it, and where."""
        cursor = listing.Place(*place.listed).cursor
        for kept in kept_after(self._store, source.seq, place.after):
            items = failed_items(kept.read(self._blobs))
            for index in range(place.item, len(items)):
                checkpoint()
                here = place._replace(item=index)
                yield from (
                    (each, items[index], here) for each in relisting.find(items[index], cursor)
                )
                cursor = ""
            place = place._replace(after=kept.name, item=0)


def _extend(batch: job_pb2.ItemBatch, more: job_pb2.ItemBatch) -> None:
    for group in more.groups:
        group.positions[:] = [position + len(batch.keys) for position in group.positions]
    for failure in more.failures:
        failure.position += len(batch.keys)
    batch.MergeFrom(more)
