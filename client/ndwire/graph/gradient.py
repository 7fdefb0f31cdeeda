"""Reverse-mode differentiation, as steps added to a graph."""

from collections.abc import Container, Iterable, Sequence

from ndwire.graph.builder import Builder
from ndwire.ops.dtypes import is_half, is_inexact, real_dtype, working_dtype
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec, result_dtype, stretched_axes
from ndwire.ops.term import Term

GRADIENT_OF = "the gradient of "
"""How the label of each step that a gradient rule adds begins."""


def differentiate(
    steps: Sequence[Step],
    graph: Builder,
    cotangents: Iterable[tuple[Spec, Spec]],
    wrt: Sequence[Spec],
) -> list[Spec | None]:
    """The gradient of each value in `wrt`, or None where no gradient reaches it.

    `cotangents` pairs values with their cotangents, of the same shape and dtype.
    """
    forward = list(steps)
    varying = {value for value in wrt if is_inexact(value.dtype)}
    for step in forward:
        varying.update(varying_outputs(step, varying))
    gradients: dict[Spec, Term] = {}

    def accumulate(value: Spec, term: Term) -> None:
        gradients[value] = gradients[value].widen() + term if value in gradients else term

    def total(value: Spec) -> Term | None:
        return gradients[value].astype(value.dtype) if value in gradients else None

    for value, cotangent in cotangents:
        if value in varying:
            accumulate(value, Term(graph, cotangent))
    for step in reversed(forward):
        arriving = [total(value) for value in step.outputs]
        if not any(arriving):
            continue
        graph.label = f"{GRADIENT_OF}{step.op.name}{' at ' * bool(step.label)}{step.label}"
        arguments = _rule_arguments(graph, step, arriving)
        for port, source in zip(step.op.inputs, step.inputs, strict=True):
            if port.vjp and source and source in varying:
                accumulate(source, _fit(port.vjp(*arguments, **step.attrs), source))
    return [term.value if term else None for term in map(total, wrt)]


def _rule_arguments(graph: Builder, step: Step, arriving: list[Term | None]) -> list[object]:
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
            arriving = [g and g.widen() for g in arriving]
    if len(outputs) > 1:
        return [tuple(arriving), outputs, *inputs]
    return [*arriving, *outputs, *inputs]


def _fit(gradient: Term, x: Spec) -> Term:
    """Undoes broadcasting and promotion, which gives a gradient its input's shape and dtype."""
    if x.dtype.kind != "c":
        gradient = gradient.real
    if axes := stretched_axes(x.shape, gradient.shape):
        gradient = gradient.sum(axes)
    return gradient.reshape(x.shape).astype(x.dtype)


def varying_outputs(step: Step, varying: Container[Spec]) -> list[Spec]:
    """The outputs from which a gradient flows back to any of the `varying` values."""
    ports = zip(step.op.inputs, step.inputs, strict=True)
    if not any(port.vjp and value in varying for port, value in ports):
        return []
    return [
        value
        for port, value in zip(step.op.outputs, step.outputs, strict=True)
        if is_inexact(value.dtype) and not port.constant
    ]
