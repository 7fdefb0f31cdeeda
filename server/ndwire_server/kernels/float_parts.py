"""Kernels that split floats into mantissas and exponents, and put those together."""

from ndwire.ops.dtypes import DTYPES, FLOAT64, working_dtype
from ndwire.ops.record import Step
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import blocks, dense, map_into

_INT32 = DTYPES["int32"]
# A larger exponent takes every float out of range.
_MAX_EXPONENT = 1 << 12


def ldexp(device: Device, step: Step, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    xp = device.xp
    # A GPU flushes the subnormals of single precision.
    dtype = working_dtype(step.out.dtype) if device.kind == "cpu" else FLOAT64

    def scale(out: DeviceArray, mantissas: DeviceArray, exponents: DeviceArray) -> None:
        if exponents.dtype.itemsize > 2 and exponents.dtype != _INT32:
            exponents = xp.minimum(exponents, _MAX_EXPONENT)
            if exponents.dtype.kind == "i":
                exponents = xp.maximum(exponents, -_MAX_EXPONENT)
        device.assign(out, xp.ldexp(dense(device, mantissas, dtype), exponents.astype(_INT32)))

    return map_into(
        device, device.empty(step.out.shape, step.out.dtype), scale, x1, x2, temporaries=True
    )


def frexp(device: Device, step: Step, x: DeviceArray) -> tuple[DeviceArray, ...]:
    dtype = working_dtype(step.out.dtype) if device.kind == "cpu" else FLOAT64
    outputs = tuple(device.empty(spec.shape, spec.dtype) for spec in step.outputs)
    for tile in blocks(x.shape, device.block_bytes // 32):
        device.checkpoint()
        parts = device.xp.frexp(dense(device, x[*tile, ...], dtype))
        for out, part in zip(outputs, parts, strict=True):
            device.assign(out[*tile, ...], part)
    return outputs


KERNELS: Kernels = {"ldexp": ldexp, "frexp": frexp}
