"""Rewrites of single steps, which remove the idle work that exporters leave in a model."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ndwire.ops.dtypes import is_inexact, kind
from ndwire.ops.record import Step
from ndwire.ops.spec import result_dtype
from ndwire.ops.term import Term

if TYPE_CHECKING:
    from ndwire_server.onnx.folding import FoldingGraph


def simplify(graph: "FoldingGraph", step: Step) -> Term | None:
    """Builds a cheaper value that equals a step's only output, if there is one."""
    inputs = [Term(graph, x) for x in step.inputs if x]
    if step.op.is_elementwise:
        if all(map(graph.is_constant, inputs)):
            return None
        return _with_numbers(graph, step, inputs) or _without_broadcasts(graph, step, inputs)
    rewrite = _REPEATED.get(step.op.name)
    earlier = graph.producers.get(step.inputs[0]) if rewrite else None
    if rewrite and earlier and earlier.op is step.op and earlier.inputs[0]:
        return rewrite(Term(graph, earlier.inputs[0]), earlier, step)
    return None


def _with_numbers(graph: "FoldingGraph", step: Step, inputs: list[Term]) -> Term | None:
    """Turns a float constant of one element into a Python number, which fused loops take in."""
    first = int(step.op.is_selection)
    for index, x in enumerate(inputs[first:], first):
        others = inputs[first:index] + inputs[index + 1 :]
        if (
            x.size == 1
            and not x.weak
            and kind(x.dtype) == "f"
            and any(not y.weak and y.ndim >= x.ndim for y in others)
            and is_inexact(dtype := result_dtype(*others))
            and dtype == x.dtype
            and (array := graph.peek(x)) is not None
        ):
            number = float(array.reshape(()))
            return graph(step.op.name, *inputs[:index], number, *inputs[index + 1 :], **step.attrs)
    return None


def _without_broadcasts(graph: "FoldingGraph", step: Step, inputs: list[Term]) -> Term | None:
    """Computes on what was broadcast, and broadcasts the result, which is then less work."""
    makers = [graph.producers.get(x.value) for x in inputs]
    narrow = [
        Term(graph, maker.inputs[0])
        if maker and maker.op.name == "expand_as" and maker.inputs[0] and not maker.inputs[0].weak
        else x
        for x, maker in zip(inputs, makers, strict=True)
    ]
    if narrow == inputs or len(step.outputs) > 1:
        return None
    return graph(step.op.name, *narrow, **step.attrs).expand(step.out.shape)


# For a view of a view by the same op: one view of the original.
_REPEATED: dict[str, Callable[[Term, Step, Step], Term]] = {
    "reshape": lambda x, first, second: x.reshape(second.out.shape),
    "expand_as": lambda x, first, second: x.expand(second.out.shape),
    "permute_dims": lambda x, first, second: x.permute(
        [first.attrs["axes"][axis] % x.ndim for axis in second.attrs["axes"]]
    ),
}
