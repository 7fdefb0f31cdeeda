"""Kernels that work on each element alone."""

import math
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from ndwire.errors import error
from ndwire.ops import CATALOGUE
from ndwire.ops.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    Dtype,
    is_half,
    is_inexact,
    promote,
    working_dtype,
)
from ndwire.ops.record import Primitive, Step
from ndwire.ops.spec import Spec, result_dtype
from ndwire_server.kernels.complex_functions import complex_function
from ndwire_server.kernels.device import Device, DeviceArray, Kernels
from ndwire_server.kernels.direct import DirectCall, DirectCalls, when_small
from ndwire_server.kernels.special import gammaln, polygamma
from ndwire_server.kernels.tiles import copy, dense, map_into
from ndwire_server.kernels.vectorised import vectorised

SMALL = 1 << 14
"""An input of fewer elements is converted whole, before it is broadcast."""
# From this many elements, `where` first looks whether its mask is all true or all false.
_LARGE_WHERE = 1 << 13
# A remainder takes a turn of a loop for each bit of its quotient, so up to microseconds an element.
_MAX_DIRECT_REMAINDERS = 1 << 13

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_EXACT_ON_INTEGERS = (*_COMPARISONS, "bitwise_count")
_REMAINDERS = ("remainder", "fmod", "floored_quotient", "gcd", "lcm")
_LOGICAL = ("logical_and", "logical_or", "logical_xor", "logical_not")
_UFUNC_OPS = [name for name, op in CATALOGUE.items() if isinstance(op, Primitive) and op.ufunc]


def promoted(device: Device, spec: Spec | None, x: DeviceArray, dtype: Dtype) -> DeviceArray:
    """Converts x to a dtype. As in NumPy, a Python integer that does not fit is an error."""
    if x.dtype == dtype:
        return x
    if spec and spec.weak and dtype.kind in "iu" and x.dtype.kind in "iu":
        limits, number = np.iinfo(dtype), int(device.quickest_to_read(spec, x))
        if not limits.min <= number <= limits.max:
            raise error("BAD_VALUE", f"the scalar {number} does not fit in {dtype}")
    return copy(device, x, dtype)


def operand_dtypes(step: Step) -> list[Dtype]:
    """Finds the dtype that each input of a step is converted to before the op is applied."""
    name, inputs = step.op.name, [spec for spec in step.inputs if spec]
    if name in _LOGICAL:
        return [BOOL] * len(inputs)
    if name == "where":
        return [BOOL, step.out.dtype, step.out.dtype]
    if name in _EXACT_ON_INTEGERS and all(spec.dtype.kind in "iu" for spec in inputs):
        return [spec.dtype for spec in inputs]
    return [promote((result_dtype(*inputs), False), (step.out.dtype, False))] * len(inputs)


def block_function(device: Device, step: Step) -> Callable[..., object]:
    """Makes the `f(*operands, out=)` that converts and computes one block of a step."""
    function = _BLOCK_FUNCTIONS[step.op.name](device, step)
    # The next float is the one thing that float32 cannot work out for half precision.
    widens = step.op.name != "nextafter"
    dtypes = operand_dtypes(step)
    working = [working_dtype(dtype) if widens else dtype for dtype in dtypes]
    is_narrow = widens and is_half(step.out.dtype)
    incoming = [
        dtype if spec.size < SMALL else spec.dtype
        for spec, dtype in zip(filter(None, step.inputs), dtypes, strict=True)
    ]
    if incoming == working and not is_narrow:
        return function

    def apply(*parts: DeviceArray, out: DeviceArray) -> None:
        converted = [
            x if x.dtype == dtype else copy(device, x, dtype)
            for x, dtype in zip(parts, working, strict=True)
        ]
        if is_narrow:
            wide = device.empty(out.shape, working_dtype(out.dtype))
            function(*converted, out=wide)
            device.assign(out, wide)
        else:
            function(*converted, out=out)

    return apply


def is_blockwise(step: Step) -> bool:
    """Says whether `block_function` alone computes a step and cannot fail, so it may be fused."""
    name = step.op.name
    if name not in _BLOCK_FUNCTIONS or (
        name in ("pow", "conj", *_ROUNDING) and not is_inexact(step.out.dtype)
    ):
        return False
    pairs = zip(filter(None, step.inputs), operand_dtypes(step), strict=True)
    return not any(x.weak and x.dtype != dtype and dtype.kind in "iu" for x, dtype in pairs)


