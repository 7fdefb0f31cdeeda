"""Convolution by direct sums, a block of results at a time."""

import numpy as np

from ndwire.ops.costs import WORKSPACE
from ndwire.ops.dtypes import BOOL, is_inexact, working_dtype
from ndwire.ops.families.convolution import TERM_BYTES
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import Tile, blocks, dense

# The multiplications between two checkpoints, and the bounds on the results that they make.
_WORK_PER_BLOCK = 1 << 24
_FEWEST, _MOST = 64, 1 << 16
# Rows of fewer multiplications are not worth a call each.
_WORK_PER_CALL = 1 << 10
_WORK_PER_LAUNCH = 1 << 32


def _gathered(device: Device, out: DeviceArray, x: DeviceArray, v: DeviceArray, start: int) -> None:
    """Fills `out` by laying out every product in memory, and masking those beyond x's ends."""
    xp, taps = device.xp, v.shape[-1]
    for tile in blocks(out.shape, max(device.block_bytes // TERM_BYTES // taps, 1)):
        device.checkpoint()
        span, rows = range(out.shape[-1])[tile[-1]], tile[:-1]
        index = xp.arange(start + span.start, start + span.stop)[:, None] - xp.arange(taps)
        inside = (index >= 0) & (index < x.shape[-1])
        samples = x[rows][..., xp.where(inside, index, 0)]
        terms = xp.where(inside, samples * v[rows][..., None, :], xp.zeros((), x.dtype))
        device.assign(out[tile], terms.any(axis=-1) if x.dtype == BOOL else terms.sum(axis=-1))


def _slid(device: Device, out: DeviceArray, x: DeviceArray, v: DeviceArray, start: int) -> None:
    """Fills one row of `out` with NumPy's sliding dot product."""
    skipped = max(start - len(x) + 1, 0)
    v, start = v[skipped : start + len(out)], start - skipped
    first, stop = start - len(v) + 1, start + len(out)
    samples = x[max(first, 0) : stop]
    if len(samples) < stop - first:
        # A padding zero times inf would be NaN.
        if is_inexact(v.dtype) and not np.isfinite(v).all():
            _gathered(device, out, x, v, start)
            return
        padded = np.zeros(stop - first, x.dtype)
        padded[max(-first, 0) :][: len(samples)] = samples
        samples = padded
    device.assign(out, np.convolve(samples, v, "valid"))


def convolve(device: Device, step: Step, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    xp, (*batch, size), start = device.xp, step.out.shape, step.attrs["start"]
    first, stop = max(start, 0), min(start + size, x1.shape[-1] + x2.shape[-1] - 1)
    if first >= stop or not x1.size * x2.size:
        return xp.zeros(step.out.shape, step.out.dtype)
    result = device.empty(step.out.shape, step.out.dtype)
    if stop - first < size:
        device.assign(result, xp.zeros((), result.dtype))
    out, dtype = result[..., first - start : stop - start], working_dtype(result.dtype)
    v, x = (
        xp.broadcast_to(dense(device, each, dtype), (*batch, each.shape[-1]))
        for each in sorted((x2, x1), key=lambda each: each.shape[-1])
    )
    taps = v.shape[-1]
    if device.kind != "cpu":
        convolve_into = device.function("convolve_into")
        # A launch cannot be stopped, so a long convolution is many.
        for tile in blocks(out.shape, max(_WORK_PER_LAUNCH // taps, _MOST)):
            device.checkpoint()
            *rows, span = tile
            operands = out[tile], x[*rows, :], v[*rows, :], first + (span.start or 0)
            if not convolve_into(*operands):
                _gathered(device, *operands)
        return result
    if batch and size * taps < _WORK_PER_CALL:
        _gathered(device, out, x, v, first)
        return result

    def work(tile: Tile) -> None:
        *rows, span = tile
        part, signals, filters = out[tile], x[*rows, :], v[*rows, :]
        for row in np.ndindex(part.shape[:-1]):
            _slid(device, part[row], signals[row], filters[row], first + (span.start or 0))

    tiles = blocks(out.shape, min(max(_WORK_PER_BLOCK // taps, _FEWEST), _MOST))
    threads = WORKSPACE // (TERM_BYTES * max(taps, 2 * _MOST))
    device.each(work, list(tiles), max(threads, 1))
    return result


KERNELS: Kernels = {"convolve": convolve}
