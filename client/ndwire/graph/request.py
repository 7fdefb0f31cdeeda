"""A request as a client states it, by names, and its translation into a checked graph."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from ndwire.errors import Error, error, quote, unknown, within
from ndwire.graph.builder import Graph
from ndwire.graph.gradient import differentiate
from ndwire.ops import find_op
from ndwire.ops.dtypes import is_inexact
from ndwire.ops.record import Op
from ndwire.ops.spec import Spec, invalid
from ndwire.ops.term import Term


class Node(NamedTuple):
    op: str
    inputs: Sequence[str]
    attrs: Mapping[str, object]
    outputs: Sequence[str]
    label: str = ""


class Request(NamedTuple):
    nodes: Sequence[Node]
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, str]
    """The name of each value to return, by the name that it is returned under."""
    cotangents: Mapping[str, tuple[str, Spec]]
    """For each output's name, the value's name and its cotangent."""
    wrt: Sequence[str]


class Targets(NamedTuple):
    """The values that a request asks for, by the names that they are returned under."""

    outputs: dict[str, Spec]
    gradients: dict[str, Spec]


def call_request(
    op: Op,
    inputs: Mapping[str, Spec],
    attrs: Mapping[str, object],
    outputs: Sequence[str],
    cotangents: Mapping[str, Spec],
    wrt: Sequence[str],
) -> Request:
    """One call, as a graph of one node."""
    op = op.taking(len(inputs))
    check_names(op, "input", (*inputs, *wrt), op.input_names)
    check_names(op, "output", (*outputs, *cotangents), op.output_names)
    # An output may share its name with an input.
    results = {name: f"{op.name}.{name}" for name in op.output_names}
    arguments = [name if name in inputs else "" for name in op.input_names]
    return Request(
        [Node(op.name, arguments, attrs, list(results.values()))],
        inputs,
        {name: results[name] for name in outputs},
        {name: (results[name], cotangent) for name, cotangent in cotangents.items()},
        wrt,
    )


def check_names(op: Op, kind: str, names: Iterable[str], known: Collection[str]) -> None:
    allowed = set(known)
    for name in names:
        if name not in allowed:
            raise invalid(f"{op.name}: {unknown(kind, name, known)}")


def build(graph: Graph, request: Request) -> Targets:
    """Adds the request's nodes and gradients to an empty graph, checking each."""
    values = dict(request.inputs)
    for index in _order(request):
        node = request.nodes[index]
        try:
            op = find_op(node.op)
            if len(node.outputs) > len(op.outputs):
                raise invalid(
                    f"{op.name}: {len(node.outputs)} outputs were named, but it has only "
                    f"{', '.join(op.output_names)}"
                )
            inputs = [values[name] if name else None for name in node.inputs]
            graph.label = node.label
            results = graph.add(op, inputs, node.attrs)
        except Error as cause:
            position = f"node {index}" if len(request.nodes) > 1 else ""
            raise within(node.label or position, cause) from None
        values.update(zip(node.outputs, results, strict=False))
    outputs = {name: values[source] for name, source in request.outputs.items()}
    return Targets(outputs, _gradients(graph, request, values))


def _order(request: Request) -> Sequence[int]:
    """The nodes' indices, each after those that it reads from. Also checks every name."""
    producers = dict.fromkeys(request.inputs, -1)
    if "" in producers:
        raise error("BAD_GRAPH", "an input has an empty name")
    for index, node in enumerate(request.nodes):
        for name in filter(None, node.outputs):
            if name in producers:
                raise error("BAD_GRAPH", f"the value {quote(name)} is defined twice")
            producers[name] = index

    def producer(name: str) -> int:
        if name not in producers:
            raise error("BAD_GRAPH", f"no input or node defines the value {quote(name)}")
        return producers[name]

    for name in (*request.outputs.values(), *(name for name, _ in request.cotangents.values())):
        producer(name)
    reads = [[producer(name) for name in node.inputs if name] for node in request.nodes]
    if all(source < index for index, sources in enumerate(reads) for source in sources):
        return range(len(reads))
    try:
        order = TopologicalSorter(dict(enumerate(reads))).static_order()
        return [index for index in order if index >= 0]
    except CycleError as cycle:
        names = [next(filter(None, request.nodes[index].outputs)) for index in cycle.args[1]]
        raise error("BAD_GRAPH", f"the graph has a cycle, through {quote(names)}") from None


def _gradients(graph: Graph, request: Request, values: Mapping[str, Spec]) -> dict[str, Spec]:
    if not request.cotangents and not request.wrt:
        return {}
    if not request.cotangents or not request.wrt:
        raise invalid("a gradient request needs both cotangents and wrt")
    for name in request.wrt:
        if name not in request.inputs:
            raise invalid(f"wrt names {quote(name)}, which is not among the inputs given")
    seeds = [
        (values[source], _seed(graph, source, values[source], cotangent))
        for source, cotangent in request.cotangents.values()
    ]
    found = differentiate(graph.steps, graph, seeds, [request.inputs[name] for name in request.wrt])
    gradients = {}
    for name, gradient in zip(request.wrt, found, strict=True):
        if gradient is None:
            dtype = request.inputs[name].dtype
            outputs = quote([source for source, _ in request.cotangents.values()])
            why = f"none flows to it from {outputs}" if is_inexact(dtype) else f"it is {dtype}"
            raise error("NO_GRADIENT", f"the input {quote(name)} has no gradient: {why}")
        gradients[name] = gradient
    return gradients


def _seed(graph: Graph, name: str, value: Spec, cotangent: Spec) -> Spec:
    if not is_inexact(value.dtype):
        raise error("NO_GRADIENT", f"{quote(name)} is {value.dtype}, so it takes no cotangent")
    if cotangent.shape != value.shape or (cotangent.dtype.kind == "c" and value.dtype.kind != "c"):
        raise invalid(f"the cotangent of {quote(name)} must match {value}, but is {cotangent}")
    return Term(graph, cotangent).astype(value.dtype).value
