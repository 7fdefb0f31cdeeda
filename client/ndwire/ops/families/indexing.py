"""Ops that read or replace the elements at some indices."""

import math
from collections.abc import Sequence

from ndwire.errors import quote
from ndwire.ops import batching, itemwise
from ndwire.ops.attributes import Attribute, Attrs
from ndwire.ops.costs import streaming_cost, view_cost
from ndwire.ops.dtypes import BOOL, INT64
from ndwire.ops.record import (
    BatchInputs,
    Composite,
    Cost,
    Input,
    Layout,
    Primitive,
    Scatter,
    Step,
    VjpRule,
    X,
    passthrough,
)
from ndwire.ops.spec import (
    Shape,
    Spec,
    broadcast_all,
    invalid,
    normalise_axis,
    require_convertible,
    require_fits,
    require_kind,
    resized,
)
from ndwire.ops.term import Term

_INDICES = Input("indices", "Integers of any shape. Negative ones count from the end.")
_BOUNDS = "An index that is out of range is an error."
_SLICE = (
    Attribute("start", "ints", "The first index, for each leading axis.", required=True),
    Attribute("stop", "ints", "The index to stop short of, for each.", required=True),
    Attribute("step", "ints", "The step for each: 1 if unset."),
)
# Sorting an index costs about as much as clearing this many entries of a table.
_SORT_COST = 64


def slices(attrs: Attrs) -> tuple[slice, ...]:
    """Converts the attributes of `slice` or `slice_put` to Python's slices."""
    steps = attrs["step"] or [1] * len(attrs["start"])
    return tuple(map(slice, attrs["start"], attrs["stop"], steps))


def gather(x: Term, indices: Sequence[Term], axis: int) -> tuple[Term, Term]:
    """Prepares to index several axes of x, which start at `axis`, by one `take` or `index_put`.

    Returns x with those axes merged into one, and the flat indices into that axis.
    """
    if len(indices) == 1:
        return x, indices[0]
    end = axis + len(indices)
    sizes = x.shape[axis:end]
    merged = x.reshape((*x.shape[:axis], math.prod(sizes), *x.shape[end:]))
    return merged, x.emit("ravel_index", *indices, shape=sizes)


def true_positions(mask: Term) -> Term:
    """Finds the flat index of each non-zero element. It waits for their number to be computed."""
    mask = mask.astype(BOOL)
    (count,) = mask.emit.read(mask.sum().flatten())
    return mask.op("flatnonzero", size=count)


def _infer_slice(x: Spec, **attrs: Shape) -> Spec:
    counts = {len(given) for given in attrs.values() if given is not None}
    if len(counts) > 1 or counts.pop() > x.ndim or 0 in (attrs["step"] or ()):
        raise invalid(
            f"start, stop and step must be of one length, within the axes of {list(x.shape)}, "
            f"and no step 0: {quote(list(attrs.values()))}"
        )
    sizes = [len(range(size)[part]) for size, part in zip(x.shape, slices(attrs), strict=False)]
    return Spec(x.dtype, (*sizes, *x.shape[len(sizes) :]))


def _slice_vjp(g: Term, out: Term, x: Term, **at: Shape) -> Scatter:
    def add_to(total: Term | None) -> Term:
        if total is None:
            return g.emit("zeros", shape=x.shape, dtype=g.dtype).op("slice_put", g, **at)
        return total.op("slice_put", total.op("slice", **at) + g, **at)

    return add_to


