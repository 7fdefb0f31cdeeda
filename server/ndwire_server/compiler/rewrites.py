"""Changes to a plan's steps that save work and leave every result as it was."""

import math
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import cast

from ndwire.graph.builder import attributes_key
from ndwire.graph.prune import operands, prune
from ndwire.ops import find_op
from ndwire.ops.dtypes import is_half
from ndwire.ops.record import Cost, Layout, Primitive, Step
from ndwire.ops.spec import Spec
from ndwire_server.compiler.chains import CHAIN, chain
from ndwire_server.compiler.schedule import Instruction
from ndwire_server.kernels.elementwise import FUNCTIONS, is_blockwise
from ndwire_server.kernels.linalg import REGULAR_OR

# Values of fewer elements stay in the cache anyway, and cost less to compute than to reason about.
_LARGE = 1 << 17
# The gradients of these repeat a factorisation, which is worth saving at any size.
_FACTORING = ("solve", "slogdet")
_LONGEST_CHAIN = 32
_MOST_SHARED = 8
# These never return a view of an input, or the input itself, as `astype` and others may.
_FRESH = frozenset((*FUNCTIONS, CHAIN.name, "matmul", "concat", "take", "where"))
_SLICE = cast(Primitive, find_op("slice"))
_COPIED_SLICE = replace(
    _SLICE, layout=Layout.STRIDED, cost=lambda step, x: Cost(bytes=2 * step.out.nbytes)
)


def rewrite(steps: Sequence[Step], targets: Collection[Spec]) -> Sequence[Step]:
    """Merges repeated steps and fuses others. Returns `steps` itself if nothing changes."""
    large = (v for step in steps for v in (*step.inputs, step.out) if v and v.size >= _LARGE)
    if len(steps) < 2 or not (any(large) or any(step.op.name in _FACTORING for step in steps)):
        return steps
    faster = _fuse(_short_circuit(_merge_repeats(steps, targets), targets), targets)
    return steps if faster == steps else faster


def _merge_repeats(steps: Sequence[Step], targets: Collection[Spec]) -> list[Step]:
    """Ops are pure, so a step that repeats an earlier one can take its results."""
    identity = find_op("stop_gradient")
    assert isinstance(identity, Primitive)
    first: dict[Hashable, Step] = {}
    same: dict[Spec | None, Spec] = {}
    kept = []
    for step in steps:
        if not same.keys().isdisjoint(step.inputs):
            step = step._replace(inputs=tuple(same.get(value, value) for value in step.inputs))
        key = step.op, step.inputs, attributes_key(step.op, step.attrs), step.wanted
        if (earlier := first.setdefault(key, step)) is step:
            kept.append(step)
            continue
        for value, original in zip(step.outputs, earlier.outputs, strict=True):
            same[value] = original
            if value in targets:
                kept.append(Step(identity, (original,), {}, (value,), (True,)))
    return prune(kept, targets, ())[0] if same else kept


def _short_circuit(steps: list[Step], targets: Collection[Spec]) -> list[Step]:
    """Makes `isfinite(slogdet(x).logabsdet) | mask` one step, if nothing else reads its parts.

    The gradient of `slogdet` asks this, with a mask that seldom leaves any matrix to factor.
    """
    reads = Counter(value for step in steps for value in operands(step))
    makers: dict[Spec | None, Step] = {
        step.outputs[-1]: step
        for step in steps
        if step.op.name in ("slogdet", "isfinite") and not any(step.wanted[:-1])
        if reads[step.outputs[-1]] == 1 and step.outputs[-1] not in targets
    }

    def fused(step: Step) -> Step:
        test = makers.get(step.inputs[0]) if step.op.name == "logical_or" else None
        source = test and test.op.name == "isfinite" and makers.get(test.inputs[0])
        if not source or source.op.name != "slogdet":
            return step
        x, mask = source.inputs[0], step.inputs[1]
        # In half precision, the logarithm itself may overflow.
        if not (x and x.size and mask and mask.shape == source.out.shape) or is_half(x.dtype):
            return step
        return Step(REGULAR_OR, (x, mask), {"slogdet": source}, step.outputs, (True,), step.label)

    result = list(map(fused, steps))
    return steps if result == steps else prune(result, targets, ())[0]


