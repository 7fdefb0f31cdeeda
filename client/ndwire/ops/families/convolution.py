"""Convolution along the last axis."""

import math

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import workspace_bytes
from ndwire.ops.dtypes import is_inexact, working_dtype
from ndwire.ops.record import Cost, Input, Primitive, Step
from ndwire.ops.spec import Spec, broadcast, invalid, result_dtype
from ndwire.ops.term import Term

TERM_BYTES = 80
"""The most temporary bytes for each product, where a block of them is laid out in memory."""


def _infer(x1: Spec, x2: Spec, *, start: int, size: int | None) -> Spec:
    for name, x in (("x1", x1), ("x2", x2)):
        if not x.ndim:
            raise invalid(f"{name} is 0-d, and needs at least one axis")
    if size is None:
        size = max(x1.shape[-1] + x2.shape[-1] - 1 - start, 0)
    if size < 0:
        raise invalid(f"size must be 0 or more, not {size}")
    batch = broadcast(x1.shape[:-1], x2.shape[:-1], "the batch axes of x1 and x2")
    return Spec(result_dtype(x1, x2), (*batch, size))


def _cost(step: Step, x1: Spec, x2: Spec) -> Cost:
    out, taps = step.out, min(x1.shape[-1], x2.shape[-1])
    working = working_dtype(out.dtype)
    # Each result is one dot product, which reuses less than a matrix product does.
    effort = (32 if working.kind == "c" else 8) if is_inexact(working) else 60
    copies = (x1.size + x2.size) * working.itemsize
    block = TERM_BYTES * max(min(out.size * taps, 1 << 17), taps)
    # A GPU has one kernel for real numbers, and gathers the terms of others block by block.
    work_per_launch = 1 << (32 if working.kind in "iuf" else 21)
    return Cost(
        double_flops=effort * out.size * (taps + 16),
        bytes=2 * copies + out.nbytes,
        launches=10 * math.ceil(out.size * taps / work_per_launch),
        scratch=copies + workspace_bytes(out.size, block),
    )


def _gradient(g: Term, x: Term, other: Term, start: int) -> Term:
    """Correlates g with the other operand, over the positions of x."""
    mirrored = other.conj().cut(-1, None, None, -1)
    return g.op("convolve", mirrored, start=other.shape[-1] - 1 - start, size=x.shape[-1])


def _x1_vjp(g: Term, out: Term, x1: Term, x2: Term, *, start: int, size: int | None) -> Term:
    return _gradient(g, x1, x2, start)


def _x2_vjp(g: Term, out: Term, x1: Term, x2: Term, *, start: int, size: int | None) -> Term:
    return _gradient(g, x2, x1, start)


OPS = (
    Primitive(
        "convolve",
        "The discrete convolution of two signals, along their last axes.",
        "`out[k] = sum(x1[i] * x2[start + k - i])`, over each i that is within both. The other "
        "axes broadcast. The sums are direct, so integers are exact and wrap on overflow, and a "
        "NaN reaches only the results that it is a term of. Half precision is summed in float32.",
        inputs=(
            Input("x1", "A signal, or a stack of them.", vjp=_x1_vjp),
            Input("x2", "Another.", vjp=_x2_vjp),
        ),
        infer=_infer,
        cost=_cost,
        attributes=(
            Attribute("start", "int", "The first result's index in the full one.", default=0),
            Attribute("size", "int", "The number of results. If unset, all from `start` on."),
        ),
        batching=batching.ELEMENTWISE,
        widens=True,
        returns_new_memory=True,
    ),
)
