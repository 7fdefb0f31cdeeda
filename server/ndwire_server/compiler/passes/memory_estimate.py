"""The memory estimate: replays a plan's allocations and frees, to find its peak."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ndwire.ops.record import Cost, Layout, Step
from ndwire.ops.spec import Spec
from ndwire_server.compiler.passes.liveness import Instruction


class MemoryEstimate(NamedTuple):
    """What a run of some instructions does with memory."""

    peak_bytes: int
    """The most that results, intermediates and scratch space take at once. Inputs do not count."""
    copied_bytes: int
    """The bytes that are copied only to make an operand row-major."""
    strided: set[Spec]
    """The inputs and results that may not be row-major."""


def estimate_memory(
    instructions: Sequence[Instruction], costs: Sequence[Cost], strided_inputs: Collection[Spec]
) -> MemoryEstimate:
    """Bounds the memory of a run, from each instruction's cost and its op's `Layout`.

    A view takes no memory of its own, but keeps alive the value that it views. Nor does a result
    that overwrites an operand take any.
    """
    strided = set(strided_inputs)
    owners: dict[Spec, list[Spec]] = {}
    """For each live value, the values whose memory it may keep alive."""
    users: Counter[Spec] = Counter()
    live = peak = copied = 0
    for (step, sources, last_uses), cost in zip(instructions, costs, strict=True):
        layout, first = step.op.layout, sources[0] if sources else None
        is_view = layout is Layout.VIEW or (step.op.is_view and first not in strided)
        shared = owners.get(first, []) if first and step.op.is_view else []
        overwritten = _overwritten(step) if step.op.updates or step.op.overwrites_inputs else {}
        for value, wanted in zip(step.outputs, step.wanted, strict=True):
            if value in overwritten:
                owners[value] = owners.get(overwritten[value], [])
                users.update(owners[value])
            elif wanted:
                buffer = first.twin() if first and layout is Layout.WINDOW else value
                owners[value] = shared if is_view else [*shared[:1], buffer]
                users.update(owners[value])
                live += 0 if is_view else buffer.nbytes
        if step.op.is_view and not (layout is Layout.RESHAPE and is_view):
            strided.add(step.out)
        copies = sum(s.nbytes for s in sources if s and s in strided) * (layout is Layout.DENSE)
        copied += copies + (first.nbytes if first and step.op.is_view and not is_view else 0)
        peak = max(peak, live + cost.scratch + copies)
        for value in last_uses:
            for owner in owners.pop(value, ()):
                users[owner] -= 1
                live -= 0 if users[owner] else owner.nbytes
    return MemoryEstimate(peak, copied, strided)


def _overwritten(step: Step) -> dict[Spec, Spec]:
    """Maps each output that takes over an input's memory to that input."""
    inputs = list(filter(None, step.inputs))
    if step.op.overwrites_inputs:
        reused = zip(step.outputs, step.attrs.get("reused", ()), strict=False)
        return {value: inputs[position] for value, position in reused if position is not None}
    return {step.out: inputs[0]} if step.attrs.get("overwrite") else {}
