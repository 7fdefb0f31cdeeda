"""Rewrites the steps for one item into steps for a stack of items, along a new first axis."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from ndwire.graph.builder import Graph, no_sizes
from ndwire.graph.prune import operands, prune
from ndwire.ops import FAMILIES
from ndwire.ops.families.matmul import product_factors
from ndwire.ops.families.reduction import reduced_axes
from ndwire.ops.record import Step
from ndwire.ops.spec import MAX_RANK, Spec, padded
from ndwire.ops.term import Term

Inputs: TypeAlias = Sequence[Any]
"""A term, or None, for each of a step's inputs. One that has gained an axis is stacked."""

Rule: TypeAlias = Callable[[Step, Inputs, int], Sequence[Term]]
"""Gives the step's outputs for a count of items, in any shapes that keep their order."""


def _is_stacked(term: Term | None, spec: Spec | None) -> bool:
    return bool(term and spec and term.ndim > spec.ndim)


def _again(step: Step, inputs: Inputs, /, **changes: object) -> Sequence[Term]:
    first: Term = inputs[0]
    return first.emit.outputs(step.op.name, *inputs, **step.attrs | changes)


def _aligned(term: Term, spec: Spec | None, shape: Sequence[int], ndim: int) -> Term:
    """The operand in `shape`, with its stack's axis before all `ndim` that it broadcasts to."""
    if _is_stacked(term, spec):
        return term.reshape((term.shape[0], *padded(tuple(shape), ndim)))
    return term.reshape(shape)


def _elementwise(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    pairs = zip(inputs, filter(None, step.inputs), strict=True)
    return _again(step, [_aligned(x, spec, spec.shape, step.out.ndim) for x, spec in pairs])


def _matmul(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    x, y = filter(None, step.inputs)
    a, b, batch = product_factors(x.shape, y.shape, step.out.shape, step.attrs)
    left, right = (
        _aligned(term, spec, factor.shape, len(batch) + 2)
        for term, spec, factor in zip(inputs, (x, y), (a, b), strict=True)
    )
    return _again(step, [left, right], transpose_x=a.swapped, transpose_y=b.swapped)


def _solve(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    x1, x2 = filter(None, step.inputs)
    columns = (*x2.shape, 1) if x2.ndim == 1 else x2.shape
    ndim = max(x1.ndim, len(columns))
    return _again(
        step, [_aligned(inputs[0], x1, x1.shape, ndim), _aligned(inputs[1], x2, columns, ndim)]
    )


def _reduction(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    (x,) = filter(None, step.inputs)
    return _again(step, inputs, axis=[axis + 1 for axis in reduced_axes(x, step.attrs["axis"])])


def _along_axis(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    x, *others = inputs
    if (axis := step.attrs["axis"]) is None:
        return _again(step, [x.reshape([count, x.size // count]), *others], axis=1)
    return _again(step, inputs, axis=axis + (axis >= 0))


def _concat(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    parts = [
        x.expand((count, *spec.shape))
        for x, spec in zip(inputs, filter(None, step.inputs), strict=True)
    ]
    return _along_axis(step, parts, count)


def _permute(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    return _again(
        step, inputs, axes=[0, *(axis % step.out.ndim + 1 for axis in step.attrs["axes"])]
    )


def _slice(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    start, stop, stride = (step.attrs[name] for name in ("start", "stop", "step"))
    return _again(
        step, inputs, start=(0, *start), stop=(count, *stop), step=stride and (1, *stride)
    )


def _expand(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    x = inputs[0]
    return [
        x.reshape((count, *padded(x.shape[1:], step.out.ndim))).expand((count, *step.out.shape))
    ]


def _as_it_is(step: Step, inputs: Inputs, count: int) -> Sequence[Term]:
    return _again(step, inputs)


def _rules(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_FOR_ANY_INPUT: dict[str, Rule] = {
    **{op.name: _elementwise for op in (*FAMILIES["Elementwise"], *FAMILIES["Special functions"])},
    "matmul": _matmul,
    "solve": _solve,
    "concat": _concat,
    "softmax": _reduction,
}
_FOR_THE_FIRST_INPUT: dict[str, Rule] = {
    **_rules(_as_it_is, "inv det slogdet adjugate cholesky qr svd svdvals eigh eigvalsh eig"),
    **_rules(_as_it_is, "matrix_rank pinv"),
    **_rules(_reduction, "sum prod mean var std vector_norm max min all any"),
    **_rules(_along_axis, "argmax argmin cumulative_sum cumulative_prod sort argsort take"),
    **_rules(_along_axis, "fft ifft rfft irfft"),
    **_rules(lambda step, inputs, count: inputs[:1], "reshape stop_gradient"),
    "permute_dims": _permute,
    "slice": _slice,
    "expand_as": _expand,
}


def _rule(step: Step, stacked: Collection[Spec]) -> Rule | None:
    if max(value.ndim for value in (*step.inputs, *step.outputs) if value) > MAX_RANK - 3:
        return None
    name, others = step.op.name, [value for value in operands(step)[1:] if value]
    # A tolerance with axes of its own would broadcast against the stack's.
    if any(value in stacked or (value.ndim and name != "take") for value in others):
        return _FOR_ANY_INPUT.get(name)
    return _FOR_ANY_INPUT.get(name) or _FOR_THE_FIRST_INPUT.get(name)


def can_stack(steps: Sequence[Step], inputs: Collection[Spec]) -> bool:
    """Whether each step that depends on these inputs has a rule."""
    stacked = set(inputs)
    for step in steps:
        if not stacked.isdisjoint(operands(step)):
            if not _rule(step, stacked):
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
    """New steps, inputs and outputs. Every output is stacked, and those inputs that are named."""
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
            rule = _rule(step, varying)
            assert rule
            made = rule(step, [x and terms[x] for x in operands(step)], count)
            results = tuple(
                x.reshape((count, *out.shape)) for x, out in zip(made, step.outputs, strict=True)
            )
            varying.update(step.outputs)
        terms.update(zip(step.outputs, results, strict=True))
    targets = [terms[out].expand((count, *out.shape)).value for out in outputs]
    return prune(graph.steps, targets, ())[0], [terms[x].value for x in inputs], targets
