"""Rewrites `softmax` and `matmul` as elementwise steps and reductions, which loops can fuse."""

from collections.abc import Callable
from dataclasses import replace

from ndwire.graph.builder import Graph, no_sizes
from ndwire.ops import find_primitive
from ndwire.ops.families.matmul import Factor, product_factors
from ndwire.ops.record import Step
from ndwire.ops.term import Term

_RESHAPE, _MATMUL = find_primitive("reshape"), find_primitive("matmul")

SUM_OF_PRODUCTS = replace(_MATMUL, name="sum of products", attributes=())
"""The op of a step that multiplies two values of its dtype, and sums their last axis but one."""


def _softmax(graph: Graph, step: Step, x: Term) -> list[Step] | None:
    axis, x = step.attrs["axis"], x.astype(step.out.dtype)
    peak = x.op("max", axis=axis, keepdims=True)
    powers = (x - peak.op("isinf").choose(0, peak)).op("exp")
    total = powers.op("sum", axis=axis, keepdims=True)
    graph.steps[-1] = graph.steps[-1]._replace(attrs={**graph.steps[-1].attrs, "is_bounded": True})
    result = powers / total
    return [*graph.steps, Step(_RESHAPE, (result.value, None), {}, step.outputs, step.wanted)]


def _matmul(graph: Graph, step: Step, x: Term, y: Term) -> list[Step] | None:
    if step.attrs["alpha"] != 1 or step.out.dtype.kind == "b":
        return None

    def stack(term: Term, factor: Factor) -> Term:
        term = term.astype(step.out.dtype).reshape(factor.shape)
        return term.mT if factor.swapped else term

    left, right, _ = product_factors(x.shape, y.shape, step.out.shape, step.attrs)
    a, b = stack(x, left), stack(y, right)
    a, b = a.reshape((*a.shape, 1)), b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    return [*graph.steps, Step(SUM_OF_PRODUCTS, (a.value, b.value), {}, step.outputs, step.wanted)]


_DECOMPOSITIONS: dict[str, Callable[..., list[Step] | None]] = {
    "softmax": _softmax,
    "matmul": _matmul,
}


def decompose(step: Step) -> list[Step] | None:
    """Lists simpler steps that compute a step's output, or returns None if there are none."""
    if not (rule := _DECOMPOSITIONS.get(step.op.name)):
        return None
    graph = Graph(no_sizes)
    return rule(graph, step, *[Term(graph, x) for x in step.inputs if x])
