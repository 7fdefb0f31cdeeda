"""Gives a published function as a graph that a caller can make part of its own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ndwire.errors import Error, within
from ndwire.graph.function import Node, Signature
from ndwire.ops.spec import Form, Spec
from ndwire.v1 import graph_pb2
from ndwire.wire.graphs import write_nodes
from ndwire.wire.tensors import Array
from ndwire_server.base.context import RunContext
from ndwire_server.base.tensor import Tensor
from ndwire_server.compiler.executable import Executable
from ndwire_server.compiler.function import Function, function_of_steps
from ndwire_server.functions.calling import with_port_dtypes
from ndwire_server.functions.published import Published
from ndwire_server.functions.specialising import specialise, unused_prefix
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.storage.blobs import Blob


class Expansion(NamedTuple):
    function: Function
    """It reads the inputs by their ports' names, and `tensors` and `scalars` by theirs."""
    tensors: Mapping[str, Tensor | Blob]
    scalars: Mapping[str, Array]
    fixed_inputs: tuple[str, ...]


def expand(
    scheduler: Scheduler,
    published: Published,
    inputs: tuple[str, ...],
    forms: tuple[Form, ...],
    arguments: Sequence[Tensor | None],
    context: RunContext,
) -> Expansion:
    """Makes the graph for these inputs. A batched function's takes all of their rows at once."""
    names = Signature(inputs, tuple(port.name for port in published.outputs))
    try:
        forms, arguments = with_port_dtypes(published, names, forms, arguments)
        made, rows = specialise(scheduler, published, names, forms, arguments, context)
        executable = made.executable
        if published.batched:
            executable = executable.stacked(tuple(range(len(inputs))), rows)
    except Error as cause:
        raise within(published.name, cause) from None
    known_as = (*inputs, *executable.function.signature.inputs[len(inputs) :])
    function = _of_steps(executable, known_as) if published.batched else executable.function
    # A caller checks every node, and so needs each value that one reads, if only for its shape.
    used = {name for node in function.nodes() for name in node.inputs}
    used.update(function.signature.outputs)
    tensors, scalars = dict[str, Tensor | Blob](), dict[str, Array]()
    for position in range(len(inputs), len(known_as)):
        if (name := known_as[position]) not in used:
            continue
        if not (constant := made.constants[position]):
            tensors[name] = published.tensors[name]
        elif executable.inputs[position].weak:
            scalars[name] = constant.array
        else:
            # A copy, so that it counts against its holder for only as long as it is held.
            tensors[name] = Tensor(constant.array.copy())
    return Expansion(function, tensors, scalars, made.fixed_inputs)


def _of_steps(executable: Executable, arguments: tuple[str, ...]) -> Function:
    """Writes an executable's steps as a function whose arguments have these names."""
    assert executable.plan
    function, values = function_of_steps(executable.plan.steps, executable.outputs, {})
    prefix = unused_prefix(Function(b"", Signature(arguments, ())))
    by_value = dict(zip(executable.inputs, arguments, strict=True))
    # A value that gives a step only its shape is not computed, so zeros stand in for it.
    given = dict(zip(function.signature.inputs, values, strict=True))
    renamed = {name: by_value[value] for name, value in given.items() if value in by_value}

    def rename(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(renamed.get(name, name and prefix + name) for name in names)

    graph = write_nodes(_zeros(prefix + x, value) for x, value in given.items() if x not in renamed)
    for node in graph_pb2.Graph.FromString(function.graph).nodes:
        node.inputs[:], node.outputs[:] = rename(node.inputs), rename(node.outputs)
        graph.nodes.append(node)
    return Function.of(graph, Signature(arguments, rename(function.signature.outputs)))


def _zeros(name: str, like: Spec) -> Node:
    return Node("zeros", [], {"shape": like.shape, "dtype": like.dtype}, [name])
