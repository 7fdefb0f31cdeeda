"""Activation functions, softmax and dropout."""

import math
from collections.abc import Callable
from functools import wraps

from ndwire.ops.dtypes import FLOAT16
from ndwire.ops.spec import normalise_axis
from ndwire.ops.term import Term
from ndwire_server.onnx.families.reductions import shifted_log_sum_exp
from ndwire_server.onnx.reading import unsupported
from ndwire_server.onnx.rules import Node, rule

_FLOAT16_MAX = 65504


def _widened(lower: Callable[..., Term]) -> Callable[..., Term]:
    """Makes a rule compute half precision in float32, so that it rounds only at its end."""

    @wraps(lower)
    def widened(node: Node, x: Term, **attributes: float) -> Term:
        return lower(node, x.widen(), **attributes).astype(x.dtype)

    return widened


def _negative_part(x: Term) -> Term:
    """Replaces positive elements by 0, so that a branch that is not chosen cannot overflow."""
    return (x > 0).choose(0, x)


@rule("Relu")
def _relu(node: Node, x: Term) -> Term:
    return x.op("maximum", 0)


@rule("LeakyRelu")
def _leaky_relu(node: Node, x: Term, *, alpha: float) -> Term:
    return (x > 0).choose(x, x * alpha)


@rule("PRelu")
def _prelu(node: Node, x: Term, slope: Term) -> Term:
    return (x > 0).choose(x, x * slope)


@rule("ThresholdedRelu")
def _thresholded_relu(node: Node, x: Term, *, alpha: float) -> Term:
    return (x > alpha).choose(x, 0)


@rule("Elu", "Selu")
@_widened
def _elu(node: Node, x: Term, *, alpha: float, gamma: float = 1) -> Term:
    result = (x > 0).choose(x, _negative_part(x).op("expm1") * alpha)
    return result if gamma == 1 else result * gamma


@rule("Celu")
@_widened
def _celu(node: Node, x: Term, *, alpha: float) -> Term:
    return (x > 0).choose(x, (_negative_part(x) / alpha).op("expm1") * alpha)


@rule("HardSigmoid")
@_widened
def _hard_sigmoid(node: Node, x: Term, *, alpha: float, beta: float) -> Term:
    return (x * alpha + beta).op("clip", 0, 1)


@rule("HardSwish")
@_widened
def _hard_swish(node: Node, x: Term) -> Term:
    return x * (x / 6 + 0.5).op("clip", 0, 1)


@rule("Swish")
@_widened
def _swish(node: Node, x: Term, *, alpha: float) -> Term:
    return x * (x if alpha == 1 else x * alpha).op("expit")


@rule("Softplus")
def _softplus(node: Node, x: Term) -> Term:
    return x.op("logaddexp", 0)


@rule("Mish")
@_widened
def _mish(node: Node, x: Term) -> Term:
    return x * x.op("logaddexp", 0).op("tanh")


@rule("Softsign")
@_widened
def _softsign(node: Node, x: Term) -> Term:
    return x / (abs(x) + 1)


@rule("Shrink")
@_widened
def _shrink(node: Node, x: Term, *, bias: float, lambd: float) -> Term:
    return (x < -lambd).choose(x + bias, (x > lambd).choose(x - bias, 0))


@rule("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Node, x: Term, *, axis: int) -> Term:
    axis, rows = normalise_axis(axis, x), x
    if not x.size:
        return x
    if node.opset < 13:
        rows = x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))
    if node.op_type == "Hardmax":
        index = node.emit("arange", stop=rows.shape[axis]).along(axis, rows.ndim)
        result = index.equal(rows.op("argmax", axis=axis, keepdims=True)).astype(x.dtype)
    elif node.op_type == "LogSoftmax":
        peak, rest = shifted_log_sum_exp(rows, (axis,))
        result = rows - peak - rest
    elif x.dtype == FLOAT16 and rows.shape[axis] <= _FLOAT16_MAX:
        # ONNX defines it as these ops, each rounded, and its tests allow for no other rounding.
        peak = rows.op("stop_gradient").op("max", axis=axis, keepdims=True)
        powers = (rows - peak).op("exp")
        result = powers / powers.sum(axis, keepdims=True)
    else:
        result = rows.op("softmax", axis=axis)
    return result.reshape(x.shape).astype(x.dtype)


@rule("Dropout")
def _dropout(
    node: Node,
    x: Term,
    ratio: Term | float | None = None,
    training_mode: Term | None = None,
    *,
    seed: int = 0,
) -> tuple[Term, Term]:
    if training_mode and node.number(training_mode) and (ratio is None or node.number(ratio)):
        raise unsupported("training mode is not supported, since it is random")
    kept = node.constant(True) if node.opset >= 10 else node.constant(1, x.dtype)
    return x, kept.expand(x.shape)
