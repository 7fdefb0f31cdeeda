"""Ops that apply one of NumPy's ufuncs again and again: its reduce, accumulate, reduceat and at."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import rowwise_cost
from ndwire.ops.dtypes import FLOAT16, INT64, Dtype, double_dtype
from ndwire.ops.families.reduction import share_of_ties
from ndwire.ops.record import BatchInputs, Cost, Input, Primitive, Step
from ndwire.ops.spec import (
    Spec,
    invalid,
    normalise_axis,
    require_convertible,
    require_fits,
    require_kind,
    resized,
)
from ndwire.ops.term import Term

EXTREMES = ("maximum", "minimum", "fmax", "fmin")
ASSOCIATIVE = (
    *("add", "multiply", *EXTREMES, "hypot", "logaddexp", "logaddexp2", "gcd"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor"),
)
"""The ufuncs whose operands may be grouped and ordered in any way."""
_BINARY = (
    *ASSOCIATIVE,
    *("subtract", "divide", "floor_divide", "remainder", "fmod", "power", "float_power", "lcm"),
    *("arctan2", "copysign", "nextafter", "heaviside", "ldexp", "left_shift", "right_shift"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)
_UNARY = (
    *("negative", "positive", "absolute", "fabs", "sign", "conjugate", "reciprocal", "square"),
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "spacing"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "deg2rad", "rad2deg"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh", "radians", "degrees"),
    *("floor", "ceil", "trunc", "rint", "isfinite", "isinf", "isnan", "signbit"),
    *("invert", "logical_not", "bitwise_count"),
)

_UFUNC = Attribute("ufunc", "text", "NumPy's name for it.", required=True, choices=_BINARY)
_AXIS = Attribute("axis", "int", "The axis.", default=0)
_EXTREME_NAMES = "maximum, minimum, fmax and fmin"


def loop_dtypes(ufunc: str, *dtypes: Dtype) -> tuple[Dtype, ...]:
    """Finds the dtypes that NumPy converts a ufunc's operands to, and then that of its result."""
    half = next((dtype for dtype in dtypes if dtype.kind == "V"), FLOAT16)
    stand_ins = [FLOAT16 if dtype.kind == "V" else dtype for dtype in dtypes]
    try:
        loop = getattr(np, ufunc).resolve_dtypes((*stand_ins, None))
    except TypeError:
        raise invalid(f"{ufunc} does not take {' and '.join(map(str, dtypes))}") from None
    return tuple(half if dtype == FLOAT16 else dtype for dtype in loop)


def _running_dtype(x: Spec, ufunc: str) -> Dtype:
    """Finds the dtype of a ufunc's results, which it must also take as both of its operands."""
    first, second, result = loop_dtypes(ufunc, x.dtype, x.dtype)
    if not first == second == result:
        raise invalid(f"{ufunc} of {x.dtype} gives {result}, so it cannot be repeated")
    return result


def _infer_reduce(x: Spec, *, ufunc: str, axis: int) -> Spec:
    axis = normalise_axis(axis, x)
    if not x.shape[axis]:
        raise invalid(f"x of shape {list(x.shape)} has no elements along the axis {axis}")
    return Spec(_running_dtype(x, ufunc), resized(x.shape, axis))


def _infer_accumulate(x: Spec, *, ufunc: str, axis: int) -> Spec:
    normalise_axis(axis, x)
    return Spec(_running_dtype(x, ufunc), x.shape)


def _infer_reduceat(x: Spec, indices: Spec, *, ufunc: str, axis: int) -> Spec:
    require_kind("indices", indices.dtype, "iu")
    if indices.ndim != 1:
        raise invalid(f"indices must be 1-D, but its shape is {list(indices.shape)}")
    return Spec(_running_dtype(x, ufunc), resized(x.shape, normalise_axis(axis, x), indices.size))


def _infer_at(x: Spec, indices: Spec, values: Spec | None, *, ufunc: str, axis: int) -> Spec:
    require_kind("indices", indices.dtype, "iu")
    region = resized(x.shape, normalise_axis(axis, x), *indices.shape)
    if (values is None) != (ufunc in _UNARY):
        raise invalid(f"{ufunc} takes no values" if values else f"{ufunc} needs values")
    if values:
        require_fits("values", values, region)
    result = loop_dtypes(ufunc, *[each.dtype for each in (x, values) if each])[-1]
    require_convertible("the result", result, x.dtype)
    return Spec(x.dtype, x.shape)


def _rows_cost(step: Step, x: Spec, indices: Spec | None = None) -> Cost:
    axis, count = step.attrs["axis"], indices.size if indices else 0
    rows = Spec(x.dtype, resized(x.shape, axis % x.ndim, x.shape[axis] + count))
    flops = 20 if step.attrs["ufunc"] in ("add", *EXTREMES) else 200
    cost = rowwise_cost(rows, rows.shape[axis], flops, 4 * max(step.out.dtype.itemsize, 4))
    return cost._replace(scratch=cost.scratch + 64 * count)


