"""Kernels whose elements are a function of their index."""

import zlib
from collections.abc import Callable
from functools import partial

from ndwire.ops.dtypes import FLOAT64, INT64, UINT64, float_limits, is_inexact
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import Tile, slabs

_WORDS = 2**64
# SplitMix64's increment, and the shift and multiplier of each round of its hash.
_GAMMA = 0x9E3779B97F4A7C15
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def _generate(
    device: Device, step: Step, make: Callable[[DeviceArray], DeviceArray]
) -> DeviceArray:
    """`make` turns a block of flat uint64 indices, which it may overwrite, into elements."""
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

    def make(index: DeviceArray) -> DeviceArray:
        if is_inexact(step.out.dtype) or isinstance(start + stride, float):
            return index.astype(FLOAT64) * float(stride) + float(start)
        # Arithmetic that wraps is exact for a result that fits, of either sign.
        return _as_integers(index * (stride % _WORDS) + start % _WORDS, step)

    return _generate(device, step, make)


def _hash(words: DeviceArray) -> DeviceArray:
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
    # The op's name is in the key, so that two ops with one seed are independent.
    key = _hash(device.xp.full((1,), int(seed) % _WORDS, UINT64))
    key = _hash(key + zlib.crc32(step.op.name.encode()))
    return _generate(
        device, step, lambda i: shape_bits(device, step, _hash((i + 1) * _GAMMA + key))
    )


def _uniform(device: Device, step: Step, bits: DeviceArray) -> DeviceArray:
    # Any more digits than the dtype holds could round up to 1.
    digits = int(float_limits(step.out.dtype).nmant) + 1
    return (bits >> (64 - digits)).astype(FLOAT64) * 2.0**-digits


def _normal(device: Device, step: Step, bits: DeviceArray) -> DeviceArray:
    return device.function("ndtri")(((bits >> 12).astype(FLOAT64) + 0.5) * 2.0**-52)


def _integers(device: Device, step: Step, bits: DeviceArray) -> DeviceArray:
    low, high = step.attrs["low"], step.attrs["high"]
    return _as_integers((bits % (high - low) if high - low < _WORDS else bits) + low % _WORDS, step)


KERNELS: Kernels = {
    "constant": constant,
    "arange": arange,
    "random_uniform": partial(_random, _uniform),
    "random_normal": partial(_random, _normal),
    "random_integers": partial(_random, _integers),
}
