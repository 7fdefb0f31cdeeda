"""A peephole rewrite that spares the gradient of `slogdet` a second factorisation.

For a stack of matrices, that gradient computes `isfinite(slogdet(x).logabsdet) | mask`, with a mask
that is nearly always true. As one step, this factors only the matrices whose mask is false.
"""

from collections import Counter
from collections.abc import Collection

from ndwire.graph.prune import operands, prune
from ndwire.ops import batching, find_primitive
from ndwire.ops.dtypes import BOOL, is_half
from ndwire.ops.record import Cost, Layout, Primitive, Step
from ndwire.ops.spec import Spec

_SLOGDET, _ISFINITE, _LOGICAL_OR = map(find_primitive, ("slogdet", "isfinite", "logical_or"))


def _cost(step: Step, x: Spec, mask: Spec) -> Cost:
    cost = _SLOGDET.cost(step.attrs["slogdet"], x)
    return cost._replace(scratch=cost.scratch + 9 * mask.size)


NONSINGULAR_OR = Primitive(
    "nonsingular_or",
    "isfinite(slogdet(x).logabsdet) | mask.",
    inputs=_LOGICAL_OR.inputs,
    infer=lambda x, mask, slogdet: Spec(BOOL, mask.shape),
    cost=_cost,
    batching=batching.NEVER,
    layout=Layout.DENSE,
)
"""The op that only this pass makes. Its attribute `slogdet` is the step that it stands in for."""


def short_circuit_slogdet(steps: list[Step], targets: Collection[Spec]) -> list[Step]:
    """Replaces each use of the pattern by one step, if nothing else reads its inner values."""
    reads = Counter(value for step in steps for value in operands(step))
    producers: dict[Spec | None, Step] = {
        step.outputs[-1]: step
        for step in steps
        if step.op in (_SLOGDET, _ISFINITE) and not any(step.wanted[:-1])
        if reads[step.outputs[-1]] == 1 and step.outputs[-1] not in targets
    }

    def rewritten(step: Step) -> Step:
        test = producers.get(step.inputs[0]) if step.op is _LOGICAL_OR else None
        slogdet = test and test.op is _ISFINITE and producers.get(test.inputs[0])
        if not slogdet or slogdet.op is not _SLOGDET:
            return step
        x, mask = slogdet.inputs[0], step.inputs[1]
        # In half precision, the logarithm itself may overflow.
        if not (x and x.size and mask and mask.shape == slogdet.out.shape) or is_half(x.dtype):
            return step
        return step._replace(op=NONSINGULAR_OR, inputs=(x, mask), attrs={"slogdet": slogdet})

    result = list(map(rewritten, steps))
    return steps if result == steps else prune(result, targets, ())[0]
