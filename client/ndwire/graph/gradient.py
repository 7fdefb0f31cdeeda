"""Reverse-mode differentiation, as steps added to a graph."""

from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from itertools import compress

from ndwire._cache import SizedCache
from ndwire.errors import Error
from ndwire.graph.builder import Builder, Graph, attributes_key, no_sizes
from ndwire.ops.dtypes import is_half, is_inexact, real_dtype, working_dtype
from ndwire.ops.record import Scatter, Step
from ndwire.ops.spec import Spec, broadcast_axes, result_dtype
from ndwire.ops.term import Term

GRADIENT_OF = "the gradient of "
"""How the label of each step that a gradient rule adds begins."""

# The views of a value that may be merged with later ones total at most this many times its size.
_MERGED_VIEWS = 4
_RESIDUALS: SizedCache[Hashable, tuple[bool, ...]] = SizedCache(1 << 20)


def differentiate(
    steps: Sequence[Step],
    graph: Builder,
    cotangents: Iterable[tuple[Spec, Spec]],
    wrt: Sequence[Spec],
) -> list[Spec | None]:
    """Adds the backward pass of `steps` to a graph, and returns the gradient of each of `wrt`.

    `cotangents` pairs values with their cotangents, of the same shape and dtype. A value that no
    gradient reaches gets None.
    """
    forward = list(steps)
    varying = varying_values(forward, wrt)
    originals = _repeated_views(forward)
    totals: dict[Spec, Term] = {}

    def accumulate(value: Spec, gradient: Term | Scatter) -> None:
        value = originals.get(value, value)
        total = totals[value].widen() if value in totals else None
        if isinstance(gradient, Term):
            totals[value] = total + gradient if total else gradient
        else:
            totals[value] = gradient(total)

    for value, cotangent in cotangents:
        if value in varying:
            accumulate(value, Term(graph, cotangent))
    for step in reversed(forward):
        incoming = [totals.pop(value, None) for value in step.outputs]
        if any(incoming):
            graph.label = f"{GRADIENT_OF}{step.op.name}{' at ' * bool(step.label)}{step.label}"
            for source, gradient in _apply_rules(graph, step, incoming, varying):
                accumulate(source, gradient)
    return [graph.keep(totals[x].astype(x.dtype)) if x in totals else None for x in wrt]


def _repeated_views(steps: Sequence[Step]) -> dict[Spec, Spec]:
    """Maps each view that repeats an earlier one to that one, so that they share one total.

    Otherwise each turn of a loop over `x.T[i]` would make a gradient as large as x. A shared total
    lives longer, so only the first few of many large views are candidates.
    """
    first: dict[Hashable, Spec] = {}
    originals: dict[Spec, Spec] = {}
    sizes: Counter[Spec] = Counter()
    for step in steps:
        if step.op.is_view and (x := step.inputs[0]):
            x, out = originals.get(x, x), step.out
            key = step.op, x, step.inputs[1:], out.shape, attributes_key(step.op, step.attrs)
            if key in first:
                originals[out] = first[key]
            elif sizes[x] + out.size <= _MERGED_VIEWS * x.size:
                first[key] = out
                sizes[x] += out.size
    return originals


def _apply_rules(
    graph: Builder, step: Step, cotangents: list[Term | None], varying: Container[Spec]
) -> Iterator[tuple[Spec, Term | Scatter]]:
    """Applies a step's gradient rules, and yields each varying input with its gradient.

    `cotangents` has the total for each of the step's outputs, or None.
    """
    op = step.op
    # Rounding a half-precision total would cost a pass over all of it for each part that is moved.
    stays_wide = op.is_view or op.updates
    if not stays_wide:
        cotangents = [
            g and g.astype(x.dtype) for g, x in zip(cotangents, step.outputs, strict=True)
        ]
    arguments = _rule_arguments(graph, step, cotangents)
    attrs = step.attrs
    if op.parameters:
        attrs = attrs | {"varying": [x in varying for x in step.inputs]}
    results: dict[object, Term | Scatter | list[Term]] = {}
    # An update's first input comes last, so that its gradient can overwrite the cotangent.
    for index in reversed(range(len(op.inputs))) if op.updates else range(len(op.inputs)):
        rule, source = op.inputs[index].vjp, step.inputs[index]
        if rule and source and source in varying:
            result = results.get(rule) or rule(*arguments, **attrs)
            if isinstance(result, list):
                results[rule] = result
                if not (result := result[index]):
                    continue
            yield (
                source,
                _unbroadcast(result, source, stays_wide) if isinstance(result, Term) else result,
            )


