"""Reductions along axes, running sums and products, and the greatest elements."""

import math
from collections.abc import Callable

import numpy as np

from ndwire.ops.dtypes import BOOL, INT64, inexact_dtype, is_inexact, working_dtype
from ndwire.ops.spec import normalise_axes, normalise_axis
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import Ints, Node, rule

_Axes = tuple[int, ...]


def _sum(x: Term, axes: _Axes) -> Term:
    return x.op("sum", axis=axes, dtype=x.dtype) if axes else x


def _mean(x: Term, axes: _Axes) -> Term:
    return x.op("mean", axis=axes) if axes else x


def _extreme(op: str, x: Term, axes: _Axes) -> Term:
    if all(x.shape[axis] for axis in axes):
        return x.op(op, axis=axes) if axes else x
    if x.dtype == BOOL:
        least, greatest = 0.0, 1.0
    elif is_inexact(x.dtype):
        least, greatest = -math.inf, math.inf
    else:
        least, greatest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return x.emit("full", least if op == "max" else greatest, shape=shape, dtype=x.dtype)


def shifted_log_sum_exp(x: Term, axes: _Axes) -> tuple[Term, Term]:
    """Gives two terms that add up to log(sum(exp(x))): x's peak, and the rest. Both keep the axes.

    The peak's own 1 stays out of the sum, where it would round away all that is far below it.
    """
    x = x.astype(working_dtype(inexact_dtype(x.dtype)))
    peak = x.op("stop_gradient").op("max", axis=axes, keepdims=True)
    peak = peak.op("isfinite").choose(peak, 0)
    is_peak = x.equal(peak)
    others = ((x - peak).op("exp") - is_peak).sum(axes, keepdims=True)
    ties = is_peak.op("sum", axis=axes, keepdims=True, dtype=x.dtype) - 1
    return peak, (others + ties).op("log1p")


def _log_sum_exp(x: Term, axes: _Axes) -> Term:
    if not x.size:
        return _sum(x, axes).op("log")
    peak, rest = shifted_log_sum_exp(x, axes)
    return (peak + rest).op("squeeze", axis=axes)


@rule("Log")
def _log(node: Node, x: Term) -> Term:
    """Lowers a logarithm. That of a sum of exponentials is computed whole, to keep its digits."""
    emit = node.emit
    reshape = emit.made_by(x, "reshape")
    total = emit.made_by((reshape and reshape.inputs[0]) or x, "sum")
    power = emit.made_by(total.inputs[0], "exp") if total and total.inputs[0] else None
    if total and power and power.inputs[0] and total.attrs["axis"]:
        exponents = Term(emit, power.inputs[0])
        return _log_sum_exp(exponents, total.attrs["axis"]).reshape(x.shape).astype(x.dtype)
    return x.op("log")


_REDUCTIONS: dict[str, Callable[[Term, _Axes], Term]] = {
    "ReduceSum": _sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: x.op("prod", axis=axes, dtype=x.dtype),
    "ReduceMax": lambda x, axes: _extreme("max", x, axes),
    "ReduceMin": lambda x, axes: _extreme("min", x, axes),
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: x.op("vector_norm", axis=axes) if axes else abs(x),
    "ReduceSumSquare": lambda x, axes: _sum(x.widen().op("square"), axes),
    "ReduceLogSum": lambda x, axes: _sum(x.widen(), axes).op("log"),
    "ReduceLogSumExp": _log_sum_exp,
}


@rule(*_REDUCTIONS)
def _reduce(
    node: Node, x: Term, axes: Ints = (), *, keepdims: int, noop_with_empty_axes: int = 0
) -> Term:
    given = node.ints(axes) or ([] if noop_with_empty_axes else list(range(x.ndim)))
    reduced = normalise_axes(given, x, "axis")
    result = _REDUCTIONS[node.op_type](x, reduced).astype(x.dtype)
    if not keepdims:
        return result
    return result.reshape([1 if axis in reduced else size for axis, size in enumerate(x.shape)])


@rule("ArgMax", "ArgMin")
def _arg_extreme(
    node: Node, x: Term, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Term:
    axis = normalise_axis(axis, x)
    ordered = x.op("flip", axis=axis) if select_last_index else x
    index = ordered.op(node.op_type.lower(), axis=axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - index if select_last_index else index


@rule("CumSum", "CumProd")
def _cumulative(node: Node, x: Term, axis: Term, *, exclusive: int, reverse: int) -> Term:
    along = normalise_axis(node.number(axis), x)
    op = "cumulative_sum" if node.op_type == "CumSum" else "cumulative_prod"
    ordered = x.op("flip", axis=along) if reverse else x
    result = ordered.op(op, axis=along, dtype=x.dtype, include_initial=bool(exclusive))
    result = result.cut(along, 0, x.shape[along])
    return result.op("flip", axis=along) if reverse else result


@rule("TopK")
def _top_k(
    node: Node, x: Term, k: Term | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Term, Term]:
    values, indices = node.emit.outputs(
        "top_k", x, k=node.number(k), axis=axis, largest=bool(largest)
    )
    return values, indices.astype(INT64)
