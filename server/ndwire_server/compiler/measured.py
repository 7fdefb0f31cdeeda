"""Runs a plan's instructions one at a time, for a profile, and says which steps each stands for."""

from collections.abc import Iterator, Sequence

from ndwire.graph.prune import operands
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.ops.subgraph import Subgraph
from ndwire_server.base.context import Failures
from ndwire_server.base.stopwatch import Stopwatch, labels_of
from ndwire_server.base.tally import Activity
from ndwire_server.compiler.interpreter import interpret
from ndwire_server.compiler.loops.regions import REGION
from ndwire_server.compiler.passes.common_subexpressions import repeats
from ndwire_server.compiler.passes.direct_calls import Group, one_by_one
from ndwire_server.kernels.device import Device, DeviceArray


class Measured:
    """Some groups of instructions for one device, and the activity that each instruction is.

    `steps` are those that the instructions were made from.
    """

    def __init__(self, steps: Sequence[Step], groups: Sequence[Group], device: str) -> None:
        singles = [single for group in groups for single in one_by_one(group)]
        origins = _Origins(steps, [single.instructions[0].step for single in singles])
        self._parts = [([x], origins.activity(x.instructions[0].step, device)) for x in singles]

    def run(
        self,
        stopwatch: Stopwatch,
        device: Device,
        arrays: dict[Spec, DeviceArray],
        failures: Failures | None,
    ) -> None:
        """Does as `interpret` does. It waits for a GPU after each step, to time that alone."""
        device.finish()
        for groups, activity in self._parts:
            started = stopwatch.start()
            try:
                interpret(device, groups, arrays, failures)
                device.finish()
            finally:
                stopwatch.stop(activity, started)


class _Origins:
    """Traces the steps that run back to those that were given, whatever the passes have done."""

    def __init__(self, given: Sequence[Step], running: Sequence[Step]) -> None:
        self._makers = {value: step for step in given for value in step.outputs}
        self._order = {step.out: place for place, step in enumerate(given)}
        self._running = {value: step for step in running for value in step.outputs}
        self._originals: dict[Spec, Spec] = {}
        self._repeats: dict[Spec, list[Step]] = {}
        for step, earlier in repeats(given):
            # In a small plan, a repeat is left to run.
            runs = next(filter(None, map(self._running.get, step.outputs)), None)
            if not runs or runs.op.name != step.op.name:
                self._originals.update(zip(step.outputs, earlier.outputs, strict=True))
                self._repeats.setdefault(earlier.out, []).append(step)

    def activity(self, step: Step, device: str) -> Activity:
        if step.out in self._originals:
            return Activity("step", "alias", device, (), labels_of([self._makers[step.out]]))
        members = self._members(step) or [step]
        held = list(_with_held(members))
        ops = tuple(dict.fromkeys(member.op.name for member in members))
        if step.op is REGION:
            return Activity("step", "compiled", device, ops, labels_of(held))
        if step.op.parameters:
            return Activity("step", step.op.name, device, (), labels_of(members))
        if len({self._originals.get(member.out, member.out) for member in members}) > 1:
            return Activity("step", "fused", device, ops, labels_of(members))
        return Activity("step", ops[0], device, (), labels_of(members))

    def _members(self, step: Step) -> list[Step]:
        """Finds the given steps between a step's outputs and the values that others compute."""
        found: dict[Spec, Step] = {}
        left = list(step.outputs)
        while left:
            if (maker := self._makers.get(left.pop())) and maker.out not in found:
                found[maker.out] = maker
                found.update((each.out, each) for each in self._repeats.get(maker.out, ()))
                sources = [self._originals.get(x, x) for x in operands(maker) if x]
                left += [x for x in sources if x not in self._running]
        return [found[value] for value in sorted(found, key=self._order.__getitem__)]


def _with_held(steps: Sequence[Step]) -> Iterator[Step]:
    """Yields each step, and then those of the functions that it holds."""
    for step in steps:
        yield step
        for value in step.attrs.values() if step.op.parameters else ():
            if isinstance(value, Subgraph):
                yield from _with_held(value.steps)


def compiled_loop(steps: Sequence[Step]) -> Activity:
    """The activity of running all of a loop's turns, of these steps, as machine code."""
    held = list(_with_held(steps))
    ops = tuple(dict.fromkeys(step.op.name for step in held))
    return Activity("step", "compiled loop", "cpu", ops, labels_of(held))
