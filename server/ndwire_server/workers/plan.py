"""The steps of a run in order, with when each value dies and the most memory in use at once."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence
from functools import cached_property
from time import perf_counter
from typing import NamedTuple, TypeAlias

from ndwire.errors import Error, within
from ndwire.graph.prune import operands
from ndwire.ops.record import Cost, Layout, Step
from ndwire.ops.spec import Spec
from ndwire_server.kernels import KERNELS
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.shortcuts import Shortcut, shortcut
from ndwire_server.meter import METER, OpShare

Failures: TypeAlias = dict[Spec, Error]


class _Instruction(NamedTuple):
    step: Step
    operands: Sequence[Spec | None]
    last_uses: list[Spec]


_Call: TypeAlias = tuple[Shortcut, Spec, list[Spec], Spec, list[Spec]]
"""A shortcut, its first operand and any others, its result, and the values that then die."""

_Stretch: TypeAlias = tuple[list[_Instruction], list[_Call]]
"""Instructions, and the same as calls if each has a shortcut."""

# The most shortcuts between two looks for a cancel, and the most elements that those may read.
_STRETCH = 128
_SHORT = 1 << 22


def total_cost(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(Cost(launches=0), *costs, strict=True)))


class Plan:
    """Pruned steps that compute `targets`. `strided` holds the inputs that are not row-major."""

    def __init__(
        self, steps: Sequence[Step], targets: Collection[Spec], strided: Collection[Spec]
    ) -> None:
        self.steps = steps
        self.targets = targets
        self.result_bytes = sum(value.nbytes for value in targets)
        self._instructions = _schedule(steps, targets)
        self.cpu_only = any(step.op.cpu_only for step in steps)
        self._stretches: dict[type[Device], list[_Stretch]] = {}
        self.costs = costs = [step.op.cost(step, *step.inputs) for step in steps]
        self._strided = set(strided)
        self.peak_bytes, copied = _memory(self._instructions, costs, self._strided)
        self.cost = total_cost([Cost(bytes=2 * copied, launches=0), *costs])

    @cached_property
    def power_iters(self) -> int:
        return max((step.attrs.get("power_iters") or 0 for step in self.steps), default=0)

    @cached_property
    def shares(self) -> list[OpShare]:
        if len(self.steps) == 1:
            return [OpShare(self.steps[0].op.name, 1, 1.0)]
        counts, weights = Counter[str](), dict[str, float]()
        for step, cost in zip(self.steps, self.costs, strict=True):
            counts[name := step.op.name] += 1
            # In the time of one float32 operation, on a typical core.
            weight = cost.flops + 2 * cost.double_flops + 12 * cost.bytes + 2e5 * cost.launches
            weights[name] = weights.get(name, 0) + weight + 1
        total = sum(weights.values())
        return [OpShare(name, counts[name], weights[name] / total) for name in counts]

    def __str__(self) -> str:
        """Names the work in a refusal."""
        ops = {instruction.step.op.name for instruction in self._instructions}
        name = ops.pop() if len(ops) == 1 else "the graph"
        largest = max(self.targets, key=lambda value: value.nbytes, default=None)
        return f"{name}, with a result of {largest},"

    def run(
        self, device: Device, arrays: dict[Spec, DeviceArray], failures: Failures | None
    ) -> dict[Spec, DeviceArray]:
        """Computes the targets from the inputs in `arrays`, which it uses up.

        Without `failures`, the first failure is raised. With it, each goes to the values that
        depend on it, and the others are still computed.
        """
        began = perf_counter()
        try:
            results = self._run(device, arrays, failures)
            device.finish()
            return results
        finally:
            if self.steps:
                METER.ran(self.shares, device.kind, perf_counter() - began)

    def _run(
        self, device: Device, arrays: dict[Spec, DeviceArray], failures: Failures | None
    ) -> dict[Spec, DeviceArray]:
        if (stretches := self._stretches.get(type(device))) is None:
            stretches = _stretches(device, self._instructions, self._strided)
            self._stretches[type(device)] = stretches
        for instructions, calls in stretches:
            if calls and not failures and not device.cancelled():
                _call_all(calls, arrays)
                continue
            for step, sources, last_uses in instructions:
                if failure := _inherited(sources, failures) or _apply(
                    device, step, sources, arrays
                ):
                    if failures is None:
                        raise within("", failure)
                    failures.update(dict.fromkeys(step.outputs, failure))
                for value in last_uses:
                    arrays.pop(value, None)
        return {value: arrays[value] for value in self.targets if value in arrays}


def _stretches(
    device: Device, instructions: Sequence[_Instruction], strided: set[Spec]
) -> list[_Stretch]:
    stretches: list[_Stretch] = []
    for instruction in instructions:
        step, sources, last_uses = instruction
        direct = shortcut(device, step, not strided.isdisjoint(sources))
        is_short = direct and all(value.size <= _SHORT for value in sources if value)
        if not stretches or not (is_short and 0 < len(stretches[-1][1]) < _STRETCH):
            stretches.append(([], []))
        stretches[-1][0].append(instruction)
        if direct:
            first, *others = filter(None, sources)
            stretches[-1][1].append((direct, first, others, step.out, last_uses))
    return stretches


def _call_all(calls: Sequence[_Call], arrays: dict[Spec, DeviceArray]) -> None:
    fetch = arrays.__getitem__
    for call, first, others, out, last_uses in calls:
        arrays[out] = call(arrays[first], *map(fetch, others)) if others else call(arrays[first])
        for value in last_uses:
            del arrays[value]


def _inherited(sources: Sequence[Spec | None], failures: Failures | None) -> Error | None:
    return next((failures[s] for s in sources if s in failures), None) if failures else None


def _apply(
    device: Device, step: Step, sources: Sequence[Spec | None], arrays: dict[Spec, DeviceArray]
) -> Error | None:
    try:
        device.checkpoint()
        result = KERNELS[step.op.name](device, step, *[s and arrays[s] for s in sources])
    except Error as cause:
        return within(step.label, within(step.op.name, cause))
    results = result if isinstance(result, tuple) else (result,)
    for value, wanted, array in zip(step.outputs, step.wanted, results, strict=True):
        if wanted:
            if array.shape != value.shape or array.dtype != value.dtype:
                raise RuntimeError(f"{step.op.name} gave {array.dtype}{array.shape}, not {value}")
            arrays[value] = array
    return None


def _schedule(steps: Sequence[Step], targets: Container[Spec]) -> list[_Instruction]:
    read_later: set[Spec] = set()
    instructions = []
    for step in reversed(steps):
        sources = operands(step)
        last_uses = {s for s in sources if s and s not in read_later and s not in targets}
        read_later |= last_uses
        instructions.append(_Instruction(step, sources, list(last_uses)))
    return instructions[::-1]


def _memory(
    instructions: Sequence[_Instruction], costs: Sequence[Cost], strided: set[Spec]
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
