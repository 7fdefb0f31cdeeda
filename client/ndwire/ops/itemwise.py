"""The `batch_dims` attribute, for an op whose batch no other ops can express.

With it, the op's inputs and outputs all start with the same axes, and the op applies to each item
along those. Its other attributes still describe one item.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ndwire.ops.attributes import Attribute
from ndwire.ops.batching import all_batched, are_batched, reapply
from ndwire.ops.record import BatchInputs, BatchRule, Cost, Primitive, Step
from ndwire.ops.spec import Shape, Spec, invalid
from ndwire.ops.term import Term

BATCH_DIMS = Attribute(
    "batch_dims",
    "int",
    "How many leading axes the inputs and outputs have in common. The op applies to each item "
    "along them, and the rest of this entry describes one item.",
)


def batch(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term]:
    """Adds an axis to `batch_dims`: the batching rule of an op that has the attribute."""
    dims = (step.attrs["batch_dims"] or 0) + 1
    return reapply(step, all_batched(step, inputs, count), batch_dims=dims)


def primitive(
    *texts: str,
    infer: Callable[..., Any],
    cost: Callable[..., Cost],
    attributes: tuple[Attribute, ...] = (),
    batching: BatchRule = batch,
    runs_by_item: bool = True,
    **fields: Any,
) -> Primitive:
    """Makes the record of an op that has `batch_dims`, from the fields for one item.

    The server calls the kernel for each item. Without `runs_by_item`, the kernel and the cost
    handle the attribute themselves. Gradient rules always do.
    """
    return Primitive(
        *texts,
        attributes=(*attributes, BATCH_DIMS),
        infer=partial(_infer, infer),
        cost=partial(_cost, cost) if runs_by_item else cost,
        batching=batching,
        runs_by_item=runs_by_item,
        **fields,
    )


def is_plain(step: Step, inputs: BatchInputs, index: int) -> bool:
    """Says whether a step has no `batch_dims`, and only the input at that index is batched."""
    flags = are_batched(step, inputs)
    return flags[index] and sum(flags) == 1 and not step.attrs["batch_dims"]


def runs_by_item(step: Step) -> bool:
    """Says whether a step's kernel is called once for each item."""
    return step.op.runs_by_item and bool(step.attrs["batch_dims"])


def item_step(step: Step) -> tuple[Shape, Step]:
    """Splits a step into the shape of its batch, and the step for one item."""
    dims = step.attrs["batch_dims"]
    return step.out.shape[:dims], step._replace(
        inputs=tuple(x and _item(x, dims) for x in step.inputs),
        outputs=tuple(_item(x, dims) for x in step.outputs),
        attrs=step.attrs | {"batch_dims": None},
    )


def _item(x: Spec, dims: int) -> Spec:
    return Spec(x.dtype, x.shape[dims:])


def _infer(
    infer: Callable[..., Any], *inputs: Spec | None, batch_dims: int | None, **attrs: object
) -> Any:
    if not batch_dims:
        return infer(*inputs, **attrs)
    shapes = [x.shape for x in inputs if x]
    leading = shapes[0][:batch_dims]
    if len(leading) != batch_dims or any(shape[:batch_dims] != leading for shape in shapes):
        raise invalid(
            f"batch_dims is {batch_dims}, so the inputs must start with that many equal axes, but "
            f"their shapes are {', '.join(str(list(shape)) for shape in shapes)}"
        )
    found = infer(*[x and _item(x, batch_dims) for x in inputs], **attrs)
    outputs = found if isinstance(found, tuple) else (found,)
    return tuple(Spec(x.dtype, (*leading, *x.shape)) for x in outputs)


def _cost(cost: Callable[..., Cost], step: Step, *inputs: Spec | None) -> Cost:
    if not step.attrs["batch_dims"]:
        return cost(step, *inputs)
    shape, item = item_step(step)
    one, count = cost(item, *item.inputs), math.prod(shape)
    results = sum(x.nbytes for x in item.outputs)
    return Cost(
        flops=count * one.flops,
        double_flops=count * one.double_flops,
        half_flops=count * one.half_flops,
        bytes=count * (one.bytes + 2 * results),
        launches=count * (one.launches + 4),
        scratch=one.scratch + results,
    )
