"""Ops that work on each element alone."""

from collections.abc import Callable

from ndwire.ops.attributes import Attribute
from ndwire.ops.compose import conj, passthrough, widen
from ndwire.ops.dtypes import FLOAT64, Dtype, is_inexact, real_dtype
from ndwire.ops.record import Cost, Emit, Input, Op, Step
from ndwire.ops.spec import Spec, broadcast, invalid, result_dtype


def _same(dtype: Dtype) -> Dtype:
    return dtype


def _numeric(dtype: Dtype) -> Dtype:
    if dtype.kind == "b":
        raise invalid("the operands are bool; convert them with astype")
    return dtype


def _inexact(dtype: Dtype) -> Dtype:
    return dtype if is_inexact(dtype) else FLOAT64


def _streaming_cost(step: Step, *inputs: Spec) -> Cost:
    return Cost(flops=step.out.size, bytes=step.out.nbytes + sum(x.nbytes for x in inputs))


def _arithmetic_cost(step: Step, *inputs: Spec) -> Cost:
    dtype = step.out.dtype
    converted = sum(x.size * dtype.itemsize for x in inputs if x.dtype != dtype)
    return _streaming_cost(step, *inputs)._replace(scratch=converted)


def _arithmetic(
    name: str, summary: str, doc: str, dtype: Callable[[Dtype], Dtype], **vjps: Callable[..., Spec]
) -> Op:
    """An op whose operands broadcast and promote. Each keyword is an input, with its rule."""

    def infer(*operands: Spec) -> Spec:
        shape = broadcast(operands[0].shape, operands[-1].shape, " and ".join(vjps))
        # Arithmetic on Python scalars alone gives another, as in `1 - rate`.
        weak = operands[0].weak and operands[-1].weak
        return Spec(dtype(result_dtype(*operands)), shape, weak)

    inputs = tuple(Input(port, "A tensor or scalar.", vjp=vjp) for port, vjp in vjps.items())
    return Op(name, summary, doc, inputs, infer, _arithmetic_cost)


def _negated(emit: Emit, step: Step, g: Spec, *inputs: Spec) -> Spec:
    return emit("negative", g)


def _times(emit: Emit, g: Spec, factor: Spec) -> Spec:
    return emit("multiply", widen(emit, g), conj(emit, factor))


def _over(emit: Emit, step: Step, g: Spec, x1: Spec, x2: Spec) -> Spec:
    return emit("divide", widen(emit, g), conj(emit, x2))


def _divisor_vjp(emit: Emit, step: Step, g: Spec, x1: Spec, x2: Spec) -> Spec:
    return emit("negative", _times(emit, _over(emit, step, g, x1, x2), step.out))


def _infer_astype(x: Spec, *, dtype: Dtype | None) -> Spec:
    if dtype is None:
        raise invalid("dtype is required")
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        raise invalid(f"x is {x.dtype} and dtype is {dtype}; take its real part first")
    return Spec(dtype, x.shape)


_WRAPS = "Integers wrap on overflow."

OPS = (
    _arithmetic("add", "x1 + x2.", _WRAPS, _same, x1=passthrough, x2=passthrough),
    _arithmetic(
        "subtract", "x1 - x2.", f"{_WRAPS} bool is an error.", _numeric, x1=passthrough, x2=_negated
    ),
    _arithmetic(
        "multiply",
        "x1 * x2.",
        _WRAPS,
        _same,
        x1=lambda emit, step, g, x1, x2: _times(emit, g, x2),
        x2=lambda emit, step, g, x1, x2: _times(emit, g, x1),
    ),
    _arithmetic(
        "divide",
        "x1 / x2.",
        "Integers and bool give float64. A zero divisor gives inf or NaN.",
        _inexact,
        x1=_over,
        x2=_divisor_vjp,
    ),
    _arithmetic("negative", "-x.", f"{_WRAPS} bool is an error.", _numeric, x=_negated),
    _arithmetic(
        "conj",
        "The complex conjugate.",
        "A real tensor is unchanged.",
        _same,
        x=lambda emit, step, g, x: conj(emit, g),
    ),
    Op(
        "real",
        "The real part.",
        "A real tensor is unchanged.",
        (Input("x", "A tensor.", vjp=passthrough),),
        lambda x: Spec(real_dtype(x.dtype), x.shape),
        _streaming_cost,
    ),
    Op(
        "astype",
        "Converts to another dtype.",
        "Floats are truncated toward zero to make integers. NaN, or a float outside the integer's "
        "range, gives an unspecified value that may differ between devices. A complex tensor "
        "converts only to complex or bool.",
        (Input("x", "A tensor.", vjp=passthrough),),
        _infer_astype,
        _streaming_cost,
        (Attribute("dtype", "dtype", "The result's dtype. Required."),),
    ),
)