def _map_blocks(device: Device, step: Step, *inputs: DeviceArray) -> DeviceArray:
    """Runs a step's block function over its whole output: the kernel of most elementwise ops."""
    operands = [
        promoted(device, spec, x, dtype) if x.size < SMALL else x
        for spec, x, dtype in zip(step.inputs, inputs, operand_dtypes(step), strict=True)
    ]
    function, out = block_function(device, step), device.empty(step.out.shape, step.out.dtype)
    return map_into(
        device, out, lambda into, *parts: function(*parts, out=into), *operands, temporaries=True
    )


def _by_name(name: str, device: Device, step: Step) -> Callable[..., object]:
    return device.function(name)


def _ufunc(device: Device, step: Step) -> Callable[..., DeviceArray]:
    """Looks up the ufunc that a step's op names, or a faster or more accurate stand-in for it."""
    name = step.op.ufunc
    assert name
    if device.kind == "cpu" and (function := vectorised(step)):
        return function
    if name == "gammaln" and step.out.dtype == FLOAT64:
        return partial(gammaln, device.xp, device.function(name))
    return complex_function(device, name) if step.out.dtype.kind == "c" else device.function(name)


def _unbroadcast(x: DeviceArray) -> DeviceArray:
    """Cuts a host array to size 1 along each axis that it is broadcast along."""
    return x[*[slice(None if stride else 1) for stride in x.strides], ...]


def _power(device: Device, step: Step) -> Callable[..., object]:
    xp, power = device.xp, device.function("power")
    if step.out.dtype.kind == "c":
        return complex_function(device, "power")
    if device.kind != "cpu" or not is_inexact(step.out.dtype):
        return power

    def apply(x1: DeviceArray, x2: DeviceArray, out: DeviceArray) -> None:
        # For a repeated exponent of 0.5 NumPy takes the square root, which differs at -inf and -0.
        if x2.size == 1:
            may_root = x2.item() == 0.5
        else:
            exponents = _unbroadcast(x2)
            may_root = exponents.size < out.size and (exponents == 0.5).any()
        if may_root and x1.size and not x1.min() > 0:
            x1 = xp.where((x2 == 0.5) & ((x1 == -math.inf) | (x1 == 0)), xp.abs(x1), x1)
        power(x1, x2, out=out)

    return apply


def _formula(
    formula: Callable[..., DeviceArray], device: Device, step: Step
) -> Callable[..., object]:
    """Makes a block function from `formula(device, *operands, **attrs)`, which returns a block."""
    return lambda *parts, out: device.assign(out, formula(device, *parts, **step.attrs))


