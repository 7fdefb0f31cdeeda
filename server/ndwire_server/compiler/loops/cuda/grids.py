"""Spreads a loop's elements over blocks of threads, and lists the numbers that its kernel takes.

The axes that a loop keeps are counted by one flat index, and those that it reduces by another. So
neighbouring threads touch neighbouring memory, however short the innermost axis is.
"""

import math
from typing import NamedTuple

from ndwire_server.compiler.loops.form import Loop, Stride
from ndwire_server.compiler.loops.nests import Call

THREADS = 256
_WARP = 32
# A reduction is cut into parts until it has this many blocks, which fill the largest GPUs. It does
# not depend on the GPU, so neither do the sums.
_BLOCKS = 1024
# It is cut only if a thread would have more terms than the first, and leaves each the second.
_MOST_TERMS, _LEAST_TERMS = 128, 16
# A thread asks for about this much memory before it waits for any, if that fits in these registers.
_BYTES_IN_FLIGHT, _MAX_REGISTERS = 64, 40
# Each further element repeats a thread's code, so a long formula gets fewer.
_MAX_UNROLLED_NODES = 160
_NARROW_COUNT = 1 << 31


class Kernel(NamedTuple):
    """All that a kernel's source depends on.

    Its arguments are an array and a word for each operand, and then a `Grid`'s numbers. The word is
    an offset in bytes. If there is no array, the word is the operand's one element.
    """

    loop: Loop
    reduced: tuple[bool, ...]
    """Whether each axis is reduced."""
    patterns: tuple[int | None, ...]
    """For each operand, the first with the same strides. It is None for one that is only read, and
    is the same everywhere. Only such an operand may come without an array."""
    unroll: int
    """How many elements a thread loads at once."""
    is_wide: bool
    """Whether an index needs 64 bits. Offsets always have them."""

    def axes(self, is_reduced: bool) -> list[int]:
        return [axis for axis, each in enumerate(self.reduced) if each == is_reduced]

    def strides(self) -> list[tuple[int, int]]:
        """Lists the operand and the axis of each stride that is an argument."""
        loop = self.loop
        return [
            (operand, axis)
            for operand, pattern in enumerate(self.patterns)
            if pattern == operand
            for axis in range(loop.ndim)
            if axis < loop.ndim - 1 or loop.operands[operand].stride is Stride.ANY
        ]


class Grid(NamedTuple):
    """How a kernel is launched for some sizes."""

    kernel: Kernel
    blocks: int
    parts: int
    """The grid's second side. Each part of a reduction fills its own copy of the totals."""
    numbers: list[int]
    """For the kept axes and then any reduced ones, their count of elements, and a `_divisor` for
    each but the first. For a reduction, the log2 of the threads that share a total. The strides."""


def grid(call: Call) -> Grid:
    loop = call.loop
    sizes = call.arguments[: loop.ndim]
    starts = [loop.place(operand) + 2 for operand in range(len(loop.operands))]
    strides = [call.arguments[start : start + loop.ndim] for start in starts]
    totals = [store.operand for store in loop.stores if store.combine]
    written = {store.operand for store in loop.stores}
    reduced = tuple(bool(totals) and not strides[totals[0]][axis] for axis in range(loop.ndim))
    patterns = tuple(
        strides.index(each) if any(each) else operand if operand in written else None
        for operand, each in enumerate(strides)
    )
    kept = math.prod(
        size for size, is_reduced in zip(sizes, reduced, strict=True) if not is_reduced
    )
    terms = math.prod(sizes) // kept
    unroll, is_wide = _unroll(call, patterns), max(kept, terms) >= _NARROW_COUNT
    kernel = Kernel(loop, reduced, patterns, unroll, is_wide)
    numbers = []
    for is_reduced in (False, True) if totals else (False,):
        numbers.append(terms if is_reduced else kept)
        for axis in kernel.axes(is_reduced)[1:]:
            numbers += _divisor(sizes[axis], 64 if is_wide else 32)
    blocks, parts = -(-kept // (THREADS * unroll)), 1
    if totals:
        # If the innermost axis is kept, a warp lies along it.
        beside = 1 if reduced[-1] else min(1 << _log2(kept), _WARP)
        lanes = min(1 << _log2(-(-terms // unroll)), THREADS // beside)
        numbers.append(_log2(lanes))
        blocks = -(-kept // (THREADS // lanes))
        if terms > lanes * _MOST_TERMS:
            parts = max(min(_BLOCKS // blocks, terms // (lanes * _LEAST_TERMS)), 1)
    numbers += [strides[operand][axis] for operand, axis in kernel.strides()]
    return Grid(kernel, blocks, parts, numbers)


def _log2(count: int) -> int:
    """Rounds up."""
    return (count - 1).bit_length()


def _divisor(size: int, bits: int) -> tuple[int, int, int]:
    """Gives a size, and the multiplier and the shift that divide by it.

    For n below 2**(bits - 1), `n // size` is the high half of `2 * n * multiplier`, shifted right.
    The multiplier is given as an int64 with the same bits.
    """
    shift = _log2(size)
    multiplier = -(-(1 << bits - 1 + shift) // size)
    return size, multiplier - (multiplier >> 63 << 64), shift


def _unroll(call: Call, patterns: tuple[int | None, ...]) -> int:
    loop = call.loop
    loads = {
        args[0]: dtype.itemsize
        for op, dtype, args in loop.nodes
        if op == "load" and patterns[args[0]] is not None
    }
    # A stencil's windows of one buffer are nearly all found in the cache.
    streams = {(call.buffers[n], patterns[n]): nbytes for n, nbytes in loads.items()}
    most = min(
        _BYTES_IN_FLIGHT // max(sum(streams.values()), 1),
        _MAX_REGISTERS // max(sum(-(-nbytes // 4) for nbytes in loads.values()), 1),
        _MAX_UNROLLED_NODES // len(loop.nodes),
    )
    return 1 if not loop.ndim else 8 if most >= 8 else 4 if most >= 4 else 2
