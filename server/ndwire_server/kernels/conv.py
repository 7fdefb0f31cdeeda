"""Convolution layers as matrix products, on windows that are laid out a tile at a time."""

import itertools
import math

import numpy as np

from ndwire.ops.dtypes import Dtype, working_dtype
from ndwire.ops.families.conv import conv_window
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape
from ndwire.ops.windows import Window
from ndwire_server.kernels.device import ConvLayer, Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import Tile, blocks, dense, map_into, spans

# BLAS repacks the filters for each tile, which this many columns or rows repay.
_LEAST_SIDE = 256
# Fewer multiplications are done before another thread could wake.
_WORK_PER_PART = 1 << 22


def _framed(
    device: Device, x: DeviceArray, before: Shape, sizes: Shape, dtype: Dtype
) -> DeviceArray:
    """Shifts x's last axes by `before` into a row-major array of those sizes, among zeros."""
    leading, old = x.shape[: -len(sizes)], x.shape[-len(sizes) :]
    if old == sizes and not any(before):
        return dense(device, x, dtype)
    out = device.empty((*leading, *sizes), dtype)
    out.fill(0)
    kept = [
        range(max(-b, 0), min(n, size - b)) for b, n, size in zip(before, old, sizes, strict=True)
    ]
    if all(kept):
        target = out[
            ..., *[slice(b + k.start, b + k.stop) for b, k in zip(before, kept, strict=True)]
        ]
        map_into(device, target, device.assign, x[..., *[slice(k.start, k.stop) for k in kept]])
    return out


def _windows(device: Device, x: DeviceArray, window: Window, positions: Shape) -> DeviceArray:
    """Views x's last axes as those of the window's elements, and then those of its positions."""
    rank = len(positions)
    sizes, steps = (*window.kernel, *positions), (*window.dilation, *window.stride)
    # The step along an axis of one element may be too large for a stride.
    strides = [
        s * step * (n > 1) for s, step, n in zip(x.strides[-rank:] * 2, steps, sizes, strict=True)
    ]
    view: DeviceArray = device.xp.lib.stride_tricks.as_strided(
        x, (*x.shape[:-rank], *sizes), (*x.strides[:-rank], *strides)
    )
    return view


