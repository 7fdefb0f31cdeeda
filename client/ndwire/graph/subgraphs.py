"""Makes the functions that ops hold, and copies their steps into other graphs."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, count

from ndwire.graph.builder import Builder, Graph, attributes_key, no_sizes
from ndwire.graph.prune import operands, prune
from ndwire.ops.dtypes import BOOL, is_inexact
from ndwire.ops.record import Reads, Step
from ndwire.ops.spec import Spec, result_dtype
from ndwire.ops.subgraph import Subgraph
from ndwire.ops.term import Emit, Term


def close(steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]) -> Subgraph:
    """Makes a function of those steps that compute the outputs from the inputs."""
    steps = [
        _with_shape_attributes(step) if step.op.has_shape_inputs else step
        for step in prune(steps, outputs, set(inputs))[0]
    ]
    values: Iterable[Spec | None] = chain(inputs, *[step.outputs for step in steps])
    position = dict(zip(values, count(), strict=False)).get
    structure = (
        tuple([x.form for x in inputs]),
        tuple(
            [
                (s.op.name, s.label, attributes_key(s.op, s.attrs), *map(position, s.inputs))
                for s in steps
            ]
        ),
        tuple(map(position, outputs)),
    )
    return Subgraph(steps, inputs, outputs, structure)


def _with_shape_attributes(step: Step) -> Step:
    """Replaces each input that only gives a shape, since the step that makes it may be pruned."""
    given = zip(step.op.inputs, step.inputs, strict=True)
    shapes = {p.stands_for: step.out.shape for p, x in given if x and p.reads is not Reads.ELEMENTS}
    return (
        step._replace(inputs=tuple(operands(step)), attrs=step.attrs | shapes) if shapes else step
    )


def define(f: Callable[..., Sequence[Term]], forms: Sequence[Spec], label: str = "") -> Subgraph:
    """Makes a function by calling f with a term of each of these forms."""
    graph, inputs = Graph(no_sizes), [x.twin() for x in forms]
    graph.label = label
    outputs = f(*[Term(graph, x) for x in inputs])
    return close(graph.steps, inputs, [x.value for x in outputs])


def inline(function: Subgraph, arguments: Sequence[Term], emit: Emit | None = None) -> list[Term]:
    """Adds a function's steps to a graph, by default its arguments', and returns its results.

    An argument may be a 0-d tensor where the function takes a weak scalar, as one that was read
    from a stack of them is. Every value still gets the dtype that it had.
    """
    emit = emit or arguments[0].emit
    assert isinstance(emit, Builder)
    label = emit.label
    terms: dict[Spec | None, Term] = {
        x: term if x.weak else term.astype(x.dtype)
        for x, term in zip(function.inputs, arguments, strict=True)
    }
    for step in function.steps:
        emit.label = step.label
        results = _reapply(emit, step, [terms.get(x) for x in step.inputs])
        terms.update(zip(step.outputs, results, strict=True))
    emit.label = label
    return [terms[x] for x in function.outputs]


def _reapply(emit: Emit, step: Step, given: Sequence[Term | None]) -> Sequence[Term]:
    """Applies a step's op to terms, of which some may be strong where its inputs are weak."""
    op, attrs = step.op, step.attrs
    hardened = [
        bool(x and term and x.weak != term.weak) for x, term in zip(step.inputs, given, strict=True)
    ]
    if not any(hardened):
        return emit.outputs(op.name, *given, **attrs)
    if op.parameters:
        attrs = attrs | {
            name: _retyped(value, op.parameters(name, *given))
            for name, value in attrs.items()
            if isinstance(value, Subgraph)
        }
    elif op.is_elementwise:
        first = int(op.is_selection)
        dtype = result_dtype(*filter(None, step.inputs[first:]))
        # Integers are compared exactly, whatever their dtypes.
        if is_inexact(dtype) or step.out.dtype != BOOL:
            given = [
                x.astype(dtype) if x and hardened[index] and index >= first else x
                for index, x in enumerate(given)
            ]
    results = zip(emit.outputs(op.name, *given, **attrs), step.outputs, strict=True)
    return [x if x.dtype == out.dtype else x.astype(out.dtype) for x, out in results]


def _retyped(function: Subgraph, forms: Sequence[Spec]) -> Subgraph:
    return define(lambda *arguments: inline(function, arguments), forms)


def _row_window(stack: Term, index: Term) -> tuple[Term, dict[str, Sequence[int]]]:
    shape = stack.shape[1:]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    size = math.prod(shape)
    return index if size == 1 else index * size, {"shape": shape, "strides": strides}


def row(stack: Term, index: Term) -> Term:
    """Reads `stack[index]`, for an index that is in range and not negative."""
    if not stack.size:
        return stack.emit("zeros", shape=stack.shape[1:], dtype=stack.dtype)
    offset, window = _row_window(stack, index)
    return stack.op("as_strided", offset, **window)


def with_row(stack: Term, index: Term, values: Term) -> Term:
    """Replaces `stack[index]`, for an index that is in range and not negative."""
    if not stack.size:
        return stack
    offset, window = _row_window(stack, index)
    return stack.op("strided_put", values, offset, **window)
