"""In-place updates: lets an op such as `slice_put` overwrite its array instead of copying it.

Values are immutable, so that is allowed only where nothing can tell. The array must be one that the
plan allocated or owns, the update must be its last use, and no view of it may still be live.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from ndwire.ops import find_primitive
from ndwire.ops.record import Cost, Layout, Primitive, Step
from ndwire.ops.spec import Spec
from ndwire_server.compiler.passes.liveness import Instruction

_MAX_ALIASED = 8
# Owning a smaller input than these saves too little: for an update, and for a compiled loop.
_MIN_UPDATED_BYTES, _MIN_REUSED_BYTES = 16 << 10, 1 << 20


def _copying(name: str, layout: Layout) -> tuple[Primitive, Primitive]:
    """Returns an op that views a part of its input, and a variant of it that copies that part."""
    op = find_primitive(name)
    return op, replace(
        op,
        layout=layout,
        returns_new_memory=True,
        cost=lambda step, *inputs: Cost(bytes=2 * step.out.nbytes),
    )


_COPYING = dict([_copying("slice", Layout.STRIDED), _copying("as_strided", Layout.DENSE)])


def worth_owning(
    steps: Sequence[Step], inputs: Collection[Spec], targets: Collection[Spec], has_loops: bool
) -> list[Spec]:
    """Lists the inputs that a plan would gain from owning.

    They are those that it updates, or carries through a loop. With compiled loops, they are also
    the large ones that an elementwise step reads, and that a target could take the place of.
    """
    large = [x for x in inputs if x.nbytes >= _MIN_UPDATED_BYTES and x not in targets]
    if not large:
        return []
    whole: dict[Spec | None, Spec] = {x: x for x in large}
    updated, read = set[Spec](), set[Spec]()
    for step in steps:
        if step.op.is_elementwise:
            read.update([whole[x] for x in step.inputs if x in whole])
        elif step.op.overwrites_inputs:
            forms = {x.form for x in step.outputs}
            updated.update([whole[x] for x in step.inputs if x and x in whole and x.form in forms])
        elif step.inputs and (x := whole.get(step.inputs[0])):
            if step.op.updates:
                updated.add(x)
            elif step.op.layout is Layout.RESHAPE:
                whole[step.out] = x
    sizes = {x.nbytes for x in targets if x.nbytes >= _MIN_REUSED_BYTES}
    may_reuse = has_loops and len(steps) > 1
    return [x for x in large if x in updated or (may_reuse and x in read and x.nbytes in sizes)]


def update_in_place(
    instructions: list[Instruction], owned: Collection[Spec] = ()
) -> list[Instruction]:
    """Gives the attribute `overwrite` to each update that may write into its first input.

    Of a plan's inputs, only those in `owned` are ever written to.
    """
    # One element is as quick to copy as to view, and then it keeps no array alive.
    instructions = [
        _copied(each) if each.step.op.layout is Layout.WINDOW and each.step.out.size == 1 else each
        for each in instructions
    ]
    if not any(each.step.op.updates or each.step.op.overwrites_inputs for each in instructions):
        return instructions
    aliased: dict[Spec | None, set[Spec]] = {x: {x} for x in owned}
    """For each live value, the plan's own buffers whose memory it may share."""
    buffers: dict[Spec | None, Spec] = {x: x for x in owned}
    """For each value that is the whole of such a buffer, in whatever shape, that buffer."""
    references = Counter(buffers.values())
    result = []
    for step, sources, last_uses in _copy_surviving_slices(instructions):
        if step.op.updates and (x := sources[0]) in buffers and x in last_uses:
            is_unique = references[buffers[x]] == 1 and x not in sources[1:]
            step = step._replace(attrs={**step.attrs, "overwrite": True}) if is_unique else step
        if step.op.overwrites_inputs:
            spent = {x for x in last_uses if x in buffers and references[buffers[x]] == 1}
            step = step._replace(attrs={**step.attrs, "spent": spent})
        owns_outputs = _owns_outputs(step)
        shared = set() if owns_outputs else {b for x in sources for b in aliased.get(x, ())}
        if owns_outputs:
            buffers.update(zip(step.outputs, step.outputs, strict=True))
        elif step.op.layout is Layout.RESHAPE and sources[0] in buffers:
            buffers[step.out] = buffers[sources[0]]
        elif len(shared) > _MAX_ALIASED:
            # These keep a reference for good, so that no set grows with the graph.
            references.update(shared)
            shared = set()
        for value in step.outputs:
            aliased[value] = {value} if owns_outputs else shared
            for buffer in aliased[value]:
                references[buffer] = references.get(buffer, 0) + 1
        for value in last_uses:
            for buffer in aliased.pop(value, ()):
                references[buffer] -= 1
        result.append(Instruction(step, sources, last_uses))
    return result


def _copied(instruction: Instruction) -> Instruction:
    step = instruction.step
    return instruction._replace(step=step._replace(op=_COPYING[step.op]))


def _owns_outputs(step: Step) -> bool:
    """Says whether a step's outputs are sure to share no memory with any other live value.

    An update either copies its array, or takes over one that nothing else can see. An elementwise
    op such as `astype` can return its input only if the dtype stays the same.
    """
    if (op := step.op).returns_new_memory or op.updates:
        return True
    return op.is_elementwise and all(x.dtype != step.out.dtype for x in step.inputs if x)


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
        end = max([read_until.get(value, math.inf) for value in step.outputs])
        if step.op.updates and sources[0] in last_uses:
            updated_at[sources[0]] = index
        elif step.op.layout is Layout.RESHAPE and step.out in updated_at:
            updated_at.setdefault(sources[0], updated_at[step.out])
        elif step.op in _COPYING and sources[0] in updated_at and end >= updated_at[sources[0]]:
            surviving.append(index)
            copied[sources[0]] += step.out.size
        read_until.update(dict.fromkeys(last_uses, index))
        if not _owns_outputs(step):
            read_until.update({x: max(read_until[x], end) for x in sources if x in read_until})
    result = list(instructions)
    for index in surviving:
        step, (x, *_), _ = instructions[index]
        if x and copied[x] < x.size:
            result[index] = _copied(result[index])
    return result
