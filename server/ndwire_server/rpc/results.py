"""Puts tensors into a reply where they fit, and their handles where they do not."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire_server.store.blobs import Blob
from ndwire_server.workers.interface import Tensor

Entries: TypeAlias = Sequence[tuple[Tensor | Blob, tensor_pb2.Result]]

# A result's spec, handle and framing take less than this, besides its name and elements.
_ENTRY_BYTES = 512


def write_results(
    entries: Entries,
    form: run_pb2.ResultForm.ValueType,
    name_bytes: int,
    handle: Callable[[int], tensor_pb2.Handle],
) -> None:
    """`handle` gives the handle of the entry at an index, holding its tensor if need be."""
    as_numbers = form == run_pb2.RESULT_FORM_NUMBERS
    write = wire.write_numbers if as_numbers else wire.write_bytes
    room = max(wire.MAX_REPLY_BYTES - name_bytes - _ENTRY_BYTES * len(entries), 0)
    specs = [x.spec if isinstance(x, Blob) else wire.spec_of(x.array) for x, _ in entries]
    # Smallest first, so that the fewest results need a download.
    for index in sorted(range(len(entries)), key=lambda index: specs[index].nbytes):
        (value, result), spec = entries[index], specs[index]
        size = wire.numbers_size(spec) if as_numbers else spec.nbytes
        is_here = isinstance(value, Tensor) and not value.home
        if form != run_pb2.RESULT_FORM_HANDLE and is_here and size <= room:
            room -= size
            write(result.tensor, cast(Tensor, value).array)
        else:
            result.held.handle.CopyFrom(handle(index))
            result.held.spec.CopyFrom(wire.encode_spec(spec))
