"""Plans the functions that loops and branches hold, and runs those plans."""

from collections.abc import Collection, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ndwire._cache import SizedCache
from ndwire.graph.prune import operands, prune
from ndwire.graph.size import graph_bytes
from ndwire.ops import find_primitive
from ndwire.ops.dtypes import INT64
from ndwire.ops.families.control_flow import cond_cost, loop_cost
from ndwire.ops.record import Cost, Layout, Primitive, Step
from ndwire.ops.spec import Spec
from ndwire.ops.subgraph import Subgraph
from ndwire_server.base.meter import METER
from ndwire_server.base.stopwatch import current
from ndwire_server.compiler.loops.control import ENDLESS, Turn, with_test
from ndwire_server.compiler.loops.cuda.numbers import keep_on_host
from ndwire_server.compiler.loops.lowering import can_hold, can_lower, lower_loop
from ndwire_server.compiler.loops.program import Program
from ndwire_server.compiler.loops.tiering import COMPILER, Tiered
from ndwire_server.compiler.measured import compiled_loop
from ndwire_server.compiler.passes.common_subexpressions import eliminate_common_subexpressions
from ndwire_server.compiler.passes.liveness import Instruction
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.tiles import copy, dense

if TYPE_CHECKING:
    from ndwire_server.compiler.plan import Plan

Planner: TypeAlias = "type[Plan]"

_COPY = find_primitive("copy")
# Turns are run in stretches of about this long. Only between two may the way of running change.
_STRETCH_SECONDS = 2e-3
# Functions are planned once for all the graphs that hold them, and so are compiled once too.
_PLANNED: SizedCache[Hashable, Any] = SizedCache(32 << 20)


def _with_own_memory(
    steps: Sequence[Step], outputs: Sequence[Spec], owned: Collection[Spec]
) -> tuple[list[Step], list[Spec]]:
    """Adds copies, so that each output is row-major and shares its memory with nothing else.

    An output may be one of the `owned` inputs. Returns the steps and the outputs.
    """
    steps = eliminate_common_subexpressions(steps, set(outputs))
    buffers: dict[Spec | None, Spec] = {x: x for x in owned}
    for step in steps:
        if step.op.returns_new_memory or step.op.updates:
            buffers.update(zip(step.outputs, step.outputs, strict=True))
        elif step.op.layout is Layout.RESHAPE and step.inputs[0] in buffers:
            buffers[step.out] = buffers[step.inputs[0]]
    unclaimed, results = set(buffers.values()), []
    for index, value in enumerate(outputs):
        if buffers.get(value) in unclaimed:
            unclaimed.remove(buffers[value])
            results.append(value)
        else:
            results.append(Spec(value.dtype, value.shape))
            # The attribute keeps two copies of one value from being merged.
            steps.append(Step(_COPY, (value,), {"output": index}, (results[-1],), (True,)))
    return prune(steps, results, ())[0], results


def _price(plan: "Plan") -> Cost:
    return plan.cost._replace(scratch=plan.peak_bytes, widened=0)


def _taken(device: Device, x: DeviceArray, is_spent: bool) -> DeviceArray:
    """Gives a row-major array that may be overwritten: x itself if nothing else needs it."""
    return dense(device, x, x.dtype) if is_spent else copy(device, x, x.dtype)


def _spent(step: Step) -> tuple[bool, ...]:
    """Says of each input whether the step may overwrite it."""
    spent = step.attrs.get("spent", ())
    return tuple([x in spent and step.inputs.count(x) == 1 for x in step.inputs])


class Call:
    """The plan of a function that is run once, as a branch is."""

    def __init__(
        self,
        planner: Planner,
        function: Subgraph,
        wanted: Sequence[bool],
        spent: Sequence[bool] = (),
    ) -> None:
        owned = [x for x, is_spent in zip(function.inputs, spent, strict=False) if is_spent]
        outputs = [x for x, is_wanted in zip(function.outputs, wanted, strict=True) if is_wanted]
        steps, self.outputs = _with_own_memory(function.steps, outputs, owned)
        needed = prune(steps, self.outputs, ())[1]
        self.inputs = [(place, x) for place, x in enumerate(function.inputs) if x in needed]
        """The inputs that it reads, each after its position."""
        self.plan = planner(steps, set(self.outputs), (), owned)

    def run(self, device: Device, given: Sequence[DeviceArray]) -> list[DeviceArray]:
        arrays = {x: dense(device, given[place], x.dtype) for place, x in self.inputs}
        with self.plan.nested(device) as run:
            run(arrays)
        return [arrays[x] for x in self.outputs]


