"""Functions that are traced once, and then run by the hash of their graph."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from ndwire._remote import recording
from ndwire._remote.array import RemoteArray
from ndwire._remote.definitions import Definition, define
from ndwire._remote.operands import session_for, to_source
from ndwire._remote.recording import Trace, current
from ndwire._remote.session import Session
from ndwire._remote.trees import Structure, flatten, unflatten
from ndwire._remote.values import Source, Value
from ndwire.errors import quote
from ndwire.graph.prune import prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec, invalid

Arguments = ParamSpec("Arguments")

_RUN_TIME = RemoteArray, float, complex, np.generic


class _Traced(NamedTuple):
    definition: Definition
    steps: list[Step]
    inputs: list[Spec]
    captured: list[Source]
    """The graph's inputs after the arguments: what the function closed over."""
    outputs: list[Spec]
    structure: Structure
    leaves: list[Any]
    """The result's leaves, with `Output` for each array."""
    updated: list[int]
    """The arguments that it changes in place. Their new values are the last outputs."""


class Output:
    """Marks the place of a value that differs from run to run."""


def is_run_time(leaf: Any) -> bool:
    return isinstance(leaf, _RUN_TIME) or hasattr(leaf, "__dlpack__")


def program(f: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """Traces f once for each signature of its arguments. Later calls send only ids.

    Arrays and Python floats, also inside lists, tuples and dicts, are run-time inputs. Any other
    argument is part of the signature, by value. What f closes over is fixed when it is traced.
    """
    traces: dict[tuple[Session, Hashable], _Traced] = {}

    @functools.wraps(f)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        leaves: list[Any] = []
        structure = flatten((args, kwargs), leaves)
        session = session_for(leaves)
        arguments = [leaf for leaf in leaves if is_run_time(leaf)]
        sources = [to_source(session, leaf, "an argument") for leaf in arguments]
        for source in sources:
            if isinstance(source, Value):
                recording.check_usable(source, session)
        key = session, (structure, _signature(leaves, sources))
        if (traced := traces.get(key)) is None:
            for stale in [each for each in list(traces) if each[0].stream.ended]:
                traces.pop(stale, None)
            traced = trace(f, session, structure, leaves, sources)
            # What is being differentiated is new in each call, so fixing it would give zeros.
            captured = [source.spec for source in traced.captured]
            if all(each.dependent.isdisjoint(captured) for each in tuple(session.histories)):
                traces[key] = traced
        for index in traced.updated:
            if sum(each is arguments[index] for each in arguments) > 1:
                raise invalid("a program cannot change in place an array that is passed twice")
            if not isinstance(arguments[index], RemoteArray):
                raise invalid("a program cannot change a local array in place; put it first")
        sources += traced.captured
        if current.trace or session.histories:
            values = iter(_replay(traced, session, sources))
        else:
            values = iter(session.run(traced.definition, sources, traced.outputs))
        results = [RemoteArray(next(values)) if v is Output else v for v in traced.leaves]
        for index in traced.updated:
            arguments[index]._value = next(values)
        return unflatten(traced.structure, iter(results))

    return run


def _replay(traced: _Traced, session: Session, sources: Sequence[Source]) -> list[Value]:
    """Records the steps one by one, for an enclosing program or gradient to see."""
    bound = dict(zip(traced.inputs, sources, strict=True))
    for step in traced.steps:
        inputs = [bound[spec] if spec else None for spec in step.inputs]
        outputs = recording.apply(session, step.op, inputs, step.attrs, step.label)
        bound.update(zip(step.outputs, outputs, strict=True))
    return [recording.strong(bound[spec], session) for spec in traced.outputs]


def _signature(leaves: Sequence[Any], sources: Sequence[Source]) -> tuple[Any, ...]:
    static = tuple(Output if is_run_time(leaf) else (type(leaf), leaf) for leaf in leaves)
    try:
        hash(static)
    except TypeError:
        raise invalid(
            f"a program's arguments must be arrays, floats or hashable, not {quote(list(leaves))}"
        ) from None
    return static, tuple([(type(s.spec), s.spec.form) for s in sources])


def trace(
    f: Callable[..., Any],
    session: Session,
    structure: Structure,
    leaves: Sequence[Any],
    sources: Sequence[Source],
) -> _Traced:
    tape = Trace()
    inputs = [Value(copy(source.spec), session, tape) for source in sources]
    stand_ins = list(map(RemoteArray, inputs))
    supply = iter(stand_ins)
    given = [next(supply) if is_run_time(leaf) else leaf for leaf in leaves]
    args, kwargs = unflatten(structure, iter(given))
    with recording.inside(session, tape):
        results: list[Any] = []
        result_structure = flatten(f(*args, **kwargs), results)
        left: list[Any] = []
        if flatten((args, kwargs), left) != structure or any(map(operator.is_not, left, given)):
            raise invalid(
                "a program cannot assign into a list or dict that it is given; return one"
            )
        updated = [i for i, array in enumerate(stand_ins) if array._value is not inputs[i]]
        arrays = [leaf for leaf in results if isinstance(leaf, RemoteArray)]
        outputs = [array._value for array in (*arrays, *(stand_ins[i] for i in updated))]
        for value in outputs:
            recording.check_usable(value, session)
            if value.tape is not tape:
                tape.sources[value.spec] = value
    specs = [value.spec for value in outputs]
    steps, needed = prune(tape.steps, specs, ())
    captured = [source for spec, source in tape.sources.items() if spec in needed]
    graph_inputs = [each.spec for each in (*inputs, *captured)]
    return _Traced(
        define(steps, graph_inputs, specs),
        steps,
        graph_inputs,
        captured,
        specs,
        result_structure,
        [Output if isinstance(leaf, RemoteArray) else leaf for leaf in results],
        updated,
    )
