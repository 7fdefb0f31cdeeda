"""The ops that hold functions: a loop, and a choice between two branches."""

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from ndwire.ops.attributes import Attribute
from ndwire.ops.costs import total_cost
from ndwire.ops.dtypes import BOOL, INT64
from ndwire.ops.record import Cost, Input, Layout, Output, Primitive, Step
from ndwire.ops.spec import Spec, invalid, require_kind
from ndwire.ops.subgraph import Subgraph, functions

COUNTER = Spec(INT64, (), weak=True)
"""The form of a loop's counter, which promotes as a Python integer does."""


def _rule(module: str, name: str) -> Callable[..., Any]:
    """Refers to a rule that rewrites whole graphs, and so lives in `ndwire.graph`."""
    return lambda *args, **attrs: getattr(import_module(f"ndwire.graph.{module}"), name)(
        *args, **attrs
    )


def _require_takes(name: str, function: Subgraph, given: Sequence[Spec]) -> None:
    if [x.form for x in function.inputs] != [x.form for x in given]:
        raise invalid(f"{name} takes {list(function.inputs)}, but is given {list(given)}")


def _require_same(what: str, first: Sequence[Spec], second: Sequence[Spec]) -> None:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            raise invalid(f"{what.format(index, a, b)}; they must have one dtype and shape")


def _loop_parameters(name: str, lower: Spec | None, upper: Spec | None, *x: Spec) -> list[Spec]:
    return [COUNTER, *x] if name == "body" else list(x)


def _infer_loop(
    lower: Spec | None,
    upper: Spec | None,
    *x: Spec,
    body: Subgraph,
    cond: Subgraph | None,
    length: int | None,
) -> tuple[Spec, ...]:
    for name, bound in (("lower", lower), ("upper", upper)):
        if bound:
            require_kind(name, bound.dtype, "iu")
            if bound.ndim:
                raise invalid(f"{name} must be 0-d, not {bound}")
    if length is None and not (upper or cond):
        raise invalid("it needs upper, length or cond, or it would never end")
    if length is not None and (upper or length < 0):
        raise invalid("length must be 0 or more, and cannot be given with upper")
    _require_takes("body", body, [COUNTER, *x])
    if not 0 < len(body.outputs) <= len(x):
        raise invalid(f"body must return 1 to {len(x)} values, not {len(body.outputs)}")
    _require_same("x{0} is {1}, but body returns {2} for it", x, body.outputs)
    if cond:
        _require_takes("cond", cond, x)
        if [(each.dtype, each.shape) for each in cond.outputs] != [(BOOL, ())]:
            raise invalid(f"cond must return one bool[], not {list(cond.outputs)}")
    return tuple([Spec(each.dtype, each.shape) for each in body.outputs])


def _cond_parameters(name: str, pred: Spec | None, *x: Spec) -> list[Spec]:
    return list(x)


def _infer_cond(pred: Spec, *x: Spec, if_true: Subgraph, if_false: Subgraph) -> tuple[Spec, ...]:
    if pred.ndim:
        raise invalid(f"pred must be 0-d, not {pred}; `where` chooses by element")
    _require_takes("if_true", if_true, x)
    _require_takes("if_false", if_false, x)
    counts = len(if_true.outputs), len(if_false.outputs)
    if not 0 < counts[0] == counts[1]:
        raise invalid(
            "the branches must return 1 or more values each, not {} and {}".format(*counts)
        )
    _require_same(
        "out{0} is {1} in if_true, but {2} in if_false", if_true.outputs, if_false.outputs
    )
    return tuple([Spec(each.dtype, each.shape) for each in if_true.outputs])


def _plain_cost(function: Subgraph | None) -> Cost:
    """Prices one call of a function that has not been planned, and so frees nothing."""
    steps = function.steps if function else ()
    total = total_cost(step.op.cost(step, *step.inputs) for step in steps)
    return total._replace(scratch=total.scratch + sum(x.nbytes for s in steps for x in s.outputs))


