"""Ops that combine elements along axes."""

import math
from collections.abc import Callable
from functools import partial

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import rowwise_cost
from ndwire.ops.dtypes import (
    BOOL,
    INT64,
    UINT64,
    Dtype,
    double_dtype,
    inexact_dtype,
    is_inexact,
    real_dtype,
)
from ndwire.ops.families.elementwise import REAL
from ndwire.ops.record import Composite, Cost, Input, Layout, Primitive, Step, VjpRule
from ndwire.ops.spec import Shape, Spec, invalid, normalise_axes, require_convertible, require_kind
from ndwire.ops.term import Term

AXES = Attribute("axis", "ints", "The axes to reduce: all if unset, none if empty.")
KEEPDIMS = Attribute("keepdims", "bool", "Keep each reduced axis, with size 1.", default=False)
TOTAL_DTYPE = Attribute("dtype", "dtype", "The result's dtype, in place of the usual one.")
TOTALS = (
    "Signed integers and bool give int64, and unsigned integers give uint64. Floats are "
    "accumulated in double precision and rounded once."
)


def reduced_axes(x: Spec, axis: Shape | int | None) -> Shape:
    """Checks an `axis` attribute, and lists its axes from the front: all of x's if it is unset."""
    if axis is None:
        return tuple(range(x.ndim))
    return normalise_axes([axis] if isinstance(axis, int) else axis, x, "axis")


def reduced_shape(x: Spec, axes: Shape, keepdims: bool = True) -> Shape:
    """Gives x's shape with the reduced axes at size 1, or left out."""
    if keepdims:
        return tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return tuple([size for axis, size in enumerate(x.shape) if axis not in axes])


def reduced_count(x: Spec, axis: Shape | int | None) -> int:
    """Counts the elements that are combined into each result."""
    return math.prod(x.shape[each] for each in reduced_axes(x, axis))


def total_dtype(x: Spec, dtype: Dtype | None) -> Dtype:
    """Picks the dtype of a sum or product: the one asked for, or x's with integers widened."""
    if dtype is None:
        return {"b": INT64, "i": INT64, "u": UINT64}.get(x.dtype.kind, x.dtype)
    require_convertible("x", x.dtype, dtype)
    return dtype


def degrees_of_freedom(count: int, correction: float) -> float:
    """Computes the divisor of a variance, or NaN if that is not positive."""
    return count - correction if count > max(correction, 0) else math.nan


def _infer(dtype: Dtype, x: Spec, axis: Shape | int | None, keepdims: bool) -> Spec:
    return Spec(dtype, reduced_shape(x, reduced_axes(x, axis), keepdims))


def _infer_total(x: Spec, *, axis: Shape | None, keepdims: bool, dtype: Dtype | None) -> Spec:
    return _infer(total_dtype(x, dtype), x, axis, keepdims)


def _infer_extreme(x: Spec, *, axis: Shape | int | None, keepdims: bool) -> Spec:
    require_kind("x", x.dtype, REAL)
    if not reduced_count(x, axis):
        raise invalid(f"x of shape {list(x.shape)} has no elements to choose from")
    return _infer(x.dtype, x, axis, keepdims)


def may_leave_range(name: str, x: Dtype, out: Dtype) -> bool:
    """Says whether a reduction's running total may overflow or underflow in double precision."""
    return is_inexact(out) and (
        name == "prod" or (name in ("sum", "mean") and x == double_dtype(x))
    )


def _retry_scratch(step: Step, x: Spec) -> int:
    """Bounds the scratch space of a reduction's second try, on rescaled values.

    That rescales a block on each core, and a core takes at least 2 MiB and one result.
    """
    if not may_leave_range(step.op.name, x.dtype, step.out.dtype):
        return 0
    cores = max(min(x.nbytes >> 21, step.out.size), 1)
    each = (6 if step.op.name == "prod" else 3) * double_dtype(step.out.dtype).itemsize
    return min(each * min(x.size, cores << 16), 32 << 20)


def _cost(step: Step, x: Spec) -> Cost:
    out = step.out
    return Cost(
        flops=x.size,
        bytes=x.nbytes + out.nbytes,
        # Each core holds a tile of totals and one of terms, in double precision.
        scratch=min(32 * out.size, 32 << 20) + _retry_scratch(step, x),
    )


