"""A unit's groups as one task on the cluster: packed on the server, and run on a node."""

import json
from collections.abc import Sequence
from copy import copy
from itertools import islice
from typing import Any, cast

from ndwire.errors import Error, received
from ndwire.ops.spec import Spec
from ndwire.v1 import job_pb2
from ndwire_server.backends.dask.dispatch import Cluster
from ndwire_server.backends.dask.lineage import Order
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.plan import total_cost
from ndwire_server.jobs.batch import Input
from ndwire_server.jobs.group import Group, Outcome, Portion
from ndwire_server.scheduler.executor import Executor
from ndwire_server.scheduler.limits import WorkLimits
from ndwire_server.storage.blobs import Blob

UNIT_SECONDS = 0.5
"""A task costs the server, the scheduler and a worker some milliseconds each."""


def ship(
    cluster: Cluster, limits: WorkLimits, portions: Sequence[Portion], context: RunContext
) -> list[list[Outcome]]:
    """As `group.run_all`. The description is a line of JSON, and then the graphs' messages."""
    tensors: list[Tensor] = []
    positions: dict[int, int] = {}
    graphs: dict[bytes, int] = {}

    def refer(each: Input, rows: range | None) -> tuple[int, bool]:
        value = each.value
        if id(value) not in positions:
            positions[id(value)] = len(tensors)
            if isinstance(value, Blob):
                tensors.append(cluster.adopt(value))
            else:
                tensors.append(Tensor(value[rows.start : rows.stop] if rows else value))
        return positions[id(value)], each.spec.weak

    groups = [
        (
            graphs.setdefault(group.message, len(graphs)),
            [refer(each, rows if group.is_stacked else None) for each in group.inputs],
            {name: refer(each, None) for name, each in group.shared.items()},
            group.is_stacked,
            len(rows),
        )
        for group, rows in portions
    ]
    header = json.dumps([limits, groups, list(map(len, graphs))]).encode()
    inputs, held = cluster.operands(tensors, lasting=False, tenant=context.tenant)
    order = Order(
        f"{__name__}:run",
        b"".join([header, b"\n", *graphs]),
        inputs,
        total_cost([group.cost(len(rows)) for group, rows in portions]),
        context.device,
        memory_bytes=max(group.memory_bytes for group, _ in portions),
        is_batch=True,
        spread=True,
    )
    size = sum(group.result_bytes * len(rows) for group, rows in portions)
    delivery = cluster.perform(order, size, "the job's results", context)
    del held
    arrays = (cast(Tensor, tensor).array for tensor in delivery.tensors)
    return [
        [
            Outcome(
                rows[start:stop],
                received(*failure) if failure else list(islice(arrays, group.output_count)),
            )
            for start, stop, failure in outcomes
        ]
        for (group, rows), outcomes in zip(portions, delivery.notes, strict=True)
    ]


def run(
    executor: Executor, description: bytes, tensors: Sequence[Tensor], context: RunContext
) -> tuple[list[Tensor], Any]:
    header, _, rest = description.partition(b"\n")
    limits, groups, sizes = json.loads(header)
    executor = copy(executor)
    executor.limits = WorkLimits(*limits)
    graphs = []
    for size in sizes:
        graphs.append(job_pb2.JobGraph.FromString(rest[:size]))
        rest = rest[size:]

    def given(position: int, weak: bool, is_stacked: bool = False) -> Input:
        array = tensors[position].array
        return Input(Spec(array.dtype, array.shape[is_stacked:], weak), array)

    results: list[Tensor] = []
    notes: list[list[object]] = []
    for graph, inputs, shared, is_stacked, count in groups:
        own = [given(position, weak, is_stacked) for position, weak in inputs]
        group = Group(graphs[graph], own, {k: given(*v) for k, v in shared.items()}, is_stacked)
        notes.append([])
        for rows, result in group.run(executor, range(count), context):
            failure = (result.reason, str(result)) if isinstance(result, Error) else None
            notes[-1].append((rows.start, rows.stop, failure))
            results += [] if isinstance(result, Error) else map(Tensor, result)
    return results, notes
