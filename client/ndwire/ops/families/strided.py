"""Ops that treat a tensor as its row-major memory, as NumPy's views do."""

import math
from collections.abc import Sequence

from ndwire.errors import error, quote
from ndwire.ops import batching
from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import streaming_cost, view_cost
from ndwire.ops.dtypes import INT64, Dtype, real_dtype
from ndwire.ops.families.indexing import copied_bytes, infer_update
from ndwire.ops.record import (
    BatchInputs,
    Cost,
    Input,
    Layout,
    Primitive,
    Scatter,
    Step,
    passthrough,
)
from ndwire.ops.spec import Shape, Spec, invalid, require_kind
from ndwire.ops.term import Term

_OFFSET = Input("offset", "The flat index of the first element: 0 if unset.", optional=True)
_WINDOW = (
    Attribute("shape", "ints", "The shape of the window.", required=True),
    Attribute("strides", "ints", "The step in flat indices along each axis.", required=True),
)


def reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """Finds the least and the greatest flat index of a window, relative to its first element."""
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)


def may_overlap(shape: Shape, strides: Shape) -> bool:
    """Says whether two elements of a window might be the same. Those of a slice never are."""
    covered = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride <= covered:
            return 0 not in shape
        covered += (size - 1) * stride
    return False


def window_indices(x: Term, offset: Term | None, shape: Shape, strides: Shape) -> Term:
    """Builds the flat index in x of each element of a window."""
    indices = x.emit("zeros", shape=(), dtype=INT64) if offset is None else offset.astype(INT64)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        indices += x.emit("arange", stop=size).along(axis, len(shape)) * stride
    return indices


def _infer_window(x: Spec, offset: Spec | None, *, shape: Shape, strides: Shape) -> Spec:
    if offset:
        require_kind("offset", offset.dtype, "iu")
        if offset.ndim:
            raise invalid(f"offset must be 0-d, not {offset}")
    if len(shape) != len(strides):
        raise invalid(f"shape {quote(list(shape))} needs as many strides, not {len(strides)}")
    window, (low, high) = Spec(x.dtype, shape), reach(shape, strides)
    if window.size and (high - low >= x.size or (low and not offset)):
        raise invalid(f"the window {list(shape)} with strides {list(strides)} does not fit in {x}")
    return window


def _as_strided_vjp(g: Term, out: Term, x: Term, offset: Term | None, **window: Shape) -> Scatter:
    def add_to(total: Term | None) -> Term:
        base = total or g.emit("zeros", shape=x.shape, dtype=g.dtype)
        if may_overlap(**window):
            indices = window_indices(x, offset, **window)
            return base.flatten().op("index_add", indices, g).reshape(x.shape)
        summed = total.op("as_strided", offset, **window) + g if total else g
        return base.op("strided_put", summed, offset, **window)

    return add_to


def _batched_window(step: Step, count: int) -> dict[str, Shape]:
    """Extends a window over a batch, at a shared offset.

    It is out of range just if an item's is, since the first and last items have nothing beyond.
    """
    assert step.inputs[0]
    shape, strides = step.attrs["shape"], step.attrs["strides"]
    return {"shape": (count, *shape), "strides": (step.inputs[0].size, *strides)}


def _batched_indices(step: Step, x: Term, offsets: Term) -> Term:
    """Builds the flat index in x of each element of each item's window, checking the offsets."""
    assert step.inputs[0]
    shape, size, (low, high) = step.attrs["shape"], step.inputs[0].size, reach(**step.attrs)
    if 0 in shape:
        return x.emit("zeros", shape=(offsets.size, *shape), dtype=INT64)
    room = size - (high - low)
    least = batching.without_wrapping(offsets.astype(INT64) + low, room)
    offsets = x.emit("ravel_index", least, shape=room) - low
    if x.ndim > step.inputs[0].ndim:
        offsets += x.emit("arange", stop=offsets.size) * size
    return offsets.along(0, len(shape) + 1) + window_indices(x, None, **step.attrs)