class Branches:
    """A planned `cond`."""

    def __init__(self, planner: Planner, step: Step, spent: Sequence[bool]) -> None:
        self.if_true, self.if_false = (
            Call(planner, step.attrs[name], step.wanted, spent[1:])
            for name in ("if_true", "if_false")
        )

    def cost(self, step: Step) -> Cost:
        return cond_cost(_price(self.if_true.plan), _price(self.if_false.plan))

    def run(self, device: Device, step: Step, pred: DeviceArray, *x: DeviceArray) -> Any:
        results = iter((self.if_true if pred.item() else self.if_false).run(device, x))
        return tuple([next(results) if is_wanted else None for is_wanted in step.wanted])


class Running:
    """The whole state of a loop between two turns."""

    __slots__ = ("carry", "counter", "end", "goes_on", "invariants")

    def __init__(
        self, counter: int, end: int, carry: list[DeviceArray], invariants: dict[Spec, DeviceArray]
    ) -> None:
        self.counter, self.end = counter, end
        self.goes_on = True
        """What `cond` last gave."""
        self.carry = carry
        """An array for each of `Loop.carry`. It is row-major, and the loop's own to overwrite."""
        self.invariants = invariants
        """A row-major array for each of `Loop.invariants`, which must not be written to."""

    @property
    def is_over(self) -> bool:
        return self.counter >= self.end or not self.goes_on


class Loop:
    """A planned `loop`.

    `turn` computes `results` and then `goes_on`, from `counter`, `carry` and `invariants`. It
    leaves out the parts of the carry that nothing needs, and the steps that give the same in every
    turn.
    """

    def __init__(self, planner: Planner, step: Step) -> None:
        body, cond = step.attrs["body"], step.attrs["cond"]
        count = len(body.outputs)
        self._first_test = cond and Call(planner, cond, [True])
        if cond:
            body = with_test(body, cond)
        self._inputs = body.inputs[1:]
        self._live = _live_carry(body, step.wanted)
        self.carry = [self._inputs[place] for place in self._live]
        outputs = [*(body.outputs[place] for place in self._live), *body.outputs[count:]]
        steps = prune(body.steps, outputs, ())[0]
        hoisted = _invariant_values(steps, self._inputs[count:])
        steps, outputs = _with_own_memory(prune(steps, outputs, hoisted)[0], outputs, self.carry)
        needed = prune(steps, outputs, ())[1]
        self.counter: Spec | None = body.inputs[0] if body.inputs[0] in needed else None
        self.invariants = [x for x in (*self._inputs[count:], *hoisted) if x in needed]
        self.results, self.goes_on = outputs[: len(self.carry)], outputs[-1] if cond else None
        self.turn = planner(steps, set(outputs), (), self.carry)
        prologue, needed = prune(body.steps, self.invariants, ())
        self._captured = [(place, x) for place, x in enumerate(self._inputs) if x in needed]
        self._prologue = planner(prologue, set(self.invariants), ())
        self._stretch = 1
        """The turns that last took a stretch's time."""
        self._tiered = Tiered(self._compile, steps)

    def _compile(self, gpu: object) -> Program | None:
        """Compiles the whole loop for the CPU, if all of its steps allow that."""
        values = (*self.carry, *self.invariants)
        if all(map(can_lower, self.turn.steps)) and all(map(can_hold, values)):
            turn = Turn(self.turn.steps, self.counter, self.carry, self.results, self.goes_on)
            return lower_loop(turn, self.invariants)
        return None

    def _finish_compiled(self, device: Device, state: Running) -> bool:
        """Runs all the turns that are left as machine code, if there is any, and room for it."""
        program = self._tiered.before_run()
        if not (
            program and (room := device.more_memory(program.arena_bytes - self.turn.peak_bytes))
        ):
            return False
        bounds = np.array(state.counter, INT64), np.array(state.end, INT64)
        METER.compiled(runs=1)
        stopwatch = current.stopwatch
        with room, stopwatch.timing(compiled_loop(self.turn.steps)) if stopwatch else nullcontext():
            inputs = [*bounds, *state.carry, *map(state.invariants.get, self.invariants)]
            state.carry = program.run(device, inputs) or []
        return True

    def cost(self, step: Step) -> Cost:
        once = [self._prologue, *([self._first_test.plan] if self._first_test else [])]
        # The carry is counted among the outputs, except for the parts that are not wanted.
        unwanted = [self._inputs[place] for place in self._live if not step.wanted[place]]
        extra = Cost(launches=0, scratch=sum(x.nbytes for x in unwanted))
        before = Cost(*map(sum, zip(extra, *map(_price, once), strict=True)))
        return loop_cost(step, _price(self.turn), before)

    def run(
        self, device: Device, step: Step, lower: DeviceArray, upper: DeviceArray, *x: DeviceArray
    ) -> Any:
        first = 0 if lower is None else min(lower.item(), ENDLESS)
        length, spent = step.attrs["length"], step.attrs["taken"][2:]
        end = upper.item() if upper is not None else ENDLESS if length is None else first + length
        state = Running(first, min(end, ENDLESS), [], {})
        if self._first_test and not state.is_over:
            state.goes_on = self._first_test.run(device, x)[0].item()
        state.carry = [_taken(device, x[place], spent[place]) for place in self._live]
        if not state.is_over:
            arrays = {
                value: dense(device, x[place], value.dtype) for place, value in self._captured
            }
            if self._prologue.steps:
                with self._prologue.nested(device) as run:
                    run(arrays)
            state.invariants = {v: dense(device, arrays[v], v.dtype) for v in self.invariants}
            if device.kind != "cpu":
                outside = {value: step.inputs[2 + place] for place, value in self._captured}
                keep_on_host(device, state.invariants, outside)
        may_compile = device.kind == "cpu" and COMPILER.compiles_for_cpu
        while not state.is_over:
            device.checkpoint()
            if may_compile and self._finish_compiled(device, state):
                break
            began = perf_counter()
            self.advance(device, state)
            if may_compile:
                self._tiered.after_run(perf_counter() - began)
        results = dict(zip(self._live, state.carry, strict=True))
        return tuple(map(results.get, range(len(step.outputs))))

    def advance(self, device: Device, state: Running) -> None:
        """Runs a stretch of turns, of a loop that is not over, and updates its state."""
        invariants, inputs, results = state.invariants, self.carry, self.results
        counter, test = self.counter, self.goes_on
        first, count, began = state.counter, self._stretch, perf_counter()
        with self.turn.nested(device) as run:
            for index in range(first, min(first + count, state.end)):
                arrays = invariants.copy()
                arrays.update(zip(inputs, state.carry, strict=False))
                if counter:
                    arrays[counter] = np.array(index, INT64)
                run(arrays)
                state.carry = [arrays[x] for x in results]
                if test and not arrays[test]:
                    state.goes_on = False
                    break
        state.counter = index + 1
        turns = (state.counter - first) * _STRETCH_SECONDS / (perf_counter() - began + 1e-6)
        self._stretch = max(min(int(turns), 4 * count), 1)


