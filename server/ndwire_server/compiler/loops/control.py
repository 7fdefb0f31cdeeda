"""Lowers loops and branches to tests and jumps, so that their turns never come back to Python."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from ndwire.graph.subgraphs import define, inline
from ndwire.ops.dtypes import BOOL, INT64
from ndwire.ops.record import Step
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
    indexed = dict(lowering.indexed)
    with lowering.assembler.nested():
        yield
    lowering.indexed = indexed


def _scalar(lowering: "Lowering", formula: Formula) -> Access:
    """Computes a formula of 0-d values into a new buffer."""
    place = lowering.allocate(formula.dtype, ())
    lowering.close(lowering.begin(()), [Write(place, formula)])
    return place


def repeat(
    lowering: "Lowering",
    turn: Turn,
    bounds: tuple[Formula, Formula],
    starts: Formula,
    carry: Sequence[Access],
    invariants: dict[Spec, Access],
) -> None:
    """Lowers a loop over the carry's own buffers. It has no turn unless `starts` is true."""
    assembler = lowering.assembler
    counter, end = (_scalar(lowering, each) for each in bounds)

    def is_due(index: Formula, goes_on: Formula) -> Formula:
        return Formula("logical_and", BOOL, goes_on, Formula("less", BOOL, index, load(end, ())))

    flag = _scalar(lowering, is_due(load(counter, ()), starts))
    homes = {place.buffer: value for place, value in zip(carry, turn.results, strict=True)}
    outputs = [*turn.results, *filter(None, [turn.goes_on])]
    given = {**invariants, **dict(zip(turn.carry, carry, strict=True))}
    with _nested(lowering):
        test = assembler.test(flag)
        for buffer in homes:
            buffer.holders.clear()
            buffer.depth += 1
        lowering.homes |= homes
        lowering.run(turn.steps, given | ({turn.counter: counter} if turn.counter else {}), outputs)
        lowering.close_all()
        # A result may lie in a part of the carry that is about to be replaced.
        found = [lowering.access(value) for value in outputs]
        found = [
            lowering.copy(place) if place.buffer in homes and place != home else place
            for place, home in zip(found, [*carry, None], strict=False)
        ]
        for place, home in zip(found, carry, strict=False):
            if place != home:
                lowering.copy(place, home)
        goes_on = load(found[-1], ()) if turn.goes_on else lowering.number((), True, BOOL)
        following = Formula("add", INT64, load(counter, ()), lowering.number((), 1, INT64))
        writes = [Write(counter, following), Write(flag, is_due(following, goes_on))]
        lowering.close(lowering.begin(()), writes)
        assembler.mark().then = test
        for value in outputs:
            lowering.release(value)
        for buffer in homes:
            buffer.depth -= 1
            del lowering.homes[buffer]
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
    """Lowers a function, and writes its results to the targets."""
    lowering.run(function.steps, dict(zip(function.inputs, given, strict=True)), function.outputs)
    for value, target in zip(function.outputs, targets, strict=True):
        lowering.fill(target, value)
    lowering.close_all()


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
    assembler = lowering.assembler
    lowering.close_all()
    given = [lowering.access(each) for each in x]
    targets = [lowering.allocate(each.dtype, each.shape) for each in step.outputs]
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
    for value in (pred, *x):
        lowering.release(value)