def _search_cost(step: Step, x: Spec) -> Cost:
    axis = step.attrs["axis"]
    # NumPy copies rows that are not contiguous, and half precision is widened.
    copies = axis not in (None, -1, x.ndim - 1) or x.dtype.itemsize == 2
    return rowwise_cost(x, reduced_count(x, axis), 1, 8 * copies)._replace(bytes=x.nbytes)


def powers_cost(step: Step, x: Spec, flops: int = 4) -> Cost:
    """Prices a reduction that works on a copy of each block, as one that sums powers does."""
    cost = _cost(step, x)
    return cost._replace(flops=flops * x.size, scratch=cost.scratch + min(64 * x.size, 8 << 20))


def with_kept_axes(reduced: Term, x: Term, axis: Shape | None) -> Term:
    """Restores the reduced axes, at size 1, so that a result broadcasts against x."""
    return reduced.reshape(reduced_shape(x, reduced_axes(x, axis)))


def zero_if_unused(gradient: Term, g: Term, out: Term) -> Term:
    """Zeroes a reduction's gradient where the result is not finite and its cotangent is 0.

    A zero cotangent alone does not mask, since a second derivative may flow through it.
    """
    return g.op("logical_or", out.op("isfinite")).choose(gradient, 0)


def times_unless_zero(g: Term, factor: Term) -> Term:
    """Multiplies g by a factor, but keeps each zero of g even where the factor is not finite."""
    return g * factor.op("isfinite").op("logical_or", g).choose(factor, 0)


def or_quotient(product: Term, total: Term, x: Term) -> Term:
    """Replaces a product that leaves x out by `total / x`, where it may have left the range."""
    # A number over itself is NaN just if it is 0 or not finite.
    is_lost = (product / product).op("isnan") > (x / x).op("isnan")
    return is_lost.choose(total / is_lost.choose(x, 1), product)


def _sum_vjp(g: Term, out: Term, x: Term, *, axis: Shape | None, **attrs: object) -> Term:
    return with_kept_axes(g, x, axis).expand(x.shape)


def _mean_vjp(g: Term, out: Term, x: Term, *, axis: Shape | None, keepdims: bool) -> Term:
    return _sum_vjp(g.widen() / reduced_count(x, axis), out, x, axis=axis)


def product_of_others(rows: Term) -> Term:
    """Multiplies, for each element of a row, all the others, with no division to fail at zero."""

    def running(y: Term) -> Term:
        # Either half may leave single precision's range when the whole does not.
        return y.op("cumulative_prod", axis=-1, dtype=double_dtype(y.dtype), include_initial=True)

    return running(rows).cut(-1, 0, -1) * running(rows.op("flip", axis=-1)).cut(-1, -2, None, -1)


def _prod_vjp(g: Term, out: Term, x: Term, *, axis: Shape | None, **attrs: object) -> Term:
    axes = reduced_axes(x, axis)
    order = [*(each for each in range(x.ndim) if each not in axes), *axes]
    moved = x.permute(order)
    others = product_of_others(
        moved.reshape([*reduced_shape(x, axes, False), reduced_count(x, axis)])
    )
    others = others.reshape(moved.shape).permute([order.index(each) for each in range(x.ndim)])
    others = or_quotient(others, with_kept_axes(out, x, axis), x)
    return times_unless_zero(with_kept_axes(g, x, axis), others.conj())


def share_of_ties(g: Term, chosen: Term, axis: Shape | None) -> Term:
    """Divides g equally among the elements that `chosen` marks with 1."""
    # A NaN equals no element, so its count is 0. That must not spoil a zero cotangent.
    return g / chosen.sum(axis, keepdims=True).op("maximum", g.equal(0))


def _extreme_vjp(g: Term, out: Term, x: Term, *, axis: Shape | None, keepdims: bool) -> Term:
    g = with_kept_axes(g, x, axis).widen()
    chosen = x.equal(with_kept_axes(out, x, axis)).astype(g.dtype)
    return chosen * share_of_ties(g, chosen, axis)


