"""Ops that join, repeat and rearrange tensors."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

from ndwire.errors import error, quote
from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import streaming_cost
from ndwire.ops.dtypes import INT64
from ndwire.ops.families.creation import SHAPE
from ndwire.ops.families.reduction import reduced_axes, reduced_shape
from ndwire.ops.record import (
    BatchInputs,
    Composite,
    Input,
    Primitive,
    Step,
    X,
)
from ndwire.ops.spec import (
    Shape,
    Spec,
    invalid,
    normalise_axes,
    normalise_axis,
    out_of_range,
    padded,
    require_fits,
    require_kind,
    require_matrices,
    resized,
    result_dtype,
)
from ndwire.ops.term import Term


def _infer_concat(*parts: Spec, axis: int) -> Spec:
    first = parts[0]
    axis = normalise_axis(axis, first)
    for part in parts:
        if part.ndim != first.ndim or resized(part.shape, axis) != resized(first.shape, axis):
            raise invalid(
                f"the shapes {list(first.shape)} and {list(part.shape)} differ off axis {axis}"
            )
    size = sum(part.shape[axis] for part in parts)
    one_of_each = {part.dtype: part for part in parts}.values()
    return Spec(result_dtype(*one_of_each), resized(first.shape, axis, size))


def _concat_vjp(g: Term, out: Term, *parts: Term, axis: int) -> list[Term]:
    edges = accumulate((part.shape[axis] for part in parts), initial=0)
    return [g.cut(axis, start, stop) for start, stop in pairwise(edges)]


def _batch_concat(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    parts = batching.all_batched(step, inputs, count)
    return batching.reapply(step, parts, axis=batching.past_batch(step.attrs["axis"]))


def _stack(*parts: Term, axis: int) -> Term:
    for part in parts:
        if part.shape != parts[0].shape:
            raise invalid(f"the shapes {list(parts[0].shape)} and {list(part.shape)} differ")
    parts = tuple(_expand_dims(part, axis=(axis,)) for part in parts)
    return parts[0].op("concat", *parts[1:], axis=axis)


def _expand_dims(x: Term, *, axis: Shape) -> Term:
    ndim = x.ndim + len(axis)
    for each in axis:
        if not -ndim <= each < ndim:
            raise out_of_range(f"axis {each} is out of range for a result with {ndim} axes")
    axes, sizes = normalise_axes(axis, Spec(x.dtype, [1] * ndim), "axis"), iter(x.shape)
    return x.reshape([1 if each in axes else next(sizes) for each in range(ndim)])


def _squeeze(x: Term, *, axis: Shape | None) -> Term:
    ones = tuple(each for each, size in enumerate(x.shape) if size == 1)
    axes = ones if axis is None else reduced_axes(x, axis)
    if not set(axes) <= set(ones):
        raise invalid(f"axis {list(axes)} of the shape {list(x.shape)} must have size 1")
    return x.reshape(reduced_shape(x, axes, keepdims=False))


def _broadcast_to(x: Term, *, shape: Shape) -> Term:
    require_fits("x", x, shape)
    return x.expand(shape)


def _moveaxis(x: Term, *, source: Shape, destination: Shape) -> Term:
    if len(source) != len(destination):
        raise invalid(f"source {quote(source)} and destination {quote(destination)} must pair up")
    source = normalise_axes(source, x, "source")
    placed = dict(zip(normalise_axes(destination, x, "destination"), source, strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in source)
    return x.permute([placed[axis] if axis in placed else next(rest) for axis in range(x.ndim)])


def _matrix_transpose(x: Term) -> Term:
    require_matrices("x", x)
    return x.mT


def _flip(x: Term, *, axis: Shape | None) -> Term:
    axes = reduced_axes(x, axis)
    return x.sliced([slice(None, None, -1 if each in axes else 1) for each in range(x.ndim)])


def _roll(x: Term, *, shift: Shape, axis: Shape | None) -> Term:
    if axis is None:
        return _roll(x.flatten(), shift=shift, axis=(0,)).reshape(x.shape)
    if len(shift) == 1 or len(axis) == 1:
        shift, axis = (shift * len(axis), axis) if len(shift) == 1 else (shift, axis * len(shift))
    if len(shift) != len(axis):
        raise invalid(f"shift {quote(shift)} and axis {quote(axis)} must pair up")
    totals = [0] * x.ndim
    for distance, each in zip(shift, axis, strict=True):
        totals[normalise_axis(each, x)] += distance
    for each, distance in enumerate(totals):
        if x.size and (start := -distance % x.shape[each]):
            x = x.cut(each, start, None).op("concat", x.cut(each, 0, start), axis=each)
    return x


def _tile(x: Term, *, repetitions: Shape) -> Term:
    if min(repetitions, default=0) < 0:
        raise invalid(f"repetitions must be 0 or more, not {quote(list(repetitions))}")
    ndim = max(x.ndim, len(repetitions))
    pairs = list(zip(padded(repetitions, ndim), padded(x.shape, ndim), strict=True))
    # Each axis becomes two, of which those that stay at size 1 are left out.
    axes = [axis for count, size in pairs for axis in ((1, count), (size, size)) if axis != (1, 1)]
    tiled = x.reshape([have for have, _ in axes]).expand([want for _, want in axes])
    return tiled.reshape([math.prod(pair) for pair in pairs])


def repeat_each(x: Term, count: int, axis: int | None) -> Term:
    """Repeats each element `count` times. Unlike `repeat`, it need not wait to know its shape."""
    if count < 0:
        raise invalid(f"repeats must be 0 or more, not {count}")
    x, axis = (x.flatten(), 0) if axis is None else (x, normalise_axis(axis, x))
    repeated = x.with_axis(axis + 1).expand(resized(x.shape, axis, x.shape[axis], count))
    return repeated.reshape(resized(x.shape, axis, x.shape[axis] * count))


def _repeat(x: Term, repeats: Term, *, axis: int | None) -> Term:
    x, axis = (x.flatten(), 0) if axis is None else (x, normalise_axis(axis, x))
    require_kind("repeats", repeats.dtype, "iu")
    require_fits("repeats", repeats, (x.shape[axis],))
    if not x.shape[axis]:
        return x
    counts = repeats.astype(INT64).expand([x.shape[axis]])
    ends = counts.op("cumulative_sum")
    total, least = x.emit.read(ends.op("max").op("stack", ends.op("minimum", counts).op("min")))
    if least < 0:
        raise error("BAD_VALUE", "repeats must be 0 or more, and their sum below 2^63")
    if not x.size:
        return x.cut(axis, 0, 1).expand(resized(x.shape, axis, total))
    sources = ends.op("searchsorted", x.emit("arange", stop=total), side="right")
    return x.op("take", sources, axis=axis)


def _axes(name: str, doc: str, *, required: bool = False) -> Attribute:
    return Attribute(name, "ints", doc, required=required)


OPS = (
    Primitive(
        "concat",
        "Joins tensors along an axis that they have.",
        inputs=(Input("x", "Tensors whose other axes match.", vjp=_concat_vjp, variadic=True),),
        infer=_infer_concat,
        cost=lambda step, *parts: streaming_cost(step, *parts)._replace(launches=len(parts)),
        attributes=(Attribute("axis", "int", "The axis.", default=0),),
        batching=_batch_concat,
        returns_new_memory=True,
    ),
    Composite(
        "stack",
        "Joins tensors along a new axis.",
        inputs=(Input("x", "Tensors of one shape.", flows=True, variadic=True),),
        expand=_stack,
        attributes=(Attribute("axis", "int", "The new axis.", default=0),),
    ),
    Composite(
        "expand_dims",
        "Adds axes of size 1.",
        inputs=(X,),
        expand=_expand_dims,
        attributes=(_axes("axis", "Their places in the result.", required=True),),
    ),
    Composite(
        "squeeze",
        "Removes axes of size 1.",
        inputs=(X,),
        expand=_squeeze,
        attributes=(_axes("axis", "Which: all of them if unset."),),
    ),
    Composite(
        "broadcast_to",
        "`expand_as` a shape.",
        inputs=(X,),
        expand=_broadcast_to,
        attributes=(SHAPE,),
    ),
    Composite(
        "moveaxis",
        "Moves axes, and keeps the others in order.",
        inputs=(X,),
        expand=_moveaxis,
        attributes=(
            _axes("source", "The axes.", required=True),
            _axes("destination", "Their places.", required=True),
        ),
    ),
    Composite(
        "matrix_transpose", "Swaps the last two axes.", inputs=(X,), expand=_matrix_transpose
    ),
    Composite(
        "flip",
        "Reverses the order along axes.",
        inputs=(X,),
        expand=_flip,
        attributes=(_axes("axis", "The axes: all if unset."),),
    ),
    Composite(
        "roll",
        "Shifts elements along axes, and wraps them around.",
        inputs=(X,),
        expand=_roll,
        attributes=(
            _axes("shift", "One distance, or one for each axis.", required=True),
            _axes("axis", "The axes. If unset, x is taken as flat."),
        ),
    ),
    Composite(
        "tile",
        "Repeats the whole tensor.",
        inputs=(X,),
        expand=_tile,
        attributes=(
            _axes("repetitions", "How often, along each of the last axes.", required=True),
        ),
    ),
    Composite(
        "repeat",
        "Repeats each element.",
        "The result's shape depends on the elements of repeats.",
        inputs=(X, Input("repeats", "One count, or one for each index of the axis.")),
        expand=_repeat,
        attributes=(Attribute("axis", "int", "If unset, x is taken as flat."),),
    ),
)
