"""Cuts arrays into parts for a device's cores."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape
from ndwire_server.kernels.device import Device, DeviceArray

Tile: TypeAlias = tuple[slice, ...]

# Less than this is done before another thread could wake.
_BYTES_PER_PART = 2 << 20


def spans(size: int, count: int) -> list[slice]:
    """`count` nearly equal ranges that cover `range(size)`."""
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def grid(shape: Shape, counts: Shape) -> list[Tile]:
    return list(itertools.product(*map(spans, shape, counts)))


def blocks(shape: Shape, limit: int) -> Iterator[Tile]:
    """Tiles of at most `limit` elements, in row-major order. There may be too many to list."""
    if math.prod(shape) <= limit:
        yield (slice(None),) * len(shape)
        return
    rows = max(limit // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], rows):
        for rest in blocks(shape[1:], limit):
            # An axis of size 1 stays whole, so that a tile also suits a broadcast array.
            yield (slice(start, start + rows) if shape[0] > 1 else slice(None), *rest)


def leading_cuts(shape: Shape, parts: int) -> Shape:
    """How often to cut each axis to get at least `parts` tiles, if it can, outer axes first."""
    counts = []
    for size in shape:
        # A short axis is cut all the way, as uneven tiles would leave cores idle.
        count = parts if size % parts == 0 or size >= 8 * parts else size
        counts.append(max(count, 1))
        parts = -(-parts // counts[-1])
    return tuple(counts)


def slabs(device: Device, shape: Shape, nbytes: int) -> list[Tile]:
    """Tiles for work that moves `nbytes` of memory. One tile if it is not worth splitting."""
    return grid(shape, leading_cuts(shape, max(min(device.cores, nbytes // _BYTES_PER_PART), 1)))


def product_tile(
    a: DeviceArray, b: DeviceArray, out: DeviceArray, tile: Tile
) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
    """The rows of a and the columns of b that make one tile of `out = a @ b`, and that tile."""
    *batch, rows, columns = tile

    def part(x: DeviceArray) -> DeviceArray:
        # Batch axes line up from the right, and one of size 1 is broadcast, so it stays whole.
        spans = zip(batch[len(batch) + 2 - x.ndim :], x.shape, strict=False)
        return x[*(span if size > 1 else slice(None) for span, size in spans), ...]

    return part(a)[..., rows, :], part(b)[..., columns], out[tile]


def map_into(
    device: Device, out: DeviceArray, apply: Callable[..., object], *inputs: DeviceArray
) -> DeviceArray:
    """Fills `out` by `apply(out, *inputs)`, which must work element by element."""
    if device.cores == 1 or out.nbytes < 2 * _BYTES_PER_PART:
        apply(out, *inputs)
    else:
        inputs = tuple(device.xp.broadcast_to(x, out.shape) for x in inputs)
        tiles = slabs(device, out.shape, out.nbytes)
        device.each(lambda tile: apply(out[tile], *(x[tile] for x in inputs)), tiles)
    return out


def copy(device: Device, x: DeviceArray, dtype: Dtype) -> DeviceArray:
    """A new row-major array of x's values."""
    return map_into(device, device.empty(x.shape, dtype), device.assign, x)


def dense(device: Device, x: DeviceArray, dtype: Dtype) -> DeviceArray:
    """x as a row-major array of `dtype`, copied only if it is not one already."""
    return x if x.dtype == dtype and x.flags.c_contiguous else copy(device, x, dtype)
