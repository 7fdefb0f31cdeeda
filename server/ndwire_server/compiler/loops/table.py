"""Builds a program's table for the CPU: the calls of its loops, its checks and its jumps."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ndwire.ops.spec import Shape, Spec
from ndwire_server.compiler.loops.accesses import Access, Buffer
from ndwire_server.compiler.loops.assembler import Assembler, Bounds
from ndwire_server.compiler.loops.machine_code import MachineCode, compiled
from ndwire_server.compiler.loops.nests import Call, Tiling, Write, loop_call
from ndwire_server.compiler.loops.program import Program, Refusal
from ndwire_server.compiler.loops.runtime import FIRST_REGISTER, HEADER, MAX_ARGUMENTS, runtime

# Less than this is over before a helper has woken.
_TEAM_NANOSECONDS = 200_000


class Instruction:
    """A row of the table. One without a function is a refusal, or only marks a place."""

    __slots__ = ("arguments", "cost", "function", "otherwise", "place", "refusal", "then")

    def __init__(self, function: int = 0, arguments: Sequence[int] = (), cost: int = 10) -> None:
        self.function, self.arguments, self.cost = function, arguments, cost
        self.then: Instruction | None = None
        """What follows it, unless that is the next row."""
        self.otherwise: Instruction | None = None
        """What follows if its function returns 1."""
        self.refusal: Refusal | None = None
        self.place = 0


class TableAssembler(Assembler):
    """Collects instructions, and then makes the program."""

    def __init__(self, inputs: Sequence[Spec]) -> None:
        super().__init__(inputs)
        self._nanoseconds = self._shared_nanoseconds = 0
        self._checks: list[Instruction] = []
        self._body: list[Instruction] = []
        self._refusals: list[Instruction] = []
        self._declined = Instruction()
        self._code: set[MachineCode] = set()
        self._functions = runtime().addresses

    def _add(self, instruction: Instruction, *touched: Buffer) -> Instruction:
        self._touch(touched, len(self._body))
        self._body.append(instruction)
        return instruction

    def loop_call(self, shape: Shape, writes: Sequence[Write]) -> Call:
        return loop_call(shape, writes)

    def call(self, call: Call) -> None:
        self._code.add(code := compiled(call.loop))
        self.invoke(code.address, call.arguments, call.buffers, call.nanoseconds, call.tiling)

    def invoke(
        self,
        function: int,
        arguments: Sequence[int],
        buffers: Sequence[Buffer],
        nanoseconds: int,
        tiling: Tiling | None,
    ) -> None:
        """Adds the call of a native function, whose parts cores share if it has a tiling."""
        self._nanoseconds += nanoseconds
        if not tiling:
            self._add(Instruction(function, arguments, nanoseconds), *buffers)
            return
        assert len(arguments) <= MAX_ARGUMENTS
        # Inside a loop, it is likely to be repeated.
        self._shared_nanoseconds += nanoseconds * (1 + 8 * self.depth)
        count, length, axis, steps = tiling
        job = function, count, length, axis, len(steps), *arguments, *steps
        self._add(Instruction(self._functions["post"], job, nanoseconds // count))
        share = Instruction(self._functions["share"], (), nanoseconds // count)
        self._add(share, *buffers).otherwise = share

    def indexed(self, base: Access, index: Access, scale: int, bounds: Bounds) -> Access:
        register = self._register()
        arguments = index.register, index.offset, *bounds[:3], scale, base.register, register
        check = Instruction(self._functions["index"], arguments)
        if self.depth:
            self._add(check, index.buffer).otherwise = refusal = Instruction()
            refusal.refusal = Refusal(register, bounds.explain)
            self._refusals.append(refusal)
        else:
            assert index.buffer.first == math.inf or not index.buffer.is_writable
            check.otherwise = self._declined
            self._checks.append(check)
        return base._replace(register=register)

    def mark(self) -> Instruction:
        """Adds a place that can be jumped to, or that jumps once its `then` is set."""
        return self._add(Instruction())

    def test(self, condition: Access) -> Instruction:
        """Adds a test, which goes on if a bool is true, and otherwise jumps to its `then`."""
        test = Instruction(self._functions["test"], (condition.register, condition.offset))
        self._add(test, condition.buffer)
        test.otherwise = self.mark()
        return test

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Covers a loop or a branch. What it uses from before it stays in place to its end."""
        start = len(self._body)
        self.depth += 1
        yield
        self.depth -= 1
        for buffer in self._buffers:
            if buffer.first < start <= buffer.last:
                buffer.last = len(self._body)

    @contextmanager
    def seldom(self) -> Iterator[None]:
        """Covers instructions that are nearly always skipped, so that their time does not count."""
        before = self._nanoseconds, self._shared_nanoseconds
        yield
        self._nanoseconds, self._shared_nanoseconds = before

    def finish(self, outputs: Sequence[tuple[Spec, Buffer]]) -> Program:
        homes, results, arena_bytes = self._lay_out(outputs)
        arena = len(self.inputs) + len(outputs)
        bound = {buffer.register: home for buffer, home in homes.items()}
        pairs = (
            n
            for register in range(FIRST_REGISTER, self._registers)
            for n in bound.get(register, (arena, 0))
        )
        bind = Instruction(self._functions["bind"], [self._registers, *pairs])
        table, refusals = self._table([bind, *self._checks, *self._body])
        return Program(
            table=np.array(table, np.int64),
            refusals=refusals,
            code=self._code,
            registers=self._registers,
            constants=np.array(self._constants, np.uint8),
            arena_bytes=arena_bytes,
            results=results,
            is_shared=self._shared_nanoseconds >= max(_TEAM_NANOSECONDS, self._nanoseconds // 3),
        )

    def _table(self, rows: list[Instruction]) -> tuple[list[int], dict[int, Refusal]]:
        """Lays out the rows. The table ends with two empty ones, for success and for declining."""
        end = Instruction()
        for row, following in zip(rows, [*rows[1:], end], strict=True):
            row.then = row.then or following
        kept, size = [row for row in (*rows, *self._refusals) if row.function or row.refusal], 0
        for row in kept:
            row.place, size = size, size + HEADER + len(row.arguments)
        end.place, self._declined.place = size, size + 1

        def place(row: Instruction | None) -> int:
            while row and row.then and not (row.function or row.refusal):
                row = row.then
            return row.place if row else 0

        table: list[int] = []
        for row in kept:
            table += row.function, row.cost, place(row.then), place(row.otherwise), *row.arguments
        return [*table, 0, 0], {row.place: row.refusal for row in kept if row.refusal}
