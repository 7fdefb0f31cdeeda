"""The batching rules that several families of ops share, and the parts to write others from.

A batching rule turns a step for one item into steps for many items, which lie along a new first
axis. `ndwire.graph.stacking` applies the rules to a whole graph.
"""

import math
from collections.abc import Sequence
from typing import Any

from ndwire.ops.dtypes import INT64
from ndwire.ops.record import BatchInputs, BatchRule, Step
from ndwire.ops.spec import Shape, Spec, padded
from ndwire.ops.term import Term


def reapply(step: Step, inputs: BatchInputs, /, **changes: object) -> Sequence[Term]:
    """Applies a step's op to other inputs, with its own attributes but for the `changes`."""
    first: Term = inputs[0]
    return first.emit.outputs(step.op.name, *inputs, **step.attrs | changes)


def are_batched(step: Step, inputs: BatchInputs) -> list[bool]:
    """Says of each input whether it is batched, and not shared or absent."""
    pairs = zip(inputs, step.inputs, strict=True)
    return [bool(term and spec and term.ndim > spec.ndim) for term, spec in pairs]


def first_batched(step: Step, inputs: BatchInputs, count: int) -> Term:
    """Takes the first input, broadcast to one for every item if it is shared."""
    assert step.inputs[0]
    first: Term = inputs[0]
    return first.expand((count, *step.inputs[0].shape))


def all_batched(step: Step, inputs: BatchInputs, count: int) -> list[Any]:
    """Broadcasts each shared input to one for every item."""
    pairs = zip(inputs, step.inputs, strict=True)
    return [term and spec and term.expand((count, *spec.shape)) for term, spec in pairs]


def aligned(term: Any, spec: Spec | None, ndim: int, shape: Shape | None = None) -> Any:
    """Prepares an operand to broadcast to `ndim` axes for each item. An absent one stays so.

    `spec` is the operand for one item, and `shape` is another shape to give that. If the term is
    batched, its batch axis goes before all `ndim` of the others.
    """
    if not spec:
        return None
    shape = spec.shape if shape is None else shape
    if term.ndim > spec.ndim:
        return term.reshape((term.shape[0], *padded(shape, ndim)))
    return term.reshape(shape)


def past_batch(axis: int) -> int:
    """Renumbers an axis of one item as an axis of the batch."""
    return axis + (axis >= 0)


def without_wrapping(indices: Term, size: int) -> Term:
    """Puts negative indices out of range for an axis, where they would count from its end."""
    indices = indices.astype(INT64)
    return (indices < 0).choose(-size - 1, indices)


def merge_leading(x: Term, indices: Term, axis: int) -> tuple[Term, Term]:
    """Prepares to index each item of x along an axis by its own indices, which are batched too.

    Returns x with its axes up to that one merged, and indices into the merged axis that have the
    axes before it first. An index that is out of range for its item is an error.
    """
    leading, size = x.shape[: axis + 1], x.shape[axis + 1]
    rows, own = math.prod(leading), indices.shape[1:]
    numbers = x.emit("arange", stop=rows).reshape((*leading, *[1] * len(own)))
    indices = indices.reshape((leading[0], *[1] * axis, *own))
    flat = x.emit("ravel_index", numbers, indices, shape=(rows, size))
    return x.reshape((rows * size, *x.shape[axis + 2 :])), flat


def _elementwise(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    pairs = zip(inputs, step.inputs, strict=True)
    return reapply(step, [aligned(x, spec, step.out.ndim) for x, spec in pairs])


def _reduction(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    ndim, given = inputs[0].ndim - 1, step.attrs["axis"]
    axes = range(ndim) if given is None else given
    return reapply(step, inputs, axis=[axis % ndim + 1 for axis in axes])


def _along_axis(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    x, *others = inputs
    if (axis := step.attrs["axis"]) is None:
        return reapply(step, [x.reshape([count, math.prod(x.shape[1:])]), *others], axis=1)
    return reapply(step, inputs, axis=past_batch(axis))


def _at_indices(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    x, indices = filter(None, step.inputs[:2])
    whole, axis = first_batched(step, inputs, count), step.attrs["axis"] % x.ndim
    values = aligned(inputs[2], step.inputs[2], x.ndim - 1 + indices.ndim)
    if are_batched(step, inputs)[1]:
        return reapply(step, [*merge_leading(whole, inputs[1], axis), values], axis=0)
    return reapply(step, [whole, inputs[1], values], axis=axis + 1)


def _unchanged(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    return reapply(step, inputs)


def _same_order(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    return inputs[:1]


def _never(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    raise AssertionError(f"{step.op.name} was given a batch")


ELEMENTWISE: BatchRule = _elementwise
"""For an op whose inputs all broadcast together."""
REDUCTION: BatchRule = _reduction
"""For an op of one input whose `axis` attribute lists axes, or is unset for all."""
ALONG_AXIS: BatchRule = _along_axis
"""For an op of one input whose `axis` attribute is one axis, or is unset for the flat input."""
AT_INDICES: BatchRule = _at_indices
"""For an op that updates x at indices along an `axis`, with values that broadcast to them."""
MATRICES: BatchRule = _unchanged
"""For an op of one input that works on its last two axes, and takes any others as a batch."""
SAME_ORDER: BatchRule = _same_order
"""For an op whose output is its first input's elements, in the same order."""
NEVER: BatchRule = _never
"""For an op that cannot meet a batch, because it has no inputs or only the compiler makes it."""
