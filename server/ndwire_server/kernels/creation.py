"""Kernels whose elements are a function of their index."""

import math
import sys
import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

from ndwire.ops.dtypes import (
    COMPLEX128,
    FLOAT64,
    INT64,
    UINT64,
    Dtype,
    double_dtype,
    float_limits,
    is_inexact,
)
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.direct import DirectCall, DirectCalls, when_small
from ndwire_server.kernels.tiles import Tile, slabs, widened

_WORDS = 2**64
# SplitMix64's increment, and the shift and multiplier of each round of its hash.
_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def _generate(
    device: Device, step: Step, make: Callable[[DeviceArray], DeviceArray]
) -> DeviceArray:
    """Fills a step's output block by block, on all cores.

    `make` turns a block of flat uint64 indices, which it may overwrite, into elements.
    """
    out = device.empty((step.out.size,), step.out.dtype)
    block = device.block_bytes // 32

    def fill(slab: Tile) -> None:
        for start in range(slab[0].start, slab[0].stop, block):
            device.checkpoint()
            stop = min(start + block, slab[0].stop)
            device.assign(out[start:stop], make(device.xp.arange(start, stop, dtype=UINT64)))

    device.each(fill, slabs(device, out.shape, 4 * out.nbytes))
    return out.reshape(step.out.shape)


def _as_integers(words: DeviceArray, step: Step) -> DeviceArray:
    return words if step.out.dtype.kind == "u" else words.view(INT64)


def constant(device: Device, step: Step) -> DeviceArray:
    return device.xp.full((), step.attrs["value"], step.out.dtype)


def arange(device: Device, step: Step) -> DeviceArray:
    start, stride = step.attrs["start"], step.attrs["step"]
    # The distance from the start may be up to twice the largest double.
    scale = 1 if math.isfinite(float(stride) * max(step.out.size - 1, 0)) else 2

    def make(index: DeviceArray) -> DeviceArray:
        if is_inexact(step.out.dtype) or isinstance(start + stride, float):
            values = index.astype(FLOAT64) * (stride / scale) + start / scale
            return values if scale == 1 else values * scale
        # Arithmetic that wraps is exact for a result that fits, of either sign.
        return _as_integers(index * (stride % _WORDS) + start % _WORDS, step)

    return _generate(device, step, make)


def _spaced_integers(start: int, stop: int, gaps: int, index: DeviceArray) -> DeviceArray:
    """Computes `start + index * (stop - start) // gaps` modulo 2**64, for consecutive indices."""
    first = int(index[0])
    (stride, rest), (base, carry) = divmod(stop - start, gaps), divmod(first * (stop - start), gaps)
    # Counting from the block's start keeps the product with `rest` within 64 bits.
    index = index - first
    return index * (stride % _WORDS) + (index * rest + carry) // gaps + (start + base) % _WORDS


def _spaced_floats(start: float, stop: float, gaps: int, index: DeviceArray) -> DeviceArray:
    if math.isinf(stop - start) and math.isfinite(start) and math.isfinite(stop):
        return _spaced_floats(start / 2, stop / 2, gaps, index) * 2
    stride = (stop - start) / gaps
    if abs(stride) < sys.float_info.min:
        return index.astype(FLOAT64) / gaps * (stop - start) + start
    return index.astype(FLOAT64) * stride + start


def _integer_end(end: float, dtype: Dtype) -> int:
    """Rounds an end down to an integer. The float nearest the dtype's greatest stands for that."""
    greatest = int(np.iinfo(dtype).max)
    return greatest if end == float(greatest) else math.floor(end)


