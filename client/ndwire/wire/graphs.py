"""Graphs to and from messages."""

from collections.abc import Sequence

from ndwire.graph.request import Node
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


def write_definition(
    steps: Sequence[Step], inputs: Sequence[Spec], outputs: Sequence[Spec]
) -> stream_pb2.DefineCommand:
    """Values are named by their position, so the same structure gives the same message."""
    define = stream_pb2.DefineCommand()
    names: dict[Spec | None, str] = {None: ""}

    def name(value: Spec) -> str:
        return names.setdefault(value, str(len(names)))

    for value in inputs:
        scalar = isinstance(value, Immediate)
        define.inputs.add(name=name(value), spec=encode_spec(value), scalar=scalar, weak=value.weak)
    for step in steps:
        node = define.graph.nodes.add(
            op=step.op.name,
            inputs=[names[value] for value in step.inputs],
            outputs=map(name, step.outputs),
            label=step.label,
        )
        for key, attribute in step.attrs.items():
            if attribute is not None:
                write_attribute(node.attributes[key], attribute)
    define.outputs.extend(names[value] for value in outputs)
    return define
