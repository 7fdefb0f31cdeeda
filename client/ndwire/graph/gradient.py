"""Reverse-mode differentiation, as steps added to a graph."""

from collections.abc import Container, Iterable, Sequence

from ndwire.ops.compose import fit
from ndwire.ops.dtypes import is_inexact
from ndwire.ops.record import Emit, Step
from ndwire.ops.spec import Spec


def differentiate(
    steps: Sequence[Step], emit: Emit, cotangents: Iterable[tuple[Spec, Spec]], wrt: Sequence[Spec]
) -> list[Spec | None]:
    """The gradient of each value in `wrt`, or None where no gradient reaches it.

    `cotangents` pairs values with their cotangents, of the same shape and dtype.
    """
    forward = list(steps)
    varying = {value for value in wrt if is_inexact(value.dtype)}
    for step in forward:
        varying.update(varying_outputs(step, varying))
    gradients: dict[Spec, Spec] = {}

    def accumulate(value: Spec, term: Spec) -> None:
        gradients[value] = emit("add", gradients[value], term) if value in gradients else term

    for value, cotangent in cotangents:
        if value in varying:
            accumulate(value, cotangent)
    for step in reversed(forward):
        arriving = tuple(gradients.get(value) for value in step.outputs)
        if not any(arriving):
            continue
        g = arriving if len(arriving) > 1 else arriving[0]
        for port, source in zip(step.op.inputs, step.inputs, strict=True):
            if port.vjp and source and source in varying:
                term = port.vjp(emit, step, g, *step.inputs)
                accumulate(source, fit(emit, term, source))
    return [gradients.get(value) for value in wrt]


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
