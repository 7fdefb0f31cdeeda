"""Rewrites `softmax` and `matmul` as elementwise steps and reductions, which loops can fuse."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ndwire.graph.builder import Graph, no_sizes
from ndwire.ops import find_primitive
from ndwire.ops.families.matmul import Factor, product_factors
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.ops.term import Term

_RESHAPE, _MATMUL, _PERMUTE = map(find_primitive, ("reshape", "matmul", "permute_dims"))

SUM_OF_PRODUCTS = replace(_MATMUL, name="sum of products", attributes=())
"""The op of a step that multiplies two values of its dtype, and sums their last axis but one."""
PAIRED_PRODUCTS = replace(_MATMUL, name="paired products", attributes=())
"""The op of a step that takes a matrix and two vectors, and multiplies it on each side."""

# A smaller matrix is still in the cache for its second product.
_PAIRED_BYTES = 8 << 20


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


def _by_vector(step: Step, transposes: dict[Spec, Spec]) -> tuple[Spec, int, Spec] | None:
    """Describes a large matrix's product with a vector: the matrix, the axis summed, the vector."""
    if step.op is not _MATMUL or step.attrs["alpha"] != 1:
        return None
    x, y = filter(None, step.inputs)
    if sorted((x.ndim, y.ndim)) != [1, 2] or x.dtype != y.dtype or x.dtype.kind != "f":
        return None
    if x.ndim == 2:
        matrix, axis, vector = x, int(not step.attrs["transpose_x"]), y
    else:
        matrix, axis, vector = y, int(step.attrs["transpose_y"]), x
    if matrix.nbytes < _PAIRED_BYTES or 1 in matrix.shape:
        return None
    return (
        (transposes[matrix], 1 - axis, vector) if matrix in transposes else (matrix, axis, vector)
    )


def pair_products(steps: Sequence[Step]) -> list[Step]:
    """Joins each `a @ x` with a `y @ a` whose vector is ready by then, and the other way round."""
    result: list[Step] = []
    made: dict[Spec, int] = {}
    transposes: dict[Spec, Spec] = {}
    unpaired: dict[tuple[Spec, int], tuple[int, Spec]] = {}
    for step in steps:
        if step.op is _PERMUTE and tuple(step.attrs["axes"]) == (1, 0) and (x := step.inputs[0]):
            transposes[step.out] = x
        place = len(result)
        result.append(step)
        if product := _by_vector(step, transposes):
            matrix, axis, vector = product
            first, other = unpaired.pop((matrix, 1 - axis), (-1, vector))
            if made.get(vector, -1) < first:
                pairs = [(other, result[first].out), (vector, step.out)]
                inputs, outputs = zip(*(pairs if axis else pairs[::-1]), strict=True)
                result[first] = Step(PAIRED_PRODUCTS, (matrix, *inputs), {}, outputs, (True, True))
                place = first
                result.pop()
            else:
                unpaired[matrix, axis] = place, vector
        made.update(dict.fromkeys(step.outputs, place))
    return result
