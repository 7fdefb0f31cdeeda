"""Runs float32 convolution layers in the native code that `conv_printer.py` describes."""

import ctypes
import math
from array import array
from typing import NamedTuple

import numpy as np

from ndwire._cache import SizedCache
from ndwire.ops.costs import WORKSPACE
from ndwire.ops.dtypes import FLOAT32
from ndwire.ops.spec import Shape
from ndwire.ops.windows import Window
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu.conv_printer import MAX_BLOCK, TILE_ROWS, Arguments, print_conv
from ndwire_server.compiler.loops.machine_code import MachineCode, has_feature
from ndwire_server.compiler.loops.tiering import OnDemand
from ndwire_server.kernels.device import ConvLayer, Device
from ndwire_server.kernels.tiles import grid, leading_cuts

# Less work does not repay compiling, and fewer positions would leave most lanes idle.
_LEAST_WORK, _LEAST_POSITIONS = 1 << 16, 8
# A longer sum would lose more digits than BLAS's, and its panel would not fit in the cache.
_MOST_TERMS = 1 << 13
_MOST_INDICES, _INDEX_BYTES = 1 << 22, 20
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
    """The compiled function, for the widest registers that the processor has."""

    def __init__(self) -> None:
        self.lanes = 16 if has_feature("avx512f") else 8
        self._code = MachineCode(print_conv(self.lanes))
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_float, ctypes.c_float)
        self.run = signature(self._code.address)


def _compile() -> _Code | None:
    return _Code() if has_feature("avx2") and has_feature("fma") else None


_CODE = OnDemand(_compile)


class _Schedule(NamedTuple):
    """How a layer of certain shapes is run. The numbers are those of `Arguments`."""

    sizes: tuple[int, ...]
    """From `groups` to `panel_size`."""
    parts: list[tuple[int, ...]]
    """Each part's, from `first_group` on."""
    scratch: int
    """The floats for one thread's panels."""
    threads: int


_SCHEDULES: SizedCache[tuple[Shape, Shape, Shape, int], _Schedule] = SizedCache(1 << 20)


def _schedule(x: Shape, weight: Shape, out: Shape, cores: int, lanes: int) -> _Schedule:
    """Sizes a layer's blocks for the cache, and cuts it into parts for the cores."""
    terms, positions = math.prod(weight[1:]), math.prod(out[2:])
    groups, vectors = x[1] // weight[1], -(-positions // lanes)
    filters, total = weight[0] // groups, x[0] * vectors
    # The row after each panel keeps them all from the same sets of the cache.
    panel_size, pairs, tiles = 2 * lanes * (terms + 1), -(-total // 2), -(-filters // TILE_ROWS)
    block = min(max(_BLOCK_BYTES // 4 // panel_size, 1), MAX_BLOCK // 2, pairs)
    scratch = block * panel_size + 16
    # Reading a term takes about as long as multiplying it by one tile of filters.
    work = x[0] * groups * positions * terms * (filters + TILE_ROWS)
    threads = max(min(cores, work // _WORK_PER_THREAD, WORKSPACE // 4 // scratch), 1)
    count = threads * -(-work // (threads * _WORK_PER_PART))
    # Parts that share filters each read them all, and parts that share vectors each pack them.
    if x[0] * positions >= filters:
        by_group, by_pair, by_tile = leading_cuts((groups, pairs, tiles), count)
    else:
        by_group, by_tile, by_pair = leading_cuts((groups, tiles, pairs), count)
    parts: list[tuple[int, ...]] = [
        (
            *(group.start, group.stop, 2 * pair.start, min(2 * pair.stop, total)),
            *(TILE_ROWS * tile.start, min(TILE_ROWS * tile.stop, filters)),
        )
        for group, pair, tile in grid((groups, pairs, tiles), (by_group, by_pair, by_tile))
    ]
    sizes = groups, weight[1], filters, math.prod(weight[2:]), math.prod(x[2:]), positions, vectors
    return _Schedule((*sizes, 2 * block, panel_size), parts, scratch, threads)


def _suits(layer: ConvLayer, out: Array) -> bool:
    terms, positions = layer.weight.size // len(layer.weight), math.prod(out.shape[2:])
    return (
        out.dtype == FLOAT32
        and out.size * terms >= _LEAST_WORK
        and terms <= _MOST_TERMS
        and _LEAST_POSITIONS <= positions <= _MOST_INDICES // layer.window.taps
        and math.prod(layer.x.shape[2:]) < 1 << 30
    )


def convolve(device: Device, layer: ConvLayer, out: Array) -> bool:
    """Fills `out` with a layer's result, unless the code is not ready or does not suit it."""
    if not _suits(layer, out) or not (code := _CODE.get()):
        return False
    x, weight, bias, residual, low, high, window, _ = layer
    low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    if math.isnan(low) or math.isnan(high):
        return False
    if not (tables := _TABLES.get(key := (window, (*x.shape[2:], *out.shape[2:])))):
        count = window.taps * (math.prod(out.shape[2:]) + code.lanes)
        if not (room := device.more_memory(count * _INDEX_BYTES)):
            return False
        with room:
            tables = _tables(window, x.shape[2:], out.shape[2:], code.lanes)
        _TABLES.put(key, tables, 1024 + sum(each.nbytes for each in tables))
    if not (schedule := _SCHEDULES.get(forms := (x.shape, weight.shape, out.shape, device.cores))):
        schedule = _schedule(*forms, code.lanes)
        _SCHEDULES.put(forms, schedule, 1024 + 256 * len(schedule.parts))
    sizes, parts, scratch, threads = schedule
    arrays = x, weight, bias, residual, out, *tables
    shared = *[0 if each is None else each.ctypes.data for each in arrays], *sizes

    def compute(part: tuple[int, ...]) -> None:
        panels = np.empty(scratch, FLOAT32)
        arguments = array("q", Arguments._make((*shared, panels.ctypes.data, *part)))
        code.run(arguments.buffer_info()[0], low, high)

    device.each(compute, parts, threads)
    return True
