"""A job's unit as one task on the cluster, whose worker reads the unit's files if it can."""

import logging
import time
from collections.abc import Sequence
from itertools import islice
from typing import cast

from ndwire.errors import Error, printable, quote, received
from ndwire.ops.record import Cost
from ndwire.wire.tensors import Array
from ndwire_server.backends.dask.attempt import eligible
from ndwire_server.backends.dask.dispatch import Cluster
from ndwire_server.backends.dask.files import UNREAD
from ndwire_server.backends.dask.lineage import Submission
from ndwire_server.backends.dask.task import Invocation, Task
from ndwire_server.backends.interface import Outcome, Portion, ReadHere
from ndwire_server.base.context import RunContext
from ndwire_server.base.machine import host_id
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.plan import total_cost
from ndwire_server.scheduler.reading import FAR_LOAD_BYTES, file_inputs
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.file_input import FileInput

log = logging.getLogger(__name__)

# A worker whose mount lacked a file that the server's had is not asked again for this long.
_DISTRUST_SECONDS = 60.0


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


def _mounts(portions: Sequence[Portion]) -> frozenset[str]:
    return frozenset(each.mount for portion in portions for each in file_inputs(portion))


def run_files(
    cluster: Cluster,
    portions: Sequence[Portion],
    task: Task,
    context: RunContext,
    read_here: ReadHere,
) -> list[list[Outcome]]:
    """Has a worker read and run a unit. The server reads and sends what no worker can."""
    mounts, members = _mounts(portions), eligible(cluster.members, task.device)
    if members and not any(member.reads(mounts) for member in members):
        return read_here(portions, FAR_LOAD_BYTES)
    outcomes, address = run(cluster, portions, task._replace(host=host_id()), context)
    unread = [(index, x) for index, own in enumerate(outcomes) for x in own if _is_unread(x)]
    if not unread:
        return outcomes
    outcomes = [[each for each in own if not _is_unread(each)] for own in outcomes]
    rest = [portions[index]._replace(rows=outcome.rows) for index, outcome in unread]
    for (index, (_, why)), again in zip(unread, read_here(rest, FAR_LOAD_BYTES), strict=True):
        outcomes[index] += again
        member, names = cluster.members.ready.get(address), _mounts([portions[index]])
        if member and member.reads(names) and not all(isinstance(x.result, Error) for x in again):
            member.mounts |= dict.fromkeys(names, time.monotonic() + _DISTRUST_SECONDS)
            log.warning(
                "the worker %s cannot read in %s what the server can, so it is left out: %s",
                *(address, quote(sorted(names)), printable(str(why))),
            )
    return [sorted(own, key=lambda outcome: outcome.rows.start) for own in outcomes]


def _is_unread(outcome: Outcome) -> bool:
    return isinstance(outcome.result, Error) and outcome.result.reason == UNREAD


def run(
    cluster: Cluster, portions: Sequence[Portion], task: Task, context: RunContext
) -> tuple[list[list[Outcome]], str]:
    """Gives the task the portions' work, and runs it.

    Returns each portion's outcomes, and the worker's address.
    """
    tensors: list[Tensor] = []
    positions: dict[int, int] = {}

    def refer(value: Array | Blob | FileInput, rows: range | None) -> int | FileInput:
        if isinstance(value, FileInput):
            return value.take(rows) if rows else value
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
        mounts=_mounts(portions),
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
    return outcomes, reply.address
