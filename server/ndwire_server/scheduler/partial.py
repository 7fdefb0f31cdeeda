"""Runs a plan so that a failure spares the outputs that do not depend on it."""

from collections import deque
from itertools import groupby

from ndwire.errors import Error, within
from ndwire.graph.prune import operands, prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire_server.base.context import RunContext
from ndwire_server.base.stopwatch import compiling
from ndwire_server.base.tensor import Tensor, Tensors
from ndwire_server.compiler.plan import Plan
from ndwire_server.scheduler.calls import strided
from ndwire_server.scheduler.donation import donated
from ndwire_server.scheduler.scheduler import Scheduler

_OF_ONE_STEP = ("MEMORY_LIMIT", "MEMORY_BUSY", "ITERATION_LIMIT")


def run_what_can_be(
    scheduler: Scheduler, plan: Plan, known: dict[Spec, Tensor], context: RunContext
) -> Tensors:
    """Returns the outputs that could be computed. Each of the others is in `context.failures`.

    `known` holds the inputs that it reads. It is used up, so that each can go after its last use.
    """
    if plan.cpu_only and scheduler.has_gpu:
        # Only the ops that need the CPU are sent there.
        parts = [list(part) for _, part in groupby(plan.steps, lambda step: step.op.cpu_only)]
    elif (results := _attempt(scheduler, plan, known, context)) is not None:
        return results
    else:
        parts = _halves(list(plan.steps))
    return _run_parts(scheduler, plan, deque(parts), known, context)


def _run_parts(
    scheduler: Scheduler,
    plan: Plan,
    parts: deque[list[Step]],
    known: dict[Spec, Tensor],
    context: RunContext,
) -> Tensors:
    """Runs the parts in order. One that does not fit is halved, so one huge step fails alone."""
    failures = context.failures
    assert failures is not None
    last_use = {v: index for index, step in enumerate(plan.steps) for v in operands(step)}
    last_use |= dict.fromkeys(plan.targets, len(plan.steps))
    done = 0
    while parts:
        part = parts.popleft()
        end = done + len(part)
        targets = {v for step in part for v in step.outputs if last_use.get(v, -1) >= end}
        spent = {v for step in part for v in operands(step) if v and last_use[v] < end}
        if not _run_part(scheduler, part, targets, donated(known, spent), known, context):
            parts.extendleft(reversed(_halves(part)))
            continue
        done = end
        for value in spent:
            known.pop(value, None)
        if any(failures[v].reason == "MEMORY_BUSY" for v in targets if v not in known):
            # A run has one wait for memory, not one for each of its steps.
            context = context._replace(wait_seconds=0)
    return known


def _halves(steps: list[Step]) -> list[list[Step]]:
    return [steps[: len(steps) // 2], steps[len(steps) // 2 :]]


def _run_part(
    scheduler: Scheduler,
    part: list[Step],
    targets: set[Spec],
    owned: frozenset[Spec],
    known: dict[Spec, Tensor],
    context: RunContext,
) -> bool:
    """Adds the targets to `known`, or to the failures. False means that it should be split."""
    steps, sources = prune(part, targets, ())
    given = {value: known[value] for value in sources if value in known}
    with compiling("plan", steps):
        plan = Plan(steps, targets, strided(given), owned)
    results = _attempt(scheduler, plan, given, context)
    known.update(results or {})
    return results is not None


def _attempt(
    scheduler: Scheduler, plan: Plan, inputs: Tensors, context: RunContext
) -> Tensors | None:
    """The plan's results, or None if it was refused for a reason that fewer steps may escape.

    A refusal comes before any step, so the inputs are then as they were. A step's own failure goes
    to `context.failures`, and is never tried again.
    """
    assert context.failures is not None
    steps = plan.steps
    try:
        # Halves may fit at once, so only a single step waits for memory.
        now = (
            context._replace(wait_seconds=0) if len(steps) > 1 and context.wait_seconds else context
        )
        return scheduler.run(plan, inputs, now)[1]
    except Error as cause:
        if cause.reason in _OF_ONE_STEP and len(steps) > 1:
            return None
        # An input that had failed already is the better explanation.
        earlier = (context.failures.get(v) for step in steps for v in step.inputs if v)
        label = steps[0].label if len(steps) == 1 else ""
        failure = next(filter(None, earlier), None) or within(label, cause)
        context.failures.update({v: failure for v in plan.targets if v not in context.failures})
        return {}
