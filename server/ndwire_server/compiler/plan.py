"""A plan: steps that have been through the compiler's passes, with what they cost to run."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from time import perf_counter
from typing import NamedTuple

from ndwire.ops.costs import total_cost
from ndwire.ops.families.control_flow import is_open_ended
from ndwire.ops.record import Cost, Step
from ndwire.ops.spec import Shape, Spec
from ndwire_server.base.context import Failures
from ndwire_server.base.meter import METER, OpShare
from ndwire_server.base.stopwatch import Stopwatch, compiling, current
from ndwire_server.compiler.control_flow import plan_functions
from ndwire_server.compiler.interpreter import interpret, pass_on
from ndwire_server.compiler.loops.cuda.numbers import index_on_host, upload_all, with_uploads
from ndwire_server.compiler.loops.lowering import lower
from ndwire_server.compiler.loops.regions import REGION, form_regions
from ndwire_server.compiler.loops.tiering import COMPILER, Tiered
from ndwire_server.compiler.measured import Measured
from ndwire_server.compiler.passes.common_subexpressions import eliminate_common_subexpressions
from ndwire_server.compiler.passes.conv_layers import fuse_conv_layers
from ndwire_server.compiler.passes.direct_calls import Group, bind_direct_calls
from ndwire_server.compiler.passes.elementwise_fusion import LARGE, fuse_elementwise
from ndwire_server.compiler.passes.in_place_updates import update_in_place
from ndwire_server.compiler.passes.liveness import Instruction, mark_last_uses
from ndwire_server.compiler.passes.memory_estimate import MemoryEstimate, estimate_memory
from ndwire_server.compiler.passes.normal_products import pair_normal_products
from ndwire_server.compiler.passes.slogdet_peephole import short_circuit_slogdet
from ndwire_server.kernels.device import Device, DeviceArray, KernelCompiler

__all__ = ["Plan", "costs_of", "pass_on", "total_cost"]

# Optimising may add this much to a plan's peak memory, or a quarter of the peak if that is more.
_SPARE_BYTES = 16 << 20
_NO_MORE_MEMORY = nullcontext()

_Run = Callable[[dict[Spec, DeviceArray], Failures | None], None]


def costs_of(steps: Sequence[Step]) -> list[Cost]:
    """Prices each step by its op's cost rule."""
    return [step.op.cost(step, *step.inputs) for step in steps]


def _has_large_values(steps: Sequence[Step]) -> bool:
    return any(v and v.size >= LARGE for step in steps for v in (*step.inputs, step.out))


def _peepholes(steps: list[Step], targets: Collection[Spec]) -> list[Step]:
    steps = fuse_conv_layers(steps, targets)
    return pair_normal_products(short_circuit_slogdet(steps, targets), targets)


def _optimise(steps: Sequence[Step], targets: Collection[Spec]) -> Sequence[Step]:
    """Merges repeated steps and fuses others. Returns `steps` itself if nothing changes.

    A graph of small, cheap steps is left alone, since the passes would take longer than they save.
    """
    if len(steps) < 2 or not (
        _has_large_values(steps) or any(step.op.gradient_repeats_work for step in steps)
    ):
        return steps
    faster = eliminate_common_subexpressions(steps, targets)
    faster = fuse_elementwise(_peepholes(faster, targets), targets)
    return steps if faster == steps else faster


class _Lowered(NamedTuple):
    instructions: list[Instruction]
    costs: list[Cost]
    memory: MemoryEstimate


def _lower(
    steps: Sequence[Step],
    targets: Collection[Spec],
    strided: Collection[Spec],
    owned: Collection[Spec],
    gpu: KernelCompiler | None = None,
) -> _Lowered:
    """Turns steps into instructions, one for one, and estimates their costs and memory."""
    instructions = update_in_place(mark_last_uses(steps, targets), owned)
    instructions = [plan_functions(Plan, x) if x.step.op.parameters else x for x in instructions]
    for step, _, _ in instructions:
        if step.op is REGION:
            attrs, inputs = step.attrs, list(filter(None, step.inputs))
            attrs["program"] = lower(attrs["steps"], inputs, step.outputs, attrs["spent"], gpu)
            attrs["reused"] = attrs["program"].reused
    costs = costs_of([each.step for each in instructions])
    return _Lowered(instructions, costs, estimate_memory(instructions, costs, strided))


