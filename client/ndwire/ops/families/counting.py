"""Counts of how often each integer occurs."""

from collections.abc import Sequence

from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import FLOAT64, INT64, is_inexact
from ndwire.ops.families.elementwise import REAL
from ndwire.ops.record import BatchInputs, Cost, Input, Primitive, Step
from ndwire.ops.spec import Spec, invalid, require_kind
from ndwire.ops.term import Term

COUNTED_AT_ONCE = 1 << 20
"""The most elements that the kernel converts and counts in one go."""


def _infer(x: Spec, weights: Spec | None, *, size: int) -> Spec:
    require_kind("x", x.dtype, "iu")
    if size < 0:
        raise invalid(f"size must be 0 or more, not {size}")
    if weights:
        require_kind("weights", weights.dtype, REAL)
        if weights.shape != x.shape:
            raise invalid(f"weights must have the shape {list(x.shape)}, not {list(weights.shape)}")
    return Spec(FLOAT64 if weights and is_inexact(weights.dtype) else INT64, [size])


def _cost(step: Step, x: Spec, weights: Spec | None) -> Cost:
    moved = 3 * x.nbytes + (weights.nbytes if weights else 0) + step.out.nbytes
    scratch = 24 * min(x.size, COUNTED_AT_ONCE)
    return Cost(flops=50 * x.size, bytes=moved, launches=4, scratch=scratch)


def _batch(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    """Counts all items at once, with a range of bins for each."""
    size, (x, weights) = step.attrs["size"], batching.all_batched(step, inputs, count)
    items = x.emit("arange", stop=count).along(0, x.ndim)
    bins = x.emit("ravel_index", items, batching.without_wrapping(x, size), shape=(count, size))
    return batching.reapply(step, [bins, weights], size=count * size)


OPS = (
    Primitive(
        "bincount",
        "How often each integer from 0 to size - 1 occurs, or the sum of its weights.",
        "Any other integer is an error. The result is float64 for float weights, and int64 "
        "otherwise.",
        inputs=(
            Input("x", "Integers of any shape."),
            Input(
                "weights",
                "Real numbers, in x's shape.",
                optional=True,
                vjp=lambda g, out, x, weights, size: g.op("take", x),
            ),
        ),
        attributes=(Attribute("size", "int", "The length of the result.", required=True),),
        infer=_infer,
        cost=_cost,
        batching=_batch,
        returns_new_memory=True,
    ),
)
