"""A submitted batch of items: checked as it comes in, and taken apart when it runs."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

from ndwire.errors import error, quote
from ndwire.ops.spec import MAX_RANK, Spec
from ndwire.v1 import job_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.jobs import MAX_ITEMS, MAX_TEXT_BYTES
from ndwire_server.storage.blobs import Blob
from ndwire_server.storage.file_input import Extent, FileInput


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
            is_sound = own == sorted(own) and all(_rows(x) == len(own) for x in group.inputs)
        if not is_sound:
            raise error(
                "BAD_MESSAGE",
                "a group must be one item, or have rising positions and inline tensors or ranges "
                "of files with a row for each",
            )
    if sorted(positions) != list(range(len(batch.keys))):
        raise error("BAD_MESSAGE", "each key must have one position among the groups and failures")


def _rows(operand: tensor_pb2.Operand) -> int | None:
    if operand.file.HasField("rows"):
        return operand.file.rows.stop - operand.file.rows.start
    shape = wire.read_tensor(operand.tensor).shape if operand.HasField("tensor") else ()
    return shape[0] if shape else None


def description_bytes(graph: job_pb2.JobGraph) -> int:
    """Measures a graph's outputs and layout, which go into every reply with its results."""
    return job_pb2.JobGraph(outputs=graph.outputs, layout=graph.layout).ByteSize()


class StoredGroup(NamedTuple):
    """An `ItemGroup`, or several whose inputs are all in files and of one form, as one stack."""

    graph: str
    positions: list[int]
    stacked: bool
    inputs: Sequence[tensor_pb2.Operand | FileInput]


def read_groups(batch: job_pb2.ItemBatch) -> list[StoredGroup]:
    groups: list[StoredGroup] = []
    stacks: dict[Hashable, StoredGroup] = {}
    for message in batch.groups:
        positions, stacked = list(message.positions), message.stacked
        inputs = [
            _file_input(each.file, len(positions), stacked) if each.HasField("file") else each
            for each in message.inputs
        ]
        group = StoredGroup(message.graph, positions, stacked, inputs)
        files = [x for x in inputs if isinstance(x, FileInput) and x.spec.ndim < MAX_RANK]
        if not positions or not files or len(files) < len(inputs):
            groups.append(group)
            continue
        key = group.graph, *[(each.mount, each.spec.form) for each in files]
        if (stack := stacks.get(key)) and stack.positions[-1] < positions[0]:
            stack.positions.extend(positions)
            for column, each in zip(stack.inputs, files, strict=True):
                cast(FileInput, column).append(each.extents[0])
        else:
            stacks[key] = group._replace(stacked=True)
            groups.append(stacks[key])
    return groups


def _file_input(file: tensor_pb2.FileTensor, items: int, is_stacked: bool) -> FileInput:
    files = FileInput(Spec(wire.decode_dtype(file.spec.dtype), file.spec.shape[is_stacked:]))
    files.append(Extent.of(file, items))
    return files


class Input(NamedTuple):
    """One input of a group of items."""

    spec: Spec
    """That of one item."""
    value: wire.Array | Blob | FileInput


def read_inputs(group: StoredGroup, find: Callable[[int], Blob]) -> list[Input]:
    """Reads the inputs of a stored group. `find` looks up a blob by its key in `stored`."""
    inputs = []
    for operand in group.inputs:
        if isinstance(operand, FileInput):
            inputs.append(Input(operand.spec, operand))
        elif operand.HasField("stored"):
            blob = find(int(operand.stored))
            inputs.append(Input(blob.spec.twin(), blob))
        else:
            weak = operand.HasField("scalar")
            array = wire.read_scalar(operand.scalar) if weak else wire.read_tensor(operand.tensor)
            inputs.append(Input(Spec(array.dtype, array.shape[group.stacked :], weak), array))
    return inputs
