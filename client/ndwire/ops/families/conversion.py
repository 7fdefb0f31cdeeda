"""Ops that convert each element, or pick it from their operands."""

import numpy as np

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import blockwise_cost, streaming_cost
from ndwire.ops.dtypes import Dtype, outranks, real_dtype
from ndwire.ops.families.elementwise import REAL, elementwise
from ndwire.ops.record import Composite, Input, Primitive, X, passthrough
from ndwire.ops.spec import Spec, broadcast_all, require_convertible, require_kind, result_dtype
from ndwire.ops.term import Term


def _infer_astype(x: Spec, *, dtype: Dtype) -> Spec:
    require_convertible("x", x.dtype, dtype)
    return Spec(dtype, x.shape)


def _infer_where(condition: Spec, x1: Spec, x2: Spec) -> Spec:
    shape = broadcast_all([condition.shape, x1.shape, x2.shape], "condition, x1 and x2")
    return Spec(result_dtype(x1, x2), shape, condition.weak and x1.weak and x2.weak)


def _clip(x: Term, low: Term | None, high: Term | None) -> Term:
    require_kind("x", x.dtype, REAL)
    for name, bound in (("maximum", low), ("minimum", high)):
        if bound is None:
            continue
        if x.dtype.kind in "iu" and bound.dtype.kind in "iu":
            # A bound that x's dtype cannot hold must not wrap.
            own, limits = np.iinfo(bound.dtype), np.iinfo(x.dtype)
            bound = bound.astype(bound.dtype).op("maximum", max(own.min, limits.min))
            bound = bound.op("minimum", min(own.max, limits.max))
        x = x.op(name, bound if outranks(bound.dtype, x.dtype) else bound.astype(x.dtype))
    return x


OPS = (
    Primitive(
        "astype",
        "Converts to another dtype.",
        "Floats are truncated toward zero to make integers. NaN, or a float outside the integer's "
        "range, gives an unspecified value that may differ between devices. A complex tensor "
        "converts only to complex or bool.",
        inputs=(Input("x", "A tensor.", vjp=passthrough),),
        infer=_infer_astype,
        cost=streaming_cost,
        attributes=(Attribute("dtype", "dtype", "The result's dtype.", required=True),),
        batching=batching.ELEMENTWISE,
        is_elementwise=True,
    ),
    elementwise(
        "conj",
        "The complex conjugate.",
        ufunc=False,
        returns_new_memory=False,
        x=lambda g, *_: g.conj(),
    ),
    elementwise(
        "real",
        "The real part.",
        result=real_dtype,
        ufunc=False,
        returns_new_memory=False,
        x=passthrough,
    ),
    elementwise(
        "imag",
        "The imaginary part, which is 0 for a real tensor.",
        result=real_dtype,
        ufunc=False,
        x=lambda g, *_: g * 1j,
    ),
    Primitive(
        "where",
        "x1 where the condition is non-zero, and x2 elsewhere.",
        "The three broadcast.",
        inputs=(
            Input("condition", "A tensor."),
            Input("x1", "A tensor or scalar.", vjp=lambda g, out, mask, *_: mask.choose(g, 0)),
            Input("x2", "A tensor or scalar.", vjp=lambda g, out, mask, *_: mask.choose(0, g)),
        ),
        infer=_infer_where,
        cost=blockwise_cost,
        batching=batching.ELEMENTWISE,
        is_elementwise=True,
        is_selection=True,
        returns_new_memory=True,
    ),
    Composite(
        "clip",
        "Limits each element to a range.",
        "The result has x's dtype, unless a bound is of a higher kind, such as a float for "
        "integers. NaN in any input gives NaN.",
        inputs=(
            X,
            Input("min", "The lower bound.", optional=True, flows=True),
            Input("max", "The upper bound.", optional=True, flows=True),
        ),
        expand=_clip,
    ),
)
