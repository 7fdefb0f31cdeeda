"""The cost rules that several families of ops share."""

from collections.abc import Iterable

from ndwire.ops.record import Cost, Step
from ndwire.ops.spec import Spec

WORKSPACE = 64 << 20
"""The bytes that the matrices or rows being worked on share, unless one alone needs more."""
ROW_BYTES = 256
"""The most temporary bytes for each element of a row that is sorted, scanned or transformed."""


def total_cost(costs: Iterable[Cost]) -> Cost:
    """Adds up costs, field by field."""
    return Cost(*map(sum, zip(Cost(launches=0), *costs, strict=True)))


def view_cost(step: Step, *inputs: Spec | None) -> Cost:
    """Prices a view, which takes no work and no memory."""
    return Cost(launches=0)


def streaming_cost(step: Step, *inputs: Spec | None) -> Cost:
    """Prices one pass over the inputs and the output."""
    return Cost(flops=step.out.size, bytes=sum(x.nbytes for x in (*inputs, step.out) if x))


def blockwise_cost(step: Step, *inputs: Spec | None, flops: int = 1) -> Cost:
    """Prices one pass that does `flops` for each element, with temporaries the size of a block."""
    size, moved = step.out.size, streaming_cost(step, *inputs).bytes
    # By position, which is faster, since most steps of a long graph are priced here.
    return Cost(flops * size, 0, moved, 1, min(64 * size, 4 << 20))


def workspace_bytes(count: int, each: int) -> int:
    """Bounds the scratch space for `count` matrices or rows that need `each` bytes."""
    return min(count * each, max(WORKSPACE, each))


def rowwise_cost(x: Spec, length: int, flops: float, scratch: int) -> Cost:
    """Prices working through x in rows of `length`. `flops` and `scratch` are for one element."""
    rows = x.size // max(length, 1)
    return Cost(
        flops=flops * x.size,
        bytes=2 * scratch * x.size,
        launches=3,
        scratch=workspace_bytes(rows, scratch * length),
    )
