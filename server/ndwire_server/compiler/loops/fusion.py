"""Gathers formulas into loops, and decides which values reach memory, and where.

An elementwise step joins the *open loop* of its operands, which has only formulas so far. A loop is
closed, and so becomes an instruction, when one of its values is needed in memory, is reduced or is
assigned. It then stores just those of its values that something still needs.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape, Spec
from ndwire_server.compiler.loops.accesses import Access, Buffer, Formula, load, row_major, squeezed
from ndwire_server.compiler.loops.assembler import Assembler
from ndwire_server.compiler.loops.nests import Call, Write
from ndwire_server.compiler.loops.table import TableAssembler

# These bound the time that one loop takes to compile.
_MAX_STEPS, _MAX_LOADS = 40, 24


class OpenLoop:
    """Formulas over one shape, which have not been computed."""

    def __init__(self, shape: Shape) -> None:
        self.shape = squeezed(shape)
        self.members: dict[Spec, Formula] = {}
        self.reads: dict[Access, None] = {}
        self.steps = 1


class Fusion:
    """Knows each live value of a region, as a place in memory or as a member of an open loop."""

    def __init__(self, assembler: Assembler) -> None:
        self.assembler = assembler
        self.uses: Counter[Spec] = Counter()
        """How many more times each value will be read."""
        self.homes: dict[Buffer, Spec] = {}
        """Buffers that are kept for one value, which no other should take over."""
        self._values: dict[Spec, Access | OpenLoop] = {}
        self._open: list[OpenLoop] = []

    @property
    def table(self) -> TableAssembler:
        """The assembler, for rules that test and jump, which only the CPU has."""
        assert isinstance(self.assembler, TableAssembler)
        return self.assembler

    def define(self, value: Spec, place: Access) -> None:
        """Says where a value lies."""
        if self.uses[value]:
            self._values[value] = place
            place.buffer.holders[value] = None

    def named(self, place: Access, shape: Shape) -> Spec:
        """Makes a value of one use from a whole buffer."""
        self.uses[value := Spec(place.dtype, shape)] = 1
        self.define(value, Access.whole(place.buffer, place.dtype, shape))
        return value

    def release(self, value: Spec) -> None:
        """Counts one use of a value, and forgets it after its last."""
        self.uses[value] -= 1
        if not self.uses[value]:
            place = self._values.pop(value)
            del (place.members if isinstance(place, OpenLoop) else place.buffer.holders)[value]

    def access(self, value: Spec) -> Access:
        """Finds a value in memory, and computes it first if need be."""
        if isinstance(place := self._values[value], OpenLoop):
            self.close(place)
            return self.access(value)
        return place

    def dense(self, value: Spec) -> Access:
        """Finds a value in row-major memory, and copies it there if need be."""
        return found if (found := self.access(value)).is_dense else self.relocate(value)

    def relocate(self, value: Spec) -> Access:
        """Moves a value to a new buffer."""
        old = self.access(value)
        del old.buffer.holders[value]
        self.define(value, new := self.copy(old))
        return new

    def number(self, shape: Shape, number: float, dtype: Dtype) -> Formula:
        """Makes the formula of a constant, in a loop over that shape."""
        return load(self.assembler.constant(number, dtype), shape)

    def allocate(self, dtype: Dtype, shape: Shape) -> Access:
        return Access.whole(self.assembler.buffer(math.prod(shape) * dtype.itemsize), dtype, shape)

    def copy(self, source: Access, target: Access | None = None) -> Access:
        """Copies memory to a target that does not overlap it, or to a new buffer."""
        target = target or self.allocate(source.dtype, source.shape)
        write = Write(target.looped(target.shape), load(source, target.shape))
        self.assembler.call(self.assembler.loop_call(squeezed(target.shape), [write]))
        return target

    def rename(self, value: Spec, new: Spec) -> None:
        """Defines a value as another one's elements, in its own shape."""
        place = self._values[value]
        if isinstance(place, OpenLoop) and place.shape == squeezed(new.shape):
            self.add(place, new, place.members[value])
        else:
            self.define(
                new,
                self.access(value).reshaped(new.shape)
                or self.dense(value).window(new.shape, row_major(new.shape, new.dtype.itemsize)),
            )
        self.release(value)

    def begin(self, shape: Shape) -> OpenLoop:
        self._open.append(OpenLoop(shape))
        return self._open[-1]

    def gather(self, values: Sequence[Spec], shape: Shape) -> tuple[OpenLoop, list[Formula]]:
        """Uses values, broadcast to a shape. Gives the loop that they are then in, and formulas."""
        size = math.prod(shape)
        for value in values:
            if value.size != size:
                self.access(value)
        while True:
            places = [self._values[value] for value in values]
            others = list(dict.fromkeys(p for p in places if isinstance(p, OpenLoop)))
            is_long = sum(each.steps for each in others) >= _MAX_STEPS
            if not (is_long or sum(len(each.reads) for each in others) >= _MAX_LOADS):
                break
            self.close(max(others, key=lambda each: each.steps))
        loop = self.begin(shape)
        for other in others:
            self._open.remove(other)
            loop.members |= other.members
            loop.reads |= other.reads
            loop.steps += other.steps
        self._values.update(dict.fromkeys(loop.members, loop))
        formulas = [
            loop.members[value] if isinstance(place, OpenLoop) else load(place, shape)
            for value, place in zip(values, places, strict=True)
        ]
        loop.reads.update(dict.fromkeys(each.access for each in formulas if each.access))
        for value in values:
            self.release(value)
        return loop, formulas

    def add(self, loop: OpenLoop, value: Spec, formula: Formula) -> None:
        """Defines a value by a formula in an open loop."""
        if self.uses[value]:
            loop.members[value], self._values[value] = formula, loop

    def close_all(self) -> None:
        while self._open:
            self.close(self._open[0])

    def close(self, loop: OpenLoop, writes: Sequence[Write] = ()) -> None:
        """Makes a loop an instruction, which does these writes too."""
        if writes := [*writes, *self._stores(loop)]:
            self.assembler.call(self.assembler.loop_call(loop.shape, writes))

    def _stores(self, loop: OpenLoop) -> list[Write]:
        """Ends an open loop, and finds memory for each of its values that is still needed."""
        self._open.remove(loop)
        stored: dict[Formula, Buffer] = {}
        writes = []
        for value, formula in loop.members.items():
            if formula not in stored:
                stored[formula] = self._spent_buffer(loop, value) or self.assembler.buffer(
                    value.nbytes
                )
                writes.append(
                    Write(Access.whole(stored[formula], value.dtype, loop.shape), formula)
                )
            self.define(value, Access.whole(stored[formula], value.dtype, value.shape))
        return writes

    def is_writable(self, buffer: Buffer) -> bool:
        return buffer.is_writable and buffer.depth == self.assembler.depth

    def _readers(self, buffer: Buffer) -> list[OpenLoop]:
        return [loop for loop in self._open if any(read.buffer is buffer for read in loop.reads)]

    def _spent_buffer(self, loop: OpenLoop, value: Spec) -> Buffer | None:
        """Finds a buffer that a loop is the last to read, in the order that it writes a value."""
        found = [
            buffer
            for read in loop.reads
            if not (buffer := read.buffer).holders and self.is_writable(buffer)
            if buffer.nbytes == value.nbytes and read.dtype.itemsize == value.dtype.itemsize
            if self.homes.get(buffer, value) is value
            and read.is_whole
            and not self._readers(buffer)
            if all(other == read for other in loop.reads if other.buffer is buffer)
        ]
        return max(found, key=self.homes.__contains__, default=None)

    def reduce(
        self, loop: OpenLoop, shape: Shape, kept: Shape, terms: Sequence[Formula], combine: str
    ) -> list[Access]:
        """Closes a loop over `shape`, and reduces formulas to the shape `kept`, which has 1s."""
        totals = [self.allocate(term.dtype, kept) for term in terms]
        writes = [
            Write(total.looped(shape), term, combine)
            for total, term in zip(totals, terms, strict=True)
        ]
        return self.accumulate(
            [self.assembler.loop_call(loop.shape, [*writes, *self._stores(loop)])], totals, combine
        )

    def accumulate(
        self, calls: Sequence[Call], totals: Sequence[Access], combine: str
    ) -> list[Access]:
        """Makes calls that reduce into totals, and joins any copies of those that the first has."""
        count = calls[0].totals
        stacks = [Access.whole(each.buffer, each.dtype, (count, *each.shape)) for each in totals]
        for stack in stacks:
            stack.buffer.nbytes *= count
            if not self.assembler.fills_totals:
                start = self.assembler.constant(_identity(combine, stack.dtype), stack.dtype)
                self.copy(start, stack)
        for call in calls:
            self.assembler.call(call)
        return [self._joined(stack, combine) for stack in stacks]

    def _joined(self, stack: Access, combine: str) -> Access:
        shape = stack.shape
        if shape[0] > 1:
            terms = [load(stack, shape)]
            (stack,) = self.reduce(self.begin(shape), shape, (1, *shape[1:]), terms, combine)
        return Access.whole(stack.buffer, stack.dtype, shape[1:])

    def fill(self, target: Access, value: Spec) -> None:
        """Writes a value, converted and broadcast, to a buffer that nothing else needs as it is."""
        loop, (formula,) = self.gather([value], target.shape)
        self._write(loop, target, formula)

    def _write(self, loop: OpenLoop, target: Access, formula: Formula) -> None:
        write = Write(target.looped(target.shape), formula.cast(target.dtype))
        if not any(map(write.target.may_disturb, loop.reads)):
            self.close(loop, [write])
            return
        spare = self.allocate(target.dtype, target.shape)
        self.close(loop, [write._replace(target=spare.looped(spare.shape))])
        self.copy(spare, target)

    def update(
        self, x: Spec, values: Spec, out: Spec, shape: Shape, locate: Callable[[Access], Access]
    ) -> None:
        """Defines `out` as x with a part of that shape replaced, in x's own memory if it can."""
        whole = self.dense(x)
        loop, (formula,) = self.gather([values], shape)
        self.release(x)
        others = list(whole.buffer.holders)
        if (
            not (self.is_writable(whole.buffer) and whole.is_whole)
            or sum(each.size for each in others) >= x.size
        ):
            whole, others = self.copy(whole), []
        self.define(out, whole)
        for other in others:
            self.relocate(other)
        for reader in self._readers(whole.buffer):
            if reader is not loop:
                self.close(reader)
        self._write(loop, locate(whole), formula)

    def is_spent(self, value: Spec) -> bool:
        """Says whether a value's next use is the last of a whole buffer that may be overwritten."""
        found = self.access(value)
        is_alone = self.uses[value] == len(found.buffer.holders) == 1
        return (
            is_alone
            and found.is_whole
            and self.is_writable(found.buffer)
            and not self._readers(found.buffer)
        )

    def own(self, value: Spec) -> Access:
        """Uses a value, and gives all of a writable buffer that holds it and nothing else."""
        found = self.access(value) if self.is_spent(value) else self.copy(self.access(value))
        self.release(value)
        # This keeps any other value from taking the buffer over.
        found.buffer.holders[value.twin()] = None
        return found


def _identity(combine: str, dtype: Dtype) -> float:
    if combine == "add":
        return 0
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if combine == "maximum" else np.iinfo(dtype).max
    least, most = (False, True) if dtype.kind == "b" else (-math.inf, math.inf)
    return least if combine == "maximum" else most
