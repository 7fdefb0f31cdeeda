"""The memory estimate: replays a plan's allocations and frees, to find its peak."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ndwire.ops.record import Cost, Layout, Step
from ndwire.ops.spec import Spec
from ndwire_server.compiler.passes.liveness import Instruction

# An enum's members are slow to look up.
_DENSE, _VIEW, _RESHAPE, _WINDOW = Layout.DENSE, Layout.VIEW, Layout.RESHAPE, Layout.WINDOW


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
    users: dict[Spec, int] = {}
    live = peak = copied = 0
    for (step, sources, last_uses), cost in zip(instructions, costs, strict=True):
        op, first = step.op, sources[0] if sources else None
        is_view = op.is_view and (first not in strided or op.layout is _VIEW)
        shared = owners.get(first, []) if first and op.is_view else []
        overwritten = _overwritten(step) if op.updates or op.overwrites_inputs else {}
        for value, wanted in zip(step.outputs, step.wanted, strict=True):
            if value in overwritten:
                kept = owners.get(overwritten[value], [])
            elif not wanted:
                continue
            elif is_view:
                kept = shared
            else:
                buffer = first.twin() if first and op.layout is _WINDOW else value
                kept = [*shared[:1], buffer]
                live += buffer.nbytes
            owners[value] = kept
            for owner in kept:
                users[owner] = users.get(owner, 0) + 1
        if op.is_view and not (is_view and op.layout is _RESHAPE):
            strided.add(step.outputs[0])
        copies = (
            sum([s.nbytes for s in sources if s and s in strided]) if op.layout is _DENSE else 0
        )
        copied += copies + (first.nbytes if first and op.is_view and not is_view else 0)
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
