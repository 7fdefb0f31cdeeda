"""Turns formulas into the call of a loop: orders and merges its axes, and cuts up a large one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ndwire.ops.spec import Shape
from ndwire_server.compiler.loops.accesses import Access, Buffer, Formula
from ndwire_server.compiler.loops.form import Loop, Node, Operand, Store, Stride
from ndwire_server.compiler.loops.llvm_ops import is_inline

# A loop is cut into parts of at least the first of these, and at most about the second. Parts go by
# the work and not by the cores, so that sums do not depend on the server's load.
_LEAST_NANOSECONDS, _MOST_NANOSECONDS = 25_000, 2_000_000
# Between those limits, it gets this many, or fewer if each needs totals of its own.
_PARTS, _TOTALS = 128, 8
# Parts of the innermost axis are multiples of this for each total, so that rows stay long.
_MIN_ROW = 256
_UNCACHED_BYTES = 2 << 20


class Write(NamedTuple):
    """A formula, where it goes, and for a reduction the ufunc that joins it to what is there."""

    target: Access
    formula: Formula
    combine: str = ""


class Tiling(NamedTuple):
    """How a large loop is cut along one axis, into parts for any core to take."""

    parts: int
    length: int
    axis: int
    steps: list[int]
    """What each part adds to the loop's arguments."""


class Call(NamedTuple):
    """A loop, with its arguments."""

    loop: Loop
    arguments: list[int]
    buffers: list[Buffer]
    nanoseconds: int
    tiling: Tiling | None
    totals: int
    """How many copies of each reduction's target it fills, one after another in its buffer."""


def loop_call(shape: Shape, writes: Sequence[Write], may_repeat_totals: bool = True) -> Call:
    """Makes the CPU's call that does the writes, which is cut into parts if it is large."""
    loop, arguments, buffers, *_ = whole_call(shape, writes)
    sizes, numbers = arguments[: loop.ndim], range(len(buffers))
    strides = [arguments[loop.place(n) + 2 : loop.place(n + 1)] for n in numbers]
    large = [
        n
        for n in numbers
        if buffers[n].nbytes >= _UNCACHED_BYTES and loop.operands[n].stride is Stride.UNIT
    ]
    loop, nanoseconds = loop._replace(prefetched=tuple(large)), _nanoseconds(loop, sizes, buffers)
    tiling, totals = _tiling(loop, sizes, strides, buffers, nanoseconds, may_repeat_totals)
    return Call(loop, arguments, buffers, nanoseconds, tiling, totals)


def whole_call(shape: Shape, writes: Sequence[Write]) -> Call:
    """Makes the call that does the writes, whose accesses all have that shape, for any device."""
    assert all(shape)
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
    sizes, strides = merged_axes(shape, [access.strides for access in operands])
    kinds = [
        Operand(
            a.dtype,
            {0: Stride.ZERO, a.dtype.itemsize: Stride.UNIT}.get(s[-1] if s else 0, Stride.ANY),
        )
        for a, s in zip(operands, strides, strict=True)
    ]
    loop, arguments = Loop(len(sizes), tuple(kinds), tuple(nodes), tuple(stores), ()), list(sizes)
    for access, steps in zip(operands, strides, strict=True):
        arguments += access.register, access.offset, *steps
    return Call(loop, arguments, [access.buffer for access in operands], 0, None, 1)


def merged_axes(shape: Shape, strides: list[Shape]) -> tuple[list[int], list[list[int]]]:
    """Puts the axes of the shortest strides innermost, and merges those without a gap between."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in sorted(axes, key=lambda axis: -sum([abs(s[axis]) for s in strides])):
        pairs = list(zip(merged, strides, strict=True))
        joins = bool(sizes) and all(m[-1] == s[axis] * shape[axis] for m, s in pairs)
        sizes.append(shape[axis] * (sizes.pop() if joins else 1))
        for steps, given in pairs:
            steps[len(sizes) - 1 :] = [given[axis]]
    return sizes, merged


def _nanoseconds(loop: Loop, sizes: list[int], buffers: list[Buffer]) -> int:
    """Estimates a call's time on one core."""
    calls = sum(
        n.op != "load" and not is_inline(n.op, loop.nodes[n.args[0]].dtype) for n in loop.nodes
    )
    # Neighbouring windows of one buffer share its lines of the cache.
    streams = {
        buffer: operand.dtype.itemsize if operand.stride is Stride.UNIT else 32
        for buffer, operand in zip(buffers, loop.operands, strict=True)
        if operand.stride is not Stride.ZERO
    }
    element = sum(streams.values()) / 64 + len(loop.nodes) / 48 + 3 * calls
    return int(math.prod(sizes) * element + math.prod(sizes[:-1]) * (8 + 20 * calls))


def _tiling(
    loop: Loop,
    sizes: list[int],
    strides: list[list[int]],
    buffers: list[Buffer],
    nanoseconds: int,
    may_repeat_totals: bool,
) -> tuple[Tiling | None, int]:
    """Cuts a large loop along its outermost axis that is long enough.

    Parts of an axis that is reduced need totals of their own, so it is cut only if those are small.
    """
    if nanoseconds < 3 * _LEAST_NANOSECONDS:
        return None, 1
    needed = nanoseconds // _MOST_NANOSECONDS + 1
    wanted = max(min(nanoseconds // _LEAST_NANOSECONDS, _PARTS), needed)
    totals = [store.operand for store in loop.stores if store.combine]
    row = _MIN_ROW * max(len(totals), 1)
    units = [row if axis == loop.ndim - 1 else 1 for axis in range(loop.ndim)]

    def is_reduced(axis: int) -> bool:
        return any(not strides[total][axis] for total in totals)

    def most_parts(axis: int) -> int:
        most = min(sizes[axis] // units[axis], wanted)
        if is_reduced(axis):
            room = math.prod(sizes) // 4 // max(buffers[total].nbytes for total in totals)
            most = min(most, max(_TOTALS, needed), room * may_repeat_totals)
        return max(most, 1)

    axis = max(range(loop.ndim), key=lambda axis: min(most_parts(axis), max(_TOTALS, needed)))
    length = -(-sizes[axis] // (most_parts(axis) * units[axis])) * units[axis]
    steps = [0] * loop.place(len(loop.operands))
    steps[axis] = -length
    for operand, each in enumerate(strides):
        has_own = is_reduced(axis) and operand in totals
        steps[loop.place(operand) + 1] = length * each[axis] + has_own * buffers[operand].nbytes
    parts = -(-sizes[axis] // length)
    return Tiling(parts, length, axis, steps), parts if is_reduced(axis) else 1
