"""Distinct elements, and membership."""

from ndwire.ops.attributes import Attribute
from ndwire.ops.dtypes import BOOL
from ndwire.ops.families.indexing import true_positions
from ndwire.ops.record import Composite, Input, Output, X
from ndwire.ops.term import Term

_OUTPUTS = {
    "values": Output("values", "The distinct elements, sorted."),
    "indices": Output("indices", "The flat index where each first occurs."),
    "inverse_indices": Output("inverse_indices", "Each element's index in values, in x's shape."),
    "counts": Output("counts", "How often each occurs."),
}


def _unique(name: str, *outputs: str) -> Composite:
    def expand(x: Term) -> tuple[Term, ...]:
        flat = x.flatten()
        order, ordered = flat.op("argsort"), flat.op("sort")
        changes = ordered.cut(0, 1, None).op("not_equal", ordered.cut(0, 0, -1))
        is_first = x.emit("ones", shape=min(x.size, 1), dtype=BOOL).op("concat", changes)
        starts = true_positions(is_first)
        groups = is_first.op("cumulative_sum") - 1
        results = {
            "values": ordered.op("take", starts),
            "indices": order.op("take", starts),
            "inverse_indices": groups.op("index_put", order, groups).reshape(x.shape),
            "counts": starts.op("diff", None, x.size),
        }
        return tuple(results[output] for output in outputs)

    return Composite(
        name,
        f"The distinct elements of x, as {', '.join(outputs)}.",
        "Their number decides the result's shape. Each NaN is distinct, and 0 and -0 are one.",
        inputs=(X,),
        expand=expand,
        outputs=tuple(_OUTPUTS[output] for output in outputs),
    )


def _isin(x1: Term, x2: Term, *, invert: bool) -> Term:
    if not x2.size:
        return x1.emit("full", invert, shape=x1.shape)
    if not x2.ndim:
        return x1.op("not_equal" if invert else "equal", x2)
    ordered = x2.flatten().op("sort")
    # Integers of both signs would meet as float64. One that wraps here fails the comparison below.
    whole = x1.dtype.kind in "iu" and x2.dtype.kind in "iu"
    sought = x1.astype(x1.dtype).astype(x2.dtype) if whole else x1
    nearest = ordered.op("take", ordered.op("searchsorted", sought).op("minimum", x2.size - 1))
    return x1.op("not_equal" if invert else "equal", nearest)


OPS = (
    _unique("unique_values", "values"),
    _unique("unique_counts", "values", "counts"),
    _unique("unique_inverse", "values", "inverse_indices"),
    _unique("unique_all", *_OUTPUTS),
    Composite(
        "isin",
        "Whether each element of x1 equals any of x2.",
        inputs=(Input("x1", "A tensor or scalar."), Input("x2", "A tensor or scalar.")),
        expand=_isin,
        attributes=(Attribute("invert", "bool", "Ask whether it equals none.", default=False),),
    ),
)
