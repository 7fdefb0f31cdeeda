"""Ops that read or write elements at indices. An index that is out of range fails the run."""

import math
from collections.abc import Sequence
from typing import Literal

from ndwire.ops.dtypes import BOOL, FLOAT64, INT64, UINT64, is_inexact
from ndwire.ops.families.indexing import gather, true_positions
from ndwire.ops.spec import invalid, normalise_axis, out_of_range
from ndwire.ops.term import Term
from ndwire_server.onnx.rules import Node, rule

_Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_UFUNCS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def counting(x: Term, axis: int) -> Term:
    """Makes the indices of one of x's axes, laid along it."""
    return x.emit("arange", stop=x.shape[axis]).along(axis, x.ndim)


@rule("Gather")
def _gather(node: Node, x: Term, indices: Term, *, axis: int) -> Term:
    axis = normalise_axis(axis, x)
    shape, size = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.shape[axis]
    known = node.peek(indices) if indices.size else None
    if known is not None and known.dtype.kind == "i":
        flat = known.reshape(-1).astype(INT64)
        if flat.min() < -size or flat.max() >= size:
            bad = flat.min() if flat.min() < -size else flat.max()
            raise out_of_range(f"the index {bad} is out of range for axis {axis} of {x}")
        flat %= size
        if (flat[1:] - flat[:-1] == 1).all():
            return x.cut(axis, int(flat[0]), int(flat[-1]) + 1).reshape(shape)
    return x.op("take", indices, axis=axis)


def _element_indices(x: Term, indices: Term, axis: int) -> list[Term]:
    if indices.ndim != x.ndim:
        raise invalid(f"the indices {indices} need as many axes as {x}")
    axis = normalise_axis(axis, x)
    return [indices if each == axis else counting(indices, each) for each in range(x.ndim)]


@rule("GatherElements")
def _gather_elements(node: Node, x: Term, indices: Term, *, axis: int) -> Term:
    flat, positions = gather(x, _element_indices(x, indices, axis), 0)
    return flat.op("take", positions, axis=0)


def _coordinates(x: Term, indices: Term, batch_dims: int = 0) -> tuple[Term, Term]:
    """Merges the axes of x that the last axis of `indices` addresses, and indexes that one."""
    depth, lead = indices.shape[-1], indices.shape[:-1]
    if not 0 <= batch_dims <= min(x.ndim - depth, len(lead)):
        raise invalid(f"the indices {indices} do not fit {x}")
    if any(n not in (1, m) for n, m in zip(x.shape[:batch_dims], lead, strict=False)):
        raise invalid(f"the batch axes of {x} and {indices} differ")
    parts = [
        x.emit("arange", stop=x.shape[axis]).along(axis, len(lead)) for axis in range(batch_dims)
    ]
    parts += [indices.cut(-1, i, i + 1).reshape(lead) for i in range(depth)]
    if not parts:
        return x.with_axis(0), x.emit("zeros", shape=lead, dtype=INT64)
    flat, positions = gather(x, parts, 0)
    return flat, positions.expand(lead)


@rule("GatherND")
def _gather_nd(node: Node, x: Term, indices: Term, *, batch_dims: int = 0) -> Term:
    flat, positions = _coordinates(x, indices, batch_dims)
    return flat.op("take", positions, axis=0)


