"""Common subexpression elimination: computes once what several steps compute alike."""

from collections.abc import Collection, Hashable, Iterator, Sequence

from ndwire.graph.builder import attributes_key
from ndwire.graph.prune import prune
from ndwire.ops import find_primitive
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec

_IDENTITY = find_primitive("stop_gradient")


def eliminate_common_subexpressions(steps: Sequence[Step], targets: Collection[Spec]) -> list[Step]:
    """Drops each step that repeats an earlier one, and has its readers use the earlier results.

    Ops are pure, so this changes no result. A dropped target becomes an alias of its original.
    """
    kept, has_repeats = [], False
    for step, earlier in _with_earliest(steps):
        if earlier is step:
            kept.append(step)
            continue
        has_repeats = True
        for value, original in zip(step.outputs, earlier.outputs, strict=True):
            if value in targets:
                kept.append(_alias(value, original))
    return prune(kept, targets, ())[0] if has_repeats else kept


def repeats(steps: Sequence[Step]) -> list[tuple[Step, Step]]:
    """Returns each step that the pass would drop, with the earlier one that stands for it."""
    return [(step, earlier) for step, earlier in _with_earliest(steps) if earlier is not step]


def _with_earliest(steps: Sequence[Step]) -> Iterator[tuple[Step, Step]]:
    """Yields each step, made to read no repeat's results, and the first that computes the same."""
    first: dict[Hashable, Step] = {}
    originals: dict[Spec | None, Spec] = {}
    for step in steps:
        if not originals.keys().isdisjoint(step.inputs):
            step = step._replace(inputs=tuple(originals.get(x, x) for x in step.inputs))
        key = step.op, step.inputs, attributes_key(step.op, step.attrs), step.wanted
        if (earlier := first.setdefault(key, step)) is not step:
            originals.update(zip(step.outputs, earlier.outputs, strict=True))
        yield step, earlier


def _alias(value: Spec, original: Spec) -> Step:
    return Step(op=_IDENTITY, inputs=(original,), attrs={}, outputs=(value,), wanted=(True,))