def _floor_divide(device: Device, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    quotient = device.function("floor_divide")(x1, x2)
    if not is_inexact(x1.dtype):
        return quotient
    # NumPy gives NaN for `inf // 2`, and the standard gives inf.
    return device.xp.where(device.xp.isinf(x1) | device.xp.isinf(x2), x1 / x2, quotient)


def _standard_floor_divide(device: Device, step: Step) -> Callable[..., object]:
    if device.kind != "cpu":
        return device.function("standard_floor_divide")
    return _formula(_floor_divide, device, step)


def _uniform_selection(
    condition: DeviceArray, x1: DeviceArray, x2: DeviceArray
) -> DeviceArray | None:
    """Finds the operand that a host mask selects everywhere. Returns None if there is none.

    Gradient rules mask what seldom needs it, and a look at the mask costs far less than a large
    `where`. For small operands it does not look.
    """
    if max(x1.size, x2.size) < _LARGE_WHERE:
        return None
    mask = _unbroadcast(condition)
    return x1 if mask.all() else None if mask.any() else x2


def _where(device: Device, *operands: DeviceArray) -> DeviceArray:
    chosen = _uniform_selection(*operands) if device.kind == "cpu" else None
    return device.xp.where(*operands) if chosen is None else chosen


def _expm1(device: Device, x: DeviceArray) -> DeviceArray:
    result = device.function("expm1")(x)
    if x.dtype.kind != "c":
        return result
    # NumPy's formula gives NaN for most infinite parts, where the standard follows exp.
    return device.xp.where(device.xp.isfinite(x), result, device.xp.exp(x) - 1)


def _pow(device: Device, step: Step, x1: DeviceArray, x2: DeviceArray) -> DeviceArray:
    powers = device.quickest_to_read(step.inputs[1], x2) if x2.size < SMALL else x2
    if step.out.dtype.kind == "i" and step.out.size and (least := int(powers.min())) < 0:
        raise error("BAD_VALUE", f"an integer has no power {least}; convert it with astype")
    return _map_blocks(device, step, x1, x2)


def _round(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    """Rounds floats, and copies integers."""
    return _map_blocks(device, step, x) if is_inexact(x.dtype) else copy(device, x, step.out.dtype)


def astype(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return dense(device, promoted(device, step.inputs[0], x, step.out.dtype), step.out.dtype)


def conj(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return _map_blocks(device, step, x) if x.dtype.kind == "c" else astype(device, step, x)


def real(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    return copy(device, x.real, step.out.dtype) if x.dtype.kind == "c" else astype(device, step, x)


def imag(device: Device, step: Step, x: DeviceArray) -> DeviceArray:
    if x.dtype.kind == "c":
        return copy(device, x.imag, step.out.dtype)
    return device.xp.zeros(x.shape, x.dtype)


def _large_where(xp: Any, out: Spec, *arrays: DeviceArray) -> DeviceArray:
    chosen = _uniform_selection(*arrays)
    if chosen is None or chosen.shape != out.shape:
        return xp.where(*arrays)
    return chosen.astype(out.dtype, "C")


@when_small
def _direct_function(device: Device, step: Step, *inputs: Spec) -> DirectCall | None:
    """Calls a ufunc or `where` directly, if no operand but a Python scalar needs converting."""
    xp, name, dtypes = device.xp, step.op.name, operand_dtypes(step)
    if name in _REMAINDERS and step.out.size > _MAX_DIRECT_REMAINDERS:
        return None
    function = xp.where if name == "where" else _ufunc(device, step)
    if name == "where" and device.kind == "cpu" and step.out.size >= _LARGE_WHERE:
        function = partial(_large_where, xp, step.out)
    # The libraries combine a mask with real floats just as the kernel would.
    kinds = sorted(x.dtype.kind for x in inputs if not x.weak)
    is_masked = (name in ("add", "maximum", "logical_or") and kinds == ["b", "f"]) or (
        name == "where" and kinds == ["b", "b", "f"] and inputs[0].dtype == BOOL
    )
    mismatched = [i for i, x in enumerate(inputs) if x.dtype != dtypes[i]]
    if is_half(dtypes[-1]) or not (
        is_masked or all(inputs[i].weak and is_inexact(dtypes[i]) for i in mismatched)
    ):
        return None
    return DirectCall(
        function if step.out.ndim else lambda *arrays: xp.asarray(function(*arrays)),
        [(i, dtypes[i]) for i in mismatched if inputs[i].weak],
    )


@when_small
def _direct_pow(device: Device, step: Step, x1: Spec, x2: Spec) -> DirectCall | None:
    dtype, shape = step.out.dtype, step.out.shape
    if device.kind != "cpu" or dtype not in (FLOAT32, FLOAT64) or x1.dtype != dtype:
        return None
    if x2.dtype != dtype and not x2.weak:
        return None
    apply = _power(device, step)

    def power(base: DeviceArray, exponent: DeviceArray) -> DeviceArray:
        apply(base, exponent, out := np.empty(shape, dtype))
        return out

    return DirectCall(power, [] if x2.dtype == dtype else [(1, dtype)])


@when_small
def _direct_astype(device: Device, step: Step, x: Spec) -> DirectCall | None:
    dtype = step.out.dtype
    if dtype not in (FLOAT32, FLOAT64) or x.dtype.kind == "c":
        return None
    if device.kind != "cpu" and (x.dtype, dtype) == (FLOAT32, FLOAT64):
        # CuPy's own cast would flush subnormals.
        return None
    return DirectCall(methodcaller("astype", dtype, "C", copy=False))


_ROUNDING = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}
# For each op, what chooses the `f(*operands, out=)` that computes one block of a step.
_BLOCK_FUNCTIONS: dict[str, Callable[[Device, Step], Callable[..., object]]] = {
    **dict.fromkeys(_UFUNC_OPS, _ufunc),
    **{op: partial(_by_name, name) for op, name in _ROUNDING.items()},
    "pow": _power,
    "conj": partial(_by_name, "conjugate"),
    "floor_divide": _standard_floor_divide,
    "expm1": partial(_formula, _expm1),
    "polygamma": partial(_formula, polygamma),
    "where": partial(_formula, _where),
}

KERNELS: Kernels = {
    **dict.fromkeys(_BLOCK_FUNCTIONS, _map_blocks),
    **dict.fromkeys(_ROUNDING, _round),
    "pow": _pow,
    "astype": astype,
    "conj": conj,
    "real": real,
    "imag": imag,
}
DIRECT_CALLS: DirectCalls = {
    **dict.fromkeys(_UFUNC_OPS, _direct_function),
    "where": _direct_function,
    "pow": _direct_pow,
    "astype": _direct_astype,
}
