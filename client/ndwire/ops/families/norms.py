"""Norms of vectors and of matrices."""

import math

from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import inexact_dtype, real_dtype
from ndwire.ops.families.reduction import AXES, KEEPDIMS, reduced_count, root
from ndwire.ops.record import Composite, X
from ndwire.ops.spec import Shape, invalid, require_matrices
from ndwire.ops.term import Term


def _norm(x: Term, axis: Shape | None, keepdims: bool, order: float) -> Term:
    if order == 2:
        return root(x.squared_magnitude().sum(axis, keepdims))
    if order == 1 or (order == math.inf and not reduced_count(x, axis)):
        return abs(x).sum(axis, keepdims)
    if math.isinf(order):
        return abs(x).op("max" if order > 0 else "min", axis=axis, keepdims=keepdims)
    if not order:
        return x.op("isnan").choose(1, abs(x).op("sign")).sum(axis, keepdims)
    sizes = abs(x)
    # Below 1, the power's slope at 0 is infinite.
    powers = (
        sizes.equal(0).choose(0, sizes.nonzero_or_one() ** order) if 0 < order < 1 else sizes**order
    )
    total = powers.sum(axis, keepdims)
    return root(total, order) if order > 0 else total ** (1 / order)


def _vector_norm(x: Term, *, axis: Shape | None, keepdims: bool, ord: float) -> Term:
    if math.isnan(ord):
        raise invalid("ord must not be NaN")
    dtype = inexact_dtype(x.dtype)
    return _norm(x.astype(dtype).widen(), axis, keepdims, ord).astype(real_dtype(dtype))


def _matrix_norm(x: Term, *, keepdims: bool, ord: str) -> Term:
    require_matrices("x", x)
    dtype = inexact_dtype(x.dtype)
    wide = x.astype(dtype).widen()
    if ord == "fro":
        norm = _norm(wide, (-2, -1), False, 2)
    else:
        axis = -2 if ord in ("1", "-1") else -1
        parts = wide.op("svdvals") if ord in ("nuc", "2", "-2") else abs(wide).sum(axis)
        order = 1 if ord == "nuc" else math.copysign(math.inf, float(ord))
        norm = _norm(parts, (-1,), False, order)
    return norm.reshape(x.shape[:-2] + (1, 1) * keepdims).astype(real_dtype(dtype))


_MATRIX_ORDERS = ("fro", "nuc", "1", "-1", "2", "-2", "inf", "-inf")

OPS = (
    Composite(
        "vector_norm",
        "sum(abs(x) ** ord) ** (1 / ord) along axes.",
        "inf and -inf give the largest and smallest magnitude, and 0 counts the non-zero elements. "
        "The gradient at a norm of 0 is 0.",
        (X,),
        _vector_norm,
        attributes=(AXES, KEEPDIMS, Attribute("ord", "float", "The order.", 2.0)),
    ),
    Composite(
        "matrix_norm",
        "A norm of each matrix.",
        "fro is the 2-norm of the elements, and nuc is the sum of the singular values. 1, 2 and "
        "inf are the largest column sum, singular value and row sum. Their negatives are the "
        "smallest.",
        (X,),
        _matrix_norm,
        attributes=(KEEPDIMS, Attribute("ord", "text", "The norm.", "fro", choices=_MATRIX_ORDERS)),
    ),
)
