"""Max pooling, on a few channels at a time and with no padded copy."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ndwire.ops.families.pooling import plane_bytes, pool_window
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, resized
from ndwire.ops.windows import Window
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import Tile, blocks, widened


def _taps(window: Window, axis: int, size: int, count: int) -> Iterator[tuple[slice, slice]]:
    """Yields, for each element of the window, the positions at which it is in x, and where."""
    stride, dilation, before = window.stride[axis], window.dilation[axis], window.before[axis]
    for offset in range(-before, min(window.reach[axis] - before, size), dilation):
        first, stop = max(-(offset // stride), 0), min(-((offset - size) // stride), count)
        start, stop = offset + first * stride, max(stop, first)
        yield slice(first, stop), slice(start, start + (stop - first) * stride, stride)


def _maxima(device: Device, x: DeviceArray, window: Window, positions: Shape) -> DeviceArray:
    """Pools one axis at a time. The last is read with a stride, so it waits until x is smallest."""
    kind = x.dtype.kind
    least = -math.inf if kind == "f" else False if kind == "b" else np.iinfo(x.dtype).min
    for axis, count in enumerate(positions):
        out, others = (
            device.empty(resized(x.shape, axis + 2, count), x.dtype),
            [slice(None)] * (axis + 2),
        )
        out.fill(least)
        for target, source in _taps(window, axis, x.shape[axis + 2], count):
            device.checkpoint()
            part = out[*others, target]
            device.xp.maximum(part, x[*others, source], out=part)
        x = out
    return x


def _indices(device: Device, x: DeviceArray, window: Window, positions: Shape) -> DeviceArray:
    xp, peaks, sizes = device.xp, _maxima(device, x, window, positions), x.shape[2:]
    found = xp.full(peaks.shape, -1, np.int64)
    numbers = xp.arange(math.prod(sizes)).reshape(sizes)
    axes = [
        [pair for pair in _taps(window, axis, size, count) if pair[0].start < pair[0].stop][::-1]
        for axis, (size, count) in enumerate(zip(sizes, positions, strict=True))
    ]
    # Backwards, so that the first of equal elements is written last.
    for tap in itertools.product(*axes):
        device.checkpoint()
        target, source = zip(*tap, strict=True)
        values = x[..., *source]
        is_peak = (values == peaks[..., *target]) | (values != values)
        xp.copyto(found[..., *target], numbers[source], where=is_peak)
    return found


def _pooling(pool: Callable[..., DeviceArray]) -> Callable[..., DeviceArray]:
    def kernel(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
        (window, positions), out = (
            pool_window(x, step.attrs),
            device.empty(step.out.shape, step.out.dtype),
        )
        each = plane_bytes(x, step.out)
        threads = max(min(device.cores, device.workspace // each), 1)

        def work(tile: Tile) -> None:
            device.assign(out[tile], pool(device, widened(device, x[tile]), window, positions))

        planes = max(min(2 * device.block_bytes, device.workspace // threads) // each, 1)
        device.each(work, list(blocks(x.shape[:2], planes)), threads)
        return out

    return kernel


KERNELS: Kernels = {"max_pool": _pooling(_maxima), "max_pool_indices": _pooling(_indices)}
