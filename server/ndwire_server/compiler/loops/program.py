"""A region's compiled form: a table of instructions, which the runtime's driver goes through."""

import ctypes
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ndwire.errors import Error
from ndwire.ops.spec import Spec
from ndwire.wire.tensors import Array
from ndwire_server.compiler.loops.machine_code import MachineCode
from ndwire_server.compiler.loops.runtime import DISMISSED, runtime
from ndwire_server.kernels.device import Device
from ndwire_server.kernels.tiles import dense

_BYTE = np.dtype(np.uint8)
# After this many of the driver's slices, a run asks again for the cores that are idle by then.
_SLICES_PER_TEAM = 64


class Refusal(NamedTuple):
    """The instruction that a bad index leads to."""

    register: int
    """It then holds the index."""
    explain: Callable[[int], Error]


@dataclass(kw_only=True)
class Program:
    """Runs a table. Threads may share it, since each run has its own frame and memory.

    Its arrays are the inputs, the outputs, an arena for all other values, and the constants.
    """

    table: Array
    """Its last two places stand for success, and for declining the inputs."""
    refusals: dict[int, Refusal]
    code: Collection[MachineCode]
    registers: int
    constants: Array
    arena_bytes: int
    results: Sequence[tuple[Spec, int | None]]
    """Each output, with the input that it overwrites, if it does."""
    is_shared: bool
    """Whether enough of its time is in large loops to keep other cores busy."""

    def __post_init__(self) -> None:
        self.reused = [reused for _, reused in self.results]
        self._frame, self._end = ctypes.c_int64 * self.registers, len(self.table) - 2
        self._drive, self._assist = (
            partial(runtime().drive, self.table.ctypes.data),
            runtime().assist,
        )

    def run(self, device: Device, inputs: Sequence[Any]) -> list[Array] | None:
        """Computes the outputs. An input that it overwrites must be row-major.

        It returns None, with nothing changed, if an index among the inputs is out of range.
        """
        # The driver reads each array's address from the object itself.
        inputs = [
            x
            if type(x) is np.ndarray and x.flags.c_contiguous
            else dense(device, np.asarray(x), x.dtype)
            for x in inputs
        ]
        outputs = [
            device.empty(spec.shape, spec.dtype)
            if reused is None
            else inputs[reused].reshape(-1).view(spec.dtype).reshape(spec.shape)
            for spec, reused in self.results
        ]
        arrays = (*inputs, *outputs, device.empty((self.arena_bytes,), _BYTE), self.constants)
        frame, place = self._frame(id(arrays)), 0
        while place < self._end:
            if self.is_shared and device.cores > 1:
                frame[DISMISSED] = 0
                with device.assisted(partial(self._assist, frame)):
                    try:
                        place = self._advance(device, frame, place)
                    finally:
                        frame[DISMISSED] = 1
            else:
                place = self._advance(device, frame, place)
        return outputs if place == self._end else None

    def _advance(self, device: Device, frame: Any, place: int) -> int:
        for _ in range(_SLICES_PER_TEAM):
            if (place := self._drive(frame, place)) >= self._end:
                break
            if refusal := self.refusals.get(place):
                raise refusal.explain(frame[refusal.register])
            device.checkpoint()
        return place
