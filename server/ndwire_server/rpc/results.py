"""Chooses which of a reply's tensors go inside it, and gives handles for the rest."""

from collections.abc import Callable, Sequence
from typing import cast

from ndwire.ops.spec import invalid
from ndwire.v1 import run_pb2, tensor_pb2
from ndwire.wire import tensors as wire
from ndwire_server.base.tensor import Tensor
from ndwire_server.storage.lazy import LazyTensor

# A result's spec, handle and framing take less than this, besides its name and elements.
ENTRY_BYTES = 512
_FORMS = frozenset(run_pb2.ResultForm.values())


def check_form(form: int) -> None:
    if form not in _FORMS:
        raise invalid(f"unknown result_form {form}")


def pack_results(
    values: Sequence[Tensor | LazyTensor],
    form: run_pb2.ResultForm.ValueType,
    name_bytes: int,
    handle: Callable[[int, Tensor | LazyTensor], tensor_pb2.Handle],
) -> list[wire.Array | tensor_pb2.Result]:
    """For each value, its array if that goes inline as bytes, and otherwise its message.

    `handle` gives the handle of a value at its index, holding its tensor if need be.
    """
    room = max(wire.MAX_REPLY_BYTES - name_bytes - ENTRY_BYTES * len(values), 0)
    arrays, size = [], 0
    for value in values:
        if type(value) is Tensor and not value.location:
            arrays.append(value.array)
            size += value.array.nbytes
    if not form and len(arrays) == len(values) and size <= room:
        return arrays
    as_numbers = form == run_pb2.RESULT_FORM_NUMBERS
    specs = [x.spec if isinstance(x, LazyTensor) else wire.spec_of(x.array) for x in values]
    packed: dict[int, wire.Array | tensor_pb2.Result] = {}
    # Smallest first, so that the fewest results need a download.
    for index in sorted(range(len(values)), key=lambda index: specs[index].nbytes):
        value, spec = values[index], specs[index]
        size = wire.numbers_size(spec) if as_numbers else spec.nbytes
        is_here = isinstance(value, Tensor) and not value.location
        packed[index] = result = tensor_pb2.Result()
        if form == run_pb2.RESULT_FORM_HANDLE or not is_here or size > room:
            result.held.handle.CopyFrom(handle(index, value))
            result.held.spec.CopyFrom(wire.encode_spec(spec))
            continue
        room -= size
        if as_numbers:
            wire.write_numbers(result.tensor, cast(Tensor, value).array)
        else:
            packed[index] = cast(Tensor, value).array
    return [packed[index] for index in range(len(values))]
