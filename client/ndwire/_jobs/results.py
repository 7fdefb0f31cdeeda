"""A job's results, from their messages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ndwire._jobs.output_tree import assembler
from ndwire.errors import DataLoss, Error, received, within
from ndwire.v1 import job_pb2, tensor_pb2
from ndwire.wire.tensors import Array


@dataclass(slots=True, kw_only=True)
class ItemResult:
    """The result of one of a job's items, from `Job.results`."""

    index: int
    """The item's position in the job. `results(start=index + 1)` continues after it."""
    key: str
    """The item's key, which by default is its index as text."""
    value: Any
    """What `call` or the function would return, with NumPy arrays. None if the item failed."""
    error: Error | None
    """Why the item failed, or None if it succeeded."""


def read_batch(
    batch: job_pb2.ResultBatch, start: int, receive: Callable[[tensor_pb2.Result], Array]
) -> list[ItemResult]:
    """Decodes a batch's results, from the item with the index `start` on.

    `receive` turns a result message into an array, and downloads it if it is large.
    """
    first, skipped = batch.first_index, max(start - batch.first_index, 0)
    items = [
        ItemResult(index=index, key=key, value=None, error=None)
        for index, key in enumerate(batch.keys, first)
    ]
    for each in batch.failures:
        items[each.position].error = received(each.failure.reason, each.failure.message)
    for group in batch.groups:
        if group.positions[-1] < skipped:
            continue
        graph = batch.graphs[group.graph]
        assemble = assembler(graph.layout, graph.outputs)
        try:
            arrays = [receive(result) for result in group.outputs]
        except DataLoss as cause:
            for position in group.positions:
                items[position].error = within("", cause)
            continue
        for row, position in enumerate(group.positions):
            items[position].value = assemble(
                [x[row, ...] for x in arrays] if group.stacked else arrays
            )
    return items[skipped:]


def read_failures(batch: job_pb2.ResultBatch, start: int) -> list[ItemResult]:
    """Decodes a batch's failed items alone, from the index `start` on."""
    return [
        ItemResult(
            index=batch.first_index + each.position,
            key=batch.keys[each.position],
            value=None,
            error=received(each.failure.reason, each.failure.message),
        )
        for each in sorted(batch.failures, key=lambda each: each.position)
        if batch.first_index + each.position >= start
    ]
