"""Graphs to and from messages."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ndwire.graph.function import Node
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec
from ndwire.v1 import graph_pb2, stream_pb2
from ndwire.wire.attributes import read_attributes, write_attribute
from ndwire.wire.tensors import encode_spec


class Immediate(Spec):
    """A scalar input of a defined graph, whose value comes inside each run's command."""

    __slots__ = ()


def read_nodes(graph: graph_pb2.Graph) -> list[Node]:
    return [
        Node(n.op, list(n.inputs), read_attributes(n.attributes), list(n.outputs), n.label)
        for n in graph.nodes
    ]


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
        if attribute is not None:
            write_attribute(node.attributes[key], attribute)


def write_definition(
    steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]
) -> stream_pb2.DefineCommand:
    """Writes steps as a session's graph. Values are named by position, so equal steps are equal."""
    define = stream_pb2.DefineCommand()
    names: dict[Spec | None, str] = {None: ""}

    def name(value: Spec) -> str:
        return names.setdefault(value, str(len(names)))

    for value in inputs:
        scalar = isinstance(value, Immediate)
        define.inputs.add(name=name(value), spec=encode_spec(value), scalar=scalar, weak=value.weak)
    for step in steps:
        reads, makes = [names[value] for value in step.inputs], list(map(name, step.outputs))
        _add_node(define.graph, step.op.name, reads, step.attrs, makes, step.label)
    define.outputs.extend(names[value] for value in outputs)
    return define
