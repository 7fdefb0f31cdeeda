"""Rewrites the steps for one item into steps for a batch of items, stacked on a new first axis.

Each op's record has its own batching rule. This pass finds the steps that need one, and applies it.
"""

from collections.abc import Collection, Sequence

from ndwire.graph.builder import Graph, no_sizes
from ndwire.graph.prune import operands, prune
from ndwire.ops.record import OtherInputs, Step
from ndwire.ops.spec import MAX_RANK, Spec
from ndwire.ops.term import Term

# A rule adds the batch axis, and may add two more to make a matrix of each operand.
_MAX_ITEM_RANK = MAX_RANK - 3


def _can_batch(step: Step, stacked: Collection[Spec]) -> bool:
    """Says whether a step's op has a batching rule that accepts its stacked inputs."""
    batching = step.op.batching
    rank = max(value.ndim for value in (*step.inputs, *step.outputs) if value)
    if not batching or rank > _MAX_ITEM_RANK:
        return False
    if batching.other_inputs is OtherInputs.ANY:
        return True
    may_have_axes = batching.other_inputs is OtherInputs.SHARED
    others = filter(None, operands(step)[1:])
    return all(value not in stacked and (may_have_axes or not value.ndim) for value in others)


def can_stack(steps: Sequence[Step], inputs: Collection[Spec]) -> bool:
    """Says whether `stack` can batch every step that depends on these inputs."""
    stacked = set(inputs)
    for step in steps:
        if not stacked.isdisjoint(operands(step)):
            if not _can_batch(step, stacked):
                return False
            stacked.update(step.outputs)
    return True


def stack(
    steps: Sequence[Step],
    inputs: Sequence[Spec],
    stacked: Collection[Spec],
    outputs: Sequence[Spec],
    count: int,
) -> tuple[list[Step], list[Spec], list[Spec]]:
    """Rewrites steps for `count` items, and returns the new steps, inputs and outputs.

    Each input in `stacked`, and every output, gains a first axis for the items. The other inputs
    are shared by all items. `can_stack` must hold for the steps.
    """
    graph, varying = Graph(no_sizes), set(stacked)
    terms = {
        x: Term(graph, Spec(x.dtype, (count, *x.shape)) if x in varying else x) for x in inputs
    }
    for step in steps:
        graph.label = step.label
        if varying.isdisjoint(operands(step)):
            # An input that only gives a shape stays that of one item.
            pairs = zip(step.inputs, operands(step), strict=True)
            given = [terms[read] if read else Term(graph, x) if x else None for x, read in pairs]
            results = graph.outputs(step.op.name, *given, **step.attrs)
        else:
            assert step.op.batching
            made = step.op.batching.rule(step, [x and terms[x] for x in operands(step)], count)
            results = tuple(
                x.reshape((count, *out.shape)) for x, out in zip(made, step.outputs, strict=True)
            )
            varying.update(step.outputs)
        terms.update(zip(step.outputs, results, strict=True))
    targets = [terms[out].expand((count, *out.shape)).value for out in outputs]
    return prune(graph.steps, targets, ())[0], [terms[x].value for x in inputs], targets
