"""Runs a function on placeholders for its arrays, and makes a graph of the ops it applies."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from typing import Any, NamedTuple, Protocol

from ndwire._arrays import recording
from ndwire._arrays.array import RemoteArray
from ndwire._arrays.definitions import Definition, define
from ndwire._arrays.operands import ValueHolder
from ndwire._arrays.ragged import Ragged
from ndwire._arrays.recording import Trace
from ndwire._arrays.session import Session
from ndwire._arrays.values import Source, Value
from ndwire._transforms.bindings import array_maker
from ndwire._transforms.signatures import is_run_time, name_arguments, name_leaves, value_key
from ndwire._transforms.snapshots import Snapshot
from ndwire._transforms.trees import RecordFilter, Structure, flatten, unflatten, unwrap
from ndwire.graph.prune import prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec, invalid
from ndwire.ops.subgraph import functions

# About what a step keeps alive, with its specs and its part of the definition.
_STEP_BYTES = 1 << 10
_OVERHEAD_STEPS = 16


class Traced(NamedTuple):
    """The result of tracing a function: its graph, and how to rebuild what it returns."""

    definition: Definition
    steps: list[Step]
    inputs: list[Spec]
    captured: list[Source]
    """The graph's inputs after the arguments: what the function closed over."""
    outputs: list[Spec]
    """The result's arrays, then the new values of `updated`, then those of `stored`."""
    structure: Structure
    leaves: list[Any]
    """The result's leaves, with `Output` for each array."""
    kinds: list[type[ValueHolder]]
    """The type of each of those arrays."""
    versions: dict[Any, int]
    """How many writes each array of `ndwire.numpy` that it closed over had had."""
    updated: list[int]
    """The indices of the inputs that the function changes in place."""
    stored: list[ValueHolder]
    """The traced arrays that it left inside objects. They get values when the graph is run."""
    failure: BaseException | None
    """What the function raised after storing arrays. The graph must still run to fill them."""
    size: int
    """The bytes that it keeps alive, here and on the server."""


class Output:
    """The marker for an array among the leaves of a traced function's result."""


def _is_remote(leaf: Any) -> bool:
    return isinstance(leaf, ValueHolder)


def stand_in(leaf: Any, value: Value, make: Callable[[Value], Any]) -> Any:
    """Wraps the value that a function is given for a leaf. `make` does so for a local one."""
    if isinstance(leaf, ValueHolder):
        return leaf._of(value)
    return RemoteArray(value) if value.spec.weak else make(value)


def trace(
    f: Callable[..., Any],
    session: Session,
    structure: Structure,
    leaves: Sequence[Any],
    sources: Sequence[Source],
    record_filter: RecordFilter | None = None,
    objects: Sequence[Any] | None = None,
    ragged: Ragged | None = None,
) -> Traced:
    """Calls f with a placeholder for each run-time input, and returns what it recorded.

    `structure` and `leaves` are `(args, kwargs)`, flattened with `record_filter`. `sources` has a
    source for each run-time input among the leaves. If `objects` is given, f may store arrays in
    those objects, and in the objects that it returns.
    """
    tape, outer = Trace(), recording.current.trace
    tape.ragged = ragged
    if outer and any(each.is_mapped for each in (*outer.enclosing, outer)):
        tape.enclosing = *outer.enclosing, outer
    inputs = [Value(copy(source.spec), session, tape) for source in sources]
    make = array_maker(f, leaves)
    with recording.scope(session, tape):
        pairs = zip(filter(is_run_time, leaves), inputs, strict=True)
        placeholders = [stand_in(leaf, value, make) for leaf, value in pairs]
    aliases = [each._alias() for each in placeholders]
    supply = iter(placeholders)
    given = [next(supply) if is_run_time(leaf) else leaf for leaf in leaves]
    arguments = unflatten(structure, iter(given))
    specs = [each.spec for each in inputs]
    places = [index for index, leaf in enumerate(leaves) if is_run_time(leaf)]

    def argument_names(steps: Sequence[Step], spec: Spec) -> list[str]:
        names, needed = name_leaves(f, structure), prune(steps, [spec], ())[1]
        return [names[place] for place, each in zip(places, specs, strict=True) if each in needed]

    tape.argument_names = argument_names
    nested = _arrays_in(objects or ())
    tape.writable = set(nested)
    results: list[Any] = []
    result_structure, failure = None, None
    with recording.scope(session, tape):
        try:
            result = f(*arguments[0], **arguments[1])
            _require_unchanged(f, arguments, structure, given, record_filter)
            result_structure, results = _flatten_result(result, objects is not None)
        except BaseException as cause:
            if not (stored := _stored(tape, nested, objects or ())):
                raise
            failure = cause
        else:
            others = [leaf for leaf in results if not _is_remote(leaf)]
            stored = [] if objects is None else _stored(tape, nested, [*objects, *others])
        updated = [i for i, array in enumerate(aliases) if array._storage._value is not inputs[i]]
        arrays = (*filter(_is_remote, results), *(aliases[i] for i in updated), *stored)
        outputs = [array._value for array in arrays]
        for value in outputs:
            recording.check_usable(value, session)
            if value.tape is not tape:
                tape.sources[value.spec] = value
    output_specs = [value.spec for value in outputs]
    steps, needed = prune(tape.steps, output_specs, ())
    captured = [source for spec, source in tape.sources.items() if spec in needed]
    graph_inputs = [*specs, *(each.spec for each in captured)]
    nested_steps = sum(each.size for s in steps if s.op.parameters for each in functions(s.attrs))
    slots = len(steps) + nested_steps + len(leaves) + len(captured) + _OVERHEAD_STEPS
    return Traced(
        definition=define(steps, graph_inputs, output_specs),
        steps=steps,
        inputs=graph_inputs,
        captured=captured,
        outputs=output_specs,
        structure=result_structure,
        leaves=[Output if _is_remote(leaf) else leaf for leaf in results],
        kinds=[type(leaf) for leaf in results if _is_remote(leaf)],
        versions=tape.versions,
        updated=updated,
        stored=stored,
        failure=failure,
        size=slots * _STEP_BYTES + tape.uploaded_bytes,
    )


