"""Finds where a gradient stops on its way back to a value, to explain why there is none."""

from collections.abc import Sequence

from ndwire.graph.gradient import GRADIENT_OF
from ndwire.ops.dtypes import is_inexact
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.ops.subgraph import Subgraph


def follow_blocks(steps: Sequence[Step], blocked_at: dict[Spec, str]) -> None:
    """Adds to `blocked_at` the values that depend on those in it, other than by `stop_gradient`.

    Each maps to the first step on the way that has no gradient, or to "" if there is none.
    """
    for step in steps:
        # In a higher derivative, the masks and indices inside a gradient rule do not count: they
        # are constant wherever the function is smooth.
        is_rule = step.label.startswith(GRADIENT_OF)
        reached = [
            (port, v)
            for port, v in zip(step.op.inputs, step.inputs, strict=True)
            if v and v in blocked_at and not (is_rule and not is_inexact(v.dtype))
        ]
        if reached and step.op.parameters:
            blocked_at.update(_through_functions(step, {v: blocked_at[v] for _, v in reached}))
        elif reached and step.op.name != "stop_gradient":
            port, operand = reached[0]
            for output, value in zip(step.op.outputs, step.outputs, strict=True):
                flows = port.vjp and not output.constant and is_inexact(value.dtype)
                here = "" if flows else f"{step.op.name} at {step.label}"
                blocked_at[value] = blocked_at[operand] or here


def _through_functions(step: Step, blocked_at: dict[Spec, str]) -> dict[Spec, str]:
    """Follows blocks from the inputs of a loop or a branch to its outputs."""
    ports = list(zip(step.op.inputs, step.inputs, strict=True))
    deciding = [blocked_at[x] for port, x in ports if not port.vjp and x in blocked_at]
    passed = [x for port, x in ports if port.vjp]
    marks = {place: blocked_at[x] for place, x in enumerate(passed) if x in blocked_at}
    if body := step.attrs.get("body"):
        while more := {p: x for p, x in _results(body, marks, 1).items() if p not in marks}:
            marks |= more
        deciding += _results(cond, marks).values() if (cond := step.attrs["cond"]) else ()
    else:
        marks = _results(step.attrs["if_false"], marks) | _results(step.attrs["if_true"], marks)
    if deciding:
        here = deciding[0] or f"{step.op.name} at {step.label}"
        marks = dict.fromkeys(range(len(step.outputs)), here) | marks
    return {out: marks[place] for place, out in enumerate(step.outputs) if place in marks}


def _results(function: Subgraph, marks: dict[int, str], skipped: int = 0) -> dict[int, str]:
    """Follows blocks from positions among a function's inputs to those of its results."""
    found = {function.inputs[skipped + place]: mark for place, mark in marks.items()}
    follow_blocks(function.steps, found)
    return {place: found[out] for place, out in enumerate(function.outputs) if out in found}
