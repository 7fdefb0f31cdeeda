"""Elementwise arithmetic, comparisons and logic."""

from functools import reduce
from typing import Literal

from ndwire.ops.dtypes import is_inexact, kind
from ndwire.ops.spec import broadcast, invalid
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import Node, rule

_UNARY = {
    **{name: name.lower() for name in ("Abs", "Ceil", "Floor", "Round", "Sign", "Sqrt", "Erf")},
    **{name: name.lower() for name in ("Exp", "Expm1", "Log1p", "Reciprocal")},
    **{name: name.lower() for name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")},
    "Neg": "negative",
    "Sigmoid": "expit",
    "Not": "logical_not",
    "BitwiseNot": "bitwise_invert",
}
_BINARY = {
    "Add": "add",
    "Sum": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Max": "maximum",
    "Min": "minimum",
    "Equal": "equal",
    "Less": "less",
    "Greater": "greater",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
}
# The second operand with which each op gives its first, or either operand if the op commutes.
_NEUTRAL = {"add": 0, "multiply": 1, "logical_and": True, "logical_or": False}


def _require_one_dtype(*operands: Term) -> None:
    if len({x.dtype for x in operands}) > 1:
        raise invalid(f"its inputs must have one dtype, but are {list(operands[:8])}")


def _is_all(node: Node, x: Term, number: float) -> bool:
    elements = node.peek(x)
    return elements is not None and bool((elements == number).all())


@rule(*_UNARY)
def _unary(node: Node, x: Term) -> Term:
    return x.op(_UNARY[node.op_type]).astype(x.dtype)


@rule(*_BINARY)
def _binary(node: Node, *operands: Term) -> Term:
    _require_one_dtype(*operands)
    op = _BINARY[node.op_type]

    def combine(a: Term, b: Term) -> Term:
        # Adding a float's zero would turn -0 into 0.
        if op in _NEUTRAL and not (op == "add" and is_inexact(a.dtype)):
            for x, other in ((a, b), (b, a)):
                if not node.emit.is_constant(x) and _is_all(node, other, _NEUTRAL[op]):
                    return x.expand(broadcast(a.shape, b.shape, "the inputs"))
        return a.op(op, b)

    return reduce(combine, operands)


@rule("Mean")
def _mean(node: Node, *operands: Term) -> Term:
    _require_one_dtype(*operands)
    total = reduce(Term.__add__, [x.widen() for x in operands])
    return (total / len(operands)).astype(operands[0].dtype)


@rule("Div")
def _div(node: Node, a: Term, b: Term) -> Term:
    _require_one_dtype(a, b)
    if is_inexact(a.dtype):
        return a / b
    # ONNX rounds towards zero.
    return a // b if kind(a.dtype) == "u" else (a - a.op("fmod", b)) // b


@rule("Mod")
def _mod(node: Node, a: Term, b: Term, *, fmod: Literal[0, 1]) -> Term:
    _require_one_dtype(a, b)
    return a.op("fmod" if fmod else "remainder", b)


@rule("Pow")
def _pow(node: Node, x: Term, exponent: Term) -> Term:
    is_scalar = exponent.size == 1 and exponent.ndim <= x.ndim
    known = node.peek(exponent) if is_scalar else None
    if known is not None and float(known.reshape(())) in (1, 2, 3):
        # Products are many times quicker than `pow`.
        return reduce(Term.__mul__, [x.widen()] * int(known.reshape(()))).astype(x.dtype)
    if is_inexact(x.dtype) and exponent.dtype != x.dtype:
        exponent = exponent.astype(x.widen().dtype) if x.dtype.itemsize > 2 else exponent
    elif not is_inexact(x.dtype) and not is_inexact(exponent.dtype):
        # A negative power of an integer is rounded towards zero, where NumPy would raise.
        power = x ** abs(exponent).astype(x.dtype)
        return ((exponent < 0) & (abs(x) > 1)).choose(0, power)
    return (x**exponent).astype(x.dtype)


@rule("BitShift")
def _bit_shift(node: Node, x: Term, y: Term, *, direction: Literal["LEFT", "RIGHT"]) -> Term:
    _require_one_dtype(x, y)
    return x.op(f"bitwise_{direction.lower()}_shift", y)


@rule("IsNaN")
def _is_nan(node: Node, x: Term) -> Term:
    return x.op("isnan")


@rule("IsInf")
def _is_inf(node: Node, x: Term, *, detect_negative: int, detect_positive: int) -> Term:
    if detect_negative and detect_positive:
        return x.op("isinf")
    if detect_negative or detect_positive:
        return x.equal(float("inf" if detect_positive else "-inf"))
    return node.constant(False).expand(x.shape)


@rule("Where")
def _where(node: Node, condition: Term, x: Term, y: Term) -> Term:
    _require_one_dtype(x, y)
    for chosen, truth in ((x, True), (y, False)):
        if _is_all(node, condition, truth):
            shape = broadcast(x.shape, y.shape, "the inputs")
            return chosen.expand(broadcast(condition.shape, shape, "the inputs"))
    return condition.choose(x, y)


@rule("Clip")
def _clip(
    node: Node, x: Term, min: Term | float | None = None, max: Term | float | None = None
) -> Term:
    for op, bound in (("maximum", min), ("minimum", max)):
        if bound is not None:
            x = x.op(op, bound.reshape(()) if isinstance(bound, Term) else bound)
    return x