def _live_carry(body: Subgraph, wanted: Sequence[bool]) -> list[int]:
    """Finds the positions in the carry that the wanted results, or the test, depend on."""
    count = len(wanted)
    live = [place for place in range(count) if wanted[place]]
    while len(live) < count:
        outputs = [*(body.outputs[place] for place in live), *body.outputs[count:]]
        needed = prune(body.steps, outputs, ())[1]
        found = [
            place for place in range(count) if place in live or body.inputs[place + 1] in needed
        ]
        if found == live:
            break
        live = found
    return live


def _invariant_values(steps: Sequence[Step], constants: Sequence[Spec]) -> dict[Spec, None]:
    """Finds the computed values that are the same in every turn. A view is not worth keeping."""
    same: set[Spec | None] = {None, *constants}
    found: dict[Spec, None] = {}
    for step in steps:
        if same.issuperset(operands(step)):
            same.update(step.outputs)
            found.update({} if step.op.is_view else dict.fromkeys(step.outputs))
    return found


def _planned_cost(step: Step, *inputs: Spec | None) -> Cost:
    cost: Cost = step.attrs["planned"].cost(step)
    return cost


@lru_cache(1024)
def _as_planned(op: Primitive) -> Primitive:
    return replace(op, cost=_planned_cost)


def plan_functions(planner: Planner, instruction: Instruction) -> Instruction:
    """Gives a step that holds functions the attribute `planned`, which prices and runs it."""
    step = instruction.step
    spent, is_loop = _spent(step), step.op.name == "loop"
    functions = [value for value in step.attrs.values() if isinstance(value, Subgraph)]
    key = step.op.name, step.wanted, () if is_loop else spent, *functions
    if not (planned := _PLANNED.get(key)):
        planned = Loop(planner, step) if is_loop else Branches(planner, step, spent)
        _PLANNED.put(key, planned, 2 * graph_bytes([step], 0))
    attrs = {**step.attrs, "planned": planned, "taken": spent}
    return instruction._replace(step=step._replace(op=_as_planned(step.op), attrs=attrs))
