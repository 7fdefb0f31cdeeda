"""A function as a client states it, by names, and its translation into a checked graph."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from ndwire.errors import Error, error, quote, unknown, within
from ndwire.graph.builder import Graph, complete, no_sizes
from ndwire.graph.gradient import differentiate
from ndwire.graph.subgraphs import close
from ndwire.ops import find_op
from ndwire.ops.dtypes import is_inexact
from ndwire.ops.record import Op
from ndwire.ops.spec import Spec, invalid
from ndwire.ops.subgraph import Subgraph
from ndwire.ops.term import Term


class Node(NamedTuple):
    op: str
    inputs: Sequence[str]
    attrs: Mapping[str, object]
    outputs: Sequence[str]
    label: str = ""


class NamedFunction(NamedTuple):
    """A function that a node holds as an attribute, before it is checked."""

    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]


class Signature(NamedTuple):
    """What a function takes and returns, by the names that its graph has for them.

    Its arguments are the inputs and then the cotangents. Its results are the outputs and then the
    gradients.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    cotangents: tuple[str, ...] = ()
    """The values that it is given a cotangent for."""
    wrt: tuple[str, ...] = ()
    """The inputs whose gradients it returns."""


def single_op(op: Op, attrs: Mapping[str, object], ports: Signature) -> tuple[Node, Signature]:
    """One call of an op, as a function of one node. `ports` is in the op's own names."""
    op = op.taking(len(ports.inputs))
    check_names(op, "input", (*ports.inputs, *ports.wrt), op.input_names)
    check_names(op, "output", (*ports.outputs, *ports.cotangents), op.output_names)
    # An output may share its name with an input.
    results, given = {name: f"{op.name}.{name}" for name in op.output_names}, set(ports.inputs)
    arguments = [name if name in given else "" for name in op.input_names]
    return Node(op.name, arguments, attrs, list(results.values())), ports._replace(
        outputs=tuple(map(results.__getitem__, ports.outputs)),
        cotangents=tuple(map(results.__getitem__, ports.cotangents)),
    )


def check_names(op: Op, kind: str, names: Iterable[str], known: Collection[str]) -> None:
    allowed = set(known)
    for name in names:
        if name not in allowed:
            raise invalid(f"{op.name}: {unknown(kind, name, known)}")


def build(
    graph: Graph,
    nodes: Sequence[Node],
    signature: Signature,
    arguments: Sequence[Spec],
    values: dict[str, Spec] | None = None,
) -> list[Spec]:
    """Adds a function's nodes and gradients to an empty graph, checking each. Returns its results.

    `values`, if given, is filled with each value by its name, as that is made.
    """
    values = {} if values is None else values
    values.update(zip(signature.inputs, arguments, strict=False))
    for index in _order(nodes, signature):
        node = nodes[index]
        try:
            op, attrs = find_op(node.op), node.attrs
            inputs = [values[name] if name else None for name in node.inputs]
            if op.parameters:
                attrs = _with_checked_functions(op, inputs, attrs)
                op = op.taking(len(inputs), attrs)
            if len(node.outputs) > len(op.outputs):
                raise invalid(
                    f"{op.name}: {len(node.outputs)} outputs were named, but it has only "
                    f"{', '.join(op.output_names)}"
                )
            graph.label = node.label
            results = graph.add(op, inputs, attrs)
        except Error as cause:
            position = f"node {index}" if len(nodes) > 1 else ""
            raise within(node.label or position, cause) from None
        values.update(zip(node.outputs, results, strict=False))
    gradients = _gradients(graph, signature, values, arguments[len(signature.inputs) :])
    return [*(values[name] for name in signature.outputs), *gradients]


