"""When each value of a list of steps dies, and the most memory that is in use at once."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from ndwire.graph.prune import operands
from ndwire.ops.record import Cost, Layout, Step
from ndwire.ops.spec import Spec


class Instruction(NamedTuple):
    step: Step
    operands: Sequence[Spec | None]
    last_uses: list[Spec]


def schedule(steps: Sequence[Step], targets: Container[Spec]) -> list[Instruction]:
    read_later: set[Spec] = set()
    instructions = []
    for step in reversed(steps):
        sources = operands(step)
        last_uses = {s for s in sources if s and s not in read_later and s not in targets}
        read_later |= last_uses
        instructions.append(Instruction(step, sources, list(last_uses)))
    return instructions[::-1]


def memory(
    instructions: Sequence[Instruction], costs: Sequence[Cost], strided: set[Spec]
) -> tuple[int, int]:
    """The peak of results, intermediates and scratch space, and the bytes copied for layout.

    It adds to `strided` each result that may not be row-major.
    """
    owners: dict[Spec, list[Spec]] = {}
    """For each live value, the values whose memory it may keep alive."""
    users: Counter[Spec] = Counter()
    live = peak = copied = 0
    for (step, sources, last_uses), cost in zip(instructions, costs, strict=True):
        layout, first = step.op.layout, sources[0] if sources else None
        is_view = layout is Layout.VIEW or (layout is Layout.RESHAPE and first not in strided)
        shared = owners.get(first, []) if first and layout in (Layout.VIEW, Layout.RESHAPE) else []
        for value, wanted in zip(step.outputs, step.wanted, strict=True):
            if wanted:
                owners[value] = shared if is_view else [*shared[:1], value]
                users.update(owners[value])
                live += 0 if is_view else value.nbytes
        if layout is Layout.VIEW or (layout is Layout.RESHAPE and not is_view):
            strided.add(step.out)
        copies = sum(s.nbytes for s in sources if s and s in strided) * (layout is Layout.DENSE)
        copied += copies + step.out.nbytes * (layout is Layout.RESHAPE and not is_view)
        peak = max(peak, live + cost.scratch + copies)
        for value in last_uses:
            for owner in owners.pop(value, ()):
                users[owner] -= 1
                live -= 0 if users[owner] else owner.nbytes
    return peak, copied
