"""Elementwise fusion: joins neighbouring elementwise steps on large values into one step."""

from collections import Counter
from collections.abc import Collection, Sequence

from ndwire.graph.prune import operands
from ndwire.ops.record import Layout, Step
from ndwire.ops.spec import Spec
from ndwire_server.compiler.fused import fused_step
from ndwire_server.kernels.elementwise import is_blockwise

LARGE = 1 << 17
"""Values of fewer elements stay in the cache anyway, and cost less to compute than to optimise."""
_MAX_MEMBERS = 32


def fuse_elementwise(steps: Sequence[Step], targets: Collection[Spec]) -> list[Step]:
    """Replaces each run of large elementwise steps of one shape by a fused step.

    A cheap step in the middle of a run moves ahead of it, unless it reads one of the run's results.
    """
    reads = Counter(value for step in steps for value in operands(step))
    result: list[Step] = []
    group: dict[Spec, Step] = {}

    def close_group() -> None:
        members = list(group.values())
        inner_reads = Counter(value for member in members for value in member.inputs)
        outputs = [v for v in group if v in targets or reads[v] > inner_reads[v]]
        result.extend([fused_step(members, outputs)] if len(members) > 1 else members)
        group.clear()

    for step in steps:
        if step.op.is_elementwise and step.out.size >= LARGE and is_blockwise(step):
            if len(group) == _MAX_MEMBERS or step.out.shape != next(iter(group), step.out).shape:
                close_group()
            group[step.out] = step
            continue
        is_cheap = step.op.layout is Layout.VIEW or all(v.size < LARGE for v in step.outputs)
        if not is_cheap or not group.keys().isdisjoint(operands(step)):
            close_group()
        result.append(step)
    close_group()
    return result
