"""A submitted batch of items: checked as it comes in, and taken apart when it runs."""

from collections.abc import Callable
from typing import NamedTuple

from ndwire.errors import error, quote
from ndwire.ops.spec import Spec
from ndwire.v1 import job_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.jobs import MAX_ITEMS, MAX_TEXT_BYTES
from ndwire_server.storage.blobs import Blob


def check_text(what: str, text: str, may_be_empty: bool = False) -> None:
    if len(text.encode()) > MAX_TEXT_BYTES or not (text or may_be_empty):
        least = 0 if may_be_empty else 1
        raise error(
            "BAD_ARGUMENT", f"{what} must have {least} to {MAX_TEXT_BYTES} bytes: {quote(text)}"
        )


def check_batch(batch: job_pb2.ItemBatch) -> None:
    """Checks a batch's size and keys, and that each item has exactly one position."""
    if len(batch.keys) > MAX_ITEMS:
        raise error("BAD_MESSAGE", f"a batch has at most {MAX_ITEMS} items, not {len(batch.keys)}")
    check_text("a key", max(batch.keys, key=lambda key: len(key.encode()), default=""), True)
    positions = [each.position for each in batch.failures]
    for group in batch.groups:
        own = list(group.positions)
        positions += own
        if not group.stacked:
            is_sound = len(own) == 1
        else:
            shapes = (
                wire.read_tensor(x.tensor).shape if x.HasField("tensor") else ()
                for x in group.inputs
            )
            is_sound = own == sorted(own) and all(shape[:1] == (len(own),) for shape in shapes)
        if not is_sound:
            raise error(
                "BAD_MESSAGE",
                "a group must be one item, or have rising positions and inline tensors with a row "
                "for each",
            )
    if sorted(positions) != list(range(len(batch.keys))):
        raise error("BAD_MESSAGE", "each key must have one position among the groups and failures")


def description_bytes(graph: job_pb2.JobGraph) -> int:
    """Measures a graph's outputs and layout, which go into every reply with its results."""
    return job_pb2.JobGraph(outputs=graph.outputs, layout=graph.layout).ByteSize()


class Input(NamedTuple):
    """One input of a group of items."""

    spec: Spec
    """That of one item."""
    value: wire.Array | Blob


def read_inputs(group: job_pb2.ItemGroup, find: Callable[[int], Blob]) -> list[Input]:
    """Reads the inputs of a stored group. `find` looks up a blob by its key in `stored`."""
    inputs = []
    for operand in group.inputs:
        if operand.HasField("stored"):
            blob = find(int(operand.stored))
            inputs.append(Input(blob.spec.twin(), blob))
        else:
            weak = operand.HasField("scalar")
            array = wire.read_scalar(operand.scalar) if weak else wire.read_tensor(operand.tensor)
            inputs.append(Input(Spec(array.dtype, array.shape[group.stacked :], weak), array))
    return inputs
