"""The steps of a run, with what they cost, and the loop that runs them."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from operator import methodcaller
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from ndwire.errors import Error, within
from ndwire.graph.prune import operands, prune
from ndwire.ops.dtypes import Dtype
from ndwire.ops.record import Cost, Primitive, Step
from ndwire.ops.spec import Spec
from ndwire_server.base.context import Failures
from ndwire_server.base.meter import METER, OpShare
from ndwire_server.compiler.chains import CHAIN, chain, run_chain
from ndwire_server.compiler.rewrites import overwrite_dead_values, rewrite
from ndwire_server.compiler.schedule import Instruction, memory, schedule
from ndwire_server.compiler.shortcuts import Shortcut, conversions, shortcut
from ndwire_server.kernels import KERNELS
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.linalg import REGULAR_OR, regular_or

_Call: TypeAlias = tuple[Shortcut, Spec | None, Spec | None, Spec | None, Spec, list[Spec]]
"""A shortcut, up to three operands, its result, and the values that then die."""

_Stretch: TypeAlias = tuple[list[Instruction], list[_Call]]
"""Instructions, and the same as calls if each has a shortcut."""

# The most shortcuts between two looks for a cancel, and the most elements that those may read.
_STRETCH = 128
_SHORT = 1 << 22
_SPARE_BYTES = 16 << 20
_CONSTANT_BYTES = 256
_FUSED_KERNELS: dict[Primitive, Callable[..., Any]] = {CHAIN: run_chain, REGULAR_OR: regular_or}


def total_cost(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(Cost(launches=0), *costs, strict=True)))


def costs_of(steps: Sequence[Step]) -> list[Cost]:
    return [step.op.cost(step, *step.inputs) for step in steps]


class _Layout(NamedTuple):
    peak_bytes: int
    copied_bytes: int
    instructions: list[Instruction]
    strided: set[Spec]
    costs: list[Cost]


def _lay_out(
    steps: Sequence[Step], targets: Collection[Spec], strided: Collection[Spec]
) -> _Layout:
    instructions, strided = overwrite_dead_values(schedule(steps, targets)), set(strided)
    costs = costs_of([each.step for each in instructions])
    return _Layout(*memory(instructions, costs, strided), instructions, strided, costs)


class Plan:
    """Pruned steps that compute `targets`. `strided` holds the inputs that are not row-major."""

    def __init__(
        self,
        steps: Sequence[Step],
        targets: Collection[Spec],
        strided: Collection[Spec],
        may_rewrite: bool = True,
    ) -> None:
        self.steps = steps
        self.targets = targets
        self.result_bytes = sum(value.nbytes for value in targets)
        self.cpu_only = any(step.op.cpu_only for step in steps)
        self._stretches: dict[type[Device], list[_Stretch]] = {}
        layout = _lay_out(steps, targets, strided)
        self.costs = layout.costs
        self.leaner: Plan | None = None
        """The same work done more slowly, if that takes less memory."""
        if may_rewrite and (faster := rewrite(steps, targets)) is not steps:
            # Values may then live longer, which is worth some memory but not much.
            other = _lay_out(faster, targets, strided)
            extra = other.peak_bytes - layout.peak_bytes
            if extra <= max(layout.peak_bytes // 4, _SPARE_BYTES):
                self.leaner = Plan(steps, targets, strided, False) if extra > 0 else None
                layout = other
        self.peak_bytes, copied, self._instructions, self._strided, _ = layout
        self.cost = total_cost([Cost(bytes=2 * copied, launches=0), *self.costs])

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
        ops = {step.op.name for step in self.steps}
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
            for step, _, last_uses in instructions:
                sound = _sound_part(step, failures) if failures else step
                if sound and (failure := _apply(device, sound, arrays)):
                    if failures is None:
                        raise within("", failure)
                    failures.update(dict.fromkeys(sound.outputs, failure))
                for value in last_uses:
                    arrays.pop(value, None)
        return {value: arrays[value] for value in self.targets if value in arrays}


def _stretches(
    device: Device, instructions: Sequence[Instruction], strided: set[Spec]
) -> list[_Stretch]:
    stretches: list[_Stretch] = []
    converted: dict[tuple[Spec, Dtype], Spec] = {}
    constants: dict[Spec, DeviceArray] = {}

    def bind(function: Shortcut, given: Sequence[Spec], out: Spec, last_uses: list[Spec]) -> _Call:
        """The call of a shortcut. A tiny result that depends on no input is computed now."""
        # A plan may run on any GPU, so only host arrays can be kept.
        is_kept = device.kind == "cpu" and out.nbytes <= _CONSTANT_BYTES
        if is_kept and all(value in constants for value in given):
            constants[out] = function(*[constants[value] for value in given]).copy()
            function, given = constants[out].copy, ()
        first, second, third, *_ = *given, None, None, None
        return function, first, second, third, out, last_uses

    for instruction in instructions:
        step, sources, last_uses = instruction
        direct = shortcut(device, step, not strided.isdisjoint(sources))
        is_short = direct and all(value.size <= _SHORT for value in sources if value)
        if not stretches or not (is_short and 0 < len(stretches[-1][1]) < _STRETCH):
            stretches.append(([], []))
            converted.clear()
        members, calls = stretches[-1]
        members.append(instruction)
        if not direct:
            continue
        given: list[Spec] = []
        for value, dtype in zip(filter(None, sources), conversions(step), strict=True):
            # A scalar that many steps share is converted once, and stays until the run ends.
            if dtype is not None and (value, dtype) not in converted:
                copy = converted[value, dtype] = Spec(dtype, value.shape)
                calls.append(bind(methodcaller("astype", dtype), [value], copy, []))
            given.append(value if dtype is None else converted[value, dtype])
        calls.append(bind(direct, given, step.out, last_uses))
    return stretches


def _call_all(calls: Sequence[_Call], arrays: dict[Spec, DeviceArray]) -> None:
    for call, first, second, third, out, last_uses in calls:
        if first is None:
            arrays[out] = call()
        elif second is None:
            arrays[out] = call(arrays[first])
        elif third is None:
            arrays[out] = call(arrays[first], arrays[second])
        else:
            arrays[out] = call(arrays[first], arrays[second], arrays[third])
        for value in last_uses:
            del arrays[value]


def pass_on(steps: Sequence[Step], failures: Failures) -> list[Step]:
    """Gives each failure to the values that depend on it, and returns the steps that are spared."""
    spared = []
    for step in steps:
        if cause := next((failures[v] for v in operands(step) if v in failures), None):
            failures.update(dict.fromkeys(step.outputs, cause))
        else:
            spared.append(step)
    return spared


def _sound_part(step: Step, failures: Failures) -> Step | None:
    if step.op is not CHAIN:
        return step if pass_on([step], failures) else None
    spared = pass_on(step.attrs["steps"], failures)
    outputs = [value for value in step.outputs if value not in failures]
    return chain(prune(spared, outputs, ())[0], outputs) if outputs else None


def _apply(device: Device, step: Step, arrays: dict[Spec, DeviceArray]) -> Error | None:
    kernel = _FUSED_KERNELS.get(step.op) or KERNELS[step.op.name]
    try:
        device.checkpoint()
        result = kernel(device, step, *[s and arrays[s] for s in operands(step)])
    except Error as cause:
        return within(step.label, within(step.op.name, cause))
    results = result if isinstance(result, tuple) else (result,)
    for value, wanted, array in zip(step.outputs, step.wanted, results, strict=True):
        if wanted:
            if array.shape != value.shape or array.dtype != value.dtype:
                raise RuntimeError(f"{step.op.name} gave {array.dtype}{array.shape}, not {value}")
            arrays[value] = array
    return None