def _with_checked_functions(
    op: Op, inputs: Sequence[Spec | None], attrs: Mapping[str, object]
) -> dict[str, object]:
    """Checks the functions among a node's attributes, for the values that its op gives them."""
    assert op.parameters
    checked, inputs = dict(attrs), complete(op.taking(len(inputs)), inputs)
    for name in (each.name for each in op.attributes if each.type == "function"):
        if isinstance(function := attrs.get(name), NamedFunction):
            try:
                checked[name] = _check_function(function, op.parameters(name, *inputs))
            except Error as cause:
                raise within(op.name, within(name, cause)) from None
    return checked


def _check_function(function: NamedFunction, forms: Sequence[Spec]) -> Subgraph:
    if len(function.inputs) != len(forms):
        raise invalid(f"it names {len(function.inputs)} inputs, but is given {len(forms)}")
    graph, inputs = Graph(no_sizes), [x.twin() for x in forms]
    signature = Signature(tuple(function.inputs), tuple(function.outputs))
    outputs = build(graph, function.nodes, signature, inputs)
    return close(graph.steps, inputs, outputs)


def _order(nodes: Sequence[Node], signature: Signature) -> Sequence[int]:
    """Sorts the nodes' indices, each after those that it reads from. Also checks every name."""
    producers = dict.fromkeys(signature.inputs, -1)
    if len(producers) < len(signature.inputs):
        raise error("BAD_GRAPH", "two inputs have one name")
    if "" in producers:
        raise error("BAD_GRAPH", "an input has an empty name")
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in producers:
                raise error("BAD_GRAPH", f"the value {quote(name)} is defined twice")
            producers[name] = index

    def producer(name: str) -> int:
        if name not in producers:
            raise error("BAD_GRAPH", f"no input or node defines the value {quote(name)}")
        return producers[name]

    for name in (*signature.outputs, *signature.cotangents):
        producer(name)
    reads = [[producer(name) for name in node.inputs if name] for node in nodes]
    if all(source < index for index, sources in enumerate(reads) for source in sources):
        return range(len(reads))
    try:
        order = TopologicalSorter(dict(enumerate(reads))).static_order()
        return [index for index in order if index >= 0]
    except CycleError as cycle:
        names = [next(filter(None, nodes[index].outputs)) for index in cycle.args[1]]
        raise error("BAD_GRAPH", f"the graph has a cycle, through {quote(names)}") from None


def _gradients(
    graph: Graph, signature: Signature, values: Mapping[str, Spec], cotangents: Sequence[Spec]
) -> list[Spec]:
    if not signature.cotangents and not signature.wrt:
        return []
    if not signature.cotangents or not signature.wrt:
        raise invalid("a gradient request needs both cotangents and wrt")
    inputs = set(signature.inputs)
    for name in signature.wrt:
        if name not in inputs:
            raise invalid(f"wrt names {quote(name)}, which is not among the inputs given")
    seeds = [
        (values[name], _seed(graph, name, values[name], cotangent))
        for name, cotangent in zip(signature.cotangents, cotangents, strict=True)
    ]
    found = differentiate(graph.steps, graph, seeds, [values[name] for name in signature.wrt])
    gradients = []
    for name, gradient in zip(signature.wrt, found, strict=True):
        if gradient is None:
            dtype, outputs = values[name].dtype, quote(list(signature.cotangents))
            why = f"none flows to it from {outputs}" if is_inexact(dtype) else f"it is {dtype}"
            raise error("NO_GRADIENT", f"the input {quote(name)} has no gradient: {why}")
        gradients.append(gradient)
    return gradients


def _seed(graph: Graph, name: str, value: Spec, cotangent: Spec) -> Spec:
    if not is_inexact(value.dtype):
        raise error("NO_GRADIENT", f"{quote(name)} is {value.dtype}, so it takes no cotangent")
    if cotangent.shape != value.shape or (cotangent.dtype.kind == "c" and value.dtype.kind != "c"):
        raise invalid(f"the cotangent of {quote(name)} must match {value}, but is {cotangent}")
    return Term(graph, cotangent).astype(value.dtype).value
