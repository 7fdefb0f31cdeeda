"""A function: the one form in which a call, a batch, a job and a cluster task state work."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ndwire.graph.function import Node, Signature
from ndwire.ops.record import Step
from ndwire.ops.spec import Shape, Spec
from ndwire.v1 import graph_pb2
from ndwire.wire.graphs import read_nodes, write_nodes


class Function(NamedTuple):
    """A graph and its signature. It is quick to hash and to send, and is parsed only to compile."""

    graph: bytes
    """A serialised `Graph` message."""
    signature: Signature
    sizes: tuple[tuple[str, Shape], ...] = ()
    """The elements, by name, of values that decide a shape and are known already."""

    @classmethod
    def of(cls, graph: graph_pb2.Graph, signature: Signature) -> "Function":
        return cls(graph.SerializeToString(deterministic=True), signature)

    def nodes(self) -> list[Node]:
        return read_nodes(graph_pb2.Graph.FromString(self.graph))


def function_of_steps(
    steps: Sequence[Step], outputs: Sequence[Spec], sizes: Mapping[Spec, Shape]
) -> tuple[Function, list[Spec]]:
    """Turns checked steps back into a function. Returns it, and the values that are its inputs.

    Values are named by their position, so steps of the same structure give an equal function.
    """
    made = {
        v for step in steps for v, wanted in zip(step.outputs, step.wanted, strict=True) if wanted
    }
    used = dict.fromkeys([*(v for step in steps for v in step.inputs if v), *outputs])
    inputs = [value for value in used if value not in made]
    names = {value: str(index) for index, value in enumerate(used)}
    nodes = [
        Node(
            op=step.op.name,
            inputs=[names[value] if value else "" for value in step.inputs],
            attrs=step.attrs,
            outputs=[names.get(value, "") if value in made else "" for value in step.outputs],
            label=step.label,
        )
        for step in steps
    ]
    signature = Signature(tuple(names[v] for v in inputs), tuple(names[v] for v in outputs))
    known = tuple((names[value], sizes[value]) for value in used if value in sizes)
    return Function.of(write_nodes(nodes), signature)._replace(sizes=known), inputs
