"""Ops that rearrange a tensor without computing on it."""

import math
from collections.abc import Sequence

from ndwire.errors import quote
from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import view_cost
from ndwire.ops.record import (
    BatchInputs,
    Input,
    Layout,
    Primitive,
    Reads,
    Step,
    passthrough,
)
from ndwire.ops.spec import MAX_RANK, Shape, Spec, invalid, normalise_axes, padded
from ndwire.ops.term import Term


def _infer_reshape(x: Spec, shape_tensor: Shape | None, *, shape: Shape | None) -> Spec:
    name, given = ("shape", shape) if shape_tensor is None else ("shape_tensor", shape_tensor)
    if given is None:
        raise invalid("give shape or shape_tensor")

    def refuse(why: str) -> Exception:
        return invalid(f"x of shape {list(x.shape)} cannot take {name} {quote(list(given))}: {why}")

    if len(given) > MAX_RANK:
        raise refuse(f"a tensor has at most {MAX_RANK} axes")
    if any(size < -1 for size in given):
        raise refuse("an entry is below -1")
    if given.count(-1) > 1:
        raise refuse("only one entry may be -1")
    sizes = list(given)
    if x.size:
        if 0 in given[x.ndim :]:
            raise refuse("a 0 copies the size at its index, and x has no such axis")
        sizes = [size or x.shape[index] for index, size in enumerate(given)]
    known = math.prod(size for size in sizes if size != -1)
    if -1 in sizes:
        if not known:
            raise refuse("x is empty, so -1 beside 0 could be any size")
        if x.size % known:
            raise refuse(f"{x.size} elements do not divide evenly by {known}")
        sizes[sizes.index(-1)] = x.size // known
    elif known != x.size:
        raise refuse(f"it has {x.size} elements, not {known}")
    return Spec(x.dtype, sizes)


def _infer_expand_as(x: Spec, target: Spec | None, *, target_shape: Shape | None) -> Spec:
    if target is not None and target_shape is None:
        name, shape = "target", target.shape
    elif target is None and target_shape is not None:
        name, shape = "target_shape", target_shape
    else:
        raise invalid("give exactly one of target and target_shape")

    def refuse(why: str) -> Exception:
        return invalid(
            f"x of shape {list(x.shape)} cannot expand to {name} {quote(list(shape))}: {why}"
        )

    if len(shape) < x.ndim:
        raise refuse("it has fewer axes than x")
    for have, want in zip(padded(x.shape, len(shape)), shape, strict=True):
        if want < 0:
            raise refuse("a size is negative")
        if have not in (1, want):
            raise refuse(f"{have} is neither 1 nor {want}")
    return Spec(x.dtype, shape)


def _infer_permute_dims(x: Spec, *, axes: Shape) -> Spec:
    if len(axes) != x.ndim:
        raise invalid(f"axes {quote(list(axes))} must name each axis of the shape {list(x.shape)}")
    return Spec(x.dtype, [x.shape[axis] for axis in normalise_axes(axes, x, "axes")])


def _permute_dims_vjp(g: Term, out: Term, x: Term, *, axes: Shape) -> Term:
    axes = normalise_axes(axes, x, "axes")
    return g.permute([axes.index(axis) for axis in range(x.ndim)])


def _batch_expand(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    x, shape = inputs[0], step.out.shape
    return [x.reshape((count, *padded(x.shape[1:], len(shape)))).expand((count, *shape))]


def _batch_permute(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    axes = [axis % step.out.ndim + 1 for axis in step.attrs["axes"]]
    return batching.reapply(step, inputs, axes=[0, *axes])


OPS = (
    Primitive(
        "reshape",
        "The same elements in another shape.",
        """\
The shape comes from `shape_tensor` if that is given, and otherwise from `shape`. An empty list \
means 0-d. One entry may be -1, and is inferred. If x has elements, a 0 at index i copies \
`x.shape[i]`; if x is empty, 0 is a plain zero. The result shares x's memory where the layout \
allows.

Errors: no shape at all, two -1 entries, an entry below -1, a copying 0 at an index that x lacks, \
element counts that differ, a -1 that does not divide evenly, -1 beside 0 for an empty x.

Gradient: the cotangent in x's shape.

Paddle's early kernel refused a size of 1, truncated a -1 that did not divide, read a `[1,n]` \
shape tensor and had an `inplace` flag. Here 1 is allowed, that -1 is an error, the shape tensor \
is 1-D, and no flag is needed because values are immutable.""",
        inputs=(
            Input("x", "A tensor.", vjp=lambda g, out, x, _, shape: g.reshape(x.shape)),
            Input(
                "shape_tensor",
                "The shape, as 1-D int32 or int64.",
                optional=True,
                reads=Reads.SIZES,
                stands_for="shape",
            ),
        ),
        infer=_infer_reshape,
        cost=view_cost,
        attributes=(Attribute("shape", "ints", "The shape."),),
        layout=Layout.RESHAPE,
        batching=batching.SAME_ORDER,
    ),
    Primitive(
        "expand_as",
        "Broadcasts a tensor to a shape.",
        """\
Give exactly one of `target` and `target_shape`. x lines up with the right end of the target, and \
each of its sizes equals the target's or is 1. A 1 may stretch to 0. On the server the result is \
a view, and takes no memory.

Errors: a target with fewer axes than x, a negative size (-1 too), any other mismatch.

Gradient: the cotangent summed over the added and stretched axes. An empty one gives zeros.

Paddle's early kernel refused 0-d input, zero sizes and more than 6 axes. All are allowed here.""",
        inputs=(
            Input("x", "A tensor.", vjp=passthrough),
            Input(
                "target",
                "A tensor of the shape. Its elements are not read.",
                optional=True,
                reads=Reads.SPEC,
                stands_for="target_shape",
            ),
        ),
        infer=_infer_expand_as,
        cost=view_cost,
        attributes=(Attribute("target_shape", "ints", "The shape."),),
        layout=Layout.VIEW,
        batching=_batch_expand,
    ),
    Primitive(
        "permute_dims",
        "Reorders the axes.",
        "Axis i of the result is axis `axes[i]` of x. On the server the result is a view.",
        inputs=(Input("x", "A tensor.", vjp=_permute_dims_vjp),),
        infer=_infer_permute_dims,
        cost=view_cost,
        attributes=(Attribute("axes", "ints", "Each of x's axes, once.", required=True),),
        layout=Layout.VIEW,
        batching=_batch_permute,
    ),
    Primitive(
        "stop_gradient",
        "The same tensor, as a constant.",
        "No gradient flows back through it.",
        inputs=(Input("x", "A tensor."),),
        infer=lambda x: Spec(x.dtype, x.shape),
        cost=view_cost,
        layout=Layout.RESHAPE,
        batching=batching.SAME_ORDER,
    ),
)
