"""What a region's program needs on any device: buffers, constants, and a place for each."""

from abc import ABC, abstractmethod
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ndwire.errors import Error
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape, Spec
from ndwire_server.compiler.loops.accesses import Access, Buffer
from ndwire_server.compiler.loops.nests import Call, Write
from ndwire_server.compiler.loops.runtime import FIRST_REGISTER
from ndwire_server.kernels.device import Device, DeviceArray


class Bounds(NamedTuple):
    """What an index may be, and what it means."""

    least: int
    most: int
    wrap: int
    """What is added to a negative one."""
    explain: Callable[[int], Error]


class Runnable(Protocol):
    """A region's compiled form."""

    arena_bytes: int
    reused: list[int | None]
    """For each output, the input that it overwrites, if it does."""

    def run(self, device: Device, inputs: Sequence[DeviceArray]) -> list[DeviceArray] | None:
        """Computes the outputs, or returns None if an index among the inputs is out of range."""


class Assembler(ABC):
    """Collects buffers and the calls of loops, and then makes a program for one kind of device."""

    alignment = 64
    fills_totals = False
    """Whether a reduction sets its totals. Otherwise it joins its terms to what they hold."""

    def __init__(self, inputs: Sequence[Spec]) -> None:
        self.depth = 0
        """How many loops and branches the next instruction is inside."""
        self._registers = FIRST_REGISTER
        self._buffers: list[Buffer] = []
        self._constants, self._places = bytearray(), dict[bytes, int]()
        self._pool = self.buffer(0, is_writable=False)
        self.inputs = [self.buffer(each.nbytes, is_writable=False) for each in inputs]

    def _register(self) -> int:
        self._registers += 1
        return self._registers - 1

    def buffer(self, nbytes: int, is_writable: bool = True) -> Buffer:
        """Makes a new buffer."""
        self._buffers.append(Buffer(self._register(), nbytes, self.depth, is_writable))
        return self._buffers[-1]

    def constant(self, number: Any, dtype: Dtype) -> Access:
        """Stores a number, and gives the 0-d access to it."""
        data = np.full((), number, dtype).tobytes().ljust(8, b"\0")
        if data not in self._places:
            self._places[data] = len(self._constants)
            self._constants += data
        return Access(self._pool, self._pool.register, self._places[data], dtype, (), ())

    @abstractmethod
    def loop_call(self, shape: Shape, writes: Sequence[Write]) -> Call:
        """Makes the call that does the writes, whose accesses all have that shape."""

    @abstractmethod
    def call(self, call: Call) -> None:
        """Adds the call of a loop."""

    @abstractmethod
    def indexed(self, base: Access, index: Access, scale: int, bounds: Bounds) -> Access:
        """Checks an int64 index, and moves an access by `scale` bytes for each step of that.

        Outside loops and branches it must be an input or a constant, and is checked before anything
        is changed.
        """

    @abstractmethod
    def finish(self, outputs: Sequence[tuple[Spec, Buffer]]) -> Runnable:
        """Makes the program. Each output must be the whole of a writable buffer of its own."""

    def _touch(self, buffers: Sequence[Buffer], instruction: int) -> None:
        for buffer in buffers:
            buffer.first, buffer.last = min(buffer.first, instruction), instruction

    def _lay_out(
        self, outputs: Sequence[tuple[Spec, Buffer]]
    ) -> tuple[dict[Buffer, tuple[int, int]], list[tuple[Spec, int | None]], int]:
        """Gives each buffer an array and an offset, each output any input that it overwrites, and
        the arena's size. The arrays are the inputs, the outputs, the arena and the constants.
        """
        homes = {buffer: (item, 0) for item, buffer in enumerate(self.inputs)}
        results = [(spec, homes[b][0] if b in homes else None) for spec, b in outputs]
        homes = {b: (len(self.inputs) + i, 0) for i, (_, b) in enumerate(outputs)} | homes
        arena = len(self.inputs) + len(outputs)
        homes[self._pool] = arena + 1, 0
        offsets, arena_bytes = _place(
            [b for b in self._buffers if b not in homes and b.last >= 0], self.alignment
        )
        homes |= {buffer: (arena, offset) for buffer, offset in offsets.items()}
        return homes, results, arena_bytes


def _place(buffers: list[Buffer], alignment: int) -> tuple[dict[Buffer, int], int]:
    """Gives each buffer an offset in the arena: the smallest dead place that fits, or a new one."""
    places: dict[Buffer, tuple[int, int]] = {}
    spare: list[tuple[int, int]] = []
    events = [(b.first, False, b.register, b) for b in buffers]
    size = 0
    for _, is_end, _, buffer in sorted(events + [(b.last, True, b.register, b) for b in buffers]):
        nbytes = -(-buffer.nbytes // alignment) * alignment
        if is_end:
            insort(spare, places[buffer])
        elif (index := bisect_left(spare, (nbytes, 0))) < len(spare) and spare[index][
            0
        ] <= 2 * nbytes:
            places[buffer] = spare.pop(index)
        else:
            places[buffer], size = (nbytes, size), size + nbytes
    return {buffer: offset for buffer, (_, offset) in places.items()}, size