def _batch_as_strided(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    x, offset = inputs
    if batching.are_batched(step, inputs)[1]:
        return [x.op("take", _batched_indices(step, x, offset))]
    return batching.reapply(step, inputs, **_batched_window(step, count))


def _batch_strided_put(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    x, offset = batching.first_batched(step, inputs, count), inputs[2]
    values = batching.aligned(inputs[1], step.inputs[1], len(step.attrs["shape"]))
    if batching.are_batched(step, inputs)[2]:
        return [x.flatten().op("index_put", _batched_indices(step, x, offset), values)]
    return batching.reapply(step, [x, values, offset], **_batched_window(step, count))


def _infer_strided_put(x: Spec, values: Spec, offset: Spec | None, **window: Shape) -> Spec:
    region = _infer_window(x, offset, **window)
    if may_overlap(**window):
        raise invalid(f"the strides {list(window['strides'])} may name an element twice")
    return infer_update(x, values, region)


def _strided_put_cost(step: Step, x: Spec, values: Spec, offset: Spec | None) -> Cost:
    size = math.prod(step.attrs["shape"])
    return Cost(flops=size, bytes=copied_bytes(step) + size * x.dtype.itemsize + values.nbytes)


def _infer_bitcast(x: Spec, *, dtype: Dtype) -> Spec:
    if x.nbytes % dtype.itemsize:
        raise invalid(f"the {x.nbytes} bytes of {x} are no whole number of {dtype}")
    return Spec(dtype, [x.nbytes // dtype.itemsize])


def _bitcast_vjp(g: Term, out: Term, x: Term, *, dtype: Dtype) -> Term:
    if real_dtype(x.dtype) != real_dtype(dtype):
        raise error("NO_GRADIENT", f"the bits of {x.dtype} have no gradient as {dtype}")
    return g.op("bitcast", dtype=x.dtype).reshape(x.shape)


def _batch_bitcast(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    return batching.reapply(step, inputs)


OPS = (
    Primitive(
        "as_strided",
        "A window on x's elements, by an offset and strides.",
        "Element `[i, j]` is the one at the row-major flat index `offset + i * strides[0] + j * "
        "strides[1]`. An index outside x is an error. The offset is an input, so one graph serves "
        "a loop's every row. On the server the result is a view.",
        inputs=(Input("x", "A tensor.", vjp=_as_strided_vjp), _OFFSET),
        attributes=_WINDOW,
        infer=_infer_window,
        cost=view_cost,
        layout=Layout.WINDOW,
        batching=_batch_as_strided,
    ),
    Primitive(
        "strided_put",
        "x with a window replaced.",
        "The window is as in `as_strided`, and must not overlap itself. The values are converted "
        "to x's dtype.",
        inputs=(
            Input(
                "x",
                "A tensor.",
                vjp=lambda g, out, x, values, offset, **at: g.op("strided_put", 0, offset, **at),
            ),
            Input(
                "values",
                "It broadcasts to the window.",
                vjp=lambda g, out, x, values, offset, **at: g.op("as_strided", offset, **at),
            ),
            _OFFSET,
        ),
        attributes=_WINDOW,
        infer=_infer_strided_put,
        cost=_strided_put_cost,
        batching=_batch_strided_put,
        updates=True,
    ),
    Primitive(
        "bitcast",
        "x's bytes, read as a vector of another dtype.",
        "The bytes are row-major and little-endian. There is a gradient only between a complex "
        "dtype and that of its parts.",
        inputs=(Input("x", "A tensor.", vjp=_bitcast_vjp),),
        attributes=(Attribute("dtype", "dtype", "The result's dtype.", required=True),),
        infer=_infer_bitcast,
        cost=view_cost,
        layout=Layout.RESHAPE,
        batching=_batch_bitcast,
    ),
    Primitive(
        "copy",
        "The same tensor, in row-major memory of its own.",
        "A copy of a slice does not keep the whole alive, as the slice itself does.",
        inputs=(Input("x", "A tensor.", vjp=passthrough),),
        infer=lambda x: Spec(x.dtype, x.shape),
        cost=streaming_cost,
        batching=batching.ELEMENTWISE,
        returns_new_memory=True,
    ),
)
