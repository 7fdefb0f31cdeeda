"""Builds a region's launches: compiles each loop's kernel, and finds where its arguments are."""

import math
from collections.abc import Sequence
from operator import itemgetter

from ndwire.ops.spec import Shape, Spec
from ndwire_server.compiler.loops.accesses import Access, Buffer
from ndwire_server.compiler.loops.assembler import Assembler, Bounds
from ndwire_server.compiler.loops.cuda.grids import grid
from ndwire_server.compiler.loops.cuda.printer import NAME, print_kernel
from ndwire_server.compiler.loops.cuda.program import Check, Launch, Launches, word
from ndwire_server.compiler.loops.nests import Call, Write, whole_call
from ndwire_server.kernels.device import KernelCompiler


class CudaAssembler(Assembler):
    """Collects the calls of loops, and then makes their launches on one GPU."""

    alignment = 256
    fills_totals = True

    def __init__(self, inputs: Sequence[Spec], compiler: KernelCompiler) -> None:
        super().__init__(inputs)
        self._compiler = compiler
        self._is_number = [not x.ndim for x in inputs]
        self._calls: list[Call] = []
        self._indices: list[tuple[Access, Bounds, int, int, int]] = []

    def loop_call(self, shape: Shape, writes: Sequence[Write]) -> Call:
        call = whole_call(shape, writes)
        return call._replace(totals=grid(call).parts)

    def call(self, call: Call) -> None:
        self._touch(call.buffers, len(self._calls))
        self._calls.append(call)

    def indexed(self, base: Access, index: Access, scale: int, bounds: Bounds) -> Access:
        self._indices.append((index, bounds, scale, base.register, register := self._register()))
        return base._replace(register=register)

    def finish(self, outputs: Sequence[tuple[Spec, Buffer]]) -> Launches:
        homes, results, arena_bytes = self._lay_out(outputs)
        words = len(self.inputs) + len(outputs) + 1
        frame: list[int | None] = [*[None] * words, *[0] * len(self.inputs)]
        constants: dict[int | None, int] = {}
        sums: dict[tuple[int, int], int] = {}
        moved: dict[int, int] = {}
        """The slot of each register that an index moves. It counts from the register's buffer."""

        def new_slot(value: int | None = None) -> int:
            frame.append(value)
            return len(frame) - 1

        def constant(value: int | None) -> int:
            return constants.get(value) or constants.setdefault(value, new_slot(value))

        def pooled(offset: int) -> int:
            return constant(word(bytes(self._constants[offset : offset + 8])))

        def operand(buffer: Buffer, register: int, offset: int) -> tuple[int, int]:
            """Finds the slots of its array and its word. No index can move a 0-d array."""
            if buffer is self._pool:
                return constant(None), pooled(offset)
            item, start = homes[buffer]
            if item < len(self.inputs) and self._is_number[item]:
                return item, words + item
            if register not in moved:
                return item, constant(start + offset)
            key = moved[register], start + offset
            return item, sums.get(key) or sums.setdefault(key, new_slot())

        checks = []
        for index, bounds, scale, base, register in self._indices:
            is_constant = index.buffer is self._pool
            slot = pooled(index.offset) if is_constant else self.inputs.index(index.buffer)
            moved[register] = new_slot()
            checks.append(Check(slot, bounds, scale, moved.get(base, constant(0)), moved[register]))
        launches = []
        for call in self._calls:
            loop, (kernel, blocks, parts, numbers) = call.loop, grid(call)
            slots: list[int] = []
            for place, buffer in enumerate(call.buffers):
                slots += operand(buffer, *call.arguments[loop.place(place) :][:2])
            element = sum(
                each.dtype.itemsize
                for each, pattern in zip(loop.operands, kernel.patterns, strict=True)
                if pattern is not None
            )
            launches.append(
                Launch(
                    self._compiler.compile(print_kernel(kernel), NAME),
                    (blocks, parts),
                    itemgetter(*slots, *map(constant, numbers)),
                    element * math.prod(call.arguments[: loop.ndim]),
                )
            )
        return Launches(
            launches=launches,
            frame=frame,
            checks=checks,
            sums=[(slot, *key) for key, slot in sums.items()],
            arena_bytes=arena_bytes,
            results=results,
        )
