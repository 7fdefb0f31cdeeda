"""Ops that find elements by rank, without sorting all of them."""

from collections.abc import Sequence

from ndwire.ops import batching, itemwise
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import rowwise_cost
from ndwire.ops.dtypes import INT64
from ndwire.ops.families.indexing import gather
from ndwire.ops.families.sorting import ORDER
from ndwire.ops.record import BatchInputs, Cost, Input, Output, Primitive, Scatter, Shared, Step
from ndwire.ops.spec import Spec, invalid, normalise_axis, require_kind, resized
from ndwire.ops.term import Term

SORTED_RATIO = 16
"""`top_k` sorts a row that has fewer than this many times k elements."""

_AXIS = Attribute("axis", "int", "The axis.", default=-1)
_KTH = Input("kth", "Integers of any shape. Negative ones count from the end.")
_PARTITION = (
    "Each index in kth gets the element that a sort would put there, with none greater before it "
    "and none less after it. An index that is out of range is an error. The order of the other "
    f"elements is NumPy's on a CPU, and sorted on a GPU. {ORDER}"
)


def _infer_top_k(x: Spec, *, k: int, axis: int, largest: bool) -> tuple[Spec, Spec]:
    axis = normalise_axis(axis, x)
    if not 0 <= k <= x.shape[axis]:
        raise invalid(f"k must be from 0 to the axis's size {x.shape[axis]}, not {k}")
    shape = resized(x.shape, axis, k)
    return Spec(x.dtype, shape), Spec(INT64, shape)


def _top_k_cost(step: Step, x: Spec) -> Cost:
    length, k = x.shape[step.attrs["axis"]], step.attrs["k"]
    share = 1 if x.dtype.kind == "c" else min(SORTED_RATIO * k / max(length, 1), 1)
    # At worst a row is sorted: a widened copy, the keys, the indices and the merge's buffer.
    scratch = 2 * max(x.dtype.itemsize, 4) + 24
    cost = rowwise_cost(x, length, 4 + 200 * share * length.bit_length(), scratch)
    return cost._replace(bytes=x.nbytes + share * cost.bytes, launches=20)


def _top_k_vjp(
    g: tuple[Term, None], out: tuple[Term, Term], x: Term, *, axis: int, **attrs: int
) -> Scatter:
    grid = [
        out[1] if each == axis % x.ndim else x.emit("arange", stop=size).along(each, x.ndim)
        for each, size in enumerate(x.shape)
    ]

    def add_to(total: Term | None) -> Term:
        flat, positions = gather(total or x.zeros(), grid, 0)
        return flat.op("index_add", positions, g[0]).reshape(x.shape)

    return add_to


def _infer_partition(x: Spec, kth: Spec, *, axis: int) -> Spec:
    require_kind("kth", kth.dtype, "iu")
    normalise_axis(axis, x)
    return Spec(x.dtype, x.shape)


def _partition_cost(step: Step, x: Spec, kth: Spec) -> Cost:
    length = x.shape[step.attrs["axis"]]
    # As for a sort, which is what a GPU does.
    scratch = 2 * max(x.dtype.itemsize, 4) + 2 * step.out.dtype.itemsize
    cost = rowwise_cost(x, length, 400 * min(kth.size, length).bit_length(), scratch)
    return cost._replace(scratch=cost.scratch + 24 * kth.size + length * bool(x.size))


def _partition_vjp(
    g: Term, out: Term, x: Term, kth: Term, *, axis: int, batch_dims: int | None
) -> Term:
    """Matches the elements of x and the output by rank. `argpartition` may order them otherwise."""
    axis += (batch_dims or 0) * (axis >= 0)
    by_rank = g.op("take_along_axis", out.op("argsort", axis=axis), axis=axis)
    ranks = x.op("argsort", axis=axis).op("argsort", axis=axis)
    return by_rank.op("take_along_axis", ranks, axis=axis)


def _batch_partition(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term | Shared]:
    rule = batching.ALONG_AXIS if itemwise.is_plain(step, inputs, 0) else itemwise.batch
    return rule(step, inputs, count)


OPS = (
    Primitive(
        "top_k",
        "The k greatest or least elements along an axis, and their indices.",
        "They come in order, the most extreme first. Of equal elements, those with the lowest "
        f"indices are chosen and come first, on every device. {ORDER}",
        inputs=(Input("x", "A tensor.", vjp=_top_k_vjp),),
        attributes=(
            Attribute("k", "int", "How many, from 0 to the size of the axis.", required=True),
            _AXIS,
            Attribute("largest", "bool", "If false, the least are taken.", default=True),
        ),
        outputs=(
            Output("values", "The elements, in x's shape but with k along the axis."),
            Output("indices", "Their indices along the axis.", constant=True),
        ),
        infer=_infer_top_k,
        cost=_top_k_cost,
        batching=batching.ALONG_AXIS,
        returns_new_memory=True,
    ),
    itemwise.primitive(
        "partition",
        "Puts some elements in their sorted places along an axis, in linear time.",
        _PARTITION,
        inputs=(Input("x", "A tensor.", vjp=_partition_vjp), _KTH),
        attributes=(_AXIS,),
        infer=_infer_partition,
        cost=_partition_cost,
        batching=_batch_partition,
        returns_new_memory=True,
    ),
    itemwise.primitive(
        "argpartition",
        "The indices that partition along an axis.",
        _PARTITION,
        inputs=(Input("x", "A tensor."), _KTH),
        attributes=(_AXIS,),
        infer=lambda x, kth, axis: Spec(INT64, _infer_partition(x, kth, axis=axis).shape),
        cost=_partition_cost,
        batching=_batch_partition,
        returns_new_memory=True,
    ),
)
