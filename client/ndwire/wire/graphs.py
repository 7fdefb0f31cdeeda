"""Graphs to and from messages."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from struct import Struct
from typing import Any

from ndwire.graph.function import NamedFunction, Node
from ndwire.ops import CATALOGUE
from ndwire.ops.dtypes import FLOAT64, INT64
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.ops.subgraph import Subgraph, check_depth
from ndwire.v1 import graph_pb2, stream_pb2
from ndwire.wire.attributes import read_attributes, write_attribute
from ndwire.wire.tensors import encode_spec

_PACKED: dict[object, str] = {(INT64, ()): "q", (FLOAT64, ()): "d"}


class Immediate(Spec):
    """A scalar input of a defined graph, whose value comes inside each run's command."""

    __slots__ = ()


_HOLDERS = frozenset(name for name, op in CATALOGUE.items() if op.parameters)


def packing(scalars: Sequence[Spec]) -> Struct | None:
    """Gives the layout of `RunCommand.packed_scalars` for these inputs, if they have one."""
    codes = [_PACKED.get(spec.form[:2], "") for spec in scalars]
    return Struct("<" + "".join(codes)) if codes and all(codes) else None


def read_nodes(graph: graph_pb2.Graph, depth: int = 0) -> list[Node]:
    """Converts a graph's nodes, and the functions that they hold. None of them is checked yet."""
    check_depth(depth)
    nodes = []
    for n in graph.nodes:
        op, attrs = n.op, read_attributes(given) if (given := n.attributes) else {}
        for name, held in attrs.items() if op in _HOLDERS else ():
            if isinstance(held, graph_pb2.Subgraph):
                inner = read_nodes(held.graph, depth + 1)
                attrs[name] = NamedFunction(inner, list(held.inputs), list(held.outputs))
        nodes.append(Node(op, n.inputs[:], attrs, n.outputs[:], n.label))
    return nodes


def count_nodes(graph: graph_pb2.Graph) -> int:
    """Counts a graph's nodes, with those of the functions that they hold."""
    held = [each for n in graph.nodes if n.op in _HOLDERS for each in n.attributes.values()]
    return len(graph.nodes) + sum([count_nodes(each.function.graph) for each in held])


def write_nodes(nodes: Iterable[Node]) -> graph_pb2.Graph:
    graph = graph_pb2.Graph()
    for node in nodes:
        _add_node(graph, *node)
    return graph


def _add_node(
    graph: graph_pb2.Graph,
    op: str,
    inputs: Sequence[str],
    attrs: Mapping[str, Any],
    outputs: Sequence[str],
    label: str,
) -> None:
    node = graph.nodes.add(op=op, inputs=inputs, outputs=outputs, label=label)
    for key, attribute in attrs.items():
        if isinstance(attribute, Subgraph):
            attribute = _named(attribute)
        if isinstance(attribute, NamedFunction):
            message = node.attributes[key].function
            message.inputs.extend(attribute.inputs)
            message.outputs.extend(attribute.outputs)
            for each in attribute.nodes:
                _add_node(message.graph, *each)
        elif attribute is not None:
            write_attribute(node.attributes[key], attribute)


def _named(function: Subgraph) -> NamedFunction:
    """Names a function's values by their position."""
    names: dict[Spec | None, str] = {None: ""}

    def name(values: Sequence[Spec | None]) -> list[str]:
        return [names.setdefault(value, str(len(names))) for value in values]

    inputs = name(function.inputs)
    nodes = [
        Node(s.op.name, name(s.inputs), s.attrs, name(s.outputs), s.label) for s in function.steps
    ]
    return NamedFunction(nodes, inputs, name(function.outputs))


def write_definition(
    steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]
) -> stream_pb2.DefineCommand:
    """Writes steps as a session's graph. Values are named by position, so equal steps are equal."""
    define = stream_pb2.DefineCommand()
    values = dict.fromkeys([*inputs, *[value for step in steps for value in step.outputs]])
    names: dict[Spec | None, str] = dict(zip(values, map(str, count(1)), strict=False))
    names[None] = ""
    specs = {form: encode_spec(Spec(*form)) for form in {value.form for value in inputs}}
    for value in inputs:
        scalar = isinstance(value, Immediate)
        define.inputs.add(name=names[value], spec=specs[value.form], scalar=scalar, weak=value.weak)
    # Steps of one call share their attributes, which are slow to write and quick to copy.
    written: dict[tuple[object, int], bytes] = {}
    add, name = define.graph.nodes.add, names.__getitem__
    for op, reads, attrs, makes, _, label in steps:
        if (common := written.get((op, id(attrs)))) is None:
            node = write_nodes([Node(op.name, (), attrs, ())]).nodes[0]
            common = written[op, id(attrs)] = node.SerializeToString()
        add(inputs=map(name, reads), outputs=map(name, makes), label=label).MergeFromString(common)
    define.outputs.extend(names[value] for value in outputs)
    return define
