"""A job's unit as one task on the cluster."""

from collections.abc import Sequence
from itertools import islice
from typing import cast

from ndwire.errors import received
from ndwire.ops.record import Cost
from ndwire.wire.tensors import Array
from ndwire_server.backends.dask.dispatch import Cluster
from ndwire_server.backends.dask.lineage import Submission
from ndwire_server.backends.dask.task import Invocation, Task
from ndwire_server.backends.interface import Outcome, Portion
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.plan import total_cost
from ndwire_server.storage.blobs import Blob


def _cost(portion: Portion) -> Cost:
    if not (plan := portion.executable.plan):
        return Cost()
    count, cost = len(portion.rows), plan.cost
    runs = 1 if portion.executable.can_stack(portion.stacked) else count
    return Cost(
        flops=cost.flops * count,
        double_flops=cost.double_flops * count,
        half_flops=cost.half_flops * count,
        bytes=cost.bytes * count,
        launches=cost.launches * runs,
    )


def _memory_bytes(portion: Portion) -> int:
    """Estimates the memory that one item needs."""
    plan, reads = portion.executable.plan, portion.executable.reads
    return (plan.peak_bytes if plan else 0) + sum(value.nbytes for _, value in reads)


def run(
    cluster: Cluster, portions: Sequence[Portion], task: Task, context: RunContext
) -> list[list[Outcome]]:
    """Gives the task the portions' work, runs it, and returns each portion's outcomes."""
    tensors: list[Tensor] = []
    positions: dict[int, int] = {}

    def refer(value: Array | Blob, rows: range | None) -> int:
        if id(value) not in positions:
            positions[id(value)] = len(tensors)
            if isinstance(value, Blob):
                tensors.append(cluster.adopt(value))
            else:
                tensors.append(Tensor(value[rows.start : rows.stop] if rows else value))
        return positions[id(value)]

    invocations = tuple(
        Invocation(
            function=executable.function,
            forms=tuple(value.form for value in executable.inputs),
            operands=tuple(refer(x, rows if i in stacked else None) for i, x in enumerate(values)),
            stacked=stacked,
            rows=len(rows),
        )
        for executable, values, stacked, rows in portions
    )
    inputs, held = cluster.operands(tensors, context.tenant, lasting=False)
    submission = Submission(
        task=task._replace(invocations=invocations),
        inputs=inputs,
        cost=total_cost(map(_cost, portions)),
        memory_bytes=max(map(_memory_bytes, portions)),
        spread=True,
    )
    size = sum(x.nbytes * len(each.rows) for each in portions for x in each.executable.outputs)
    reply = cluster.perform(submission, size, "the job's results", context)
    del held
    arrays = (cast(Tensor, tensor).array for tensor in reply.tensors)
    outcomes = []
    for portion, notes in zip(portions, reply.notes, strict=True):
        count = len(portion.executable.function.signature.outputs)
        outcomes.append(
            [
                Outcome(
                    portion.rows[start:stop],
                    received(*failure) if failure else list(islice(arrays, count)),
                )
                for start, stop, failure in notes
            ]
        )
    return outcomes
