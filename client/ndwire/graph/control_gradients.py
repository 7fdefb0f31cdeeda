"""The gradient rules of `loop` and `cond`, which differentiate the functions that those hold."""

from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from typing import Any

from ndwire.errors import error
from ndwire.graph.builder import Graph, no_sizes
from ndwire.graph.gradient import differentiate, varying_values
from ndwire.graph.prune import operands, prune
from ndwire.graph.subgraphs import close, define, inline, row, with_row
from ndwire.ops.dtypes import INT64, is_inexact
from ndwire.ops.families.control_flow import COUNTER
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.ops.subgraph import Subgraph
from ndwire.ops.term import Term

_Cotangents = Term | tuple[Term | None, ...]


def _by_position(g: _Cotangents) -> dict[int, Term]:
    """Gives the cotangents that there are, by their outputs' positions."""
    return {place: x for place, x in enumerate(g if isinstance(g, tuple) else (g,)) if x}


def _strong(x: Spec) -> Spec:
    return Spec(x.dtype, x.shape)


def _backward(
    function: Subgraph, seeds: Sequence[tuple[Spec, Spec]], wrt: Sequence[Spec]
) -> tuple[Graph, list[Spec]]:
    """Builds a function's backward pass, whose steps read the function's own values."""
    graph = Graph(no_sizes)
    found = differentiate(function.steps, graph, seeds, wrt)
    return graph, [g or Term(graph, x).zeros().value for g, x in zip(found, wrt, strict=True)]


def _reached(graph: Graph, seeds: Collection[Spec], gradients: dict[int, Spec]) -> set[int]:
    """Finds the positions whose gradients depend on these cotangents, and so are not just zeros."""
    reached = _downstream(graph.steps, seeds)
    return {place for place, gradient in gradients.items() if gradient in reached}


def _spread(count: int, found: dict[int, Term], reached: Collection[int]) -> list[Term | None]:
    """Lists a gradient for each of `count` values, with None for one that none flows to."""
    return [found[place] if place in reached else None for place in range(count)]


def cond_vjp(
    g: _Cotangents, out: Any, pred: Term, *x: Term, varying: Sequence[bool], **branches: Subgraph
) -> list[Term | None]:
    """Chooses between the branches' gradients, each of which runs its branch again."""
    cotangents, places = _by_position(g), list(compress(range(len(x)), varying[1:]))

    reached: set[int] = set()

    def pullback(branch: Subgraph) -> Subgraph:
        given = [each.twin() for each in cotangents.values()]
        seeds = [
            (branch.outputs[place], seed) for place, seed in zip(cotangents, given, strict=True)
        ]
        graph, gradients = _backward(branch, seeds, [branch.inputs[place] for place in places])
        reached.update(_reached(graph, given, dict(zip(places, gradients, strict=True))))
        return close([*branch.steps, *graph.steps], [*branch.inputs, *given], gradients)

    attrs = {name: pullback(branch) for name, branch in branches.items()}
    found = pred.emit.outputs("cond", pred, *x, *cotangents.values(), **attrs)
    return [None, *_spread(len(x), dict(zip(places, found, strict=True)), reached)]


def varying_places(body: Subgraph, given: Iterable[int]) -> set[int]:
    """Finds the positions of a loop's inputs that vary in some turn, if the given ones do."""
    inputs, places = body.inputs[1:], set(given)
    while True:
        values = varying_values(body.steps, [inputs[place] for place in places])
        if not (more := {p for p, out in enumerate(body.outputs) if out in values} - places):
            return places
        places |= more


def _active(body: Subgraph, varying: Sequence[bool], seeded: Collection[int]) -> list[int]:
    """Finds the positions of the loop's inputs that both vary and reach a seeded output.

    A part of the carry may do either only after several turns.
    """
    inputs, count = body.inputs[1:], len(body.outputs)
    places = varying_places(body, compress(range(len(inputs)), varying))
    reaching = places.intersection(seeded)
    while True:
        needed = prune(body.steps, [body.outputs[p] for p in reaching if p < count], ())[1]
        if not (more := {p for p in places if inputs[p] in needed} - reaching):
            return sorted(p for p in reaching if is_inexact(inputs[p].dtype))
        reaching |= more


