"""Liveness analysis: finds the step that reads each value last, after which it can be freed."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from ndwire.graph.prune import operands
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec


class Instruction(NamedTuple):
    """A step, with what it reads and what can be freed after it."""

    step: Step
    operands: Sequence[Spec | None]
    """Its inputs, with None for each whose elements it does not read."""
    last_uses: list[Spec]
    """The operands that no later step reads, and that are not targets."""


def mark_last_uses(steps: Sequence[Step], targets: Container[Spec]) -> list[Instruction]:
    """Turns each step into an instruction, which lists the values that it is the last to read."""
    read_later: set[Spec] = set()
    instructions = []
    for step in reversed(steps):
        sources, last_uses = operands(step), []
        for value in sources:
            if value and value not in read_later and value not in targets:
                read_later.add(value)
                last_uses.append(value)
        instructions.append(Instruction(step, sources, last_uses))
    return instructions[::-1]
