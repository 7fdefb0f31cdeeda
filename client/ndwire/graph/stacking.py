"""Rewrites the steps for one item into steps for a batch of items, stacked on a new first axis.

Each op's record has its own batching rule. This pass finds the steps that need one, and applies it.
A value has come out batched if it has one more axis than it had for one item.
"""

from collections.abc import Collection, Iterable, MutableMapping, Sequence

import numpy as np

from ndwire.graph.builder import Builder, Graph, no_sizes
from ndwire.graph.prune import operands, prune
from ndwire.ops import batching
from ndwire.ops.dtypes import BOOL, promote
from ndwire.ops.record import Shared, Step
from ndwire.ops.spec import Spec, result_dtype
from ndwire.ops.term import Term


def stack(
    steps: Sequence[Step],
    inputs: Sequence[Spec],
    stacked: Collection[Spec],
    outputs: Sequence[Spec],
    count: int,
    *,
    must_stack: Sequence[bool] | None = None,
) -> tuple[list[Step], list[Spec], list[Spec]]:
    """Rewrites steps for `count` items, and returns the new steps, inputs and outputs.

    Each input in `stacked` gains a first axis for the items, and the others are shared by all. An
    output gains one if it differs between items, or if `must_stack` says so, as by default it does.
    """
    graph = Graph(no_sizes)
    new_inputs = [Spec(x.dtype, (count, *x.shape)) if x in stacked else x for x in inputs]
    terms = {x: Term(graph, new) for x, new in zip(inputs, new_inputs, strict=True)}
    for step in steps:
        add_batched(graph, step, terms, count)
    flags = [True] * len(outputs) if must_stack is None else must_stack
    targets = [
        (terms[out].expand((count, *out.shape)) if flag else terms[out]).value
        for out, flag in zip(outputs, flags, strict=True)
    ]
    return prune(graph.steps, targets, ())[0], new_inputs, targets


def add_batched(graph: Builder, step: Step, terms: MutableMapping[Spec, Term], count: int) -> None:
    """Adds to a graph what runs a step for `count` items.

    `terms` has the term, batched or shared, for each value that the step reads. Those for its
    outputs are added to it.
    """
    graph.label = step.label
    read = [terms[x] if x else None for x in operands(step)]
    results: Iterable[Term]
    if any(flags := batching.are_batched(step, read)):
        given = list(read)
        # The condition of a selection is not promoted.
        for index in range(step.op.is_selection, len(read)):
            if flags[index] and (spec := step.inputs[index]) and spec.weak:
                given[index] = _promoted(step, terms[spec])
        results = [
            x.term if isinstance(x, Shared) else x.reshape((count, *out.shape))
            for x, out in zip(step.op.batching(step, given, count), step.outputs, strict=True)
        ]
    else:
        # An input that only gives a shape stays that of one item.
        pairs = zip(read, step.inputs, strict=True)
        given = [Term(graph, spec) if spec and not x else x for x, spec in pairs]
        results = graph.outputs(step.op.name, *given, **step.attrs)
    terms.update(zip(step.outputs, results, strict=True))


def _promoted(step: Step, x: Term) -> Term:
    """Converts a batch of weak scalars, which cannot be weak itself, as a step would each one."""
    op = step.op
    if not (op.is_selection or (op.is_elementwise and op.widens)):
        return x
    others = list(filter(None, step.inputs[op.is_selection :]))
    dtype = promote((result_dtype(*others), False), (step.out.dtype, False))
    if dtype.kind in "iu" and x.dtype.kind in "iu" and dtype != x.dtype:
        if step.out.dtype == BOOL:
            # Integers are compared exactly, whatever their dtypes.
            return x
        limits = np.iinfo(dtype)
        misfit = (x < limits.min).op("logical_or", x > limits.max)
        # Only 0 is an index into one element, so a scalar that does not fit is an error.
        x = x + x.emit("ravel_index", misfit.choose(1, 0), shape=1).astype(x.dtype)
    return x.astype(dtype)