class _Compiled(NamedTuple):
    """A plan's instructions for one device, with compiled regions among them."""

    instructions: list[Instruction]
    strided: set[Spec]
    extra_bytes: int
    """How far their peak memory is above the plan's."""
    groups: list[Group]
    """It is filled at the first run."""


class Plan:
    """Compiles the pruned steps that compute `targets`, to be run any number of times.

    `strided` holds the inputs that are not row-major. `owned` holds those that a run may overwrite:
    each must be writable and row-major, and share memory with nothing that is read again, even if
    the run fails. A plan keeps nothing of a run, so runs on several threads and devices may share
    it.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        targets: Collection[Spec],
        strided: Collection[Spec],
        owned: Collection[Spec] = (),
        *,
        optimise: bool = True,
    ) -> None:
        self.steps = steps
        """The steps as they were given, before any pass."""
        self.targets = targets
        self.sizes: Mapping[Spec, Shape] = {}
        """The elements of those of its values that have decided a shape."""
        self.result_bytes = sum(value.nbytes for value in targets)
        self.cpu_only = any(step.op.cpu_only for step in steps)
        lowered = _lower(steps, targets, strided, owned)
        self.costs = lowered.costs
        """The cost of each of `steps`."""
        self.leaner: Plan | None = None
        """The same work without the optimisations, if that takes less memory."""
        if optimise and (faster := _optimise(steps, targets)) is not steps:
            # Values may then live longer, which is worth some memory but not much.
            optimised = _lower(faster, targets, strided, owned)
            plain_peak = lowered.memory.peak_bytes
            extra = optimised.memory.peak_bytes - plain_peak
            if extra <= max(plain_peak // 4, _SPARE_BYTES):
                if extra > 0:
                    self.leaner = Plan(steps, targets, strided, owned, optimise=False)
                lowered = optimised
        self.peak_bytes, copied, self._strided = lowered.memory
        self.cost = total_cost([Cost(bytes=2 * copied, launches=0), *self.costs])
        self._instructions = lowered.instructions
        self._groups: dict[type[Device], list[Group]] = {}
        self._measured: dict[tuple[int, str], tuple[list[Group], Measured]] = {}
        """For profiles, by the `id` of some groups, which it keeps alive, and a device's name."""
        self._strided_inputs, self.owned = strided, owned
        self._may_compile = optimise and bool(steps)
        self._tiers: dict[KernelCompiler | None, Tiered[_Compiled]] = {}

    def _compile(self, gpu: KernelCompiler | None) -> _Compiled | None:
        """Makes the form for later runs on a GPU or the CPU, if any steps gain from compiling."""
        steps = eliminate_common_subexpressions(self.steps, self.targets)
        # Small work gains little from compiled sums, and a chaotic simulation keeps NumPy's path.
        may_reorder = bool(gpu) or _has_large_values(steps) or COMPILER.mode == "eager"
        steps = _peepholes(index_on_host(steps) if gpu else steps, self.targets)
        steps = form_regions(steps, self.targets, may_reorder, bool(gpu))
        if not any(step.op is REGION for step in steps):
            return None
        steps = fuse_elementwise(with_uploads(steps) if gpu else steps, self.targets)
        instructions, _, memory = _lower(steps, self.targets, self._strided_inputs, self.owned, gpu)
        return _Compiled(instructions, memory.strided, memory.peak_bytes - self.peak_bytes, [])

    @cached_property
    def unwidened_peak_bytes(self) -> int:
        """Estimates its peak memory on a device that multiplies half precision as it is."""
        if not self.cost.widened:
            return self.peak_bytes
        costs = costs_of([each.step for each in self._instructions])
        costs = [cost._replace(scratch=cost.scratch - cost.widened) for cost in costs]
        return estimate_memory(self._instructions, costs, self._strided_inputs).peak_bytes

    @cached_property
    def has_functions(self) -> bool:
        """Says whether it has a loop or a branch, so that its cost may be far from the estimate."""
        return any(step.op.parameters for step in self.steps)

    @cached_property
    def is_open_ended(self) -> bool:
        """Says whether it has a loop that may go on for any time."""
        return is_open_ended(self.steps)

    @cached_property
    def iterations(self) -> int:
        """Finds the most iterations that any one step asks for."""
        return max((step.op.iterations(step.attrs) for step in self.steps), default=0)

    @cached_property
    def shares(self) -> list[OpShare]:
        """Divides a run's time among its ops, by their estimated costs, for the metrics."""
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
        self,
        device: Device,
        arrays: dict[Spec, DeviceArray],
        failures: Failures | None,
        is_stack: bool = False,
    ) -> dict[Spec, DeviceArray]:
        """Computes the targets from the inputs in `arrays`, which it uses up.

        Without `failures`, the first failure is raised. With it, each goes to the values that
        depend on it, and the others are still computed. A 0-d input may be on the host.
        The run of a stack is timed, but its ops are left for `count_items` to count.
        """
        run, room = self._prepare(device)
        began = perf_counter()
        try:
            with room:
                run(arrays, failures)
            device.finish()
            return {value: arrays[value] for value in self.targets if value in arrays}
        finally:
            if self.steps:
                seconds = perf_counter() - began
                METER.ran(self.shares, device.kind, seconds, 0 if is_stack else 1)
                self._count(device, seconds)

    def count_items(self, device: str, count: int) -> None:
        """Counts its ops once for each item that a stack has done in its place."""
        METER.ran(self.shares, device.partition(":")[0], 0, count)

    @contextmanager
    def nested(self, device: Device) -> Iterator[Callable[[dict[Spec, DeviceArray]], None]]:
        """Yields a function that runs it inside another plan's step, as often as is needed.

        The function adds the targets to the arrays that it is given, and raises the first failure.
        Its runs are metered as that step's, and count as one towards compiling.
        """
        run, room = self._prepare(device)
        began = perf_counter()
        with room:
            yield lambda arrays: run(arrays, None)
        self._count(device, perf_counter() - began)

    def _prepare(self, device: Device) -> tuple[_Run, AbstractContextManager[None]]:
        """Chooses the instructions for a run, and reserves any memory beyond the plan's peak.

        They are the compiled ones, if those are ready and there is room for them.
        """
        if (tiered := self._tiered(device)) and (compiled := tiered.before_run()):
            if not compiled.groups:
                with compiling("bind", self.steps):
                    compiled.groups[:] = bind_direct_calls(device, *compiled[:2])
            if room := device.more_memory(compiled.extra_bytes):
                METER.compiled(runs=1)
                return self._runner(device, compiled.groups, takes_numbers=True), room
        if (groups := self._groups.get(type(device))) is None:
            with compiling("bind", self.steps):
                groups = bind_direct_calls(device, self._instructions, self._strided)
            self._groups[type(device)] = groups
        return self._runner(device, groups, takes_numbers=False), _NO_MORE_MEMORY

    def _runner(self, device: Device, groups: list[Group], takes_numbers: bool) -> _Run:
        """Binds the groups to a device. `takes_numbers` says that they can read from the host."""
        if stopwatch := current.stopwatch:
            steps = partial(self._measured_form(groups, stopwatch).run, stopwatch, device)
        else:
            steps = partial(interpret, device, groups)
        if device.kind == "cpu":
            return steps

        def run(arrays: dict[Spec, DeviceArray], failures: Failures | None) -> None:
            upload_all(device, arrays, () if takes_numbers else arrays)
            steps(arrays, failures)
            upload_all(device, arrays, self.targets)

        return run

    def _measured_form(self, groups: list[Group], stopwatch: Stopwatch) -> Measured:
        if (key := (id(groups), stopwatch.device)) not in self._measured:
            with compiling("prepare to measure", self.steps):
                self._measured[key] = groups, Measured(self.steps, groups, stopwatch.device)
        return self._measured[key][1]

    def _tiered(self, device: Device) -> Tiered[_Compiled] | None:
        gpu = device.kernel_compiler
        if gpu not in self._tiers and self._may_compile and (gpu or COMPILER.compiles_for_cpu):
            self._tiers.setdefault(gpu, Tiered(self._compile, self.steps, self.cost.bytes, gpu))
        return self._tiers.get(gpu)

    def _count(self, device: Device, seconds: float) -> None:
        if tiered := self._tiers.get(device.kernel_compiler):
            tiered.after_run(seconds)