def linspace(device: Device, step: Step, *ends: DeviceArray) -> DeviceArray:
    xp, dtype, known = device.xp, step.out.dtype, device.host_values
    start, stop = (
        known[value].item() if value in known else widened(device, x).item()
        for value, x in zip(step.inputs, ends, strict=True)
    )
    gaps = max(step.out.size - step.attrs["endpoint"], 1)
    if dtype.kind in "iu" and math.isfinite(start + stop) and max(abs(start), abs(stop)) > 2**53:
        # Doubles skip integers here, and may round past the end of the dtype.
        start, stop = _integer_end(start, dtype), _integer_end(stop, dtype)
    is_exact = dtype.kind in "iu" and isinstance(start, int) and isinstance(stop, int)

    def make(index: DeviceArray) -> DeviceArray:
        if is_exact:
            return _as_integers(_spaced_integers(start, stop, gaps, index), step)
        values = _spaced_floats(float(start.real), float(stop.real), gaps, index)
        if isinstance(start + stop, complex):
            values = values.astype(COMPLEX128)
            values.imag[...] = _spaced_floats(start.imag, stop.imag, gaps, index)
        return values if is_inexact(dtype) else xp.floor(values)

    out = _generate(device, step, make)
    if gaps < step.out.size and not is_exact:
        last = xp.full((), stop, double_dtype(ends[1].dtype))
        device.assign(out[-1:], last if is_inexact(dtype) else xp.floor(last))
    return out


def _hash(device: Device, words: DeviceArray) -> DeviceArray:
    """Applies SplitMix64's hash to each word, in place."""
    if device.kind != "cpu":
        return device.function("xorshift_multiply")(words, _ROUNDS)
    for shift, multiplier in _ROUNDS:
        words ^= words >> shift
        words *= multiplier
    return words


def _random(
    shape_bits: Callable[[Device, Step, DeviceArray], DeviceArray],
    device: Device,
    step: Step,
    seed: DeviceArray,
) -> DeviceArray:
    """Hashes each index with its seed, and has `shape_bits` turn those bits into elements."""
    # The op's name is in the key, so that two ops with one seed are independent.
    keys = _hash(device, seed.reshape(-1).astype(UINT64))
    keys = _hash(device, keys + zlib.crc32(step.op.name.encode()))
    size = math.prod(step.attrs["shape"])

    def make(index: DeviceArray) -> DeviceArray:
        key, index = (keys, index) if len(keys) == 1 else (keys[index // size], index % size)
        return shape_bits(device, step, _hash(device, (index + 1) * _GAMMA + key))

    return _generate(device, step, make)


def _uniform(device: Device, step: Step, bits: DeviceArray) -> DeviceArray:
    # Any more digits than the dtype holds could round up to 1.
    digits = int(float_limits(step.out.dtype).nmant) + 1
    return (bits >> (64 - digits)).astype(FLOAT64) * 2.0**-digits


def _normal(device: Device, step: Step, bits: DeviceArray) -> DeviceArray:
    return device.function("ndtri")(((bits >> 12).astype(FLOAT64) + 0.5) * 2.0**-52)


def _integers(device: Device, step: Step, bits: DeviceArray) -> DeviceArray:
    low, high = step.attrs["low"], int(step.attrs["high"])
    return _as_integers((bits % (high - low) if high - low < _WORDS else bits) + low % _WORDS, step)


def _direct_constant(device: Device, step: Step) -> DirectCall:
    return DirectCall(partial(device.xp.full, (), step.attrs["value"], step.out.dtype))


@when_small
def _direct_arange(device: Device, step: Step) -> DirectCall | None:
    counts = step.attrs["start"] == 0 and step.attrs["step"] == 1 and step.out.dtype == INT64
    return DirectCall(partial(device.xp.arange, step.out.size, dtype=INT64)) if counts else None


KERNELS: Kernels = {
    "constant": constant,
    "arange": arange,
    "linspace": linspace,
    "random_uniform": partial(_random, _uniform),
    "random_normal": partial(_random, _normal),
    "random_integers": partial(_random, _integers),
}
DIRECT_CALLS: DirectCalls = {"constant": _direct_constant, "arange": _direct_arange}