def _at_cost(step: Step, x: Spec, indices: Spec, values: Spec | None) -> Cost:
    region = indices.size * math.prod(resized(x.shape, step.attrs["axis"] % x.ndim))
    itemsize = max(x.dtype.itemsize, values.dtype.itemsize if values else 0, 8)
    widened = 2 * x.nbytes * (x.dtype.itemsize == 2)
    scratch = 64 * indices.size + 5 * itemsize * region + widened
    copied = 0 if step.attrs.get("overwrite") else 2 * x.nbytes
    return Cost(flops=100 * region, bytes=copied + 3 * itemsize * region, scratch=scratch)


def _require_gradient(ufunc: str, *known: str) -> None:
    if ufunc not in known:
        raise invalid(f"repeating {ufunc} has no gradient here; these do: {', '.join(known)}")


def _reduce_vjp(g: Term, out: Term, x: Term, *, ufunc: str, axis: int) -> Term:
    _require_gradient(ufunc, *EXTREMES, "hypot", "logaddexp", "logaddexp2")
    g, out = g.with_axis(axis), out.with_axis(axis)
    if ufunc in EXTREMES:
        chosen = x.equal(out).astype(g.dtype)
        # Elements that are all NaN have none chosen, and get no gradient.
        return chosen * share_of_ties(out.op("isnan").choose(0, g), chosen, (axis,))
    if ufunc == "hypot":
        return g * (x / out.nonzero_or_one())
    shifted = x - out.equal(-math.inf).choose(0, out)
    return g * shifted.op("exp" if ufunc == "logaddexp" else "exp2")


def _to_winners(op: str, g: Term, x: Term, *indices: Term, ufunc: str, axis: int) -> Term:
    """Adds each result's cotangent to the element that the result is.

    The same op, on the elements' ranks, tells which that is.
    """
    require_kind("for a gradient, x", x.dtype, "f")
    keys = x if ufunc in ("maximum", "fmax") else -x
    if ufunc in ("fmax", "fmin"):
        keys = keys.op("fmax", -math.inf)
    order = keys.op("argsort", axis=axis)
    best = order.op("argsort", axis=axis).op(op, *indices, ufunc="maximum", axis=axis)
    places = x.emit("arange", stop=x.size).reshape(x.shape).op("take_along_axis", order, axis=axis)
    winners = places.op("take_along_axis", best, axis=axis)
    zeros = g.emit("zeros", shape=x.size, dtype=g.dtype)
    return zeros.op("index_add", winners, g).reshape(x.shape)


def _accumulate_vjp(g: Term, out: Term, x: Term, *, ufunc: str, axis: int) -> Term:
    _require_gradient(ufunc, *EXTREMES)
    return _to_winners("ufunc_accumulate", g, x, ufunc=ufunc, axis=axis)


def _reduceat_vjp(g: Term, out: Term, x: Term, indices: Term, *, ufunc: str, axis: int) -> Term:
    _require_gradient(ufunc, "add", *EXTREMES)
    if ufunc in EXTREMES:
        return _to_winners("ufunc_reduceat", g, x, indices, ufunc=ufunc, axis=axis)
    if not indices.size:
        return x.zeros()
    # Spans may overlap, so each cotangent joins a running sum at its start, and leaves at its stop.
    axis, size, starts = axis % x.ndim, x.shape[axis], indices.astype(INT64)
    end = g.emit("full", size, shape=1, dtype=INT64)
    stops = starts.cut(0, 1, None).op("concat", end).op("maximum", starts + 1)
    g = g.astype(double_dtype(g.dtype))
    changes = g.emit("zeros", shape=resized(x.shape, axis, size + 1), dtype=g.dtype)
    changes = changes.op("index_add", starts, g, axis=axis).op("index_add", stops, -g, axis=axis)
    return changes.cut(axis, 0, size).op("cumulative_sum", axis=axis)


def _at_gradients(
    g: Term, out: Term, x: Term, indices: Term, values: Term, ufunc: str, axis: int
) -> Sequence[Term]:
    """Builds the gradients of x and of the values, for `multiply` or one of the extremes."""

    def taken(y: Term) -> Term:
        return y.op("take", indices, axis=axis)

    def combined(name: str, start: Term, terms: Term) -> Term:
        return start.op("ufunc_at", indices, terms, ufunc=name, axis=axis)

    if ufunc == "multiply":
        # Zeros are counted apart, so that a product can be divided by any of its factors.
        is_zero, factors = values.equal(0), values.nonzero_or_one()
        zeros = taken(combined("add", x.zeros(), is_zero))
        others = zeros.equal(is_zero).choose(taken(combined(ufunc, x, factors)) / factors, 0)
        return g * combined(ufunc, x.zeros() + 1, values).conj(), taken(g) * others.conj()
    stays, wins = x.equal(out).astype(g.dtype), values.equal(taken(out)).astype(g.dtype)
    share = g / combined("add", stays, wins).nonzero_or_one()
    return stays * share, wins * taken(share)


