"""Lowers loops and branches to tests and jumps, so that their turns never come back to Python."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from ndwire.graph.subgraphs import define, inline
from ndwire.ops.dtypes import BOOL, INT64
from ndwire.ops.record import Layout, Step
from ndwire.ops.spec import Spec
from ndwire.ops.subgraph import Subgraph
from ndwire.ops.term import Term
from ndwire_server.compiler.loops.accesses import Access, Formula, load
from ndwire_server.compiler.loops.nests import Write

if TYPE_CHECKING:
    from ndwire_server.compiler.loops.lowering import Lowering

ENDLESS = 2**63 - 1


class Turn(NamedTuple):
    """One turn of a loop, whose steps also read values that stay the same."""

    steps: Sequence[Step]
    counter: Spec | None
    carry: Sequence[Spec]
    results: Sequence[Spec]
    """The next value of each of `carry`."""
    goes_on: Spec | None


@contextmanager
def _nested(lowering: "Lowering") -> Iterator[None]:
    lowering.close_all()
    indexed, homes = dict(lowering.indexed), dict(lowering.homes)
    with lowering.table.nested():
        yield
    lowering.indexed, lowering.homes = indexed, homes


def _scalar(lowering: "Lowering", formula: Formula) -> Access:
    """Computes a formula of 0-d values into a new buffer."""
    place = lowering.allocate(formula.dtype, ())
    lowering.close(lowering.begin(()), [Write(place, formula)])
    return place


def _compute(
    lowering: "Lowering",
    steps: Sequence[Step],
    given: dict[Spec, Access],
    outputs: Sequence[Spec],
    targets: Sequence[Access],
) -> list[Access]:
    """Lowers the inside of a loop or a branch, and leaves its first outputs in the targets.

    Those are whole buffers from outside, which may also be among the inputs, and are then changed
    in place. Returns where any other outputs lie.
    """
    homes = {place.buffer: value for place, value in zip(targets, outputs, strict=False)}
    for buffer in homes:
        buffer.holders.clear()
        buffer.depth += 1
    lowering.homes |= homes
    lowering.run(steps, given, outputs)
    lowering.close_all()
    # An output may lie in a target that is about to be replaced.
    found = [
        lowering.copy(place) if place.buffer in homes and place != home else place
        for place, home in zip_longest(map(lowering.access, outputs), targets)
    ]
    for place, home in zip(found, targets, strict=False):
        if place != home:
            lowering.copy(place, home)
    for value in outputs:
        lowering.release(value)
    for buffer in homes:
        buffer.depth -= 1
    return found[len(targets) :]


def repeat(
    lowering: "Lowering",
    turn: Turn,
    bounds: tuple[Formula, Formula],
    starts: Formula,
    carry: Sequence[Access],
    invariants: dict[Spec, Access],
) -> None:
    """Lowers a loop over the carry's own buffers. It has no turn unless `starts` is true."""
    assembler = lowering.table
    counter, end = (_scalar(lowering, each) for each in bounds)

    def is_due(index: Formula, goes_on: Formula) -> Formula:
        return Formula("logical_and", BOOL, goes_on, Formula("less", BOOL, index, load(end, ())))

    flag = _scalar(lowering, is_due(load(counter, ()), starts))
    given = {**invariants, **dict(zip(turn.carry, carry, strict=True))}
    given |= {turn.counter: counter} if turn.counter else {}
    outputs = [*turn.results, *filter(None, [turn.goes_on])]
    with _nested(lowering):
        test = assembler.test(flag)
        others = _compute(lowering, turn.steps, given, outputs, carry)
        goes_on = load(others[0], ()) if others else lowering.number((), True, BOOL)
        following = Formula("add", INT64, load(counter, ()), lowering.number((), 1, INT64))
        writes = [Write(counter, following), Write(flag, is_due(following, goes_on))]
        lowering.close(lowering.begin(()), writes)
        assembler.mark().then = test
    test.then = assembler.mark()


def with_test(body: Subgraph, cond: Subgraph) -> Subgraph:
    """Makes a body that also returns whether another turn follows."""

    def both(counter: Term, *x: Term) -> list[Term]:
        carry = inline(body, [counter, *x])
        return [*carry, *inline(cond, [*carry, *x[len(carry) :]])]

    return define(both, body.inputs)


def _call(
    lowering: "Lowering", function: Subgraph, given: Sequence[Access], targets: Sequence[Access]
) -> None:
    inputs = dict(zip(function.inputs, given, strict=True))
    _compute(lowering, function.steps, inputs, function.outputs, targets)


def loop(
    lowering: "Lowering", step: Step, lower: Spec | None, upper: Spec | None, *x: Spec
) -> None:
    body, cond, length = (step.attrs[name] for name in ("body", "cond", "length"))
    count = len(body.outputs)
    lowering.close_all()
    first, end = (
        load(lowering.access(bound), ()).cast(INT64)
        if bound
        else lowering.number((), default, INT64)
        for bound, default in ((lower, 0), (upper, ENDLESS))
    )
    if length is not None:
        end = Formula("add", INT64, first, lowering.number((), length, INT64))
    starts = lowering.number((), True, BOOL)
    if cond:
        flag = lowering.allocate(BOOL, ())
        with _nested(lowering):
            _call(lowering, cond, [lowering.access(each) for each in x], [flag])
        body, starts = with_test(body, cond), load(flag, ())
    carry = [lowering.own(each) for each in x[:count]]
    counter, *inputs = body.inputs
    invariants = dict(zip(inputs[count:], map(lowering.access, x[count:]), strict=True))
    turn = Turn(
        body.steps,
        counter,
        inputs[:count],
        body.outputs[:count],
        body.outputs[-1] if cond else None,
    )
    repeat(lowering, turn, (first, end), starts, carry, invariants)
    for value, place in zip(step.outputs, carry, strict=True):
        lowering.define(value, place)
    for value in filter(None, (lower, upper, *x[count:])):
        lowering.release(value)


def cond(lowering: "Lowering", step: Step, pred: Spec, *x: Spec) -> None:
    assembler = lowering.table
    lowering.close_all()
    given = [lowering.access(each) for each in x]
    branches, targets = (step.attrs["if_true"], step.attrs["if_false"]), list[Access]()
    for index, out in enumerate(step.outputs):
        # A result that is an operand with a part changed can have that operand's memory.
        origins = [place for branch in branches for place in _origin(branch, index)]
        spent = (given[i] for i in origins if lowering.is_spent(x[i]) and given[i] not in targets)
        targets.append(next(spent, None) or lowering.allocate(out.dtype, out.shape))
    for value in x:
        lowering.release(value)
    is_true = _scalar(lowering, load(lowering.access(pred), ()).cast(BOOL))
    with _nested(lowering):
        test = assembler.test(is_true)
        _call(lowering, step.attrs["if_true"], given, targets)
        leave = assembler.mark()
    test.then = assembler.mark()
    with _nested(lowering):
        _call(lowering, step.attrs["if_false"], given, targets)
    leave.then = assembler.mark()
    for value, place in zip(step.outputs, targets, strict=True):
        lowering.define(value, place)
    lowering.release(pred)


def _origin(branch: Subgraph, index: int) -> list[int]:
    """Gives the position of the input that an output is an update of, if it is one."""
    value = branch.outputs[index]
    for step in reversed(branch.steps):
        if value in step.outputs and (step.op.updates or step.op.layout is Layout.RESHAPE):
            value = step.inputs[0] or value
    is_same = value in branch.inputs and value.form == branch.outputs[index].form
    return [branch.inputs.index(value)] if is_same else []