def _dispersion_vjp(
    is_std: bool,
    g: Term,
    out: Term,
    x: Term,
    *,
    axis: Shape | None,
    keepdims: bool,
    correction: float,
) -> Term:
    g, out = with_kept_axes(g, x, axis), with_kept_axes(out, x, axis)
    divisor = degrees_of_freedom(reduced_count(x, axis), correction)
    # A deviation may be up to twice the largest float.
    halves = x * 0.5 - x.op("mean", axis=axis, keepdims=True) * 0.5
    if is_std:
        halves = halves / out.equal(0).choose(math.inf, out)
    gradient = zero_if_unused(halves * (g * ((2 if is_std else 4) / divisor)), g, out)
    # This takes out the mean's rounding error, which may be large beside the deviations.
    return gradient - gradient.op("mean", axis=axis, keepdims=True)


def _dispersion(name: str, summary: str) -> Primitive:
    """Makes the record of `var` or `std`."""

    def infer(x: Spec, *, axis: Shape | None, keepdims: bool, correction: float) -> Spec:
        return _infer(real_dtype(inexact_dtype(x.dtype)), x, axis, keepdims)

    doc = "The divisor is the count less `correction`. Unless that is positive, it gives NaN."
    inputs = (Input("x", "A tensor.", vjp=partial(_dispersion_vjp, name == "std")),)
    correction = Attribute("correction", "float", "1 gives the sample estimate.", default=0.0)
    attributes = (AXES, KEEPDIMS, correction)
    return Primitive(
        name,
        summary,
        doc,
        inputs=inputs,
        infer=infer,
        cost=powers_cost,
        widens=True,
        attributes=attributes,
        batching=batching.REDUCTION,
        returns_new_memory=True,
    )


def _reduction(
    name: str, summary: str, doc: str, *, infer: Callable[..., Spec], vjp: VjpRule | None = None
) -> Primitive:
    """Makes the record of an op that combines x's elements along the axes in `axis`."""
    attributes = (AXES, KEEPDIMS, TOTAL_DTYPE)[: 3 if infer is _infer_total else 2]
    inputs = (Input("x", "A tensor.", vjp=vjp),)
    widens = vjp is _prod_vjp
    return Primitive(
        name,
        summary,
        doc,
        inputs=inputs,
        infer=infer,
        cost=_cost,
        widens=widens,
        attributes=attributes,
        batching=batching.REDUCTION,
        returns_new_memory=True,
    )


def _arg_extreme(name: str, which: str) -> Primitive:
    """Makes the record of `argmax` or `argmin`."""
    return Primitive(
        name,
        f"The index of the first {which} element, or of the first NaN.",
        inputs=(Input("x", "A real tensor."),),
        infer=lambda x, **attrs: Spec(INT64, _infer_extreme(x, **attrs).shape),
        cost=_search_cost,
        layout=Layout.DENSE,
        attributes=(Attribute("axis", "int", "If unset, x is taken as flat."), KEEPDIMS),
        batching=batching.ALONG_AXIS,
        returns_new_memory=True,
    )


_EXTREME = "NaN gives NaN, and no elements are an error. Equal elements share the gradient."

OPS = (
    _reduction("sum", "Adds up elements.", TOTALS, infer=_infer_total, vjp=_sum_vjp),
    _reduction("prod", "Multiplies elements.", TOTALS, infer=_infer_total, vjp=_prod_vjp),
    _reduction(
        "mean",
        "The arithmetic mean.",
        "Integers and bool give float64. No elements give NaN.",
        infer=lambda x, **attrs: _infer(inexact_dtype(x.dtype), x, **attrs),
        vjp=_mean_vjp,
    ),
    _dispersion("var", "The variance."),
    _dispersion("std", "The standard deviation."),
    _reduction("max", "The largest element.", _EXTREME, infer=_infer_extreme, vjp=_extreme_vjp),
    _reduction("min", "The smallest element.", _EXTREME, infer=_infer_extreme, vjp=_extreme_vjp),
    _arg_extreme("argmax", "largest"),
    _arg_extreme("argmin", "smallest"),
    _reduction("all", "Whether every element is non-zero.", "", infer=partial(_infer, BOOL)),
    _reduction("any", "Whether any element is non-zero.", "", infer=partial(_infer, BOOL)),
    Composite(
        "count_nonzero",
        "Counts the non-zero elements.",
        inputs=(Input("x", "A tensor."),),
        expand=lambda x, **attrs: x.astype(BOOL).sum(**attrs),
        attributes=(AXES, KEEPDIMS),
    ),
)
