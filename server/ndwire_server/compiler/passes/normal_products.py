"""A peephole rewrite that computes `A.T @ (A @ x)` in one pass over a large matrix.

That product is the heart of least squares by iteration, and of the power method. Both of its halves
wait for memory, so reading each row once for the two takes little more than half the time.
"""

from collections.abc import Collection

from ndwire.graph.prune import prune
from ndwire.ops import batching, find_primitive
from ndwire.ops.dtypes import FLOAT32, FLOAT64
from ndwire.ops.record import Cost, Primitive, Step
from ndwire.ops.spec import Spec
from ndwire_server.kernels.sweeps import UNCACHED_BYTES, Sweeps

_MATMUL, _PERMUTE = map(find_primitive, ("matmul", "permute_dims"))


def _cost(step: Step, matrix: Spec, x: Spec) -> Cost:
    cost = _MATMUL.cost(step.attrs["first"], matrix, x)
    return cost._replace(
        flops=2 * cost.flops,
        double_flops=2 * cost.double_flops,
        half_flops=2 * cost.half_flops,
        scratch=Sweeps.scratch(x.nbytes),
    )


NORMAL_PRODUCT = Primitive(
    "normal_product",
    "matrix @ x, and that result @ matrix.",
    inputs=_MATMUL.inputs,
    infer=lambda: (),
    cost=_cost,
    batching=batching.NEVER,
    returns_new_memory=True,
)
"""The op that only this pass makes. Its attributes are the `first` and `second` products."""


def _is_plain_product(step: Step) -> bool:
    return step.op is _MATMUL and step.out.ndim == 1 and step.attrs["alpha"] == 1


def _is_first(step: Step) -> bool:
    """Says whether a step multiplies a matrix that no cache holds by a vector of its dtype."""
    if not _is_plain_product(step) or step.attrs["transpose_x"]:
        return False
    matrix, x = step.inputs
    assert matrix
    assert x
    is_large = matrix.ndim == 2 and matrix.nbytes >= UNCACHED_BYTES
    return is_large and matrix.dtype == x.dtype and x.dtype in (FLOAT32, FLOAT64)


def pair_normal_products(steps: list[Step], targets: Collection[Spec]) -> list[Step]:
    """Replaces each product with a vector, and its product with the transpose, by one step."""
    firsts: dict[Spec | None, Step] = {step.out: step for step in steps if _is_first(step)}
    if not firsts:
        return steps
    transposed: dict[Spec | None, Spec | None] = {
        step.out: step.inputs[0]
        for step in steps
        if step.op is _PERMUTE and step.attrs["axes"] == (1, 0)
    }
    seconds: dict[Spec, Step] = {}
    for step in filter(_is_plain_product, steps):
        left, right = step.inputs
        if left in firsts:
            image, matrix = left, transposed.get(right) if step.attrs["transpose_y"] else right
        else:
            image, matrix = right, left if step.attrs["transpose_x"] else transposed.get(left)
        if (first := firsts.get(image)) and matrix is first.inputs[0] and step.out not in firsts:
            seconds.setdefault(first.out, step)
    merged = {second.out for second in seconds.values()}

    def rewritten(first: Step) -> Step:
        if not (second := seconds.get(first.out)):
            return first
        plain = first.attrs | {"transpose_y": False}
        second = second._replace(inputs=(first.out, first.inputs[0]), attrs=plain)
        attrs, outputs = {"first": first, "second": second}, (first.out, second.out)
        return Step(NORMAL_PRODUCT, first.inputs, attrs, outputs, (True, True), first.label)

    result = [rewritten(step) for step in steps if step.out not in merged]
    return prune(result, targets, ())[0] if seconds else steps
