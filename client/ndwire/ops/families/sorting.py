"""Sorting, and searching what is sorted."""

from collections.abc import Sequence

from ndwire.ops import batching, itemwise
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import rowwise_cost
from ndwire.ops.dtypes import INT64
from ndwire.ops.record import BatchInputs, Cost, Input, Primitive, Step
from ndwire.ops.spec import Spec, invalid, normalise_axis, require_kind, result_dtype
from ndwire.ops.term import Term

ORDER = "NaN is the greatest. Complex numbers are ordered by real part, then by imaginary part."
_ATTRIBUTES = (
    Attribute("axis", "int", "The axis.", default=-1),
    Attribute("descending", "bool", "Put the greatest first.", default=False),
    Attribute("stable", "bool", "Equal elements keep their order, whatever this is.", default=True),
)
_ALGORITHM = Attribute(
    "algorithm",
    "text",
    "Setting it lets equal elements come in any order, which is faster. On a CPU that order is "
    "NumPy's.",
    choices=("quicksort",),
)


def _infer_sort(x: Spec, *, axis: int, **attrs: object) -> Spec:
    normalise_axis(axis, x)
    return Spec(x.dtype, x.shape)


def _sort_cost(step: Step, x: Spec) -> Cost:
    length = x.shape[step.attrs["axis"]]
    # A copy of the keys, the result before it is put in place, and the merge's buffer.
    scratch = 2 * max(x.dtype.itemsize, 4) + 2 * step.out.dtype.itemsize
    return rowwise_cost(x, length, 200 * length.bit_length(), scratch)


def _sort_vjp(g: Term, out: Term, x: Term, *, axis: int, **attrs: bool) -> Term:
    ranks = x.op("argsort", axis=axis, **attrs).op("argsort", axis=axis)
    return g.op("take_along_axis", ranks, axis=axis)


def _infer_searchsorted(x1: Spec, x2: Spec, sorter: Spec | None, *, side: str) -> Spec:
    if x1.ndim != 1:
        raise invalid(f"x1 must be 1-D, but its shape is {list(x1.shape)}")
    if sorter:
        require_kind("sorter", sorter.dtype, "iu")
        if sorter.shape != x1.shape:
            raise invalid(f"sorter must have the shape {list(x1.shape)}, not {list(sorter.shape)}")
    return Spec(INT64, x2.shape)


def _search_cost(step: Step, x1: Spec, x2: Spec, sorter: Spec | None) -> Cost:
    itemsize = max(result_dtype(x1, x2).itemsize, 8)
    scratch = itemsize * (x1.size * (4 if sorter else 1) + x2.size) + min(64 * x2.size, 4 << 20)
    return Cost(flops=400 * x2.size * x1.size.bit_length(), bytes=scratch, scratch=scratch)


def _batch_search(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    if itemwise.is_plain(step, inputs, 1):
        return batching.reapply(step, inputs)
    x1, x2, sorter = inputs
    if step.inputs[1] and step.inputs[1].weak and {x1.dtype.kind, x2.dtype.kind} - {"i", "u"}:
        x2 = x2.astype(result_dtype(*filter(None, step.inputs[:2])))
    return itemwise.batch(step, [x1, x2, sorter], count)


OPS = (
    Primitive(
        "sort",
        "Sorts along an axis.",
        ORDER,
        inputs=(Input("x", "A tensor.", vjp=_sort_vjp),),
        infer=_infer_sort,
        cost=_sort_cost,
        attributes=_ATTRIBUTES,
        batching=batching.ALONG_AXIS,
        returns_new_memory=True,
    ),
    Primitive(
        "argsort",
        "The indices that sort along an axis.",
        ORDER,
        inputs=(Input("x", "A tensor."),),
        infer=lambda x, **attrs: Spec(INT64, _infer_sort(x, **attrs).shape),
        cost=_sort_cost,
        attributes=(*_ATTRIBUTES, _ALGORITHM),
        batching=batching.ALONG_AXIS,
        returns_new_memory=True,
    ),
    itemwise.primitive(
        "searchsorted",
        "Where each element of x2 would go in x1, to keep it sorted.",
        ORDER,
        inputs=(
            Input("x1", "A sorted vector."),
            Input("x2", "A tensor or scalar."),
            Input("sorter", "The indices that sort x1, if it is not sorted.", optional=True),
        ),
        infer=_infer_searchsorted,
        cost=_search_cost,
        batching=_batch_search,
        attributes=(
            Attribute(
                "side",
                "text",
                "Which side of equal elements.",
                default="left",
                choices=("left", "right"),
            ),
        ),
        returns_new_memory=True,
    ),
)