def _rule_arguments(graph: Builder, step: Step, cotangents: list[Term | None]) -> list[object]:
    """Builds the `g, out, *inputs` that a step's rules take, widened if its op asks for that."""
    inputs = [Term(graph, value) if value else None for value in step.inputs]
    outputs = tuple([Term(graph, value) for value in step.outputs])
    if step.op.widens:
        # Real inputs stay real, even if the output is not.
        precision = Spec(real_dtype(step.out.dtype), ())
        dtype = working_dtype(result_dtype(*filter(None, step.inputs), precision))
        inputs = [x.astype(dtype) if x and not x.weak else x for x in inputs]
        if is_half(step.out.dtype):
            # It was rounded, so a rule that reads it has it computed again.
            outputs = graph.outputs(step.op.name, *inputs, **step.attrs)
            cotangents = [g and g.widen() for g in cotangents]
    if len(outputs) > 1:
        return [tuple(cotangents), outputs, *inputs]
    return [*cotangents, *outputs, *inputs]


def _unbroadcast(gradient: Term, x: Spec, may_be_wide: bool) -> Term:
    """Undoes broadcasting and promotion, which gives a gradient its input's shape and dtype."""
    if x.dtype.kind != "c":
        gradient = gradient.real
    if axes := broadcast_axes(x.shape, gradient.shape):
        gradient = gradient.sum(axes)
    is_wide = may_be_wide and gradient.dtype == working_dtype(x.dtype)
    return gradient.reshape(x.shape).astype(gradient.dtype if is_wide else x.dtype)


def varying_values(steps: Iterable[Step], wrt: Iterable[Spec]) -> set[Spec]:
    """Finds the values from which a gradient flows back to one of `wrt`."""
    varying = {value for value in wrt if is_inexact(value.dtype)}
    for step in steps:
        varying.update(varying_outputs(step, varying))
    return varying


def varying_outputs(step: Step, varying: Container[Spec]) -> list[Spec]:
    """Finds the outputs of a step from which a gradient flows back to a `varying` value."""
    for source, value in zip(step.op.inputs, step.inputs, strict=True):
        if source.vjp and value in varying:
            break
    else:
        return []
    return [
        value
        for port, value in zip(step.op.outputs, step.outputs, strict=True)
        if is_inexact(value.dtype) and not port.constant
    ]


def residuals(step: Step, varying: Container[Spec]) -> Iterable[Spec | None]:
    """Finds the inputs and outputs of a step that the gradients of its `varying` inputs will read.

    They are found by trying the rules. With several outputs, what a rule reads depends on which of
    them get a cotangent, so everything counts.
    """
    values = (*step.inputs, *step.outputs)
    if len(step.outputs) > 1 or step.op.parameters:
        return values
    forms = [x and (x.form, x in varying) for x in step.inputs]
    key = step.op, attributes_key(step.op, step.attrs), step.out.form, *forms
    if (mask := _RESIDUALS.get(key)) is None:
        trial = Graph(no_sizes)
        cotangent = Term(trial, Spec(step.out.dtype, step.out.shape))
        try:
            gradients = [g for _, g in _apply_rules(trial, step, [cotangent], varying)]
            read: set[Spec | None] = {
                (g if isinstance(g, Term) else g(None)).value for g in gradients
            }
        except Error:
            # It is for the backward pass to raise, if that reaches this step.
            return values
        read.update(x for each in trial.steps for x in each.inputs)
        mask = tuple([value in read for value in values])
        _RESIDUALS.put(key, mask, 512 + 256 * len(values))
    return compress(values, mask)
