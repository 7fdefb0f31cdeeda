"""Piecewise linear interpolation."""

from collections.abc import Sequence

from ndwire.ops import batching, itemwise
from ndwire.ops.costs import blockwise_cost
from ndwire.ops.dtypes import inexact_dtype
from ndwire.ops.families.elementwise import REAL
from ndwire.ops.record import BatchInputs, Cost, Input, Step
from ndwire.ops.spec import Spec, invalid, require_kind, result_dtype
from ndwire.ops.term import Term


def _infer(x: Spec, xp: Spec, fp: Spec) -> Spec:
    for name, each in (("x", x), ("xp", xp), ("fp", fp)):
        require_kind(name, each.dtype, REAL)
    if xp.ndim != 1 or not xp.size or xp.shape != fp.shape:
        raise invalid(
            "xp and fp must be vectors of one length, which is not 0, but their shapes are "
            f"{list(xp.shape)} and {list(fp.shape)}"
        )
    return Spec(inexact_dtype(result_dtype(x, xp, fp)), x.shape)


def _cost(step: Step, x: Spec, xp: Spec, fp: Spec) -> Cost:
    cost = blockwise_cost(step, x, xp, fp, flops=200 * xp.size.bit_length())
    # Both tables in double precision, and a block's indices and terms.
    return cost._replace(scratch=2 * cost.scratch + 16 * xp.size)


def _segments(x: Term, xp: Term, batch_dims: int | None) -> tuple[Term, Term]:
    """Finds the flat indices of the samples on either side of each x.

    Beyond an end, both are the one at that end.
    """
    found = xp.op("searchsorted", x, side="right", batch_dims=batch_dims)
    before, after = (found - 1).op("maximum", 0), found.op("minimum", xp.shape[-1] - 1)
    if not batch_dims:
        return before, after
    starts = x.emit("arange", stop=xp.size, step=xp.shape[-1])
    starts = starts.reshape((*xp.shape[:-1], *[1] * (x.ndim - batch_dims)))
    return before + starts, after + starts


def _rise(table: Term, segments: tuple[Term, Term]) -> Term:
    return table.op("take", segments[1]) - table.op("take", segments[0])


def _x_vjp(g: Term, out: Term, x: Term, xp: Term, fp: Term, batch_dims: int | None) -> Term:
    segments = _segments(x, xp, batch_dims)
    run = _rise(xp.astype(g.dtype), segments).nonzero_or_one()
    return g * _rise(fp.astype(g.dtype), segments) / run


def _fp_vjp(g: Term, out: Term, x: Term, xp: Term, fp: Term, batch_dims: int | None) -> Term:
    """Shares each cotangent between the two samples, in proportion to their nearness."""
    before, after = segments = _segments(x, xp, batch_dims)
    flat = xp.astype(g.dtype).flatten()
    run = _rise(flat, segments)
    share = g * (run.equal(0).choose(0, x - flat.op("take", before)) / run.nonzero_or_one())
    total = flat.zeros().op("index_add", before, g - share).op("index_add", after, share)
    return total.reshape(xp.shape)


def _xp_vjp(g: Term, out: Term, x: Term, xp: Term, fp: Term, batch_dims: int | None) -> Term:
    # Moving a sample to the right lowers the line as much as its slope.
    return _fp_vjp(-_x_vjp(g, out, x, xp, fp, batch_dims), out, x, xp, fp, batch_dims)


def _batch(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    is_plain = itemwise.is_plain(step, inputs, 0)
    (out,) = batching.reapply(step, inputs) if is_plain else itemwise.batch(step, inputs, count)
    # A weak x is no longer so in a batch, and may have widened the result.
    return [out.astype(step.out.dtype)]


OPS = (
    itemwise.primitive(
        "interp",
        "The values at x of the line segments that join the points (xp, fp).",
        "Beyond an end, it is the value at that end. It is computed in double precision, and "
        "integers give float64. At a sample, the gradient is that of the segment to its right.",
        inputs=(
            Input("x", "A real tensor.", vjp=_x_vjp),
            Input("xp", "An increasing vector. Its order is not checked.", vjp=_xp_vjp),
            Input("fp", "A real value for each element of xp.", vjp=_fp_vjp),
        ),
        infer=_infer,
        cost=_cost,
        batching=_batch,
        widens=True,
        returns_new_memory=True,
    ),
)