def _at_vjp(
    of_values: bool,
    g: Term,
    out: Term,
    x: Term,
    indices: Term,
    values: Term,
    *,
    ufunc: str,
    axis: int,
) -> Term:
    _require_gradient(ufunc, "add", "subtract", "multiply", *EXTREMES)
    if ufunc not in ("add", "subtract"):
        return _at_gradients(g, out, x, indices, values, ufunc, axis)[of_values]
    if not of_values:
        return g
    taken = g.op("take", indices, axis=axis)
    return taken if ufunc == "add" else -taken


def _batch_reduceat(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    if not batching.are_batched(step, inputs)[1]:
        return batching.reapply(step, inputs, axis=batching.past_batch(step.attrs["axis"]))
    x, indices = batching.all_batched(step, inputs, count)
    axis = step.attrs["axis"] % step.out.ndim
    size, spans = x.shape[axis + 1], indices.shape[1]
    # The items are laid end to end, each with a spare element at which its last span stops. They
    # are in reverse order, so that the span from a spare element is only that element.
    rows = x.resize(axis + 1, size + 1).cut(0, None, None, -1).move(0, axis)
    before, after = rows.shape[:axis], rows.shape[axis + 2 :]
    starts = x.emit("ravel_index", batching.without_wrapping(indices, size), shape=size)
    starts = starts.op("concat", x.emit("full", size, shape=(count, 1), dtype=INT64), axis=1)
    starts += (x.emit("arange", start=count - 1, stop=-1, step=-1) * (size + 1)).with_axis(1)
    joined = rows.reshape((*before, count * (size + 1), *after))
    (out,) = batching.reapply(step, [joined, starts.flatten()], axis=axis)
    return [out.reshape((*before, count, spans + 1, *after)).cut(axis + 1, 0, spans).move(axis, 0)]


OPS = (
    Primitive(
        "ufunc_reduce",
        "Combines the elements along an axis with a ufunc, from the first to the last.",
        "No elements are an error. It has a gradient for hypot, logaddexp, logaddexp2, "
        f"{_EXTREME_NAMES}.",
        inputs=(Input("x", "A tensor with at least one axis.", vjp=_reduce_vjp),),
        attributes=(_UFUNC, _AXIS),
        infer=_infer_reduce,
        cost=_rows_cost,
        batching=batching.ALONG_AXIS,
        widens=True,
        returns_new_memory=True,
    ),
    Primitive(
        "ufunc_accumulate",
        "The running result of a ufunc along an axis.",
        f"It has a gradient for {_EXTREME_NAMES}, which goes to the last of equal elements.",
        inputs=(Input("x", "A tensor with at least one axis.", vjp=_accumulate_vjp),),
        attributes=(_UFUNC, _AXIS),
        infer=_infer_accumulate,
        cost=_rows_cost,
        batching=batching.ALONG_AXIS,
        widens=True,
        returns_new_memory=True,
    ),
    Primitive(
        "ufunc_reduceat",
        "Combines the elements from each index up to the next with a ufunc.",
        "The last span reaches the end of the axis. An index that is not below the next gives its "
        f"own element. It has a gradient for add, {_EXTREME_NAMES}.",
        inputs=(
            Input("x", "A tensor with at least one axis.", vjp=_reduceat_vjp),
            Input("indices", "1-D integers. One that is negative or out of range is an error."),
        ),
        attributes=(_UFUNC, _AXIS),
        infer=_infer_reduceat,
        cost=_rows_cost,
        batching=_batch_reduceat,
        returns_new_memory=True,
    ),
    Primitive(
        "ufunc_at",
        "x with a ufunc applied to the elements at indices along an axis.",
        "Where an index repeats, the ufunc is applied each time, in order, and each result is "
        "converted to x's dtype. An index that is out of range is an error. It has a gradient for "
        f"add, subtract, multiply, {_EXTREME_NAMES}.",
        inputs=(
            Input("x", "A tensor with at least one axis.", vjp=partial(_at_vjp, False)),
            Input("indices", "Integers of any shape. Negative ones count from the end."),
            Input(
                "values",
                "A binary ufunc's second operands. They broadcast to what `take` would give.",
                optional=True,
                vjp=partial(_at_vjp, True),
            ),
        ),
        attributes=(
            Attribute("ufunc", "text", _UFUNC.doc, required=True, choices=(*_BINARY, *_UNARY)),
            _AXIS,
        ),
        infer=_infer_at,
        cost=_at_cost,
        batching=batching.AT_INDICES,
        updates=True,
    ),
)
