"""Runs float32 convolution layers in the native code that `conv_printer.py` describes."""

import ctypes
import math
from array import array
from collections.abc import Callable

import numpy as np

from ndwire._cache import SizedCache
from ndwire.ops.dtypes import FLOAT32
from ndwire.ops.spec import Shape
from ndwire.ops.windows import Window
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.conv_printer import MAX_BLOCK, TILE_ROWS, Arguments, print_conv
from ndwire_server.compiler.loops.machine_code import MachineCode, has_feature
from ndwire_server.compiler.loops.tiering import COMPILER
from ndwire_server.kernels.device import ConvLayer, Device
from ndwire_server.kernels.tiles import Tile, grid, leading_cuts

# Less work does not repay compiling, and fewer positions would leave most lanes idle.
_LEAST_WORK, _LEAST_POSITIONS = 1 << 16, 8
# A longer sum would lose more digits than BLAS's, and its panel would not fit in the cache.
_MOST_TERMS = 1 << 13
_MOST_INDICES, _INDEX_BYTES = 1 << 22, 20
# Finding where a vector is read costs as much as packing this many channels of it.
_LEAST_CHANNELS = 8
_BLOCK_BYTES = 128 << 10
# The multiplications that are worth a thread, and the most between two checkpoints.
_WORK_PER_THREAD, _WORK_PER_PART = 1 << 22, 1 << 27

_TABLES: SizedCache[tuple[Window, Shape], tuple[Array, Array]] = SizedCache(32 << 20)


def _tables(window: Window, sizes: Shape, positions: Shape, lanes: int) -> tuple[Array, Array]:
    """Works out the `reads` and the `indices` of `Arguments`."""
    rank, count = len(sizes), math.prod(positions)
    flat: Array = np.zeros((), np.int32)
    is_inside: Array = np.ones((), bool)
    for axis, size in enumerate(sizes):
        taps = np.arange(window.kernel[axis]) * window.dilation[axis] - window.before[axis]
        places = taps[:, None] + np.arange(positions[axis]) * window.stride[axis]
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = places.shape
        places = places.reshape(shape)
        is_inside = is_inside & (places >= 0) & (places < size)
        flat = flat * size + places.clip(0, size - 1).astype(np.int32)
    flat = np.where(is_inside, flat, -1).reshape(-1, count)
    indices = np.pad(flat, [(0, 0), (0, -count % lanes)], constant_values=-1).reshape(-1, lanes)
    starts, is_padding = indices - np.arange(lanes, dtype=np.int32), indices < 0
    start = starts[np.arange(len(starts)), is_padding.argmin(axis=1)]
    is_adjacent = ((starts == start[:, None]) | is_padding).all(axis=1)
    return np.stack([start, is_adjacent], axis=1), indices


class _Code:
    """The compiled function, which is None until the compiler has made it."""

    def __init__(self) -> None:
        self.is_requested = False
        self.lanes = 0
        self.run: Callable[[int, float, float], None] | None = None

    def compile(self) -> None:
        if not self.run and has_feature("avx2") and has_feature("fma"):
            self.lanes = 16 if has_feature("avx512f") else 8
            self._code = MachineCode(print_conv(self.lanes))
            signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_float, ctypes.c_float)
            self.run = signature(self._code.address)


_CODE = _Code()


def _parts(groups: int, pairs: int, tiles: int, count: int, is_wide: bool) -> list[Tile]:
    """Cuts the groups, the pairs of vectors and the tiles of filters into about `count` parts.

    Parts that share filters each read them all, and parts that share vectors each pack them.
    So a layer that `is_wide`, with more positions than filters, is cut by its vectors first.
    """
    if is_wide:
        return grid((groups, pairs, tiles), leading_cuts((groups, pairs, tiles), count))
    by_group, by_tile, by_pair = leading_cuts((groups, tiles, pairs), count)
    return grid((groups, pairs, tiles), (by_group, by_pair, by_tile))


def convolve(device: Device, layer: ConvLayer, out: Array) -> bool:
    """Fills `out` with a layer's result, unless the code is not ready or does not suit it."""
    x, weight, bias, residual, low, high, window, groups = layer
    terms, positions = weight.size // len(weight), math.prod(out.shape[2:])
    work, plane = out.size * terms, math.prod(x.shape[2:])
    if (
        out.dtype != FLOAT32
        or not COMPILER.compiles_for_cpu
        or work < _LEAST_WORK
        or positions < _LEAST_POSITIONS
        or terms > _MOST_TERMS
        or window.taps * positions > _MOST_INDICES
        or plane >= 1 << 30
    ):
        return False
    if not _CODE.is_requested:
        _CODE.is_requested = COMPILER.submit(_CODE.compile)
    low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    if not (run := _CODE.run) or math.isnan(low) or math.isnan(high):
        return False
    lanes, vectors = _CODE.lanes, -(-positions // _CODE.lanes)
    if not (tables := _TABLES.get(key := (window, (*x.shape[2:], *out.shape[2:])))):
        if not (room := device.more_memory(window.taps * vectors * lanes * _INDEX_BYTES)):
            return False
        with room:
            tables = _tables(window, x.shape[2:], out.shape[2:], lanes)
        _TABLES.put(key, tables, 1024 + sum(each.nbytes for each in tables))
    filters, total = len(weight) // groups, len(x) * vectors
    band = min(-(-_LEAST_CHANNELS // weight.shape[1]), groups, _MOST_TERMS // terms)
    # The row after each panel keeps them all from the same sets of the cache.
    panel_size = 2 * lanes * (band * terms + 1)
    pairs = min(max(_BLOCK_BYTES // 4 // panel_size, 1), MAX_BLOCK // 2, -(-total // 2))
    scratch = pairs * panel_size + 16
    addresses = [
        0 if a is None else a.ctypes.data for a in (x, weight, bias, residual, out, *tables)
    ]
    sizes = groups, weight.shape[1], filters, window.taps, plane, positions, vectors
    shared = (*addresses, *sizes, band, 2 * pairs, panel_size)

    def compute(part: Tile) -> None:
        group, pair, tile = part
        panels = np.empty(scratch, FLOAT32)
        spans = (
            *(group.start, group.stop, 2 * pair.start, min(2 * pair.stop, total)),
            *(TILE_ROWS * tile.start, min(TILE_ROWS * tile.stop, filters)),
        )
        arguments = array("q", Arguments._make((*shared, panels.ctypes.data, *spans)))
        run(arguments.buffer_info()[0], low, high)

    # Packing a term takes about as long as multiplying it by one tile of filters.
    work += work * TILE_ROWS // filters
    threads = max(min(device.cores, work // _WORK_PER_THREAD, device.workspace // 4 // scratch), 1)
    count = threads * -(-work // (threads * _WORK_PER_PART))
    is_wide = len(x) * positions >= filters
    parts = _parts(groups, -(-total // 2), -(-filters // TILE_ROWS), count, is_wide)
    device.each(compute, parts, threads)
    return True