def _sharing(device: Device, work: int, each: int) -> tuple[int, int]:
    """Decides how many threads share some work, and gives each its bytes: `each` or more."""
    threads = max(min(device.cores, work // _WORK_PER_PART, device.workspace // each), 1)
    return threads, max(device.workspace // threads, each)


def _finish(device: Device, layer: ConvLayer, sums: DeviceArray, out: DeviceArray) -> None:
    """Sets `out` to the sums with a layer's later stages applied, whose arrays broadcast to it."""
    xp = device.xp
    stages = zip((xp.add, xp.add, xp.maximum, xp.minimum), layer[2:6], strict=True)
    stages_used = [(stage, operand) for stage, operand in stages if operand is not None]
    for index, (stage, operand) in enumerate(stages_used, 1):
        stage(sums, operand, out=out if index == len(stages_used) else sums)
    if not stages_used:
        device.assign(out, sums)


def _by_products(device: Device, layer: ConvLayer, result: DeviceArray) -> None:
    """Fills `result` by multiplying the filters and the windows, which are laid out as columns."""
    x, weight, bias, residual, _, _, window, groups = layer
    dtype, count, positions, rank = result.dtype, len(x), result.shape[2:], x.ndim - 2
    padded = _framed(device, x, window.before, window.covered(positions), dtype)
    padded = padded.reshape((count, groups, -1, *padded.shape[2:]))
    # The axes are the group, the channel, the window's, the item, and the position's.
    order = (*range(1, 3 + rank), 0, *range(3 + rank, 3 + 2 * rank))
    windows = _windows(device, padded, window, positions).transpose(order)
    filters = weight.reshape((groups, len(weight) // groups, -1))
    _, rows, terms = filters.shape
    bias = None if bias is None else bias.reshape((groups, rows, *[1] * (1 + rank)))

    def by_group(images: DeviceArray) -> DeviceArray:
        grouped = images.reshape((count, groups, rows, *positions))
        return grouped.transpose((1, 2, 0, *range(3, 3 + rank)))

    out, residual = by_group(result), None if residual is None else by_group(residual)

    def laid_out(part: DeviceArray) -> DeviceArray:
        """Makes each window a column, by a copy whose inner loop is as long as can be."""
        if window.kernel[-1] <= part.shape[-1]:
            return part.reshape((len(part), terms, -1))
        part = part.transpose((0, *range(2 + rank, part.ndim), *range(1, 2 + rank)))
        return dense(device, part, dtype).reshape((len(part), -1, terms)).swapaxes(1, 2)

    def work(part: tuple[Tile, slice]) -> None:
        (group, *place), band = part
        columns, target = laid_out(windows[group, ..., *place]), out[group, band, *place]
        sums = device.empty((*target.shape[:2], columns.shape[-1]), dtype)
        device.matmul(filters[group, band], columns, sums)
        own = layer._replace(
            bias=None if bias is None else bias[group, band],
            residual=None if residual is None else residual[group, band, *place],
        )
        _finish(device, own, sums.reshape(target.shape), target)

    column = (terms + rows) * dtype.itemsize
    threads, room = _sharing(device, result.size * (terms + 16), column)
    most = min(max(device.block_bytes // 2 // column, _LEAST_SIDE), room // column)
    tiles = list(blocks((groups, count, *positions), most))
    is_uneven = len(tiles) < 2 * threads and len(tiles) % threads
    bands = spans(rows, min(threads if is_uneven else 1, rows))
    device.each(work, list(itertools.product(tiles, bands)), threads)


def conv(device: Device, step: Step, *arrays: DeviceArray) -> DeviceArray:
    """Computes a `conv` step. A residual and two bounds may follow its inputs."""
    dtype = working_dtype(step.out.dtype)
    given: list[DeviceArray] = [None if a is None else dense(device, a, dtype) for a in arrays]
    x, weight, bias, residual, low, high = given + [None] * (6 - len(given))
    window, out = conv_window(x, weight, step.attrs), device.empty(step.out.shape, dtype)
    layer = ConvLayer(x, weight, bias, residual, low, high, window, step.attrs["groups"])
    if not x.size * weight.size:
        out.fill(0)
        bias = None if bias is None else bias.reshape((len(bias), *[1] * (out.ndim - 2)))
        residual = None if residual is None else residual.reshape(out.shape)
        _finish(device, layer._replace(bias=bias, residual=residual), out, out)
    elif not device.convolve(layer, out):
        _by_products(device, layer, out)
    return dense(device, out, step.out.dtype)


def conv_layer(device: Device, step: Step, *arrays: DeviceArray) -> DeviceArray:
    """Computes the step that `compiler/passes/conv_layers.py` makes."""
    return conv(device, step.attrs["conv"], *arrays).reshape(step.out.shape)


def _overlaid(device: Device, step: Step, x: DeviceArray, weight: DeviceArray) -> DeviceArray:
    """Adds up the windows of a transposed convolution, before any padding is cut."""
    dtype, groups = working_dtype(step.out.dtype), step.attrs["groups"]
    window, count, positions = conv_window(x, weight, step.attrs), len(x), x.shape[2:]
    rank, channels, taps = len(positions), weight.shape[1], window.taps
    filters = dense(device, weight, dtype).reshape((groups, -1, channels * taps)).swapaxes(1, 2)
    x = dense(device, x, dtype).reshape((count, groups, -1, *positions))
    padded = device.empty((count, groups, channels, *window.covered(positions)), dtype)
    windows = _windows(device, padded, window, positions)
    threads, room = _sharing(device, x.size * channels * taps, taps * dtype.itemsize)
    most = min(room, device.block_bytes) // dtype.itemsize

    def work(planes: Tile) -> None:
        padded[planes].fill(0)
        band = range(channels)[planes[2]]
        own = filters[planes[1], band.start * taps : band.stop * taps]
        for place in blocks(positions, max(most // taps // math.prod(padded[planes].shape[:3]), 1)):
            source, target = x[*planes[:2], :, *place], windows[*planes, ..., *place]
            source = source.reshape((*source.shape[:3], -1))
            shares = device.empty((len(source), *own.shape[:2], source.shape[-1]), dtype)
            device.matmul(own, source, shares)
            shares = shares.reshape(target.shape)
            # Windows overlap, but neither the elements of one do, nor one element of each.
            by_tap = taps <= source.shape[-1]
            for index in np.ndindex(window.kernel if by_tap else target.shape[-rank:]):
                device.checkpoint()
                key = (*[slice(None)] * 3, *index) if by_tap else (..., *index)
                part = target[key]
                part += shares[key]

    planes = max(most // (taps * math.prod(positions)), min(_LEAST_SIDE, most) // taps, 1)
    planes = min(planes, -(-count * groups * channels // threads))
    device.each(work, list(blocks(padded.shape[:3], planes)), threads)
    return padded


def conv_transpose(
    device: Device, step: Step, x: DeviceArray, weight: DeviceArray, bias: DeviceArray
) -> DeviceArray:
    dtype, shape = working_dtype(step.out.dtype), step.out.shape
    if x.size * weight.size:
        cut = tuple(-before for before in conv_window(x, weight, step.attrs).before)
        out = _framed(device, _overlaid(device, step, x, weight), cut, shape[2:], dtype)
        out = out.reshape(shape)
    else:
        out = device.xp.zeros(shape, dtype)
    if bias is not None:
        out += dense(device, bias, dtype).reshape((len(bias), *[1] * (x.ndim - 2)))
    return dense(device, out, step.out.dtype)


KERNELS: Kernels = {"conv": conv, "conv_transpose": conv_transpose}
