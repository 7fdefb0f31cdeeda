"""Binds small steps to direct calls: single calls of the array library, chosen once for a plan.

In a long graph of small steps, a kernel's checks, pooling and tiling cost more than its arithmetic.
Each family of kernels lists its direct calls in `DIRECT_CALLS`. This pass looks them up, and puts
neighbouring ones in a group that the interpreter runs in one tight loop.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from operator import methodcaller
from typing import NamedTuple, TypeAlias

from ndwire.errors import Error
from ndwire.ops.dtypes import Dtype
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.compiler.passes.liveness import Instruction
from ndwire_server.kernels import DIRECT_CALLS
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.direct import DirectCall

BoundCall: TypeAlias = tuple[
    Callable[..., DeviceArray], Spec | None, Spec | None, Spec | None, Spec, list[Spec]
]
"""A function, up to three operands, its result, and the values to free after it. It is a plain
tuple because Python unpacks those fastest."""

# A group runs between two checkpoints, so these bound its calls and their operands' elements.
_MAX_CALLS = 128
_MAX_ELEMENTS = 1 << 22
_MAX_CONSTANT_BYTES = 256


class Group(NamedTuple):
    """Neighbouring instructions that all have direct calls, or one instruction that has none."""

    instructions: list[Instruction]
    calls: list[BoundCall]
    """The same work as the instructions, or empty if that needs a kernel."""


def one_by_one(group: Group) -> Iterator[Group]:
    """Splits a group into one for each instruction, with the conversions that it needs first."""
    ends = {call[4]: index + 1 for index, call in enumerate(group.calls)}
    start = 0
    for instruction in group.instructions:
        end = ends.get(instruction.step.out, start)
        yield Group([instruction], group.calls[start:end])
        start = end


def find_direct_call(device: Device, step: Step, strided: Set[Spec | None]) -> DirectCall | None:
    """Chooses the direct call for a step. Returns None if the step needs its kernel."""
    choose = DIRECT_CALLS.get(step.op.name)
    direct = choose(device, step, *step.inputs) if choose else None
    if not direct or strided.isdisjoint(step.inputs):
        return direct
    if direct.needs_row_major:
        return None if step.inputs[0] in strided else direct
    if step.out.ndim > 1 and not step.op.is_view:
        # NumPy's result keeps its input's order, and the plan counts on it being row-major.
        xp, function = device.xp, direct.function
        return direct._replace(function=lambda *arrays: xp.ascontiguousarray(function(*arrays)))
    return direct


def bind_direct_calls(
    device: Device, instructions: Sequence[Instruction], strided: set[Spec]
) -> list[Group]:
    """Splits instructions into groups, and binds the direct calls of each to their operands.

    The groups serve any device of this one's class. `strided` holds the values that may not be
    row-major.
    """
    groups: list[Group] = []
    converted: dict[tuple[Spec, Dtype], Spec] = {}
    constants: dict[Spec, DeviceArray] = {}

    def bind(
        function: Callable[..., DeviceArray], given: list[Spec], out: Spec, last_uses: list[Spec]
    ) -> BoundCall:
        """Binds a function to its operands. A tiny result of constants alone is folded."""
        # A plan may run on any GPU, so only host arrays can be kept.
        may_fold = device.kind == "cpu" and out.nbytes <= _MAX_CONSTANT_BYTES
        if may_fold and all(value in constants for value in given):
            with suppress(Error):
                constants[out] = function(*[constants[value] for value in given]).copy()
                function, given = constants[out].copy, []
        first, second, third, *_ = *given, None, None, None
        return function, first, second, third, out, last_uses

    for instruction in instructions:
        step, sources, last_uses = instruction
        direct = find_direct_call(device, step, strided)
        read = sources[1:] if direct and direct.needs_row_major else sources
        is_short = direct and all(value.size <= _MAX_ELEMENTS for value in read if value)
        if not groups or not (is_short and 0 < len(groups[-1].calls) < _MAX_CALLS):
            groups.append(Group([], []))
            converted.clear()
        members, calls = groups[-1]
        members.append(instruction)
        if not direct:
            continue
        given = [value for value in sources if value]
        for index, dtype in direct.conversions:
            # A scalar that many steps share is converted once, and stays until the run ends.
            if (key := (given[index], dtype)) not in converted:
                converted[key] = Spec(dtype, given[index].shape)
                calls.append(
                    bind(methodcaller("astype", dtype), [given[index]], converted[key], [])
                )
            given[index] = converted[key]
        calls.append(bind(direct.function, given, step.out, last_uses))
    return groups
