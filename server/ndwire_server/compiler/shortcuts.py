"""Small steps as single calls of the array library, chosen once for a plan and used by each run.

In a long graph of small steps, a kernel's checks, pooling and tiling cost more than its arithmetic.
A shortcut cannot fail, and gives its kernel's result.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter, methodcaller
from typing import Any, TypeAlias

from ndwire.graph.prune import operands
from ndwire.ops.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    Dtype,
    double_dtype,
    is_half,
    is_inexact,
)
from ndwire.ops.families.indexing import slices
from ndwire.ops.families.reduction import reduced_axes, reduced_count
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.kernels import norms, reduction
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.elementwise import (
    FUNCTIONS,
    LONG_CHOICE,
    named_function,
    operand_dtypes,
    uniform_choice,
)
from ndwire_server.kernels.folds import whole
from ndwire_server.kernels.matmul import recover_overflow, recovers_overflow
from ndwire_server.kernels.ranges import _trapping, with_fallback

Shortcut: TypeAlias = Callable[..., DeviceArray]
"""It takes an array for each of the step's inputs that is read, after its `conversions`."""

_ELEMENTS = 1 << 16
_MULTIPLICATIONS = 1 << 22
# A remainder takes a turn of a loop for each bit of its quotient, so up to microseconds an element.
_REMAINDERS = 1 << 13
_REDUCERS = reduction.REDUCERS | norms.REDUCERS


def _long_where(xp: Any, out: Spec, *arrays: DeviceArray) -> DeviceArray:
    chosen = uniform_choice(*arrays)
    if chosen is None or chosen.shape != out.shape:
        return xp.where(*arrays)
    return chosen.astype(out.dtype, "C")


def _elementwise(device: Device, step: Step, *inputs: Spec) -> Shortcut | None:
    xp, name, dtypes = device.xp, step.op.name, operand_dtypes(step)
    if name == "remainder" and step.out.size > _REMAINDERS:
        return None
    function: Shortcut = xp.where if name == "where" else named_function(device, step)
    if name == "where" and device.kind == "cpu" and step.out.size >= LONG_CHOICE:
        function = partial(_long_where, xp, step.out)
    # The libraries combine a mask with real floats just as the kernel would.
    kinds = sorted(x.dtype.kind for x in inputs if not x.weak)
    is_masked = (name in ("add", "maximum", "logical_or") and kinds == ["b", "f"]) or (
        name == "where" and kinds == ["b", "b", "f"] and inputs[0].dtype == BOOL
    )
    converted = [i for i, x in enumerate(inputs) if x.dtype != dtypes[i] and not is_masked]
    if is_half(dtypes[-1]) or not all(inputs[i].weak and is_inexact(dtypes[i]) for i in converted):
        return None
    return function if step.out.ndim else lambda *arrays: xp.asarray(function(*arrays))


def conversions(step: Step) -> list[Dtype | None]:
    """For each input of a step that has a shortcut, the dtype to give it first, if any."""
    inputs = [x for x in operands(step) if x]
    if _MAKERS.get(step.op.name) is not _elementwise:
        return [None] * len(inputs)
    pairs = zip(inputs, operand_dtypes(step), strict=True)
    return [dtype if x.weak and x.dtype != dtype else None for x, dtype in pairs]


def _reduction(device: Device, step: Step, x: Spec) -> Shortcut | None:
    xp, name, dtype, shape = device.xp, step.op.name, step.out.dtype, step.out.shape
    axes, keepdims = reduced_axes(x, step.attrs["axis"]), step.attrs["keepdims"]
    if not axes or not x.size or x.dtype != dtype or dtype not in (FLOAT32, FLOAT64):
        return None
    if name in ("max", "min"):
        extreme = methodcaller(name, axis=axes, keepdims=keepdims)
        return lambda array: xp.asarray(extreme(array))
    compute = _REDUCERS[name](device, step, axes).compute

    def in_full(array: DeviceArray) -> DeviceArray:
        return xp.asarray(compute(whole(array)), dtype).reshape(shape)

    if name not in ("sum", "mean"):
        return in_full
    # These are so common and so short that a few more Python calls would show.
    options = {"axis": axes, "dtype": FLOAT64, "keepdims": keepdims}
    is_cpu, count = device.kind == "cpu", reduced_count(x, axes) if name == "mean" else 1
    total = partial(xp.add.reduce, **options) if is_cpu else methodcaller("sum", **options)

    def plain(array: DeviceArray) -> DeviceArray:
        return xp.asarray(total(array) / count if count > 1 else total(array), dtype)

    return with_fallback(device, plain, in_full, underflow=False) if dtype == FLOAT64 else plain


