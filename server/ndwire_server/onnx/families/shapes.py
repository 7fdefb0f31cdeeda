"""Ops that read a shape, or rearrange elements."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

from ndwire.errors import quote
from ndwire.ops.dtypes import INT64
from ndwire.ops.spec import Spec, broadcast, invalid, normalise_axes, normalise_axis
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import Ints, Node, Value, rule


@rule("Identity")
def _identity(node: Node, x: Value = None) -> Value:
    return x


@rule("Shape")
def _shape(node: Node, x: Term, *, start: int = 0, end: int | None = None) -> Term:
    return node.constant(x.shape[start:end], INT64)


@rule("Size")
def _size(node: Node, x: Term) -> Term:
    return node.constant(x.size, INT64)


@rule("Reshape")
def _reshape(node: Node, x: Term, shape: Term, *, allowzero: int = 0) -> Term:
    given = node.ints(shape)
    sizes = [
        x.shape[axis] if size == 0 and not allowzero and axis < x.ndim else size
        for axis, size in enumerate(given)
    ]
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known:
        sizes[sizes.index(-1)] = x.size // known
    if min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise invalid(f"{x} cannot take the shape {quote(given)}")
    return x.reshape(sizes)


@rule("Flatten")
def _flatten(node: Node, x: Term, *, axis: int) -> Term:
    axis = axis if axis == x.ndim else normalise_axis(axis, x)
    return x.reshape([math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@rule("Squeeze")
def _squeeze(node: Node, x: Term, axes: Ints | None = None) -> Term:
    if axes is None:
        return x.reshape([size for size in x.shape if size != 1])
    return x.op("squeeze", axis=node.ints(axes))


@rule("Unsqueeze")
def _unsqueeze(node: Node, x: Term, axes: Ints) -> Term:
    return x.op("expand_dims", axis=node.ints(axes))


@rule("Transpose")
def _transpose(node: Node, x: Term, *, perm: Sequence[int] | None = None) -> Term:
    axes = range(x.ndim)[::-1] if perm is None else normalise_axes(perm, x, "perm")
    if len(axes) != x.ndim:
        raise invalid(f"perm {list(axes)} does not have each axis of {x}")
    return x.permute(axes)


@rule("Expand")
def _expand(node: Node, x: Term, shape: Term) -> Term:
    target = Spec(x.dtype, node.ints(shape))
    return x.expand(broadcast(x.shape, target.shape, "the input and the shape"))


@rule("Tile")
def _tile(node: Node, x: Term, repeats: Term) -> Term:
    counts = node.ints(repeats)
    if len(counts) != x.ndim:
        raise invalid(f"repeats {quote(counts)} needs an entry for each axis of {x}")
    return x if set(counts) <= {1} else x.op("tile", repetitions=counts)


def concatenated(parts: Sequence[Term], axis: int) -> Term:
    """Joins tensors along an axis, and leaves out those that add nothing to it."""
    if len({x.dtype for x in parts}) != 1:
        raise invalid(f"its inputs must have one dtype, but are {list(parts[:8])}")
    # PyTorch exports an empty cache as a vector, whatever it is joined to.
    parts = [x for x in parts if x.shape != (0,)] or parts
    axis = normalise_axis(axis, parts[0])
    whole = parts[0].op("concat", *parts[1:], axis=axis)
    return next((x for x in parts if x.shape == whole.shape), whole)


@rule("Concat")
def _concat(node: Node, *parts: Term, axis: int) -> Term:
    return concatenated(parts, axis)


def pieces(x: Term, axis: int, sizes: Sequence[int]) -> list[Term]:
    """Cuts an axis into pieces of these sizes."""
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise invalid(f"the sizes {quote(sizes)} do not add up to axis {axis} of {x}")
    return [
        x.cut(axis, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]


@rule("Split")
def _split(
    node: Node, x: Term, split: Ints = (), *, axis: int, num_outputs: int | None = None
) -> tuple[Term, ...]:
    axis, count = normalise_axis(axis, x), len(node.outputs)
    size = x.shape[axis]
    each = -(-size // count)
    sizes = node.ints(split) or [max(min(each, size - i * each), 0) for i in range(count)]
    if len(sizes) != count or num_outputs not in (None, count):
        raise invalid(f"it has {count} outputs, but is told to make {num_outputs or len(sizes)}")
    return tuple(pieces(x, axis, sizes))


@rule("Slice")
def _slice(
    node: Node,
    x: Term,
    starts: Ints,
    ends: Ints,
    axes: Ints | None = None,
    steps: Term | None = None,
) -> Term:
    firsts = node.ints(starts)
    along = normalise_axes(range(len(firsts)) if axes is None else node.ints(axes), x, "axis")
    strides = node.ints(steps) if steps else [1] * len(firsts)
    if 0 in strides:
        raise invalid("a step is 0")
    key = [slice(None)] * x.ndim
    for axis, start, stop, step in zip(along, firsts, node.ints(ends), strides, strict=True):
        # Going backwards from before the first element, ONNX takes that one and Python none.
        key[axis] = slice(max(start, -x.shape[axis]), stop, step)
    return x.sliced(key)


@rule("Pad")
def _pad(
    node: Node,
    x: Term,
    pads: Ints,
    value: Term | float | None = None,
    axes: Term | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"],
) -> Term:
    along = normalise_axes(node.ints(axes), x, "axis") if axes else range(x.ndim)
    widths = node.ints(pads)
    if len(widths) != 2 * len(along):
        raise invalid(f"pads {quote(widths)} needs two entries for each of {len(along)} axes")
    fill = value.reshape(()) if isinstance(value, Term) else node.constant(value or 0, x.dtype)
    for axis, before, after in zip(along, widths, widths[len(along) :], strict=False):
        size = x.shape[axis] + before + after
        x = x.cut(axis, max(-before, 0), max(x.shape[axis] + min(after, 0), 0))
        before, after = max(before, 0), max(after, 0)
        if size != x.shape[axis] + before + after:
            if size < 0 or mode != "constant":
                raise invalid(f"pads {quote(widths)} removes more than all of axis {axis}")
            before, after = size, 0
        if before or after:
            x = _padded(x, axis, before, after, mode, fill)
    return x


def _padded(x: Term, axis: int, before: int, after: int, mode: str, fill: Term) -> Term:
    size = x.shape[axis]
    if mode == "constant":
        first, last = (
            fill.expand((*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in (before, after)
        )
        return x.emit("concat", *[part for part in (first, x, last) if part.shape[axis]], axis=axis)
    if not size:
        raise invalid(f"the mode {mode} cannot pad an empty axis")
    index = x.emit("arange", start=-before, stop=size + after)
    if mode == "edge" or size == 1:
        index = index.op("clip", 0, size - 1)
    elif mode == "wrap":
        index = index % size
    else:
        index = size - 1 - abs(index % (2 * size - 2) - (size - 1))
    return x.op("take", index, axis=axis)


@rule("DepthToSpace")
def _depth_to_space(
    node: Node, x: Term, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Term:
    (n, c, h, w), b = x.shape, blocksize
    depth = c // b**2
    if mode == "DCR":
        blocks = x.reshape((n, b, b, depth, h, w)).permute((0, 3, 4, 1, 5, 2))
    else:
        blocks = x.reshape((n, depth, b, b, h, w)).permute((0, 1, 4, 2, 5, 3))
    return blocks.reshape((n, depth, h * b, w * b))


@rule("SpaceToDepth")
def _space_to_depth(
    node: Node, x: Term, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR"
) -> Term:
    (n, c, h, w), b = x.shape, blocksize
    blocks = x.reshape((n, c, h // b, b, w // b, b))
    blocks = blocks.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return blocks.reshape((n, c * b * b, h // b, w // b))
