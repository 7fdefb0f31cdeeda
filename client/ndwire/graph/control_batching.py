"""The batching rules of `loop` and `cond`, which batch the functions that those hold.

If the items disagree on what to run, it runs for all of them, and each keeps only the results that
it asked for. An item that sits out is given the inputs of one that does not, so that it cannot fail
or loop for ever where it would not have run.
"""

from collections.abc import Sequence
from itertools import compress

from ndwire.graph.prune import operands
from ndwire.graph.stacking import stack
from ndwire.graph.subgraphs import close, define, inline
from ndwire.ops.batching import are_batched
from ndwire.ops.dtypes import BOOL, INT64
from ndwire.ops.families.control_flow import COUNTER
from ndwire.ops.record import BatchInputs, Shared, Step
from ndwire.ops.spec import Spec
from ndwire.ops.subgraph import Subgraph
from ndwire.ops.term import Emit, Term

# Besides elementwise ops and views, these accept any elements.
_TOTAL = frozenset({"matmul", "sum", "mean", "max", "min", "any", "all", "copy", "concat"})


def _batched(
    function: Subgraph, flags: Sequence[bool], count: int, must_stack: Sequence[bool] | None = None
) -> Subgraph:
    """Rewrites a function for the flagged inputs being batched."""
    stacked = set(compress(function.inputs, flags))
    steps, inputs, outputs = function.steps, function.inputs, function.outputs
    return close(*stack(steps, inputs, stacked, outputs, count, must_stack=must_stack))


def _stacked_outputs(function: Subgraph, batched: Subgraph) -> list[bool]:
    return [new.ndim > old.ndim for old, new in zip(function.outputs, batched.outputs, strict=True)]


def _marked(results: Sequence[Term], flags: Sequence[bool]) -> list[Term | Shared]:
    return [x if flag else Shared(x) for x, flag in zip(results, flags, strict=False)]


def _for_each(x: Term, spec: Spec, count: int) -> Term:
    """Gives a term the batch axis, if it lacks it."""
    return x.astype(x.dtype).expand((count, *spec.shape))


def _may_fail(function: Subgraph, flags: Sequence[bool]) -> bool:
    """Says whether some elements of the flagged inputs might make a function fail, or never end."""
    varying: set[Spec | None] = set(compress(function.inputs, flags))
    for step in function.steps:
        if not varying.isdisjoint(read := operands(step)):
            op = step.op
            is_total = op.is_elementwise and not (op.name == "pow" and step.out.dtype.kind in "iu")
            if not (is_total or op.name in _TOTAL or (op.is_view and varying.isdisjoint(read[1:]))):
                return True
            varying.update(step.outputs)
    return False


def _substituted(mask: Term, given: Sequence[Term], flags: Sequence[bool]) -> list[Term]:
    """Gives each item outside the mask the flagged inputs of the first item inside it."""
    if not mask.size:
        return list(given)
    items = mask.choose(mask.emit("arange", stop=mask.size), mask.op("argmax"))
    return [
        x.op("take", items, axis=0) if flag else x for x, flag in zip(given, flags, strict=True)
    ]


def _select(mask: Term, first: Sequence[Term], second: Sequence[Term]) -> list[Term]:
    return [mask.along(0, a.ndim).choose(a, b) for a, b in zip(first, second, strict=False)]


def batch_cond(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term | Shared]:
    """Batches both branches. With a batched predicate, each runs if any item takes it."""
    (pred, *x), (is_divided, *flags) = inputs, are_batched(step, inputs)
    branches = step.attrs["if_true"], step.attrs["if_false"]
    if not is_divided:
        none = [False] * len(step.outputs)
        found = [_stacked_outputs(f, _batched(f, flags, count, none)) for f in branches]
        stacked = list(map(any, zip(*found, strict=True)))
        if_true, if_false = (_batched(f, flags, count, stacked) for f in branches)
        return _marked(
            pred.emit.outputs("cond", *inputs, if_true=if_true, if_false=if_false), stacked
        )

    def results_for(branch: Subgraph, mask: Term) -> Sequence[Term]:
        batched = _batched(branch, flags, count)
        # The gradient of a branch that was not taken may be NaN, so every item is substituted.
        run = define(lambda mask, *x: inline(batched, _substituted(mask, x, flags)), [mask, *x])
        skip = define(
            lambda mask, *x: [Term(mask.emit, out).zeros() for out in batched.outputs], [mask, *x]
        )
        return mask.emit.outputs("cond", mask.op("any"), mask, *x, if_true=run, if_false=skip)

    mask = pred.astype(BOOL)
    return _select(
        mask, results_for(branches[0], mask), results_for(branches[1], mask.op("logical_not"))
    )


