"""Kernels that work on each element alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ndwire.errors import error
from ndwire.ops.dtypes import BOOL, Dtype, is_half, is_inexact, promote, working_dtype
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec, result_dtype
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.tiles import copy, dense, map_into

# An input of fewer elements is converted whole, before it is broadcast.
_SMALL = 1 << 14

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")
# The ops that are one function of a device, with NumPy's or SciPy's name for it.
FUNCTIONS = {
    name: name
    for name in (
        *("add", "subtract", "multiply", "divide", "remainder", "negative", "positive", "abs"),
        *("sign", "square", "sqrt", "reciprocal", "maximum", "minimum", "hypot", "copysign"),
        *("nextafter", "exp", "log", "log1p", "log2", "log10", "logaddexp", "sin", "cos"),
        *("tan", "sinh", "cosh", "tanh", "isfinite", "isinf", "isnan", "signbit", "bitwise_and"),
        *("bitwise_or", "bitwise_xor", "erf", "expit", "gammaln", *_COMPARISONS, *_LOGICAL),
    )
} | {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{f"bitwise_{name}": name for name in ("invert", "left_shift", "right_shift")},
}


def promoted(device: Device, spec: Spec | None, x: DeviceArray, dtype: Dtype) -> DeviceArray:
    """x in another dtype. As in NumPy, a Python integer must fit it."""
    if x.dtype == dtype:
        return x
    if spec and spec.weak and dtype.kind in "iu" and x.dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min <= int(x) <= limits.max:
            raise error("BAD_VALUE", f"the scalar {int(x)} does not fit in {dtype}")
    return copy(device, x, dtype)


def operand_dtypes(step: Step) -> list[Dtype]:
    """What each input is converted to."""
    name, inputs = step.op.name, [spec for spec in step.inputs if spec]
    if name in _LOGICAL:
        return [BOOL] * len(inputs)
    if name == "where":
        return [BOOL, step.out.dtype, step.out.dtype]
    if name in _COMPARISONS and all(spec.dtype.kind in "iu" for spec in inputs):
        return [spec.dtype for spec in inputs]
    return [promote((result_dtype(*inputs), False), (step.out.dtype, False))] * len(inputs)


def _map(
    function: Callable[..., object], device: Device, step: Step, *inputs: DeviceArray
) -> DeviceArray:
    """`function(*operands, out=)`. Large inputs are converted a block at a time."""
    dtypes = operand_dtypes(step)
    operands = [
        promoted(device, spec, x, dtype) if x.size < _SMALL else x
        for spec, x, dtype in zip(step.inputs, inputs, dtypes, strict=True)
    ]
    # The next float is the one thing that float32 cannot work out for half precision.
    widens = step.op.name != "nextafter"
    working = [working_dtype(dtype) if widens else dtype for dtype in dtypes]

    def apply(into: DeviceArray, *parts: DeviceArray) -> None:
        converted = [
            x if x.dtype == dtype else copy(device, x, dtype)
            for x, dtype in zip(parts, working, strict=True)
        ]
        if widens and is_half(into.dtype):
            wide = device.empty(into.shape, working_dtype(into.dtype))
            function(*converted, out=wide)
            device.assign(into, wide)
        else:
            function(*converted, out=into)

    out = device.empty(step.out.shape, step.out.dtype)
    return map_into(device, out, apply, *operands, temporaries=True)


def _by_name(name: str, device: Device, step: Step, *inputs: DeviceArray) -> DeviceArray:
    return _map(device.function(name), device, step, *inputs)


def _formula(
    formula: Callable[..., DeviceArray], device: Device, step: Step, *inputs: DeviceArray
) -> DeviceArray:
    """`formula(device, *operands, **attrs)` returns the result for one block."""

    def function(*parts: DeviceArray, out: DeviceArray) -> None:
        device.assign(out, formula(device, *parts, **step.attrs))

    return _map(function, device, step, *inputs)


def _floor_divide(device: Device, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    quotient = device.function("floor_divide")(x1, x2)
    if not is_inexact(x1.dtype):
        return quotient
    # NumPy gives NaN for `inf // 2`, and the standard gives inf.
    return device.xp.where(device.xp.isinf(x1) | device.xp.isinf(x2), x1 / x2, quotient)


def _expm1(device: Device, x: DeviceArray) -> DeviceArray:
    result = device.function("expm1")(x)
    if x.dtype.kind != "c":
        return result
    # NumPy's formula gives NaN for most infinite parts, where the standard follows exp.
    return device.xp.where(device.xp.isfinite(x), result, device.xp.exp(x) - 1)


def _pow(device: Device, step: Step, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    if step.out.dtype.kind == "i" and step.out.size and (least := int(x2.min())) < 0:
        raise error("BAD_VALUE", f"an integer has no power {least}; convert it with astype")
    return _by_name("power", device, step, x1, x2)


def _unless_whole(name: str, device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return _by_name(name, device, step, x) if is_inexact(x.dtype) else astype(device, step, x)


def astype(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return dense(device, promoted(device, step.inputs[0], x, step.out.dtype), step.out.dtype)


def conj(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return (
        _by_name("conjugate", device, step, x) if x.dtype.kind == "c" else astype(device, step, x)
    )


def real(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return copy(device, x.real, step.out.dtype) if x.dtype.kind == "c" else astype(device, step, x)


def imag(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    if x.dtype.kind == "c":
        return copy(device, x.imag, step.out.dtype)
    return device.xp.zeros(x.shape, x.dtype)


def _polygamma(device: Device, x: DeviceArray, *, n: int) -> Any:
    if not n:
        return device.function("digamma")(x)
    return device.function("polygamma")(device.xp.full((), n), x)


KERNELS: Kernels = {
    **{op: partial(_by_name, name) for op, name in FUNCTIONS.items()},
    **{name: partial(_unless_whole, name) for name in ("floor", "ceil", "trunc")},
    "round": partial(_unless_whole, "rint"),
    "floor_divide": partial(_formula, _floor_divide),
    "expm1": partial(_formula, _expm1),
    "polygamma": partial(_formula, _polygamma),
    "where": partial(_formula, lambda device, *operands: device.xp.where(*operands)),
    "pow": _pow,
    "astype": astype,
    "conj": conj,
    "real": real,
    "imag": imag,
}