def loop_vjp(
    g: _Cotangents,
    out: Any,
    lower: Term | None,
    upper: Term | None,
    *x: Term,
    varying: Sequence[bool],
    body: Subgraph,
    cond: Subgraph | None,
    length: int | None,
) -> list[Term | None]:
    """Runs the loop again to stack what the gradient reads of each turn, and then backwards."""
    cotangents, count = _by_position(g), len(body.outputs)
    active = _active(body, varying[2:], cotangents)
    if not active:
        return [None] * len(varying)
    if cond:
        raise error(
            "NO_GRADIENT",
            "a while_loop has no gradient, since its turns are not counted beforehand; use scan, "
            "or fori_loop with Python integers as bounds, or ndwire.stop_gradient on what it reads",
        )
    if length is None:
        raise error(
            "NO_GRADIENT",
            "a loop whose bounds are known only as it runs has no gradient; use scan, or fori_loop "
            "with Python integers as bounds, or in a graph `length` in place of `upper`",
        )
    emit, inputs = x[0].emit, body.inputs[1:]
    # The carry has its cotangents. Whatever else varies has its total so far, which grows in place.
    totals = [_strong(inputs[place]) for place in active]
    seeds = [
        (body.outputs[p] if p < count else inputs[p], t)
        for p, t in zip(active, totals, strict=True)
    ]
    graph, gradients = _backward(body, seeds, [inputs[place] for place in active])
    steady = [place for place in range(count) if body.outputs[place] is inputs[place]]
    changing = _downstream(
        body.steps, [inputs[place] for place in range(count) if place not in steady]
    )
    read = prune(graph.steps, gradients, ())[1]
    saved = [value for value in changing if value and value in read]
    constants = [
        *([] if lower is None else [lower if lower.weak else lower.astype(INT64)]),
        *x[count:],
    ]
    stacks = _stack_turns(body, saved, x[:count], constants, length) if saved else []
    # What depends on the counter but not on the carry is computed again, and needs no memory.
    parameters = [body.inputs[0], *inputs[count:], *(inputs[p] for p in steady), *saved, *totals]
    backward = close([*body.steps, *graph.steps], parameters, gradients)

    def turn(counter: Term, *given: Term) -> list[Term]:
        index, rest = length - 1 - counter, given[len(totals) :]
        rows = [row(stack, index) for stack in rest[: len(stacks)]]
        arguments = _with_counter(index, rest[len(stacks) :], len(inputs) - count + len(steady))
        return inline(backward, [*arguments, *rows, *given[: len(totals)]])

    start = [cotangents.get(place) or x[place].zeros() for place in active]
    given = [*start, *stacks, *constants, *(x[place] for place in steady)]
    found = emit.outputs(
        "loop", None, None, *given, body=define(turn, [COUNTER, *given]), length=length
    )
    reached, by_place = set(cotangents).intersection(active), dict(zip(active, totals, strict=True))
    results = dict(zip(active, gradients, strict=True))
    while more := _reached(graph, [by_place[p] for p in reached], results) - reached:
        reached |= more
    return [None, None, *_spread(len(x), dict(zip(active, found, strict=True)), reached)]


def _downstream(steps: Sequence[Step], inputs: Collection[Spec]) -> dict[Spec | None, None]:
    """Lists these inputs, and the values that the steps compute from them."""
    found: dict[Spec | None, None] = dict.fromkeys(inputs)
    for step in steps:
        if not found.keys().isdisjoint(operands(step)):
            found.update(dict.fromkeys(step.outputs))
    return found


def _with_counter(index: Term, constants: Sequence[Term], count: int) -> list[Term]:
    """Puts a body's counter before its `count` constants. An extra one is the lower bound."""
    return [index + constants[0], *constants[1:]] if len(constants) > count else [index, *constants]


def _stack_turns(
    body: Subgraph,
    saved: Sequence[Spec],
    carry: Sequence[Term],
    constants: Sequence[Term],
    length: int,
) -> Sequence[Term]:
    """Runs a loop, and gives a stack of each of the `saved` values, with a row for each turn."""
    emit, count = carry[0].emit, len(carry)
    forward = close(body.steps, body.inputs, [*body.outputs, *saved])

    def turn(index: Term, *given: Term) -> list[Term]:
        stacks, rest = given[count : count + len(saved)], given[count + len(saved) :]
        counter, *others = _with_counter(index, rest, len(body.inputs) - 1 - count)
        results = inline(forward, [counter, *given[:count], *others])
        rows = zip(stacks, results[count:], strict=True)
        return [*results[:count], *(with_row(stack, index, value) for stack, value in rows)]

    empty = [emit("zeros", shape=(length, *x.shape), dtype=x.dtype) for x in saved]
    given = [*carry, *empty, *constants]
    function = define(turn, [COUNTER, *given])
    return emit.outputs("loop", None, None, *given, body=function, length=length)[count:]
