"""Rewrites `softmax` and `matmul` as steps that a region can hold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ndwire.graph.builder import Graph, no_sizes
from ndwire.ops import find_primitive
from ndwire.ops.families.matmul import Factor, product_factors
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.term import Term
from ndwire_server.compiler.loops.jamming import MAX_ROWS

_RESHAPE, _MATMUL, _PERMUTE = map(find_primitive, ("reshape", "matmul", "permute_dims"))

SUM_OF_PRODUCTS = replace(_MATMUL, name="sum of products", attributes=())
"""The op of a step that multiplies two values of its dtype, and sums their last axis but one."""
BLAS_PRODUCT = replace(_MATMUL, name="BLAS product", attributes=())
"""The op of a step that multiplies two stacks of matrices of its dtype."""
PAIRED_PRODUCTS = replace(_MATMUL, name="paired products", attributes=())
"""The op of a step that takes a matrix and two vectors, and multiplies it on each side."""

# A smaller matrix is still in the cache for its second product.
_PAIRED_BYTES = 8 << 20
_SMALL_PRODUCT = 1 << 14
# A larger product gains nothing from a region, and its parts would be long to wait for.
_LARGE_PRODUCT = 1 << 32
# A product takes an instruction for each index of its batch axes but the last two.
_MAX_CALLS = 16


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

    left, right, batch = product_factors(x.shape, y.shape, step.out.shape, step.attrs)
    a, b = stack(x, left), stack(y, right)
    work = step.out.size * left.columns
    # BLAS gains nothing on a product that is small, or is bound by the reading of one operand.
    if work <= max(_SMALL_PRODUCT, MAX_ROWS * max(x.size, y.size)):
        op = SUM_OF_PRODUCTS
        a, b = a.reshape((*a.shape, 1)), b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    elif step.out.dtype.kind == "f" and work <= _LARGE_PRODUCT and _has_plain_shape(a, b, batch):
        op = BLAS_PRODUCT
        if math.prod(right.batch) == 1:
            # One matrix serves the whole batch, so the batch's rows make one tall product.
            a, b = a.reshape((x.size // left.columns, left.columns)), b.reshape(b.shape[-2:])
    else:
        return None
    return [*graph.steps, Step(op, (a.value, b.value), {}, step.outputs, step.wanted)]


def _has_plain_shape(a: Term, b: Term, batch: Shape) -> bool:
    """Leaves the kernel a deep stack, and what may be `a @ a.T`, which takes it half the time."""
    may_be_symmetric = math.prod(batch) == 1 and a.shape[-2] == b.shape[-1]
    return not may_be_symmetric and math.prod([n for n in batch if n > 1][:-2]) <= _MAX_CALLS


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
