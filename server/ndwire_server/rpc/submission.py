"""One `SubmitJob` request, checked and written to disk as a part of its job."""

from collections.abc import Sequence

from ndwire.errors import Error, quote, within
from ndwire.graph.function import NamedFunction, Node
from ndwire.ops import find_op
from ndwire.ops.spec import invalid
from ndwire.v1 import job_pb2
from ndwire.wire.graphs import count_nodes, read_nodes
from ndwire_server.jobs.batch import check_batch, check_text, description_bytes
from ndwire_server.jobs.store import JobStore, SubmissionPart, input_name
from ndwire_server.rpc.operands import Operands
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.mounts.tensors import MountedTensor
from ndwire_server.storage.tables import Job

_MAX_DESCRIPTION_BYTES = 64 << 10
_MAX_OUTPUTS = 1024


def _check_graph(graph: job_pb2.JobGraph, limits: WorkLimits) -> None:
    """Checks as much of a job's graph as does not depend on an item's shapes."""
    if not 0 < len(graph.outputs) <= _MAX_OUTPUTS:
        raise invalid(
            f"a job's graph must have 1 to {_MAX_OUTPUTS} outputs, not {len(graph.outputs)}"
        )
    if description_bytes(graph) > _MAX_DESCRIPTION_BYTES:
        raise invalid(f"a graph's outputs and layout may take {_MAX_DESCRIPTION_BYTES} bytes")
    limits.check_nodes(count_nodes(graph.graph))
    _check_nodes(read_nodes(graph.graph), limits)


def _check_nodes(nodes: Sequence[Node], limits: WorkLimits) -> None:
    for node in nodes:
        op = find_op(node.op)
        try:
            if held := [each for each in node.attrs.values() if isinstance(each, NamedFunction)]:
                _check_nodes([inner for each in held for inner in each.nodes], limits)
            else:
                limits.check_iterations(op.iterations(op.with_defaults(node.attrs)))
        except Error as cause:
            raise within(op.name, cause) from None


def read_part(
    request: job_pb2.SubmitJobRequest, job: Job | None, job_store: JobStore, operands: Operands
) -> SubmissionPart:
    """Checks a request and writes its blobs, which are deleted again unless a job takes them."""
    batch, job_blobs = request.batch, dict[tuple[str, str], Blob]()

    def require(kind: str, name: str, *roles: str) -> None:
        held = job and any(job_store.find_blob(job.seq, role, name) for role in roles)
        if not held and not any((role, name) in job_blobs for role in roles):
            raise invalid(f"the job has no {kind} {quote(name)}; send it first")

    check_batch(batch)
    check_text("the bookmark", request.bookmark, may_be_empty=True)
    for name, operand in request.shared.items():
        check_text("a shared value's name", name)
        job_blobs["scalar" if operand.HasField("scalar") else "shared", name] = operands.blob(
            operand
        )
    for name, graph in request.graphs.items():
        check_text("a graph's name", name)
        _check_graph(graph, operands.resources.scheduler.limits)
        for shared in graph.shared_inputs.values():
            require("shared value", shared, "shared", "scalar")
        job_blobs["graph", name] = job_store.blobs.write(graph.SerializeToString(), operands.tenant)
    for name in {group.graph for group in batch.groups}:
        require("graph", name, "graph")
    for operand in (each for group in batch.groups for each in group.inputs):
        if operand.WhichOneof("source") in ("tensor", "scalar"):
            continue
        if isinstance(found := operands.find(operand), MountedTensor):
            operand.file.CopyFrom(found.describe(operands.context))
        else:
            blob = operands.as_blob(found)
            operand.stored = str(blob.key)
            job_blobs[input_name(request.first_index, blob)] = blob
    stored = (
        job_store.blobs.write(batch.SerializeToString(), operands.tenant) if batch.keys else None
    )
    return SubmissionPart(
        first=request.first_index,
        items=len(batch.keys),
        batch=stored,
        job_blobs=job_blobs,
        is_last=request.last,
        bookmark=request.bookmark,
    )
