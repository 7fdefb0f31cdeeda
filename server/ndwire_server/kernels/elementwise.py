"""Kernels that work on each element alone."""

from functools import partial

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import Dtype
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import copy, dense, map_into

_SMALL = 1 << 14


def _promoted(device: Device, spec: Spec | None, x: DeviceArray, dtype: Dtype) -> DeviceArray:
    if spec and spec.weak and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min <= int(x) <= limits.max:
            raise error("BAD_VALUE", f"the scalar {int(x)} does not fit in {dtype}")
    return copy(device, x, dtype)


def _arithmetic(ufunc: str, device: Device, step: Step, *inputs: DeviceArray) -> DeviceArray:
    function = getattr(device.xp, ufunc)
    dtype = step.out.dtype
    promoted = [
        x if x.dtype == dtype else _promoted(device, step.inputs[index], x, dtype)
        for index, x in enumerate(inputs)
    ]
    if step.out.size < _SMALL:
        # In a long chain of small ops, pooling and tiling would cost more than the arithmetic.
        return function(*promoted, out=device.xp.empty(step.out.shape, dtype))
    out = device.empty(step.out.shape, dtype)
    return map_into(device, out, lambda into, *parts: function(*parts, out=into), *promoted)


def astype(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return dense(device, x, step.out.dtype)


def conj(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    if x.dtype.kind == "c":
        return _arithmetic("conjugate", device, step, x)
    return astype(device, step, x)


def real(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return copy(device, x.real if x.dtype.kind == "c" else x, step.out.dtype)


KERNELS: Kernels = {
    "astype": astype,
    "conj": conj,
    "real": real,
    **{
        name: partial(_arithmetic, name)
        for name in ("add", "subtract", "multiply", "divide", "negative")
    },
}
