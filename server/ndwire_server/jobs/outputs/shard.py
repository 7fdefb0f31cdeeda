"""One .safetensors file of consecutive units' results, laid out without holding their elements."""

import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ndwire._jobs.output_tree import output_paths
from ndwire.errors import Error, within
from ndwire.ops.dtypes import BFLOAT16, Dtype, kind
from ndwire.ops.spec import Spec
from ndwire.v1 import job_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.chunks import pieces
from ndwire_server.jobs.outputs.names import Names
from ndwire_server.jobs.outputs.references import refer
from ndwire_server.storage.blobs import Blobs
from ndwire_server.storage.tables import FinishedUnit

_LENGTH_BYTES = 8
_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _code(dtype: Dtype) -> str:
    if dtype == BFLOAT16:
        return "BF16"
    return "BOOL" if kind(dtype) == "b" else f"{kind(dtype).upper()}{8 * dtype.itemsize}"


class LostResults(Exception):
    """The stored results of a unit cannot be read."""

    def __init__(self, unit: FinishedUnit, cause: Error) -> None:
        self.unit, self.cause = unit, within("", cause)


class ShardUnit(NamedTuple):
    unit: FinishedUnit
    batch: job_pb2.ResultBatch
    """Without elements. Once the shard is written, its outputs are references."""
    blobs: list[int]
    """The blobs of its large outputs."""


@dataclass(slots=True, kw_only=True)
class _Block:
    """One output of a group. Its items' tensors follow each other in the file."""

    unit: FinishedUnit
    place: tuple[int, int]
    """The index of its group in the batch, and its own in the group."""
    result: tensor_pb2.Result
    spec: Spec
    shape: tuple[int, ...]
    """That of one item."""
    names: list[str]
    offset: int = 0


class Shard:
    """Collects units, and then gives the file's bytes. The same units give the same bytes."""

    def __init__(self, name: str, blobs: Blobs, names: Names) -> None:
        self.name = name
        self.units: list[ShardUnit] = []
        self.nbytes = 0
        self.tensors = 0
        self.name_length = 0
        """Of all its tensors' names together."""
        self._blobs, self._names = blobs, names
        self._blocks: list[_Block] = []

    def add(self, unit: FinishedUnit) -> None:
        batch, held = self._read(unit), []
        paths = {name: output_paths(x.layout, x.outputs) for name, x in batch.graphs.items()}
        of_item: list[list[str]] = [[]] * unit.items
        for group in batch.groups:
            for position in group.positions:
                of_item[position] = paths[group.graph]
        names = self._names.choose(unit.first, list(batch.keys), of_item)
        specs = []
        for result in (each for group in batch.groups for each in group.outputs):
            if result.HasField("held"):
                held.append(result.held.handle.id)
            else:
                spec = Spec(wire.decode_dtype(result.tensor.dtype), result.tensor.shape)
                result.held.spec.CopyFrom(wire.encode_spec(spec))
            specs.append(wire.decode_spec(result.held.spec))
        # A message keeps the memory of a field that was cleared, and a parsed copy does not.
        batch, remaining = job_pb2.ResultBatch.FromString(batch.SerializeToString()), iter(specs)
        self.units.append(ShardUnit(unit, batch, held))
        for g, group in enumerate(batch.groups):
            for o, (result, spec) in enumerate(zip(group.outputs, remaining, strict=False)):
                block = _Block(
                    unit=unit,
                    place=(g, o),
                    result=result,
                    spec=spec,
                    shape=spec.shape[group.stacked :],
                    names=[names[position][o] for position in group.positions],
                )
                self._blocks.append(block)
                self.nbytes += spec.nbytes
                self.tensors += len(block.names)
                self.name_length += sum(map(len, block.names))

    def _read(self, unit: FinishedUnit) -> job_pb2.ResultBatch:
        try:
            return job_pb2.ResultBatch.FromString(self._blobs.get(unit.blob).read_bytes())
        except Error as cause:
            if cause.reason == "DATA_LOSS":
                raise LostResults(unit, cause) from None
            raise

    def pieces(self) -> Iterator[bytes | memoryview]:
        """Yields the file's bytes, and turns the outputs of `units` into references."""
        # With the widest elements first, every tensor is aligned.
        self._blocks.sort(key=lambda block: -block.spec.dtype.itemsize)
        yield (header := self._header())
        for unit, blocks in groupby(self._blocks, lambda block: block.unit):
            groups = self._read(unit).groups
            for block in blocks:
                checksum = 0
                for piece in self._elements(unit, groups[block.place[0]].outputs[block.place[1]]):
                    checksum = zlib.crc32(piece, checksum)
                    yield piece
                refer(block.result, self.name, len(header) + block.offset, checksum)

    def _elements(
        self, unit: FinishedUnit, result: tensor_pb2.Result
    ) -> Iterator[bytes | memoryview]:
        if not result.HasField("held"):
            yield result.tensor.data
            return
        try:
            for piece in pieces(self._blobs.get(result.held.handle.id).peek()):
                yield piece.data
        except Error as cause:
            if cause.reason == "DATA_LOSS":
                raise LostResults(unit, cause) from None
            raise

    def _header(self) -> bytes:
        entries, end, pairs = [], 0, []
        for block in self._blocks:
            code, shape = _code(block.spec.dtype), block.shape
            if code == "C128":
                code, shape = "F64", (*shape, 2)
                pairs += block.names
            fields = f':{{"dtype":"{code}","shape":{_json(shape)},"data_offsets":['
            block.offset, size = end, block.spec.nbytes // len(block.names)
            for name in block.names:
                entries.append(f"{_json(name)}{fields}{end},{(end := end + size)}]}}")
        if pairs:
            entries.append(f'"__metadata__":{_json({"complex128": _json(pairs)})}')
        text = f"{{{','.join(entries)}}}".encode()
        text += b" " * (-len(text) % _LENGTH_BYTES)
        return len(text).to_bytes(_LENGTH_BYTES, "little") + text
