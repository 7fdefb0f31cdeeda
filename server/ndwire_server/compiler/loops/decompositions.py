"""Rewrites `softmax` and `matmul` as elementwise steps and reductions, which loops can fuse."""

from collections.abc import Callable
from typing import Any

from ndwire.graph.builder import Graph, no_sizes
from ndwire.ops import find_primitive
from ndwire.ops.dtypes import FLOAT64
from ndwire.ops.families.matmul import product_factors
from ndwire.ops.record import Step
from ndwire.ops.term import Term

_RESHAPE = find_primitive("reshape")


def _softmax(step: Step, x: Term) -> Term | None:
    axis: Any = step.attrs["axis"]
    x = x.astype(step.out.dtype)
    peak = x.op("max", axis=axis, keepdims=True)
    powers = (x - peak.op("isinf").choose(0, peak)).op("exp")
    return powers / powers.op("sum", axis=axis, keepdims=True)


def _matmul(step: Step, x: Term, y: Term) -> Term | None:
    """Multiplies along a middle axis, and sums over it. float32 is summed in float64."""
    dtype = step.out.dtype
    if step.attrs["alpha"] != 1 or dtype.kind == "b":
        return None
    left, right, _ = product_factors(x.shape, y.shape, step.out.shape, step.attrs)
    a, b = (
        term.astype(dtype).reshape(factor.shape).op("matrix_transpose")
        if factor.swapped
        else term.astype(dtype).reshape(factor.shape)
        for term, factor in ((x, left), (y, right))
    )
    a, b = a.reshape((*a.shape, 1)), b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    if dtype.kind == "f":
        a, b = (each.astype(FLOAT64) for each in (a, b))
    return (a * b).op("sum", axis=-2, dtype=a.dtype).astype(dtype)


_DECOMPOSITIONS: dict[str, Callable[..., Term | None]] = {"softmax": _softmax, "matmul": _matmul}


def decompose(step: Step) -> list[Step] | None:
    """Lists simpler steps that compute a step's output, or returns None if there are none."""
    if not (rule := _DECOMPOSITIONS.get(step.op.name)):
        return None
    graph = Graph(no_sizes)
    graph.label = step.label
    if (result := rule(step, *[Term(graph, x) for x in step.inputs if x])) is None:
        return None
    # Neither kernel has a second try for a sum that overflows.
    steps = [
        s._replace(attrs={**s.attrs, "may_overflow": True}) if s.op.name == "sum" else s
        for s in graph.steps
    ]
    return [*steps, Step(_RESHAPE, (result.value, None), {}, step.outputs, step.wanted)]
