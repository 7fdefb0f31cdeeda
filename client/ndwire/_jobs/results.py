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
    index: int
    """Its place in the job. `results(start=index + 1)` goes on after it."""
    key: str
    value: Any
    """What `call` or the program would return, as NumPy arrays. None if it failed."""
    error: Error | None


def read_batch(
    batch: job_pb2.ResultBatch, start: int, receive: Callable[[tensor_pb2.Result], Array]
) -> list[ItemResult]:
    """The batch's items from the index `start` on."""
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
