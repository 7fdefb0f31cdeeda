"""Lowers a matrix product to calls of NumPy's own loop for it, which calls BLAS.

A whole network is then one region. Its cores stay together from layer to layer, where a kernel
would wake them for each product.
"""

import math
from functools import cache

import numpy as np

from ndwire.ops.dtypes import BOOL, FLOAT32, FLOAT64, Dtype
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire_server.base.machine import usable_cores
from ndwire_server.compiler.loops.accesses import Access, Formula, load
from ndwire_server.compiler.loops.fusion import Fusion
from ndwire_server.compiler.loops.nests import Tiling, merged_axes
from ndwire_server.compiler.loops.reductions import recompute_if
from ndwire_server.compiler.loops.runtime import runtime
from ndwire_server.compiler.loops.ufunc_loops import inner_loop

_MULTIPLICATIONS_PER_NANOSECOND = 40
# Each call of BLAS costs about this, and each element of its operands a share of a nanosecond.
_CALL_NANOSECONDS, _ELEMENTS_PER_NANOSECOND = 200, 4
# A part is worth another core from the first of these. A stack is cut into parts of the second.
_LEAST_NANOSECONDS, _PART_NANOSECONDS = 15_000, 100_000
# BLAS copies the whole of one operand for each part, which this many rows or columns repay.
_PART_LENGTH, _LEAST_LENGTH = 256, 16
_cores = cache(usable_cores)


def blas_product(fusion: Fusion, step: Step, x: Spec, y: Spec) -> None:
    """Multiplies two stacks of matrices, which have the result's dtype."""
    out = step.out
    a, b = (_readable(fusion, each) for each in (x, y))
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    a, b = (each.broadcast((*batch, *each.shape[-2:])) for each in (a, b))
    total = fusion.allocate(out.dtype, (*batch, x.shape[-2], y.shape[-1]))
    flag = fusion.copy(fusion.assembler.constant(False, BOOL))
    _call(fusion, a, b, total, flag)
    if out.dtype == FLOAT32:
        # Each term has an axis of its own, between those of the rows and of the columns.
        shape = (*a.shape, b.shape[-1])
        factors = [
            load(_with_axis(each, place), shape).cast(FLOAT64) for each, place in ((a, 0), (b, 2))
        ]
        recompute_if(
            fusion, flag, _with_axis(total, 1), shape, Formula("product", FLOAT64, *factors)
        )
    fusion.define(out, Access.whole(total.buffer, out.dtype, out.shape))
    for each in (x, y):
        fusion.release(each)


def _with_axis(x: Access, later: int) -> Access:
    """Inserts an axis of size 1, which has that many axes after it."""
    at = len(x.shape) - later
    return x.window((*x.shape[:at], 1, *x.shape[at:]), (*x.strides[:at], 0, *x.strides[at:]))


def _readable(fusion: Fusion, x: Spec) -> Access:
    """Finds a stack of matrices where BLAS can read it, and copies it there if need be."""
    found, size = fusion.access(x), x.dtype.itemsize
    (rows, columns), (down, across) = found.shape[-2:], found.strides[-2:]
    is_row_major = across == size and down >= columns * size
    is_column_major = down == size and across >= rows * size
    return found if is_row_major or is_column_major else fusion.dense(x)


def _call(fusion: Fusion, a: Access, b: Access, out: Access, flag: Access) -> None:
    """Adds the instructions that compute `out`, and set the flag if a term overflows."""
    operands, (rows, inner), columns = (a, b, out), a.shape[-2:], b.shape[-1]
    batch, strides = merged_axes(out.shape[:-2], [each.strides[:-2] for each in operands])
    # NumPy takes a matrix with a stride of 0 for one that BLAS cannot read.
    a, b, out = (
        x._replace(strides=tuple(step or x.dtype.itemsize for step in x.strides)) for x in operands
    )
    batch, strides = [1, 1, *batch], [[0, 0, *each] for each in strides]
    sizes = (*batch[-2:], rows, inner, columns)
    moves = [
        *([each[axis] for each in strides] for axis in (-2, -1)),
        [a.strides[-2], 0, out.strides[-2]],
        [0, 0, 0],
        [0, b.strides[-1], out.strides[-1]],
    ]
    nanoseconds = _nanoseconds(sizes, out.dtype)
    tiling = None
    if cut := _cut(sizes, nanoseconds):
        axis, length = cut
        steps = [-length * (each == axis) for each in range(len(sizes))] + [0] * 12
        steps += [number for move in moves[axis] for number in (0, length * move)] + [0] * 4
        tiling = Tiling(-(-sizes[axis] // length), length, axis, steps)
    loop = inner_loop("matmul", (out.dtype, out.dtype), out.dtype)
    assert loop
    for index in np.ndindex(*batch[:-2]):
        arguments = [*sizes, *moves[0], *moves[1]]
        arguments += [stride for each in (a, b, out) for stride in each.strides[-2:]]
        for each, outer in zip(operands, strides, strict=True):
            arguments += each.register, each.offset + sum(map(int.__mul__, index, outer))
        arguments += flag.register, flag.offset, *loop
        buffers = [each.buffer for each in (*operands, flag)]
        fusion.table.invoke(runtime().addresses["product"], arguments, buffers, nanoseconds, tiling)


def _nanoseconds(sizes: Shape, dtype: Dtype) -> int:
    """Estimates a product's time on one core."""
    *batch, rows, inner, columns = sizes
    each = rows * inner * columns // _MULTIPLICATIONS_PER_NANOSECOND
    each += (rows + columns) * inner // _ELEMENTS_PER_NANOSECOND
    return math.prod(batch) * (_CALL_NANOSECONDS + each * dtype.itemsize // 4)


def _cut(sizes: Shape, nanoseconds: int) -> tuple[int, int] | None:
    """Chooses the axis along which cores share a product, and the length of a part.

    It goes by the machine's cores and not by the idle ones, so the load changes no result.
    """
    cores = max(min(_cores(), nanoseconds // _LEAST_NANOSECONDS), 1)
    axis = max((0, 1), key=sizes.__getitem__)
    if sizes[axis] >= 2 * cores:
        wanted, unit = nanoseconds // _PART_NANOSECONDS, 1
    else:
        axis = max((2, 4), key=sizes.__getitem__)
        wanted, unit = sizes[axis] // _PART_LENGTH, _LEAST_LENGTH
        wanted = min(wanted, nanoseconds // _PART_NANOSECONDS)
    parts = max(wanted // cores, 1) * cores
    length = -(-sizes[axis] // (parts * unit)) * unit
    return (axis, length) if length < sizes[axis] else None