def _truth(device: Device, step: Step, x: Spec) -> Shortcut | None:
    """`any` or `all`."""
    if device.kind != "cpu":
        return None
    xp, axes = device.xp, reduced_axes(x, step.attrs["axis"])
    test = methodcaller(step.op.name, axis=axes, keepdims=step.attrs["keepdims"])
    # NumPy pays for each run along the innermost axis, so the longer end goes there.
    order = "F" if x.shape[:1] > x.shape[-1:] else "C"
    return lambda array: xp.asarray(test(array.astype(BOOL, order)), order="C")


def _astype(device: Device, step: Step, x: Spec) -> Shortcut | None:
    dtype = step.out.dtype
    if dtype not in (FLOAT32, FLOAT64) or x.dtype.kind == "c":
        return None
    return methodcaller("astype", dtype, "C", copy=False)


def _constant(device: Device, step: Step) -> Shortcut:
    return partial(device.xp.full, (), step.attrs["value"], step.out.dtype)


def _arange(device: Device, step: Step) -> Shortcut | None:
    counts = step.attrs["start"] == 0 and step.attrs["step"] == 1 and step.out.dtype == INT64
    return partial(device.xp.arange, step.out.size, dtype=INT64) if counts else None


def _matmul(device: Device, step: Step, x: Spec, y: Spec) -> Shortcut | None:
    xp, attrs, out = device.xp, step.attrs, step.out
    is_plain = x.dtype == y.dtype and is_inexact(x.dtype) and attrs["alpha"] == 1
    if not is_plain or min(x.ndim, y.ndim) < 2 or not x.size * y.size:
        return None
    swap_x, swap_y = attrs["transpose_x"], attrs["transpose_y"]
    if out.size * x.shape[-2 if swap_x else -1] > _MULTIPLICATIONS:
        return None

    def swapped(a: DeviceArray, b: DeviceArray) -> DeviceArray:
        return xp.matmul(a.swapaxes(-1, -2) if swap_x else a, b.swapaxes(-1, -2) if swap_y else b)

    plain: Shortcut = swapped if swap_x or swap_y else xp.matmul
    if not recovers_overflow(device, out.dtype):
        return plain

    trapping, wide = _trapping(False).copy, double_dtype(out.dtype)

    # `with_fallback` passes on any arguments, which would add a third to the smallest products.
    def checked(a: DeviceArray, b: DeviceArray) -> DeviceArray:
        try:
            return trapping().run(plain, a, b)
        except FloatingPointError:
            narrow, again = plain(a, b), plain(a.astype(wide), b.astype(wide))
            return xp.where(xp.isfinite(narrow), narrow, again.astype(out.dtype))

    return checked


def _row_times_matrix(device: Device, step: Step, x: Spec, y: Spec) -> Shortcut | None:
    """One row times a large matrix as a single BLAS call, as in a language model's step."""
    xp, out = device.xp, step.out
    is_plain = x.dtype == y.dtype and step.attrs["alpha"] == 1 and not step.attrs["transpose_y"]
    if not is_plain or is_half(x.dtype) or y.ndim != 2 or (x.size, out.size) != y.shape:
        return None
    multiply = device.times_vector(y.shape[::-1], out.dtype)
    if not multiply:
        return None
    recovers = recovers_overflow(device, out.dtype)

    def times_matrix(a: DeviceArray, b: DeviceArray) -> DeviceArray:
        result = multiply(b.T, a, xp.empty(out.shape, out.dtype))
        if recovers:
            recover_overflow(device, a.reshape(1, -1), b, result.reshape(1, -1))
        return result

    return times_matrix


def _view(step: Step) -> Shortcut | None:
    match step.op.name:
        case "reshape":
            return methodcaller("reshape", step.out.shape)
        case "stop_gradient":
            return lambda array: array
        case "permute_dims":
            return methodcaller("transpose", step.attrs["axes"])
        case "slice" if step.op.is_view:
            return itemgetter((*slices(step.attrs), ...))
    return None


_MAKERS: dict[str, Callable[..., Shortcut | None]] = {
    "matmul": _matmul,
    "astype": _astype,
    "constant": _constant,
    "arange": _arange,
}
_MAKERS |= dict.fromkeys((*FUNCTIONS, "where"), _elementwise)
_MAKERS |= dict.fromkeys(_REDUCERS, _reduction) | dict.fromkeys(("all", "any"), _truth)


def shortcut(device: Device, step: Step, has_strided_input: bool) -> Shortcut | None:
    if step.op.name not in _MAKERS:
        return _view(step)
    values = [value for value in (*step.inputs, step.out) if value]
    if any(value.size > _ELEMENTS or is_half(value.dtype) for value in values):
        return _row_times_matrix(device, step, *values[:2]) if step.op.name == "matmul" else None
    direct, xp = _MAKERS[step.op.name](device, step, *step.inputs), device.xp
    if direct and has_strided_input and step.out.ndim > 1:
        # NumPy's result keeps its input's order, and the plan counts on it being row-major.
        return lambda *arrays: xp.ascontiguousarray(direct(*arrays))
    return direct
