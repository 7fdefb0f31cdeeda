"""Submits a new job of another's failed items, a batch at a time.

The new job's bookmark says how far that has come, so a repeated request goes on from there.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

from ndwire.errors import Error, error, quote
from ndwire.v1 import job_pb2
from ndwire.wire.jobs import FINAL, MAX_ITEMS
from ndwire_server.jobs.failed import kept_after, stored_inputs
from ndwire_server.jobs.outputs.registry import Outputs
from ndwire_server.jobs.store import JobStore, SubmissionPart, input_name
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.tables import Job, JobOptions

_DEFINITIONS = ("graph", "shared", "scalar")
_BATCH_BYTES = 1 << 20


class _Place(NamedTuple):
    """How far a retry's submission has come."""

    retry_of: str
    after: str = ""
    """The name of the last `Kept` that has been added."""

    def encode(self) -> str:
        return json.dumps(self._asdict())


def _is_retry_of(job: Job, job_id: str) -> bool:
    return job.bookmark.startswith(json.dumps({"retry_of": job_id}).removesuffix("}"))


def _place_of(job: Job | None, job_id: str) -> _Place:
    if job is None:
        return _Place(job_id)
    if not _is_retry_of(job, job_id):
        raise error(
            "BAD_ARGUMENT", f"the request_id {quote(job.request_id)} names another submission"
        )
    return _Place(**json.loads(job.bookmark))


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


def retry(
    store: JobStore,
    outputs: Outputs,
    tenant: str,
    job_id: str,
    request_id: str,
    is_cancelled: Callable[[], bool],
) -> Job:
    """Makes the new job, or finishes making it.

    A failure removes what there is of the new job, unless it is that the caller has gone.
    """
    try:
        return _submit(store, outputs, tenant, job_id, request_id, is_cancelled)
    except Error as cause:
        job = store.by_request(tenant, request_id)
        is_own = job and job.state == "submitting" and _is_retry_of(job, job_id)
        if job and is_own and cause.reason != "CANCELLED":
            store.delete(tenant, job.id)
        raise


def _submit(
    store: JobStore,
    outputs: Outputs,
    tenant: str,
    job_id: str,
    request_id: str,
    is_cancelled: Callable[[], bool],
) -> Job:
    job = store.by_request(tenant, request_id)
    place = _place_of(job, job_id)
    if job and job.state != "submitting":
        return job
    source = store.get(tenant, job_id)
    _check_retriable(store, source)
    # A retry of nothing has nothing to add to the folder.
    output = source.output if source.failed else ""
    options = JobOptions(source.name, source.priority, source.device, output)
    while job is None or job.state == "submitting":
        if is_cancelled():
            raise error("CANCELLED", "the retry was cancelled")
        try:
            part = _next_part(store, source, job, place)
        finally:
            # A deleted job's rows go bit by bit, so what was read of one may be incomplete.
            store.get(tenant, job_id)
        job = outputs.submit(tenant, request_id, options, part, retried=source)
        place = _place_of(job, job_id)
    return job


def _next_part(store: JobStore, source: Job, job: Job | None, place: _Place) -> SubmissionPart:
    """Joins as many units' failed items as fit in one batch."""
    blobs, first = store.blobs, job.items if job else 0
    job_blobs = dict[tuple[str, str], Blob]()
    for role in () if job else _DEFINITIONS:
        for name, key in store.blobs_in_role(source.seq, role):
            job_blobs[role, name] = blobs.get(key)
    batch, size, is_last = job_pb2.ItemBatch(), 0, True
    for kept in kept_after(store, source.seq, place.after):
        if len(batch.keys) + kept.items > MAX_ITEMS or size >= _BATCH_BYTES:
            is_last = False
            break
        data = blobs.get(kept.blob).read_bytes()
        more = job_pb2.ItemBatch.FromString(data)
        held = [blob for group in more.groups for blob in stored_inputs(group, blobs)]
        job_blobs |= {input_name(first, blob): blob for blob in held}
        size += len(data) + sum(len(blob.data or b"") for blob in held)
        _extend(batch, more)
        place = place._replace(after=kept.name)
    return SubmissionPart(
        first=first,
        items=len(batch.keys),
        batch=blobs.write(batch.SerializeToString(), source.tenant) if batch.keys else None,
        job_blobs=job_blobs,
        is_last=is_last,
        bookmark=place.encode(),
    )


def _extend(batch: job_pb2.ItemBatch, more: job_pb2.ItemBatch) -> None:
    for group in more.groups:
        group.positions[:] = [position + len(batch.keys) for position in group.positions]
    for failure in more.failures:
        failure.position += len(batch.keys)
    batch.MergeFrom(more)
