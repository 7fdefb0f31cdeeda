"""Ops that split a float into its mantissa and exponent, and put those together."""

from functools import partial

from ndwire.ops import batching
from ndwire.ops.costs import blockwise_cost
from ndwire.ops.dtypes import DTYPES, INT64
from ndwire.ops.families.elementwise import INTEGER, REAL, floating
from ndwire.ops.record import Input, Output, Primitive
from ndwire.ops.spec import Spec, broadcast, require_kind
from ndwire.ops.term import Term


def _infer_ldexp(x1: Spec, x2: Spec) -> Spec:
    require_kind("x1", x1.dtype, REAL)
    require_kind("x2", x2.dtype, INTEGER)
    return Spec(floating(x1.dtype), broadcast(x1.shape, x2.shape, "x1 and x2"))


def _infer_frexp(x: Spec) -> tuple[Spec, Spec]:
    require_kind("x", x.dtype, REAL)
    return Spec(floating(x.dtype), x.shape), Spec(DTYPES["int32"], x.shape)


def _frexp_vjp(g: tuple[Term, None], out: tuple[Term, Term], x: Term) -> Term:
    return g[0].op("ldexp", -out[1].astype(INT64))


OPS = (
    Primitive(
        "ldexp",
        "x1 * 2 ** x2, without overflow in the power.",
        inputs=(
            Input("x1", "A real tensor.", vjp=lambda g, out, x1, x2: g.op("ldexp", x2)),
            Input("x2", "Integers that broadcast with x1."),
        ),
        infer=_infer_ldexp,
        cost=partial(blockwise_cost, flops=20),
        batching=batching.ELEMENTWISE,
        is_elementwise=True,
        returns_new_memory=True,
    ),
    Primitive(
        "frexp",
        "Splits x into mantissa * 2 ** exponent.",
        "Zero, an infinity or NaN is its own mantissa, with the exponent 0.",
        inputs=(Input("x", "A real tensor.", vjp=_frexp_vjp),),
        outputs=(
            Output("mantissa", "Its magnitude is at least 0.5, and below 1."),
            Output("exponent", "int32.", constant=True),
        ),
        infer=_infer_frexp,
        cost=partial(blockwise_cost, flops=20),
        batching=batching.ELEMENTWISE,
        returns_new_memory=True,
    ),
)