def is_open_ended(steps: Sequence[Step]) -> bool:
    """Says whether steps have a loop of unknown length, whose cost is that of only one turn."""
    return any(
        step.attrs.get("length", 0) is None
        or any(is_open_ended(each.steps) for each in functions(step.attrs))
        for step in steps
        if step.op.parameters
    )


def loop_cost(step: Step, turn: Cost, once: Cost) -> Cost:
    """Prices a loop, from the cost of each turn and that of the work before the first."""
    turns = 1 if step.attrs["length"] is None else step.attrs["length"]
    carry, spent = step.inputs[2 : 2 + len(step.outputs)], step.attrs.get("spent", ())
    copied = sum(x.nbytes for x in carry if x and x not in spent)
    return Cost(
        flops=once.flops + turns * turn.flops,
        double_flops=once.double_flops + turns * turn.double_flops,
        half_flops=once.half_flops + turns * turn.half_flops,
        bytes=once.bytes + turns * turn.bytes + 2 * copied,
        launches=once.launches + turns * (turn.launches + 1),
        scratch=once.scratch + turn.scratch,
    )


def _loop_cost(step: Step, *inputs: Spec | None) -> Cost:
    costs = _plain_cost(step.attrs["body"]), _plain_cost(step.attrs["cond"])
    return loop_cost(step, total_cost(costs), Cost())


def cond_cost(first: Cost, second: Cost) -> Cost:
    """Prices a choice between branches of these costs, as the dearer one."""
    return Cost._make(map(max, first, second, Cost()))


def _cond_cost(step: Step, *inputs: Spec | None) -> Cost:
    return cond_cost(_plain_cost(step.attrs["if_true"]), _plain_cost(step.attrs["if_false"]))


LOOP = Primitive(
    "loop",
    "Applies a function to its own results, again and again.",
    "`body` takes the counter, a weak int64 that starts at `lower`, and then every x. It returns "
    "new values for the first of them, which are the carry. The others stay as they are. The loop "
    "ends when the counter reaches `upper`, after `length` turns, or when `cond` gives false, "
    "whichever comes first. It has a gradient only if `length` alone ends it. `fori_loop`, "
    "`while_loop` and `scan` are all made of this op.",
    inputs=(
        Input("lower", "The counter's first value: 0 if unset.", optional=True),
        Input("upper", "The counter's value at which the loop ends.", optional=True),
        Input(
            "x",
            "The carry, and then whatever else the functions read.",
            vjp=_rule("control_gradients", "loop_vjp"),
            variadic=True,
        ),
    ),
    attributes=(
        Attribute("body", "function", "One turn.", required=True),
        Attribute("cond", "function", "Takes every x, and gives a 0-d bool: whether to go on."),
        Attribute("length", "int", "The number of turns, in place of `upper`."),
    ),
    outputs=(Output("out", "The carry after the last turn.", variadic=True),),
    parameters=_loop_parameters,
    infer=_infer_loop,
    batching=_rule("control_batching", "batch_loop"),
    cost=_loop_cost,
    layout=Layout.DENSE,
    overwrites_inputs=True,
    returns_new_memory=True,
)

COND = Primitive(
    "cond",
    "Applies one of two functions, and does not run the other.",
    "Both take every x, and their results must have the same dtypes and shapes.",
    inputs=(
        Input("pred", "A 0-d tensor, which is true if it is not zero."),
        Input(
            "x",
            "Whatever the functions read.",
            vjp=_rule("control_gradients", "cond_vjp"),
            variadic=True,
        ),
    ),
    attributes=(
        Attribute("if_true", "function", "The branch for a true `pred`.", required=True),
        Attribute("if_false", "function", "The other branch.", required=True),
    ),
    outputs=(Output("out", "The results of the branch that ran.", variadic=True),),
    parameters=_cond_parameters,
    infer=_infer_cond,
    batching=_rule("control_batching", "batch_cond"),
    cost=_cond_cost,
    layout=Layout.DENSE,
    overwrites_inputs=True,
    returns_new_memory=True,
)

OPS = LOOP, COND
