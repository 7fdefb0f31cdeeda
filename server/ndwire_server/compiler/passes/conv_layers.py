"""A peephole rewrite that folds a residual sum and a relu into the convolution before them.

The kernel then applies them to each tile while it is in the cache, and only the last result is
written to memory.
"""

from collections import Counter
from collections.abc import Collection

from ndwire.graph.prune import operands
from ndwire.ops import batching, find_primitive
from ndwire.ops.dtypes import is_half
from ndwire.ops.record import Cost, Input, Layout, Primitive, Step
from ndwire.ops.spec import Spec

_CONV, _RESHAPE, _ADD = map(find_primitive, ("conv", "reshape", "add"))
_STAGES = (_ADD, *map(find_primitive, ("maximum", "minimum")))


def _cost(step: Step, x: Spec, weight: Spec, bias: Spec | None, *others: Spec | None) -> Cost:
    cost = _CONV.cost(step.attrs["conv"], x, weight, bias)
    return cost._replace(bytes=cost.bytes + sum(each.nbytes for each in others if each))


CONV_LAYER = Primitive(
    "conv_layer",
    "minimum(maximum(conv(x, weight, bias) + residual, low), high).",
    inputs=(
        *_CONV.inputs,
        *[Input(name, "", optional=True) for name in ("residual", "low", "high")],
    ),
    infer=lambda: (),
    cost=_cost,
    batching=batching.NEVER,
    layout=Layout.DENSE,
    returns_new_memory=True,
)
"""The op that only this pass makes. Its attribute is the `conv` step."""


def _operand(step: Step, value: Spec) -> Spec | None:
    """Gives a stage's other operand, if the kernel can take it."""
    other = step.inputs[step.inputs[0] is value]
    if not other or (step.out.dtype, step.out.shape) != (value.dtype, value.shape):
        return None
    fits = other.form == value.form if step.op is _ADD else not other.ndim
    return other if fits else None


def fuse_conv_layers(steps: list[Step], targets: Collection[Spec]) -> list[Step]:
    """Replaces each convolution, and the stages after it that nothing else reads, by one step."""
    # Half precision is rounded after each step, which the kernel would not do.
    convs = [step for step in steps if step.op is _CONV and not is_half(step.out.dtype)]
    if not convs:
        return steps
    reads = Counter([*targets, *(value for step in steps for value in operands(step))])
    readers = {value: step for step in steps for value in operands(step) if reads[value] == 1}
    replaced: dict[Spec, Step | None] = {}
    for conv in convs:
        chain, value = [conv], conv.out
        extras: list[Spec | None] = []
        while (step := readers.get(value)) and step.out not in replaced:
            if step.op in _STAGES[len(extras) :] and (other := _operand(step, value)):
                extras += [*[None] * (_STAGES.index(step.op) - len(extras)), other]
            elif step.op is not _RESHAPE or step.inputs[0] is not value:
                break
            chain.append(step)
            value = step.out
        if extras:
            replaced |= dict.fromkeys(each.out for each in chain)
            inputs = (*conv.inputs, *extras, *[None] * (len(_STAGES) - len(extras)))
            replaced[value] = Step(
                CONV_LAYER, inputs, {"conv": conv}, (value,), (True,), conv.label
            )
    return [*filter(None, (replaced.get(step.out, step) for step in steps))]
