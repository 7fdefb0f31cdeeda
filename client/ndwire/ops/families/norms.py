"""Norms of vectors and of matrices."""

import math

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import float_limits, inexact_dtype, real_dtype
from ndwire.ops.families.reduction import (
    AXES,
    KEEPDIMS,
    powers_cost,
    reduced_axes,
    reduced_count,
    reduced_shape,
    share_of_ties,
    with_kept_axes,
    zero_if_unused,
)
from ndwire.ops.record import Composite, Cost, Input, Primitive, Step, X
from ndwire.ops.spec import Shape, Spec, invalid, require_matrices
from ndwire.ops.term import Term


def _infer(x: Spec, *, axis: Shape | None, keepdims: bool, ord: float) -> Spec:
    if math.isnan(ord):
        raise invalid("ord must not be NaN")
    if ord == -math.inf and not reduced_count(x, axis):
        raise invalid(f"x of shape {list(x.shape)} has no elements to choose from")
    shape = reduced_shape(x, reduced_axes(x, axis), keepdims)
    return Spec(real_dtype(inexact_dtype(x.dtype)), shape)


def _cost(step: Step, x: Spec) -> Cost:
    return powers_cost(step, x, 2 if abs(step.attrs["ord"]) in (0, 1, 2, math.inf) else 200)


def _euclidean_vjp(g: Term, out: Term, x: Term, axis: Shape | None) -> Term:
    """Computes `g * x / out`, normalising twice, since out may have overflowed or be subnormal."""
    limits = float_limits(out.dtype)
    scale = out.op("stop_gradient").op("maximum", float(limits.tiny))
    direction = zero_if_unused(x / scale.op("minimum", float(limits.max)), g, out)
    length = direction.op("vector_norm", axis=axis, keepdims=True)
    # Dividing by 1 instead would give a zero vector a huge second derivative.
    return direction * (g / length.equal(0).choose(math.inf, length))


def _power_vjp(g: Term, out: Term, x: Term, order: float) -> Term:
    """Computes `g * sign(x) * (|x| / out) ** (order - 1)`, with every intermediate in range."""
    sizes = abs(x)
    if order < 1:
        # The power's slope at 0 is infinite. Adding to the zeros is faster than `where`.
        sizes = sizes + sizes.equal(0)
    if order < 0:
        slopes = (out / sizes) ** (1 - order)
    elif order < 2:
        slopes = sizes ** (order - 1) / out.nonzero_or_one() ** (order - 1)
    else:
        slopes = (sizes / out.nonzero_or_one()) ** (order - 1)
    return g * x.op("sign") * slopes


def _extreme_vjp(g: Term, out: Term, x: Term, axis: Shape | None) -> Term:
    """Shares g among the elements whose magnitude is the norm, for an order of inf or -inf."""
    chosen = abs(x).equal(out)
    share = share_of_ties(g, chosen.astype(g.dtype), axis)
    gradient = chosen.choose(x.op("sign"), 0) * share
    # Unlike a real infinity, a complex one may have no sign.
    return zero_if_unused(gradient, g, out) if x.is_complex else gradient


def _vjp(g: Term, out: Term, x: Term, *, axis: Shape | None, keepdims: bool, ord: float) -> Term:
    if not ord or not x.size:
        return x.zeros()
    g, out = with_kept_axes(g, x, axis), with_kept_axes(out, x, axis)
    if ord == 2:
        return _euclidean_vjp(g, out, x, axis)
    if math.isinf(ord):
        return _extreme_vjp(g, out, x, axis)
    return zero_if_unused(g * x.op("sign") if ord == 1 else _power_vjp(g, out, x, ord), g, out)


def _matrix_norm(x: Term, *, keepdims: bool, ord: str) -> Term:
    require_matrices("x", x)
    dtype = inexact_dtype(x.dtype)
    wide = x.astype(dtype).widen()
    if ord == "fro":
        norm = wide.op("vector_norm", axis=(-2, -1))
    else:
        axis = -2 if ord in ("1", "-1") else -1
        parts = (
            wide.op("svdvals")
            if ord in ("nuc", "2", "-2")
            else wide.op("vector_norm", axis=axis, ord=1)
        )
        order = 1 if ord == "nuc" else math.copysign(math.inf, float(ord))
        norm = parts.op("vector_norm", axis=-1, ord=order)
    return norm.reshape(x.shape[:-2] + (1, 1) * keepdims).astype(real_dtype(dtype))


_MATRIX_ORDERS = ("fro", "nuc", "1", "-1", "2", "-2", "inf", "-inf")

OPS = (
    Primitive(
        "vector_norm",
        "sum(abs(x) ** ord) ** (1 / ord) along axes.",
        "inf and -inf give the largest and smallest magnitude, and 0 counts the non-zero elements. "
        "The gradient at a norm of 0 is 0.",
        inputs=(Input("x", "A tensor.", vjp=_vjp),),
        infer=_infer,
        cost=_cost,
        widens=True,
        attributes=(AXES, KEEPDIMS, Attribute("ord", "float", "The order.", default=2.0)),
        batching=batching.REDUCTION,
        returns_new_memory=True,
    ),
    Composite(
        "matrix_norm",
        "A norm of each matrix.",
        "fro is the 2-norm of the elements, and nuc is the sum of the singular values. 1, 2 and "
        "inf are the largest column sum, singular value and row sum. Their negatives are the "
        "smallest.",
        inputs=(X,),
        expand=_matrix_norm,
        attributes=(
            KEEPDIMS,
            Attribute("ord", "text", "The norm.", default="fro", choices=_MATRIX_ORDERS),
        ),
    ),
)