def batch_loop(step: Step, inputs: BatchInputs, count: int) -> Sequence[Term | Shared]:
    """Batches the parts of the carry that come to differ between items, and the functions."""
    (lower, upper, *x), (by_lower, by_upper, *flags) = inputs, are_batched(step, inputs)
    body, cond, length = step.attrs["body"], step.attrs["cond"], step.attrs["length"]
    carried = len(step.outputs)
    while True:
        turn = _batched(body, [by_lower, *flags], count, flags[:carried])
        if (stacked := _stacked_outputs(body, turn)) == flags[:carried]:
            break
        flags[:carried] = stacked
    test = cond and _batched(cond, flags, count, [False])
    if by_upper or (by_lower and upper) or (test and test.outputs[0].ndim):
        return _divided_loop(step, inputs, count, [by_lower, *[True] * carried, *flags[carried:]])
    pairs = zip(x, body.inputs[1:], flags, strict=True)
    x = [_for_each(term, spec, count) if flag else term for term, spec, flag in pairs]
    emit = x[0].emit
    if by_lower:
        # Each item has a counter of its own, but all take as many turns.
        shifted, x, lower = turn, [*x, lower.astype(INT64)], None
        turn = define(lambda i, *x: inline(shifted, [x[-1] + i, *x[:-1]]), [COUNTER, *x])
        test = test and close(test.steps, [*test.inputs, x[-1].twin()], test.outputs)
    return _marked(
        emit.outputs("loop", lower, upper, *x, body=turn, cond=test, length=length), flags
    )


def _divided_loop(
    step: Step, inputs: BatchInputs, count: int, flags: Sequence[bool]
) -> Sequence[Term]:
    """Runs a loop that ends sooner for some items, until it has for all.

    `flags` says which inputs of the body are batched. The new carry starts with a mask of the items
    that go on, and the bounds come after all else.
    """
    lower, upper, *x = inputs
    body, cond, carried = step.attrs["body"], step.attrs["cond"], len(step.outputs)
    x[:carried] = [_for_each(term, out, count) for term, out in zip(x, step.outputs, strict=False)]
    emit: Emit = x[0].emit
    may_fail = _may_fail(body, flags)
    batched_body, batched_cond = (
        _batched(body, flags, count),
        cond and _batched(cond, flags[1:], count),
    )
    first = emit("zeros", shape=(), dtype=INT64) if lower is None else lower.astype(INT64)
    bounds = [first] if upper is None else [first, upper]

    def goes_on(turns: Term | int, x: Sequence[Term], bounds: Sequence[Term]) -> Term:
        tests = inline(batched_cond, x) if batched_cond else []
        tests += [bounds[0] + turns < end for end in bounds[1:]]
        return (tests[0] & tests[1] if len(tests) > 1 else tests[0]).expand([count])

    def turn(turns: Term, mask: Term, *rest: Term) -> list[Term]:
        old, bounds = rest[: len(x)], rest[len(x) :]
        given = [bounds[0] + turns, *old]
        new = inline(batched_body, _substituted(mask, given, flags) if may_fail else given)
        new = _select(mask, new, old)
        return [mask & goes_on(turns + 1, [*new, *old[carried:]], bounds), *new]

    given = [goes_on(0, x, bounds), *x, *bounds]
    attrs = {
        "body": define(turn, [COUNTER, *given], step.label),
        "cond": define(lambda mask, *rest: [mask.op("any")], given, step.label),
        "length": step.attrs["length"],
    }
    return emit.outputs("loop", None, None, *given, **attrs)[1:]
