"""A `SubmitJob` request with `files`, which has the server list the job's next items."""

from collections.abc import Sequence
from functools import partial

from ndwire.errors import error, quote
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import file_pb2, job_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.jobs import MAX_ITEMS
from ndwire_server.jobs.listing import PLACE, SELECTION, Place, choice_name, next_page
from ndwire_server.jobs.store import JobStore, SubmissionPart
from ndwire_server.rpc.operands import Operands
from ndwire_server.rpc.submission import read_part
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.tables import Job

# Every item of its spec repeats a choice.
_MAX_CHOICE_BYTES = 8192


def read_page(
    request: job_pb2.SubmitJobRequest, job: Job | None, job_store: JobStore, operands: Operands
) -> tuple[SubmissionPart, list[Spec]]:
    """Lists the next page, and writes its blobs. Also returns the specs that need a graph."""
    files, tenant = request.files, operands.tenant
    _check(request)
    part = read_part(request, job, job_store, operands)
    job_blobs = dict(part.job_blobs)
    write = partial(job_store.blobs.write, tenant=tenant)

    def find(name: tuple[str, str]) -> Blob | None:
        key = job_store.find_blob(job.seq, *name) if job else None
        return job_store.blobs.get(key) if key else job_blobs.get(name)

    def choose(spec: Spec) -> job_pb2.GraphChoice | None:
        if chosen := find(choice_name(spec)):
            return job_pb2.GraphChoice.FromString(chosen.read_bytes())
        return job_pb2.GraphChoice(graph=files.graph) if files.graph else None

    for graph in {files.graph, *(each.graph for each in files.choices)} - {""}:
        if not find(("graph", graph)):
            raise invalid(f"the job has no graph {quote(graph)}; send it first")
    for choice in files.choices:
        job_blobs[choice_name(wire.decode_spec(choice.spec))] = write(choice.SerializeToString())
    with job_store.changed:
        first = job_store.get(tenant, job.id).items if job else 0
        begun, stored_place = find(SELECTION), find(PLACE)
    if not begun:
        kept = job_pb2.FileItems(selection=files.selection, graph=files.graph)
        job_blobs[SELECTION] = write(kept.SerializeToString())
    elif job_pb2.FileItems.FromString(begun.read_bytes()).selection != files.selection:
        raise invalid("the job with this request_id was begun with other files or filters")
    place = Place.decode(stored_place.read_bytes()) if stored_place else Place()
    mounts, cancelled = operands.resources.mounts, operands.context.cancelled
    page = next_page(mounts, tenant, files.selection, place, choose, cancelled)
    count = len(page.batch.keys)
    if not (page.place or first or count):
        # Its cursor is at the end, and would hide the files that come later from a second try.
        if job:
            job_store.delete(tenant, job.id)
        raise invalid(_why_no_items(files.selection))
    part = part._replace(
        first=first,
        items=count,
        batch=write(page.batch.SerializeToString()) if count else None,
        job_blobs=job_blobs,
        is_last=not page.place,
        replaced={PLACE: write(page.place.encode())} if page.place else {},
    )
    return part, page.needed


def _check(request: job_pb2.SubmitJobRequest) -> None:
    if request.HasField("batch") or request.last:
        raise error("BAD_MESSAGE", "files takes the place of batch and last")
    check_choices(request.files.choices)


def check_choices(choices: Sequence[job_pb2.GraphChoice]) -> None:
    if len(choices) > MAX_ITEMS or not all(
        (each.graph or each.HasField("failure")) and each.ByteSize() <= _MAX_CHOICE_BYTES
        for each in choices
    ):
        raise error(
            "BAD_MESSAGE",
            f"a request has at most {MAX_ITEMS} choices, each with a graph or a failure, and of "
            f"at most {_MAX_CHOICE_BYTES} bytes",
        )


def _why_no_items(selection: file_pb2.FileSelection) -> str:
    filters = [field.name for field, _ in selection.ListFields() if field.name != "globs"]
    hint = f"; check the globs, and {' and '.join(filters)}" if filters else ""
    return f"no tensor file on the server gives an item for {quote(list(selection.globs))}{hint}"
