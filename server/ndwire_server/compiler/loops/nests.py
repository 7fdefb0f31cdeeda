"""Turns formulas into the call of a loop: orders and merges its axes, and cuts up a large one."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ndwire.ops.spec import Shape
from ndwire_server.compiler.loops.accesses import Access, Buffer, Formula
from ndwire_server.compiler.loops.form import Loop, Node, Operand, Store, Stride
from ndwire_server.compiler.loops.llvm_ops import is_inline
from ndwire_server.compiler.loops.program import Tiling

# A part that is shorter than the first is over before a helper wakes. One call lasts at most about
# the second. Parts go by the work and not by the cores, so sums do not depend on the server's load.
_PART_NANOSECONDS, _CALL_NANOSECONDS = 150_000, 2_000_000
_MAX_PARTS, _MAX_TOTALS = 64, 16
# Parts of the innermost axis are multiples of this, which keeps them to whole lines of the cache.
_MIN_ROW = 256


class Write(NamedTuple):
    """A formula, where it goes, and for a reduction the ufunc that joins it to what is there."""

    target: Access
    formula: Formula
    combine: str = ""


class Call(NamedTuple):
    """A loop, with its arguments."""

    loop: Loop
    arguments: list[int]
    buffers: list[Buffer]
    nanoseconds: int
    tiling: Tiling | None
    totals: int
    """How many copies of each reduction's target it fills, one after another in its buffer."""


def loop_call(shape: Shape, writes: Sequence[Write]) -> Call:
    """Makes the call that does the writes, whose accesses all have that shape."""
    operands: dict[Access, int] = {}
    nodes: dict[Node, int] = {}
    numbers: dict[Formula, int] = {}

    def number(formula: Formula) -> int:
        if formula not in numbers:
            access = formula.access
            args = (
                [operands.setdefault(access, len(operands))]
                if access
                else map(number, formula.args)
            )
            node = Node(formula.op, formula.dtype, tuple(args))
            numbers[formula] = nodes.setdefault(node, len(nodes))
        return numbers[formula]

    values = [number(write.formula) for write in writes]
    stores = [
        Store(operands.setdefault(write.target, len(operands)), value, write.combine)
        for write, value in zip(writes, values, strict=True)
    ]
    sizes, strides = _axes(shape, [access.strides for access in operands])
    kinds = [
        Operand(
            a.dtype,
            {0: Stride.ZERO, a.dtype.itemsize: Stride.UNIT}.get(s[-1] if s else 0, Stride.ANY),
        )
        for a, s in zip(operands, strides, strict=True)
    ]
    loop, arguments = Loop(len(sizes), tuple(kinds), tuple(nodes), tuple(stores)), list(sizes)
    for access, steps in zip(operands, strides, strict=True):
        arguments += access.register, access.offset, *steps
    buffers, nanoseconds = [access.buffer for access in operands], _nanoseconds(loop, sizes)
    tiling, totals = _tiling(loop, sizes, strides, buffers, nanoseconds)
    return Call(loop, arguments, buffers, nanoseconds, tiling, totals)


def _axes(shape: Shape, strides: list[Shape]) -> tuple[list[int], list[list[int]]]:
    """Puts the axes of the shortest strides innermost, and merges those without a gap between."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis in sorted(range(len(shape)), key=lambda axis: -sum([abs(s[axis]) for s in strides])):
        pairs = list(zip(merged, strides, strict=True))
        joins = bool(sizes) and all(m[-1] == s[axis] * shape[axis] for m, s in pairs)
        sizes.append(shape[axis] * (sizes.pop() if joins else 1))
        for steps, given in pairs:
            steps[len(sizes) - 1 :] = [given[axis]]
    return sizes, merged


def _nanoseconds(loop: Loop, sizes: list[int]) -> int:
    """Estimates a call's time on one core."""
    calls = sum(
        n.op != "load" and not is_inline(n.op, loop.nodes[n.args[0]].dtype) for n in loop.nodes
    )
    moved = sum(
        {Stride.ZERO: 0, Stride.UNIT: each.dtype.itemsize, Stride.ANY: 32}[each.stride]
        for each in loop.operands
    )
    element = moved / 64 + len(loop.nodes) / 32 + 3 * calls
    return int(math.prod(sizes) * element + math.prod(sizes[:-1]) * (8 + 20 * calls))


def _tiling(
    loop: Loop, sizes: list[int], strides: list[list[int]], buffers: list[Buffer], nanoseconds: int
) -> tuple[Tiling | None, int]:
    """Cuts a large loop along its outermost axis that is long enough.

    Parts of an axis that is reduced need totals of their own, so it is cut only if those are small.
    """
    if nanoseconds < 2 * _PART_NANOSECONDS:
        return None, 1
    # Two parts come first, and more only as they get long, since each costs a turn with the GIL.
    wanted = min(2 * round(math.sqrt(nanoseconds / _PART_NANOSECONDS / 2)), _MAX_PARTS)
    totals = [store.operand for store in loop.stores if store.combine]
    units = [_MIN_ROW if axis == loop.ndim - 1 else 1 for axis in range(loop.ndim)]

    def most_parts(axis: int) -> int:
        most = min(max(sizes[axis] // units[axis], 1), wanted)
        if totals and not strides[totals[0]][axis]:
            return max(
                min(most, _MAX_TOTALS, math.prod(sizes) // 4 // buffers[totals[0]].nbytes), 1
            )
        return most

    calls = nanoseconds // _CALL_NANOSECONDS + 1
    axis = max(
        range(loop.ndim),
        key=lambda axis: (min(most_parts(axis), 8), min(sizes[axis] // units[axis], calls)),
    )
    count, unit, size = most_parts(axis), units[axis], sizes[axis]
    ends = [size * i // count // unit * unit for i in range(count)] + [size]
    length = max(size // calls // unit, 1) * unit if calls > count else size
    per_index, per_part = np.zeros((2, loop.place(len(loop.operands))), np.int64)
    has_own_totals = bool(totals) and not strides[totals[0]][axis]
    for operand, steps in enumerate(strides):
        per_index[loop.place(operand) + 1] = steps[axis]
        if has_own_totals and operand in totals:
            per_part[loop.place(operand) + 1] = buffers[operand].nbytes
    parts = [range(start, stop, length) for start, stop in pairwise(ends)]
    return Tiling(axis, parts, per_index, per_part), count if has_own_totals else 1
