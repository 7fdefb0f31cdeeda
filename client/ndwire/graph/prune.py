"""Finds the steps that some results need."""

from collections.abc import Container, Iterable, Sequence
from itertools import compress

from ndwire.ops.record import Reads, Step
from ndwire.ops.spec import Spec


def operands(step: Step) -> Sequence[Spec | None]:
    """Lists the inputs whose elements a step's kernel reads, with None in place of the others."""
    if not step.op.has_shape_inputs:
        return step.inputs
    return [
        value if port.reads is Reads.ELEMENTS else None
        for port, value in zip(step.op.inputs, step.inputs, strict=True)
    ]


def prune(
    steps: Sequence[Step], targets: Iterable[Spec], known: Container[Spec]
) -> tuple[list[Step], set[Spec]]:
    """Removes dead code: keeps only the steps that compute the targets from the known values.

    Returns those steps, each marked with the outputs that are wanted, and the values that they
    start from.
    """
    needed = set(targets)
    kept = []
    for step in reversed(steps):
        wanted = tuple([value in needed and value not in known for value in step.outputs])
        if any(wanted):
            kept.append(step if wanted == step.wanted else step._replace(wanted=wanted))
            needed.difference_update(compress(step.outputs, wanted))
            needed.update(filter(None, operands(step)))
    kept.reverse()
    return kept, needed