def scatter(flat: Term, positions: Term, updates: Term, reduction: str) -> Term:
    """Updates rows of `flat`, where `updates` has one for each position."""
    if updates.shape != (*positions.shape, *flat.shape[1:]):
        raise invalid(f"the updates {updates} do not match their indices")
    if reduction == "none":
        return flat.op("index_put", positions, updates)
    if reduction == "mean":
        wide = FLOAT64 if is_inexact(flat.dtype) else UINT64 if flat.dtype == UINT64 else INT64
        total = scatter(flat.astype(wide), positions, updates.astype(wide), "add")
        ones = flat.emit("ones", shape=flat.shape[:1], dtype=wide)
        counts = ones.op("ufunc_at", positions, 1, ufunc="add").along(0, flat.ndim)
        return (total / counts if is_inexact(wide) else total // counts).astype(flat.dtype)
    if reduction == "add" and is_inexact(flat.dtype):
        return flat.op("index_add", positions, updates)
    return flat.op("ufunc_at", positions, updates, ufunc=_UFUNCS[reduction])


@rule("ScatterElements", "Scatter")
def _scatter_elements(
    node: Node, x: Term, indices: Term, updates: Term, *, axis: int, reduction: _Reduction = "none"
) -> Term:
    flat, positions = gather(x, _element_indices(x, indices, axis), 0)
    return scatter(flat, positions, updates, reduction).reshape(x.shape)


@rule("ScatterND")
def _scatter_nd(
    node: Node, x: Term, indices: Term, updates: Term, *, reduction: _Reduction = "none"
) -> Term:
    return scatter(*_coordinates(x, indices), updates, reduction).reshape(x.shape)


@rule("TensorScatter")
def _tensor_scatter(
    node: Node,
    cache: Term,
    update: Term,
    write_indices: Term | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Term:
    axis = normalise_axis(axis, cache)
    positions = counting(update, axis)
    if write_indices:
        positions = positions + write_indices.along(0, cache.ndim)
    if mode == "circular":
        positions = positions % cache.shape[axis]
    lead = update.shape[: axis + 1]
    grid = [*(counting(update, each) for each in range(axis)), positions]
    flat, rows = gather(cache, [each.reshape(each.shape[: axis + 1]) for each in grid], 0)
    return scatter(flat, rows.expand(lead), update, "none").reshape(cache.shape)


@rule("OneHot")
def _one_hot(node: Node, indices: Term, depth: Term, values: Term, *, axis: int) -> Term:
    size, indices = int(node.number(depth)), indices.astype(INT64)
    if not -indices.ndim - 1 <= axis <= indices.ndim or values.size != 2:
        raise invalid(f"axis {axis} or the values {values} do not fit the indices {indices}")
    if node.opset >= 11:
        indices = (indices < 0).choose(indices + size, indices)
    classes = node.emit("arange", stop=size).along(axis, indices.ndim + 1)
    off, on = (values.flatten().cut(0, i, i + 1).reshape(()) for i in range(2))
    return indices.with_axis(axis).equal(classes).choose(on, off)


def reversed_within(x: Term, lengths: Term, time_axis: int, batch_axis: int) -> Term:
    """Reverses the first `lengths[i]` elements of each sequence i, and leaves the others."""
    time, lengths = counting(x, time_axis), lengths.astype(INT64).along(batch_axis, x.ndim)
    source = (time < lengths).choose(lengths - 1 - time, time)
    return x.op("take_along_axis", source, axis=time_axis)


@rule("ReverseSequence")
def _reverse_sequence(
    node: Node, x: Term, lengths: Term, *, batch_axis: Literal[0, 1], time_axis: Literal[0, 1]
) -> Term:
    if batch_axis == time_axis or lengths.shape != (x.shape[batch_axis],):
        raise invalid(f"sequence_lens {lengths} does not fit the batch axis of {x}")
    return reversed_within(x, lengths, time_axis, batch_axis)


@rule("NonZero")
def _non_zero(node: Node, x: Term) -> Term:
    if x.ndim:
        return x.op("nonzero")
    return node.emit("zeros", shape=(0, true_positions(x.flatten()).size), dtype=INT64)


@rule("Compress")
def _compress(node: Node, x: Term, condition: Term, *, axis: int | None = None) -> Term:
    return (x.flatten() if axis is None else x).op(
        "take", true_positions(condition), axis=axis or 0
    )


@rule("Unique")
def _unique(node: Node, x: Term, *, sorted: int, axis: int | None = None) -> Sequence[Term]:
    x, axis = (x.flatten(), 0) if axis is None else (x, normalise_axis(axis, x))
    count = x.shape[axis]
    rows = x.move(axis, 0).reshape((count, math.prod(x.shape[:axis] + x.shape[axis + 1 :])))
    # Stable sorts by each column, from the last, put the rows in lexicographic order.
    order = node.emit("arange", stop=count)
    for column in reversed(range(rows.shape[1])):
        keys = rows.cut(1, column, column + 1).flatten().op("take", order)
        order = order.op("take", keys.op("argsort"))
    rows = rows.op("take", order, axis=0)
    differs = rows.cut(0, 1, None).op("not_equal", rows.cut(0, 0, -1)).op("any", axis=1)
    is_first = node.constant([True] * min(count, 1), BOOL).op("concat", differs)
    starts = true_positions(is_first)
    first = order.op("take", starts)
    counts = starts.op("concat", node.constant([count], INT64)).op("diff")
    inverse = (is_first.op("cumulative_sum", dtype=INT64) - 1).op("take", order.op("argsort"))
    if not sorted:
        seen = first.op("argsort")
        first, counts = first.op("take", seen), counts.op("take", seen)
        inverse = seen.op("argsort").op("take", inverse)
    return x.op("take", first, axis=axis), first, inverse, counts
