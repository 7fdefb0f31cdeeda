"""Cuts arrays into parts for a device's cores."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from ndwire.ops.costs import ROW_BYTES, WORKSPACE
from ndwire.ops.dtypes import FLOAT16, FLOAT32, Dtype, is_half, working_dtype
from ndwire.ops.spec import Shape
from ndwire_server.kernels.device import Device, DeviceArray

Tile: TypeAlias = tuple[slice, ...]

# Less than this is done before another thread could wake.
_BYTES_PER_PART = 2 << 20
# The same, for the workspace of a solver.
_GROUP_BYTES = 1 << 19
# From this many elements, a few vectorised passes beat NumPy's conversion of float16.
_MANY_HALVES = 1 << 14

# glibc keeps free memory up to twice the largest block that it has unmapped. Until one as large as
# this has gone, each run would give its temporaries back and fault their pages in again.
np.empty(_BYTES_PER_PART, np.uint8)


def spans(size: int, count: int) -> list[slice]:
    """Cuts `range(size)` into `count` nearly equal slices."""
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def grid(shape: Shape, counts: Shape) -> list[Tile]:
    """Cuts a shape into tiles, with `counts` parts along its axes."""
    return list(itertools.product(*map(spans, shape, counts)))


def blocks(shape: Shape, limit: int) -> Iterator[Tile]:
    """Yields tiles of at most `limit` elements, in row-major order and without listing them."""
    if math.prod(shape) <= limit:
        yield (slice(None),) * len(shape)
        return
    rows = max(limit // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], rows):
        for rest in blocks(shape[1:], limit):
            # An axis of size 1 stays whole, so that a tile also suits a broadcast array.
            yield (slice(start, start + rows) if shape[0] > 1 else slice(None), *rest)


def leading_cuts(shape: Shape, parts: int) -> Shape:
    """Decides how many parts to cut each axis into, outer ones first, to get `parts` tiles.

    It may give more than that, or fewer if the shape is too small.
    """
    counts = []
    for size in shape:
        # A short axis is cut all the way, as uneven tiles would leave cores idle.
        count = parts if size % parts == 0 or size >= 8 * parts else size
        counts.append(max(count, 1))
        parts = -(-parts // counts[-1])
    return tuple(counts)


def slabs(device: Device, shape: Shape, nbytes: int) -> list[Tile]:
    """Cuts a shape into a tile for each core that work on `nbytes` of memory is worth."""
    return grid(shape, leading_cuts(shape, max(min(device.cores, nbytes // _BYTES_PER_PART), 1)))


def product_tile(
    a: DeviceArray, b: DeviceArray, out: DeviceArray, tile: Tile
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """Selects one tile of `out = a @ b`, after the rows of a and the columns of b that make it."""
    *batch, rows, columns = tile

    def part(x: DeviceArray) -> DeviceArray:
        # Batch axes line up from the right, and one of size 1 is broadcast, so it stays whole.
        spans = zip(batch[len(batch) + 2 - x.ndim :], x.shape, strict=False)
        return x[*(span if size > 1 else slice(None) for span, size in spans), ...]

    return part(a)[..., rows, :], part(b)[..., columns], out[tile]


def map_into(
    device: Device,
    out: DeviceArray,
    apply: Callable[..., object],
    *inputs: DeviceArray,
    temporaries: bool = False,
) -> DeviceArray:
    """Fills `out` by `apply(out, *inputs)`, which must work element by element.

    If that makes `temporaries`, it is given a block at a time.
    """
    limit = device.block_bytes // 16 if temporaries else out.size
    if out.size <= limit and (device.cores == 1 or out.nbytes < 2 * _BYTES_PER_PART):
        apply(out, *inputs)
        return out
    inputs = tuple(device.xp.broadcast_to(x, out.shape) for x in inputs)

    def work(slab: Tile) -> None:
        target, sources = out[slab], [x[slab] for x in inputs]
        for tile in blocks(target.shape, limit):
            device.checkpoint()
            apply(target[tile], *[x[tile] for x in sources])

    device.each(work, slabs(device, out.shape, out.nbytes + temporaries * inputs[0].nbytes))
    return out


def map_rows(
    device: Device,
    out: DeviceArray,
    x: DeviceArray,
    axis: int,
    apply: Callable[[DeviceArray], DeviceArray],
) -> DeviceArray:
    """Fills `out` from x's rows along an axis. `apply` gets some of them, with that axis last."""
    if not out.size:
        return out
    source, target = x.swapaxes(axis, -1), out.swapaxes(axis, -1)
    length = max(source.shape[-1], target.shape[-1])
    rows = max(device.block_bytes // 32 // length, 1)

    def work(slab: Tile) -> None:
        for tile in blocks(target[slab].shape[:-1], rows):
            device.checkpoint()
            device.assign(target[slab][tile], apply(source[slab][tile]))

    threads = max(WORKSPACE // (ROW_BYTES * rows * length), 1)
    device.each(work, slabs(device, source.shape[:-1], 4 * (x.nbytes + out.nbytes)), threads)
    return out


def one_group_bytes(device: Device) -> int:
    """Finds the scratch space below which `in_groups` would not split the problems."""
    return _GROUP_BYTES if device.kind == "cpu" else min(device.workspace, 2 * device.block_bytes)


def in_groups(device: Device, count: int, each: int, work: Callable[[slice], None]) -> None:
    """Calls `work` on ranges of `count` problems that each need `each` bytes of scratch space.

    The ranges that are worked on at once stay within the workspace.
    """
    threads = max(min(device.cores, device.workspace // each), 1)
    size = max(min(device.workspace // threads, 2 * device.block_bytes) // each, 1)
    worth = min(threads, count, count * each // _GROUP_BYTES)
    device.each(work, spans(count, max(-(-count // size), worth)), threads)


def _widen_halves(out: DeviceArray, x: DeviceArray) -> None:
    """Moves the bits of host float16 to their places in float32, and corrects the exponent."""
    bits = out.view(np.int32)
    np.copyto(bits, x.view(np.int16))
    bits <<= 13
    bits &= ~0x70000000
    out *= 2.0**112
    # Infinities and NaN have come out as numbers too large for float16.
    if max(out.max(), -out.min()) >= 1 << 16:
        np.copyto(out, x)


def copy(device: Device, x: DeviceArray, dtype: Dtype) -> DeviceArray:
    """Copies x into a new row-major array of `dtype`."""
    out = device.empty(x.shape, dtype)
    if x.size >= _MANY_HALVES and (x.dtype, dtype, device.kind) == (FLOAT16, FLOAT32, "cpu"):
        return map_into(device, out, _widen_halves, x, temporaries=True)
    return map_into(device, out, device.assign, x)


def dense(device: Device, x: DeviceArray, dtype: Dtype) -> DeviceArray:
    """Converts x to a row-major array of `dtype`, and copies only if it is not one already."""
    return x if x.dtype == dtype and x.flags.c_contiguous else copy(device, x, dtype)


def widened(device: Device, x: DeviceArray) -> DeviceArray:
    """Converts half precision to float32, and leaves any other dtype as it is."""
    return copy(device, x, working_dtype(x.dtype)) if is_half(x.dtype) else x