def _batch_slice(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    """Slices the batch axis whole, for `slice` and for `slice_put`."""
    start, stop, stride = (step.attrs[name] for name in ("start", "stop", "step"))
    x = batching.first_batched(step, inputs, count)
    values = [batching.aligned(each, step.inputs[1], step.out.ndim) for each in inputs[1:]]
    stride = None if stride is None else (1, *stride)
    return batching.reapply(step, [x, *values], start=(0, *start), stop=(count, *stop), step=stride)


def _slice_put_cost(step: Step, x: Spec, values: Spec) -> Cost:
    region = _infer_slice(x, **{each.name: step.attrs[each.name] for each in _SLICE})
    return Cost(flops=region.size, bytes=copied_bytes(step) + region.nbytes + values.nbytes)


def copied_bytes(step: Step) -> int:
    """Counts the bytes that an update moves to copy its array: none if it may overwrite that."""
    return 0 if step.attrs.get("overwrite") else 2 * step.out.nbytes


def infer_update(x: Spec, values: Spec, region: Spec) -> Spec:
    """Checks that the values can replace a region of x, and gives the result's spec."""
    require_convertible("values", values.dtype, x.dtype)
    require_fits("values", values, region.shape)
    return Spec(x.dtype, x.shape)


def _infer_take(x: Spec, indices: Spec, *, axis: int | None) -> Spec:
    require_kind("indices", indices.dtype, "iu")
    if axis is None:
        return Spec(x.dtype, indices.shape)
    return Spec(x.dtype, resized(x.shape, normalise_axis(axis, x), *indices.shape))


def _take_cost(step: Step, x: Spec, indices: Spec) -> Cost:
    flattened = x.nbytes * (step.attrs["axis"] is None and x.ndim > 1)
    scratch = flattened + 24 * indices.size + step.out.nbytes
    return Cost(bytes=3 * step.out.nbytes + flattened + 40 * indices.size, scratch=scratch)


def _take_vjp(g: Term, out: Term, x: Term, indices: Term, *, axis: int | None) -> Scatter:
    def add_to(total: Term | None) -> Term:
        shape = [x.size] if axis is None else x.shape
        total = total.reshape(shape) if total else g.emit("zeros", shape=shape, dtype=g.dtype)
        return total.op("index_add", indices, g, axis=axis or 0).reshape(x.shape)

    return add_to


def _batch_take(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    (x, indices), axis = inputs, step.attrs["axis"]
    has_many, has_own_indices = batching.are_batched(step, inputs)
    if axis is None:
        batch = x.shape[:has_many]
        x, axis = x.reshape((*batch, math.prod(x.shape[has_many:]))), 0
    axis %= x.ndim - has_many
    if not has_own_indices:
        return batching.reapply(step, [x, indices], axis=axis + 1)
    if has_many:
        return batching.reapply(step, batching.merge_leading(x, indices, axis), axis=0)
    return [x.op("take", indices, axis=axis).move(axis, 0)]


def _infer_put(x: Spec, indices: Spec, values: Spec, *, axis: int) -> Spec:
    return infer_update(x, values, _infer_take(x, indices, axis=axis))


def _infer_add(x: Spec, indices: Spec, values: Spec, *, axis: int) -> Spec:
    require_kind("x", x.dtype, "fc")
    return _infer_put(x, indices, values, axis=axis)


def _update_cost(step: Step, x: Spec, indices: Spec, values: Spec) -> Cost:
    region = _infer_take(x, indices, axis=step.attrs["axis"])
    adds = step.op.name == "index_add"
    wide = (3 if adds else 2) * max(x.dtype.itemsize, 4)
    widened = 2 * x.nbytes * (x.dtype.itemsize == 2 and adds)
    scratch = 24 * indices.size + wide * region.size + widened
    return Cost(flops=500 * region.size, bytes=copied_bytes(step) + scratch, scratch=scratch)


def _is_last(indices: Term, size: int) -> Term:
    """Marks each index into an axis of that size that is the last to name its element."""
    flat, order = indices.flatten(), indices.emit("arange", stop=indices.size)
    if indices.size * _SORT_COST < size:
        flat = flat.astype(INT64) % size
        ranking = flat.op("argsort")
        ends = flat.op("take", ranking).op("searchsorted", flat, side="right")
        writers = ranking.op("take", ends - 1)
    else:
        table = indices.emit("zeros", shape=size, dtype=INT64)
        writers = table.op("index_put", flat, order).op("take", flat)
    return writers.equal(order).reshape(indices.shape)


def _put_values_vjp(g: Term, out: Term, x: Term, indices: Term, values: Term, *, axis: int) -> Term:
    """Takes the values' gradient from g. Where an index repeats, only its last value gets any."""
    axis %= x.ndim
    taken = g.op("take", indices, axis=axis)
    if indices.size < 2:
        return taken
    last = _is_last(indices, x.shape[axis])
    return last.reshape((*indices.shape, *[1] * (x.ndim - axis - 1))).choose(taken, 0)


def _infer_ravel_index(*indices: Spec, shape: Shape) -> Spec:
    if len(indices) != Spec(INT64, shape).ndim:
        raise invalid(f"the shape {list(shape)} needs {len(shape)} indices, not {len(indices)}")
    for index in indices:
        require_kind("indices", index.dtype, "iu")
    return Spec(INT64, broadcast_all([index.shape for index in indices], "the indices"))


def _ravel_cost(step: Step, *indices: Spec) -> Cost:
    scratch = 32 * max(index.size for index in indices)
    return Cost(bytes=len(indices) * 2 * step.out.nbytes + scratch, scratch=scratch)


def _take_along_axis(x: Term, indices: Term, *, axis: int) -> Term:
    axis = normalise_axis(axis, x)
    if indices.ndim != x.ndim:
        raise invalid(f"indices {list(indices.shape)} needs as many axes as x {list(x.shape)}")
    grid = [
        indices if each == axis else x.emit("arange", stop=size).along(each, x.ndim)
        for each, size in enumerate(x.shape)
    ]
    flat, positions = gather(x, grid, 0)
    return flat.op("take", positions, axis=0)


def _nonzero(x: Term) -> Term:
    if not x.ndim:
        raise invalid("x is 0-d, and needs at least one axis")
    positions, coordinates = true_positions(x), []
    for size in x.shape[:0:-1]:
        coordinates.append(positions % size)
        positions = positions // size
    return positions.op("stack", *coordinates[::-1])


def _update(name: str, summary: str, doc: str, *, x_vjp: VjpRule, values_vjp: VjpRule) -> Primitive:
    """Makes the record of an op that changes x at indices along an axis."""
    return Primitive(
        name,
        summary,
        f"{doc} {_BOUNDS}",
        inputs=(
            Input("x", "A tensor.", vjp=x_vjp),
            _INDICES,
            Input("values", "It broadcasts to the shape that `take` would give.", vjp=values_vjp),
        ),
        infer=_infer_add if x_vjp is passthrough else _infer_put,
        cost=_update_cost,
        batching=batching.AT_INDICES,
        updates=True,
        attributes=(Attribute("axis", "int", "The axis.", default=0),),
    )


OPS = (
    Primitive(
        "slice",
        "x[start:stop:step, ...].",
        "Indices count from the end and are clamped as in Python. On the server the result is a "
        "view.",
        inputs=(Input("x", "A tensor.", vjp=_slice_vjp),),
        infer=_infer_slice,
        cost=view_cost,
        layout=Layout.VIEW,
        attributes=_SLICE,
        batching=_batch_slice,
    ),
    Primitive(
        "slice_put",
        "x with a slice replaced.",
        "The values are converted to x's dtype.",
        inputs=(
            Input("x", "A tensor.", vjp=lambda g, *_, **at: g.op("slice_put", 0, **at)),
            Input(
                "values", "It broadcasts to the slice.", vjp=lambda g, *_, **at: g.op("slice", **at)
            ),
        ),
        infer=lambda x, values, **attrs: infer_update(x, values, _infer_slice(x, **attrs)),
        cost=_slice_put_cost,
        batching=_batch_slice,
        updates=True,
        attributes=_SLICE,
    ),
    Primitive(
        "take",
        "The elements at indices along an axis.",
        f"The axes of indices take the place of that axis. {_BOUNDS}",
        inputs=(Input("x", "A tensor.", vjp=_take_vjp), _INDICES),
        infer=_infer_take,
        cost=_take_cost,
        attributes=(Attribute("axis", "int", "If unset, x is taken as flat."),),
        batching=_batch_take,
        returns_new_memory=True,
    ),
    Composite(
        "take_along_axis",
        "For each 1-D slice of x, the elements at that slice of indices.",
        f"The other axes broadcast. {_BOUNDS}",
        inputs=(X, Input("indices", "Integers, with as many axes as x.")),
        expand=_take_along_axis,
        attributes=(Attribute("axis", "int", "The axis.", default=-1),),
    ),
    _update(
        "index_put",
        "x with the elements at indices along an axis replaced.",
        "Where an index repeats, its last value wins.",
        x_vjp=lambda g, out, x, indices, values, axis: g.op("index_put", indices, 0, axis=axis),
        values_vjp=_put_values_vjp,
    ),
    _update(
        "index_add",
        "A float or complex x, with values added at indices along an axis.",
        "Where an index repeats, all of its values are added.",
        x_vjp=passthrough,
        values_vjp=lambda g, out, x, indices, values, axis: g.op("take", indices, axis=axis),
    ),
    Primitive(
        "ravel_index",
        "Row-major flat indices, from one index for each axis.",
        f"Negative ones count from the end. {_BOUNDS}",
        inputs=(Input("index", "Integers that broadcast together.", variadic=True),),
        infer=_infer_ravel_index,
        cost=_ravel_cost,
        batching=batching.ELEMENTWISE,
        attributes=(Attribute("shape", "ints", "The shape that is indexed.", required=True),),
        returns_new_memory=True,
    ),
    itemwise.primitive(
        "flatnonzero",
        "The flat indices of the non-zero elements, whose number is known.",
        "Any other number is an error.",
        inputs=(Input("x", "A tensor."),),
        infer=lambda x, size: Spec(INT64, [size]),
        cost=lambda step, x: streaming_cost(step, x)._replace(scratch=x.size),
        layout=Layout.DENSE,
        attributes=(Attribute("size", "int", "How many there are.", required=True),),
        returns_new_memory=True,
    ),
    Composite(
        "nonzero",
        "The indices of the non-zero elements.",
        "The result has a row for each axis of x, and a column for each such element.",
        inputs=(Input("x", "A tensor with at least one axis."),),
        expand=_nonzero,
    ),
)
