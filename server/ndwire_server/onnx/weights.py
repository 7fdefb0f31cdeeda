"""The tensors that are stored apart from a model, and the work on them that is done once."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import count

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from ndwire.errors import Error, quote
from ndwire.graph.builder import NeedsElements
from ndwire.ops.spec import Spec
from ndwire.ops.term import Term
from ndwire.wire.tensors import Array
from ndwire_server.base.allowance import Allowance
from ndwire_server.onnx import limits
from ndwire_server.onnx.folding import FoldingGraph
from ndwire_server.onnx.lowering import Lowering
from ndwire_server.onnx.reading import (
    all_nodes,
    all_tensors,
    elements,
    is_stored,
    malformed,
    spec_of,
    subgraphs,
)


class StoredTensors:
    """The tensors that are stored apart from a model. Each is known by its name in the model."""

    def __init__(
        self, model: ModelProto, external: Mapping[str, Spec], read: Callable[[str], Array]
    ) -> None:
        self.arrays: dict[str, Array] = {}
        self.external = external
        self._read = read
        graph = model.graph
        self._inputs = {each.name for each in graph.input}
        taken = {*self._inputs, *external, *[tensor.name for tensor in all_tensors(model)]}
        self._unused = (name for i in count() if (name := f"tensor{i}") not in taken)

    def read(self, name: str) -> Array:
        if name in self._inputs:
            raise NeedsElements
        return self.arrays[name] if name in self.arrays else self._read(name)

    def take(self, tensor: TensorProto) -> None:
        """Checks one of the model's tensors, and takes the elements out of a large one."""
        if not is_stored(tensor):
            self.put(tensor, elements(tensor))
            return
        what, sent = f"the external tensor {quote(tensor.name)}", self.external.get(tensor.name)
        if not sent or tensor.name in self._inputs:
            raise malformed(f"{what} was not sent with the model, and the server opens no files")
        if (sent.dtype, sent.shape) != spec_of(tensor).form[:2]:
            raise malformed(f"{what} is {spec_of(tensor)} in the model, but {sent} was sent")
        tensor.CopyFrom(_reference(tensor.name, tensor.data_type, sent))

    def put(self, tensor: TensorProto, array: Array) -> None:
        """Gives a tensor its elements: in the model if they are few, and otherwise apart."""
        name = tensor.name
        if array.nbytes <= limits.SMALL_BYTES:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))
            return
        if not name or name in self.arrays or name in self.external or name in self._inputs:
            stored_as = next(self._unused)
        else:
            stored_as = name
        self.arrays[stored_as] = np.ascontiguousarray(array)
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.CopyFrom(_reference(stored_as, code, Spec(array.dtype, array.shape)))
        tensor.name = name


def _reference(stored_as: str, code: int, spec: Spec) -> TensorProto:
    tensor = TensorProto(name=stored_as, data_type=code, dims=spec.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="tensor", value=stored_as)
    return tensor


def _reads(nodes: Iterable[NodeProto], outputs: Iterable[str] = ()) -> set[str]:
    """Finds the names that nodes read, in their subgraphs too."""
    names = set(outputs)
    for node in all_nodes(nodes):
        names.update(node.input)
        names.update(each.name for graph in subgraphs(node) for each in graph.output)
    return names


def fold_weights(model: ModelProto, tensors: StoredTensors, allowance: Allowance) -> None:
    """Replaces the nodes that only rework weights by their results, and drops what is unused.

    A result for which there is no memory is left to each run.
    """
    graph = model.graph
    # Quantised weights grow fourfold.
    room = 4 * sum(spec_of(tensor).nbytes for tensor in all_tensors(model))
    emit = FoldingGraph(tensors.read, allowance, limits.MAX_FOLDED_BYTES + 4 * room)
    lowering = Lowering(model, emit)
    values = lowering.scope.values
    values.update((tensor.name, lowering.tensor(tensor)) for tensor in graph.initializer)
    constant_nodes, others = [], []
    for node in graph.node:
        if not any(subgraphs(node)) and all(name in values for name in node.input if name):
            lowering.node(node, lowering.scope)
            constant_nodes.append(node)
        else:
            others.append(node)
    wanted = _reads(others, [each.name for each in graph.output])
    still_read = {x.value for name in wanted if isinstance(x := values.get(name), Term)}
    for node in constant_nodes:
        for position, name in enumerate(node.output):
            x = values.get(name)
            if name not in wanted or not isinstance(x, Term) or x.nbytes > room:
                continue
            with suppress(Error):
                emit.checkpoint()
                if _is_worth_storing(emit, x, still_read):
                    # For its row-major copy.
                    allowance.spend(x.nbytes)
                    array = emit.elements(x)
                    tensors.put(graph.initializer.add(name=name), array)
                    node.output[position] = ""
                    room -= x.nbytes
    _drop_unused(graph)


def _is_worth_storing(emit: FoldingGraph, x: Term, still_read: set[Spec]) -> bool:
    """Says whether to store a value in place of the weights that it comes from.

    It must have no more elements than they, and not be a copy of one that is kept.
    """
    steps = emit.ancestry([x.value])
    sources = {x.value, *[value for step in steps for value in step.inputs if value]}
    weights = sources & emit.names.keys()
    is_view = all(step.op.is_view for step in steps)
    is_copy = is_view and bool(weights & still_read)
    return 0 < x.size <= sum(value.size for value in weights) and not is_copy


def _drop_unused(graph: GraphProto) -> None:
    needed = {each.name for each in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(filter(None, graph.node[index].output)):
            del graph.node[index]
        else:
            needed |= _reads([graph.node[index]])
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
