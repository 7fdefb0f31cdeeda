"""What Dask holds and moves for ndwire: tensors, as a dtype's name, a shape and raw bytes."""

import threading
from collections.abc import Sequence
from pickle import PickleBuffer
from typing import Any, TypeAlias, cast

import numpy as np

from ndwire.ops.dtypes import DTYPES
from ndwire.ops.spec import Shape
from ndwire.wire.tensors import Array
from ndwire_server.backends.interface import Backend
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor

_Packed: TypeAlias = tuple[str, Shape, Shape, Any] | None


class TaskPayload:
    """A task's results, and its report to the server in JSON. A tensor that failed is None."""

    def __init__(
        self, tensors: Sequence[Tensor | None], report: bytes = b"", on_gpu: bool = False
    ) -> None:
        self.tensors = list(tensors)
        self.report = report
        self.on_gpu = on_gpu
        """Its first tensor belongs on a GPU, and goes back to one after a transfer or a spill."""

    def __sizeof__(self) -> int:
        """Counts its bytes, by which Dask spills and places it."""
        return len(self.report) + sum(_compact(t).nbytes for t in self.tensors if t)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (list(map(_pack, self.tensors)), self.report, self.on_gpu)


def _compact(tensor: Tensor) -> Array:
    """A broadcast view without its repeats. A GPU's array is for that GPU's thread alone."""
    array: Array = tensor.array
    if tensor.location:
        return array
    return array[*(slice(None if stride else 1) for stride in array.strides), ...]


def on_host(tensor: Tensor) -> Array:
    """The tensor's elements in host memory, copied from its GPU if it is on one."""
    if not tensor.location:
        return cast(Array, tensor.array)
    return cast(Backend, tensor.location).to_host(tensor.array, RunContext(threading.Event()))


def _pack(tensor: Tensor | None) -> _Packed:
    if tensor is None:
        return None
    array = on_host(tensor) if tensor.location else _compact(tensor)
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.dtype.name, array.shape, tensor.array.shape, PickleBuffer(data.data)


def _array(dtype: str, stored: Shape, shape: Shape, data: Any) -> Array:
    # Dask reads a message's frames into one buffer, at any offset.
    array = np.require(np.frombuffer(data, DTYPES[dtype]), requirements="A").reshape(stored)
    return array if stored == shape else np.broadcast_to(array, shape)


def _unpack(packed: Sequence[_Packed], report: bytes, on_gpu: bool) -> TaskPayload:
    return TaskPayload([Tensor(_array(*each)) if each else None for each in packed], report, on_gpu)