def _fuse(steps: Sequence[Step], targets: Collection[Spec]) -> list[Step]:
    """Joins neighbouring elementwise steps. A cheap step between them moves ahead, if it can."""
    reads = Counter(value for step in steps for value in operands(step))
    fused: list[Step] = []
    group: dict[Spec, Step] = {}

    def close() -> None:
        members = list(group.values())
        within = Counter(value for member in members for value in member.inputs)
        outputs = [value for value in group if value in targets or reads[value] > within[value]]
        fused.extend([chain(members, outputs)] if len(members) > 1 else members)
        group.clear()

    for step in steps:
        if step.out.size >= _LARGE and is_blockwise(step):
            if len(group) == _LONGEST_CHAIN or step.out.shape != next(iter(group), step.out).shape:
                close()
            group[step.out] = step
            continue
        is_cheap = step.op.layout is Layout.VIEW or all(v.size < _LARGE for v in step.outputs)
        if not is_cheap or not group.keys().isdisjoint(operands(step)):
            close()
        fused.append(step)
    close()
    return fused


def _is_fresh(op: Primitive) -> bool:
    return op.updates or op.name in _FRESH or op is _COPIED_SLICE


def _copy_surviving_slices(instructions: list[Instruction]) -> list[Instruction]:
    """Copies the slices that are still needed when their array is updated, if they are smaller.

    As views, they would force the update to copy the whole array, and keep the old one alive.
    """
    read_until: dict[Spec | None, float] = {}
    """The last instruction that may read a value's memory, through any view of it."""
    updated_at: dict[Spec | None, int] = {}
    surviving: list[int] = []
    copied: Counter[Spec | None] = Counter()
    for index, (step, sources, last_uses) in reversed(list(enumerate(instructions))):
        end = max(read_until.get(value, math.inf) for value in step.outputs)
        if step.op.updates and sources[0] in last_uses:
            updated_at[sources[0]] = index
        elif step.op.layout is Layout.RESHAPE and step.out in updated_at:
            updated_at.setdefault(sources[0], updated_at[step.out])
        elif step.op is _SLICE and sources[0] in updated_at and end >= updated_at[sources[0]]:
            surviving.append(index)
            copied[sources[0]] += step.out.size
        read_until.update(dict.fromkeys(last_uses, index))
        if not _is_fresh(step.op):
            read_until.update({x: max(read_until[x], end) for x in sources if x in read_until})
    result = list(instructions)
    for index in surviving:
        step, (x,), _ = instructions[index]
        if x and copied[x] < x.size:
            result[index] = result[index]._replace(step=step._replace(op=_COPIED_SLICE))
    return result


def overwrite_dead_values(instructions: list[Instruction]) -> list[Instruction]:
    """Lets an update write into its array, if the plan made that and nothing else can see it.

    A plan's inputs are never written to, since a handle or a retry may need them.
    """
    if not any(each.step.op.updates for each in instructions):
        return instructions
    sharing: dict[Spec | None, set[Spec]] = {}
    """For each live value, the fresh ones whose memory it may share."""
    wholes: dict[Spec | None, Spec] = {}
    """For each value that is a fresh one, in whatever shape, that one."""
    viewers: Counter[Spec] = Counter()
    result = []
    for step, sources, last_uses in _copy_surviving_slices(instructions):
        if step.op.updates and (x := sources[0]) in wholes and x in last_uses:
            is_alone = viewers[wholes[x]] == 1 and x not in sources[1:]
            step = step._replace(attrs={**step.attrs, "overwrite": True}) if is_alone else step
        shared = {root for value in sources for root in sharing.get(value, ())}
        if is_fresh := _is_fresh(step.op):
            wholes.update(zip(step.outputs, step.outputs, strict=True))
        elif step.op.layout is Layout.RESHAPE and sources[0] in wholes:
            wholes[step.out] = wholes[sources[0]]
        elif len(shared) > _MOST_SHARED:
            # These count as seen from now on, so that no set grows with the graph.
            viewers.update(shared)
            shared = set()
        for value in step.outputs:
            sharing[value] = {value} if is_fresh else shared
            viewers.update(sharing[value])
        for value in last_uses:
            viewers.subtract(sharing.pop(value, ()))
        result.append(Instruction(step, sources, last_uses))
    return result
