"""What a stored `ResultBatch` has in place of an output that has gone to a shard.

It is a handle. Its `id` is the offset in the shard's file, and its `session_id` is the CRC-32 of
the bytes and the file's name, with a space between them.
"""

import zlib
from collections.abc import Iterable, Sequence
from contextlib import closing

import numpy as np

from ndwire.errors import Error, error, quote
from ndwire.v1 import tensor_pb2
from ndwire.wire import tensors as wire
from ndwire.wire.chunks import flat_bytes
from ndwire_server.base.context import RunContext
from ndwire_server.base.memory import HostMemory
from ndwire_server.storage.lazy import LazyTensor
from ndwire_server.storage.mounts.paths import MountPath
from ndwire_server.storage.mounts.store import cancelled_by


def refer(result: tensor_pb2.Result, shard: str, offset: int, checksum: int) -> None:
    result.held.handle.session_id, result.held.handle.id = f"{checksum:08x} {shard}", offset


def _lost(path: MountPath, why: object) -> Error:
    return error("DATA_LOSS", f"the result cannot be read back from {quote(str(path))}: {why}")


def _read(path: MountPath, offset: int, flat: wire.Array) -> None:
    try:
        with closing(path.open()) as file:
            file.read_into(offset, flat.data)
    except OSError as cause:
        raise _lost(path, cause.strerror or cause) from None


class ShardTensor(LazyTensor):
    """An output in a shard. Reading it raises DATA_LOSS unless it is as it was written."""

    is_resident = False

    def __init__(self, result: tensor_pb2.Result, folder: MountPath, memory: HostMemory) -> None:
        checksum, _, name = result.held.handle.session_id.partition(" ")
        self.spec = wire.decode_spec(result.held.spec)
        self.path, self.offset = folder / name, result.held.handle.id
        self._checksum, self._memory = int(checksum, 16), memory

    def load(self, context: RunContext, own: Iterable[wire.Array] = ()) -> wire.Array:
        array = self._memory.allocate(self.spec, f"a result of {self.spec}", context, own)
        with cancelled_by(context.cancelled):
            _read(self.path, self.offset, flat_bytes(array))
        return self.checked(flat_bytes(array))

    def checked(self, flat: wire.Array) -> wire.Array:
        """Turns the bytes that were read for it into its array."""
        if zlib.crc32(flat.data) != self._checksum:
            raise _lost(self.path, "the file has been changed")
        return flat.view(self.spec.dtype).reshape(self.spec.shape)


def read_small(tensors: Sequence[ShardTensor]) -> dict[ShardTensor, wire.Array]:
    """Reads outputs of one unit, outside the memory limits. Neighbours take a single read."""
    spans: list[list[ShardTensor]] = []
    for tensor in sorted(tensors, key=lambda x: (x.offset, x.spec.nbytes)):
        if not spans or spans[-1][-1].offset + spans[-1][-1].spec.nbytes != tensor.offset:
            spans.append([])
        spans[-1].append(tensor)
    arrays = {}
    for span in spans:
        start, flat = span[0].offset, np.empty(sum(x.spec.nbytes for x in span), np.uint8)
        _read(span[0].path, start, flat)
        for x in span:
            arrays[x] = x.checked(flat[x.offset - start :][: x.spec.nbytes])
    return arrays
