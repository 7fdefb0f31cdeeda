"""The batching rules that several families of ops share, and the parts to write others from.

A batching rule turns a step for one item into steps for many items, which lie along a new first
axis. `ndwire.graph.stacking` applies the rules to a whole graph.
"""

from collections.abc import Sequence

from ndwire.ops.record import Batching, BatchInputs, OtherInputs, Step
from ndwire.ops.spec import Shape, Spec, padded
from ndwire.ops.term import Term


def reapply(step: Step, inputs: BatchInputs, /, **changes: object) -> Sequence[Term]:
    """Applies a step's op to other inputs, with its own attributes but for the `changes`."""
    first: Term = inputs[0]
    return first.emit.outputs(step.op.name, *inputs, **step.attrs | changes)


def aligned(term: Term, spec: Spec, shape: Shape, ndim: int) -> Term:
    """Gives each item of an operand a shape, so that it broadcasts to `ndim` axes.

    `spec` is the operand for one item. If the term is batched, its batch axis goes before all
    `ndim` of the others.
    """
    if term.ndim > spec.ndim:
        return term.reshape((term.shape[0], *padded(shape, ndim)))
    return term.reshape(shape)


def batch_along_axis(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    """Moves the `axis` attribute past the batch axis. If it is unset, flattens each item."""
    x, *others = inputs
    if (axis := step.attrs["axis"]) is None:
        return reapply(step, [x.reshape([count, x.size // count]), *others], axis=1)
    return reapply(step, inputs, axis=axis + (axis >= 0))


def _batch_elementwise(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    pairs = zip(inputs, filter(None, step.inputs), strict=True)
    return reapply(step, [aligned(x, spec, spec.shape, step.out.ndim) for x, spec in pairs])


def _batch_reduction(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    ndim, given = inputs[0].ndim - 1, step.attrs["axis"]
    axes = range(ndim) if given is None else given
    return reapply(step, inputs, axis=[axis % ndim + 1 for axis in axes])


def _batch_matrices(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    return reapply(step, inputs)


def _batch_same_order(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    return inputs[:1]


ELEMENTWISE = Batching(_batch_elementwise, OtherInputs.ANY)
"""For an op whose inputs all broadcast together."""
REDUCTION = Batching(_batch_reduction)
"""For an op whose `axis` attribute lists the axes that it works over, or is unset for all."""
ALONG_AXIS = Batching(batch_along_axis)
"""For an op whose `axis` attribute is one axis, or is unset for the flattened input."""
MATRICES = Batching(_batch_matrices)
"""For an op that works on the last two axes, and already takes any axes before them as a batch."""
SAME_ORDER = Batching(_batch_same_order)
"""For an op whose output is its first input's elements, in the same order."""
