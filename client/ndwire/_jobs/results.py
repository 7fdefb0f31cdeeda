"""A job's results, from their messages."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, repeat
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
) -> Iterator[ItemResult]:
    """Decodes a batch's results, from the item with the index `start` on.

    `receive` turns a result message into an array, and downloads it if it is large. That is all
    done before this returns.
    """
    first, skipped = batch.first_index, max(start - batch.first_index, 0)
    errors = {x.position: received(x.failure.reason, x.failure.message) for x in batch.failures}
    sources: list[Iterator[Any]] = [repeat(None)] * len(batch.keys)
    for group in batch.groups:
        positions = list(group.positions)
        if not (rows := range(bisect_left(positions, skipped), len(positions))):
            continue
        graph = batch.graphs[group.graph]
        try:
            arrays = [receive(result) for result in group.outputs]
        except DataLoss as cause:
            errors |= {position: within("", cause) for position in positions}
            continue
        items = map(partial(_row, arrays), rows) if group.stacked else [arrays]
        values = map(assembler(graph.layout, graph.outputs), items)
        for position in positions:
            sources[position] = values
    # Each is made when it is asked for. Thousands that were alive at once would reach the garbage
    # collector's oldest generation, and a long job would pay for passes over the program's heap.
    return (
        ItemResult(index=index, key=key, value=next(values), error=errors.get(index - first))
        for index, key, values in zip(
            count(first + skipped), batch.keys[skipped:], sources[skipped:]
        )
    )


def _row(arrays: Sequence[Array], row: int) -> list[Array]:
    return [x[row, ...] for x in arrays]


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
