"""Traces a Python function into a graph that can be published."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from ndwire._arguments import Operand, to_operand
from ndwire._arrays import recording
from ndwire._arrays.operands import ValueHolder, to_source
from ndwire._arrays.session import Session
from ndwire._arrays.values import Scalar, Source, Value
from ndwire._functions.binding import detached
from ndwire._functions.draft import Draft, split_example
from ndwire._transforms.bindings import array_maker
from ndwire._transforms.ragged import trace_ragged
from ndwire._transforms.signatures import is_run_time
from ndwire._transforms.trees import flatten
from ndwire.errors import quote
from ndwire.ops.spec import Spec, invalid
from ndwire.v1 import function_pb2
from ndwire.wire.tensors import encode_dtype


def trace_function(f: Callable[..., Any], example: Any, session: Session) -> Draft:
    """Records what f does to inputs like the example's. What it closes over becomes its tensors."""
    positional, named = split_example(example)
    examples = name_examples(f, positional, named)
    values = {name: Value(_spec(name, x), session) for name, x in examples.items()}
    make = array_maker(f, examples.values())
    output_names: list[str] = []

    def flat(**arrays: Any) -> list[ValueHolder]:
        result = call_by_name(f, arrays, len(positional))
        results = list(name_results(result))
        output_names[:] = [name for name, _ in results]
        return [_as_remote(name, x, session) for name, x in results]

    leaves: list[Any] = []
    structure = flatten(((), {name: make(value) for name, value in values.items()}), leaves)
    traced = trace_ragged(flat, session, structure, leaves, list(values.values()))
    if not output_names:
        raise invalid("a published function must return at least one array")
    message = traced.definition.message
    names = [each.name for each in message.inputs]
    source = function_pb2.GraphSource(
        graph=message.graph,
        outputs=message.outputs[: len(output_names)],
        output_names=output_names,
    )
    for name, value in values.items():
        source.inputs.add(name=name, dtype=encode_dtype(value.spec.dtype), shape=value.spec.shape)
    _rename(source, dict(zip(names, values, strict=False)))
    tensors = zip(names[len(values) :], traced.captured, strict=True)
    return Draft(source, {name: _sendable(each) for name, each in tensors})


def name_examples(
    f: Callable[..., Any], positional: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    """Gives each example the name of its parameter, in the order of the parameters."""
    try:
        signature = inspect.signature(f)
        arguments = signature.bind(*positional, **named).arguments
    except TypeError as cause:
        raise invalid(f"the example does not suit the function's parameters: {cause}") from None
    except ValueError:
        return {f"input_{index}": x for index, x in enumerate(positional)} | dict(named)
    examples = {}
    for name, x in arguments.items():
        match signature.parameters[name].kind:
            case inspect.Parameter.VAR_POSITIONAL:
                examples.update({f"{name}_{index}": each for index, each in enumerate(x)})
            case inspect.Parameter.VAR_KEYWORD:
                examples.update(x)
            case _:
                examples[name] = x
    if not all(map(str.isidentifier, examples)):
        raise invalid(f"the inputs' names must be identifiers, not {quote(list(examples))}")
    return examples


def call_by_name(f: Callable[..., Any], arguments: Mapping[str, Any], positional: int) -> Any:
    """Calls f with arguments that `name_examples` named. So many go by position."""
    pairs = list(arguments.items())
    return f(*(x for _, x in pairs[:positional]), **dict(pairs[positional:]))


def _spec(name: str, example: Any) -> Spec:
    if not isinstance(example, ValueHolder):
        example = to_operand(detached(example), f"the example of {quote(name)}").spec
    return Spec(example.dtype, example.shape)


def name_results(result: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the leaves of a result, each named after the keys, fields and indices that lead to it.

    Those that are None are left out.
    """
    parts: list[tuple[Any, Any]]
    if isinstance(result, Mapping):
        parts = list(result.items())
    elif is_dataclass(result) and not is_run_time(result):
        parts = [(field.name, getattr(result, field.name)) for field in fields(result)]
    elif isinstance(result, tuple | list):
        indices = (index if path else f"output_{index}" for index in range(len(result)))
        parts = list(zip(getattr(result, "_fields", indices), result, strict=True))
    else:
        if result is not None:
            yield path or "output", result
        return
    for key, part in parts:
        yield from name_results(part, f"{path}_{key}" if path else str(key))


def _as_remote(name: str, result: Any, session: Session) -> Any:
    """Turns a result that is a number or a local array into a constant."""
    if isinstance(result, ValueHolder):
        return result
    source = to_source(session, result, f"the output {quote(name)}")
    return ValueHolder(recording.strong(source, session))


def _rename(source: function_pb2.GraphSource, names: Mapping[str, str]) -> None:
    """Gives the graph's inputs their public names. Its own are numbers, so they cannot clash."""
    for listed in (source.outputs, *(node.inputs for node in source.graph.nodes)):
        listed[:] = [names.get(name, name) for name in listed]


def _sendable(source: Source) -> Operand | Value:
    return to_operand(source.number, "a number") if isinstance(source, Scalar) else source
