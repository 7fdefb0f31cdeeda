"""Running totals along an axis, and the differences that undo them."""

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import rowwise_cost
from ndwire.ops.dtypes import Dtype, double_dtype
from ndwire.ops.families.reduction import (
    TOTAL_DTYPE,
    TOTALS,
    or_quotient,
    times_unless_zero,
    total_dtype,
)
from ndwire.ops.record import Composite, Cost, Input, Primitive, Step, VjpRule, X
from ndwire.ops.spec import Spec, invalid, normalise_axis, resized
from ndwire.ops.term import Term

# Each order is three steps of the graph.
_MAX_ORDER = 4096


def _infer(x: Spec, *, axis: int | None, dtype: Dtype | None, include_initial: bool) -> Spec:
    if axis is None and x.ndim != 1:
        raise invalid(f"axis is required unless x is 1-D, and its shape is {list(x.shape)}")
    axis = normalise_axis(axis or 0, x)
    return Spec(total_dtype(x, dtype), resized(x.shape, axis, x.shape[axis] + include_initial))


def _cost(step: Step, x: Spec) -> Cost:
    return rowwise_cost(
        x, x.shape[step.attrs["axis"] or 0], 200, 32 if step.out.dtype.kind == "c" else 16
    )


def _suffix_sums(x: Term, axis: int) -> Term:
    """Sums each element with those after it."""
    return x.op("flip", axis=axis).op("cumulative_sum", axis=axis).op("flip", axis=axis)


def _sum_vjp(
    g: Term, out: Term, x: Term, *, axis: int | None, dtype: object, include_initial: bool
) -> Term:
    return _suffix_sums(g.cut(axis or 0, int(include_initial), None), axis or 0)


def _prod_vjp(
    g: Term, out: Term, x: Term, *, axis: int | None, dtype: object, include_initial: bool
) -> Term:
    """Differentiates a running product, as `before[i] * s[i]`.

    `before[i]` is the product of the elements before i, and `s[i] = g[i] + x[i + 1] * s[i + 1]`.
    The recurrence is solved by doubling its reach. Nothing is divided unless that leaves the range
    of doubles, so zeros need no care.
    """
    axis, x = axis or 0, x.conj().astype(double_dtype(x.dtype))
    size = x.shape[axis]

    def ahead(y: Term, distance: int) -> Term:
        return y.cut(axis, distance, None).resize(axis, size)

    total, factor, reach = g.cut(axis, int(include_initial), None), ahead(x, 1), 1
    while reach < size:
        total = total + times_unless_zero(ahead(total, reach), factor)
        factor, reach = factor * ahead(factor, reach), 2 * reach
    before = x.op("cumulative_prod", axis=axis, include_initial=True)
    terms = times_unless_zero(g.cut(axis, int(include_initial), None), before.cut(axis, 1, None))
    gradient = times_unless_zero(total, before.cut(axis, 0, -1))
    return or_quotient(gradient, _suffix_sums(terms, axis), x)


def _diff(x: Term, prepend: Term | None, append: Term | None, *, axis: int, n: int) -> Term:
    axis = normalise_axis(axis, x)
    if not 0 <= n <= _MAX_ORDER:
        raise invalid(f"n must be from 0 to {_MAX_ORDER}, not {n}")
    if n and (prepend or append):
        edge = resized(x.shape, axis, 1)
        parts = [part if part.ndim else part.expand(edge) for part in (prepend, x, append) if part]
        x = x.emit("concat", *parts, axis=axis)
    difference = "not_equal" if x.dtype.kind == "b" else "subtract"
    dtype, x = x.dtype, x.widen() if n > 1 else x
    for _ in range(min(n, x.shape[axis])):
        x = x.cut(axis, 1, None).op(difference, x.cut(axis, 0, -1))
    return x.astype(dtype)


def _cumulative(name: str, summary: str, vjp: VjpRule) -> Primitive:
    """Makes the record of a running sum or product."""
    return Primitive(
        name,
        summary,
        TOTALS,
        inputs=(Input("x", "A tensor with at least one axis.", vjp=vjp),),
        infer=_infer,
        cost=_cost,
        widens=True,
        attributes=(
            Attribute("axis", "int", "It may be unset if x is 1-D."),
            TOTAL_DTYPE,
            Attribute(
                "include_initial", "bool", "Start with the total of no elements.", default=False
            ),
        ),
        batching=batching.ALONG_AXIS,
        returns_new_memory=True,
    )


OPS = (
    _cumulative("cumulative_sum", "The running sum.", _sum_vjp),
    _cumulative("cumulative_prod", "The running product.", _prod_vjp),
    Composite(
        "diff",
        "Each element less the one before it.",
        "For bool, whether the two differ.",
        inputs=(
            X,
            Input("prepend", "Joined to x's start first.", optional=True, flows=True),
            Input("append", "Joined to x's end first.", optional=True, flows=True),
        ),
        expand=_diff,
        attributes=(
            Attribute("axis", "int", "The axis.", default=-1),
            Attribute("n", "int", "How many times to take differences.", default=1),
        ),
    ),
)
