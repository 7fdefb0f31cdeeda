"""Forward derivatives through loops of unknown length, which have no backward pass to transpose.

Such a loop carries tangents beside its carry. The steps around and inside it are transposed as
usual: a backward pass is linear in its cotangents, so its own backward pass goes forwards.
"""

from collections.abc import Mapping, Sequence

from ndwire.graph.builder import Builder, Graph, no_sizes
from ndwire.graph.control_gradients import varying_places
from ndwire.graph.gradient import differentiate
from ndwire.graph.prune import prune
from ndwire.graph.subgraphs import close, define, inline
from ndwire.ops.dtypes import is_inexact, real_dtype
from ndwire.ops.families.control_flow import COUNTER, is_open_ended
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.ops.subgraph import Subgraph
from ndwire.ops.term import Emit, Term


def generic_cotangent(emit: Emit, like: Spec, seed: int) -> Term:
    """Makes a cotangent at which to transpose a backward pass.

    Some gradient rules skip the parts whose cotangent is 0, as that of zeros or of ones may be
    after a few steps. The server computes the elements only if such a rule reads them.
    """
    if like.dtype.kind != "c":
        return emit("random_normal", seed, shape=like.shape, dtype=like.dtype)
    parts = emit("random_normal", seed, shape=(2, *like.shape), dtype=real_dtype(like.dtype))
    return (parts.cut(0, 0, 1) + parts.cut(0, 1, 2) * 1j).reshape(like.shape)


def push_forward(
    steps: Sequence[Step], graph: Builder, tangents: Mapping[Spec, Spec], outputs: Sequence[Spec]
) -> list[Term]:
    """Adds to a graph the tangent of each output of some steps, given those of their inputs."""
    known, plain = dict(tangents), []
    for step in prune(steps, outputs, ())[0]:
        if not is_open_ended([step]):
            plain.append(step)
            continue
        given = [x for port, x in zip(step.op.inputs, step.inputs, strict=True) if x and port.vjp]
        if found := _by_transposing(plain, graph, known, given):
            graph.label = step.label
            rule = _loop_tangents if step.op.name == "loop" else _cond_tangents
            inputs = [Term(graph, x) if x else None for x in step.inputs]
            for place, tangent in rule(graph, step, inputs, found).items():
                known[step.outputs[place]] = graph.keep(tangent)
    found = _by_transposing(plain, graph, known, outputs)
    return [found.get(place) or Term(graph, x).zeros() for place, x in enumerate(outputs)]


def _by_transposing(
    steps: Sequence[Step], graph: Builder, tangents: Mapping[Spec, Spec], outputs: Sequence[Spec]
) -> dict[int, Term]:
    """Adds the tangents of those outputs that have one, and returns them by position."""
    trial = Graph(no_sizes)
    places = [place for place, x in enumerate(outputs) if is_inexact(x.dtype)]
    cotangents = [generic_cotangent(trial, outputs[place], place).value for place in places]
    start = len(trial.steps)
    seeds = [(outputs[place], g) for place, g in zip(places, cotangents, strict=True)]
    gradients = differentiate(steps, trial, seeds, list(tangents))
    seeds = [(g, tangent) for g, tangent in zip(gradients, tangents.values(), strict=True) if g]
    slopes = differentiate(trial.steps[start:], trial, seeds, cotangents)
    if not (found := {place: x for place, x in zip(places, slopes, strict=True) if x}):
        return {}
    read = list(prune(trial.steps, found.values(), ())[1])
    function = close(trial.steps, read, list(found.values()))
    return dict(zip(found, inline(function, [Term(graph, x) for x in read], graph), strict=True))


def _with_tangents(
    function: Subgraph, arguments: Sequence[Term], tangents: Mapping[int, Term], places: list[int]
) -> tuple[list[Term], list[Term]]:
    """Inlines a function. Returns its results, and the tangents of those at these places."""
    graph = arguments[0].emit
    assert isinstance(graph, Graph)
    results = inline(function, arguments)
    known = {arguments[place].value: x.value for place, x in tangents.items()}
    return results, push_forward(
        list(graph.steps), graph, known, [results[p].value for p in places]
    )


def _cond_tangents(
    emit: Emit, step: Step, inputs: Sequence[Term | None], tangents: dict[int, Term]
) -> dict[int, Term]:
    pred, *x = filter(None, inputs)
    places = [place for place, out in enumerate(step.outputs) if is_inexact(out.dtype)]
    if not places:
        return {}

    def slopes(branch: Subgraph) -> Subgraph:
        def forward(*given: Term) -> list[Term]:
            by_place = dict(zip(tangents, given[len(x) :], strict=True))
            return _with_tangents(branch, given[: len(x)], by_place, places)[1]

        return define(forward, [*x, *tangents.values()])

    attrs = {name: slopes(branch) for name, branch in step.attrs.items()}
    found = emit.outputs("cond", pred, *x, *tangents.values(), **attrs)
    return dict(zip(places, found, strict=True))


def _loop_tangents(
    emit: Emit, step: Step, inputs: Sequence[Term | None], tangents: dict[int, Term]
) -> dict[int, Term]:
    """Runs the loop again, with the tangents of its carry before the carry itself."""
    body, cond, x = step.attrs["body"], step.attrs["cond"], list(filter(None, inputs[2:]))
    varying = sorted(varying_places(body, tangents))
    carried = [place for place in varying if place < len(step.outputs)]
    if not carried:
        return {}
    first, last = len(carried), len(carried) + len(x)
    start = [tangents.get(place) or x[place].zeros() for place in varying]
    given = [*start[:first], *x, *start[first:]]

    def turn(counter: Term, *given: Term) -> list[Term]:
        slopes = zip(varying, (*given[:first], *given[last:]), strict=True)
        by_place = {place + 1: tangent for place, tangent in slopes}
        results, new = _with_tangents(body, [counter, *given[first:last]], by_place, carried)
        return [*new, *results]

    attrs = step.attrs | {
        "body": define(turn, [COUNTER, *given]),
        "cond": cond and define(lambda *given: inline(cond, given[first:last]), given),
    }
    return dict(zip(carried, emit.outputs("loop", *inputs[:2], *given, **attrs), strict=False))
