"""A region's compiled form on a GPU: a list of launches, with nothing between them to wait for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ndwire.ops.spec import Spec
from ndwire_server.compiler.loops.assembler import Bounds
from ndwire_server.compiler.loops.cuda.grids import THREADS
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.tiles import dense

HOST_TYPES = (np.ndarray, np.generic)
"""What a number is while it is on the host."""

_BYTE = np.dtype(np.uint8)
_BLOCK = (THREADS,)
# The host runs far ahead of the GPU. After launches that move this many bytes it waits, or else a
# cancelled run would leave seconds of work in the queue.
_BYTES_AHEAD = 16 << 30


class Launch(NamedTuple):
    kernel: Callable[..., None]
    grid: tuple[int, int]
    arguments: Callable[[list[Any]], tuple[Any, ...]]
    """Picks them from a run's frame."""
    nbytes: int


class Check(NamedTuple):
    """An index that is checked on the host, and moves an offset."""

    slot: int
    """Its place in the frame. `base` and `moved` are places too."""
    bounds: Bounds
    scale: int
    base: int
    moved: int


def word(data: bytes) -> int:
    """Gives the int64 whose low bytes are an element's."""
    return int.from_bytes(data, "little", signed=True)


@dataclass(kw_only=True)
class Launches:
    """Runs kernels in order. Each run has its own frame, from which their arguments are picked.

    The frame starts with the inputs, the outputs and an arena for all other values. Then it has a
    word for each input, which is 0 for an array, and the element of a number from the host.
    """

    launches: Sequence[Launch]
    frame: Sequence[int | None]
    """What a frame starts as. Its constants are never changed."""
    checks: Sequence[Check]
    sums: Sequence[tuple[int, int, int]]
    """Slots to set, each to another's offset plus a constant."""
    arena_bytes: int
    results: Sequence[tuple[Spec, int | None]]
    """Each output, with the input that it overwrites, if it does."""

    def __post_init__(self) -> None:
        self.reused = [reused for _, reused in self.results]

    def run(self, device: Device, inputs: Sequence[DeviceArray]) -> list[DeviceArray] | None:
        """Computes the outputs. A 0-d input may be on the host.

        It returns None, with nothing changed, if an index among the inputs is out of range.
        """
        frame: list[Any] = [*inputs, *self.frame[len(inputs) :]]
        for slot, (least, most, wrap, _), scale, base, moved in self.checks:
            if type(index := frame[slot]) is not int:
                # This waits for an index that the GPU has computed.
                index = index.item()
            if not least <= index <= most:
                return None
            frame[moved] = frame[base] + (index + wrap * (index < 0)) * scale
        for slot, moved, offset in self.sums:
            frame[slot] = frame[moved] + offset
        words = len(inputs) + len(self.results) + 1
        for slot, x in enumerate(inputs):
            if isinstance(x, HOST_TYPES):
                frame[slot], frame[words + slot] = None, word(x.tobytes())
            elif not x.flags.c_contiguous:
                frame[slot] = dense(device, x, x.dtype)
        outputs = [
            device.empty(spec.shape, spec.dtype) if reused is None else _as(frame[reused], spec)
            for spec, reused in self.results
        ]
        arena = device.empty((self.arena_bytes,), _BYTE) if self.arena_bytes else None
        frame[len(inputs) : words] = *outputs, arena
        for kernel, grid, arguments, nbytes in self.launches:
            if device.queued_bytes > _BYTES_AHEAD:
                device.finish()
                device.queued_bytes = 0
            device.checkpoint()
            kernel(grid, _BLOCK, arguments(frame))
            device.queued_bytes += nbytes
        return outputs


def _as(x: DeviceArray, spec: Spec) -> DeviceArray:
    if x.shape == spec.shape and x.dtype == spec.dtype:
        return x
    return x.reshape(-1).view(spec.dtype).reshape(spec.shape)