def _flatten_result(result: Any, opens_records: bool) -> tuple[Structure, list[Any]]:
    leaves: list[Any] = []
    if opens_records:
        # A record that holds itself stays whole, like any other object.
        with suppress(RecursionError):
            return flatten(result, leaves, RecordFilter(_is_remote)), leaves
        leaves.clear()
    return flatten(result, leaves), leaves


def _arrays_in(objects: Sequence[Any]) -> dict[int, ValueHolder]:
    """Returns the remote arrays that can be reached from the objects, by their `id`."""
    snapshots = [Snapshot(each) for each in map(unwrap, objects) if not value_key(each)]
    return {id(array): array for snapshot in snapshots for array in snapshot.arrays}


def _stored(
    tape: Trace, nested: dict[int, ValueHolder], objects: Sequence[Any]
) -> list[ValueHolder]:
    """Returns the arrays with traced values that the objects held before f ran, or hold after."""
    return [x for x in (nested | _arrays_in(objects)).values() if x._value.tape is tape]


def _require_unchanged(
    f: Callable[..., Any],
    arguments: tuple[Any, Any],
    structure: Structure,
    given: Sequence[Any],
    record_filter: RecordFilter | None,
) -> None:
    """Raises if f changed a container among its arguments.

    f is given copies of its caller's containers, so the change would be lost.
    """
    before = map(unwrap, given)
    values = (*arguments[0], *arguments[1].values())
    for index, (argument, expected) in enumerate(zip(values, _parts(structure), strict=True)):
        left: list[Any] = []
        is_same = flatten(argument, left, record_filter) == expected
        if not (is_same and all(_is_same(unwrap(leaf), next(before)) for leaf in left)):
            raise invalid(
                f"a program cannot assign into a list or dict that it is given, as it does in "
                f"{name_arguments(f, structure)[index][0]}; return a new one"
            )


def _parts(structure: Structure) -> list[Structure]:
    """Returns the structure of each argument in `(args, kwargs)`."""
    assert structure
    return [part for group in structure[2] for part in group[2]]


def _is_same(first: Any, second: Any) -> bool:
    # A tuple here is a dict's keys. It is new each time, and the structure has compared them.
    return first is second or type(first) is type(second) is tuple


class Replayable(Protocol):
    """Checked steps that compute some outputs from some inputs, as a trace's do."""

    @property
    def steps(self) -> Sequence[Step]: ...
    @property
    def inputs(self) -> Sequence[Spec]: ...
    @property
    def outputs(self) -> Sequence[Spec]: ...


def replay(traced: Replayable, session: Session, sources: Sequence[Source]) -> list[Value]:
    """Records a trace's steps one by one, so that an enclosing program or gradient sees them."""
    bound = dict(zip(traced.inputs, sources, strict=True))
    last_use = {spec: step for step in traced.steps for spec in step.inputs if spec}
    for spec in traced.outputs:
        last_use.pop(spec, None)
    for step in traced.steps:
        inputs = [bound[spec] if spec else None for spec in step.inputs]
        outputs = recording.apply(session, step.op, inputs, step.attrs, step.label)
        bound.update(zip(step.outputs, outputs, strict=True))
        # A value that is still referred to when its batch is sent stays on the server.
        for spec in filter(None, step.inputs):
            if last_use.get(spec) is step:
                bound.pop(spec, None)
    return [recording.strong(bound[spec], session) for spec in traced.outputs]
