"""Checks a model at publish, and splits its large tensors from its structure."""

from collections.abc import Callable, Iterable, Iterator, Mapping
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
from ndwire_server.onnx import limits
from ndwire_server.onnx.checking import check
from ndwire_server.onnx.folding import FoldingGraph
from ndwire_server.onnx.lowering import Lowering
from ndwire_server.onnx.reading import (
    elements,
    is_stored,
    malformed,
    parse,
    spec_of,
    stored_name,
    subgraphs,
)
from ndwire_server.onnx.source import OnnxSource


def prepare(
    model: bytes | bytearray | memoryview,
    external: Mapping[str, Spec],
    read: Callable[[str], Array],
) -> tuple[bytes, dict[str, Array]]:
    """Checks a model, and returns its structure and the tensors to store beside the external ones.

    `external` has the tensors that were sent apart, by their names in the model, and `read` gives
    their elements.
    """
    parsed = parse(model)
    check(parsed)
    _strip(parsed)
    tensors = _Tensors(parsed, external, read)
    for tensor in _tensors_of(parsed):
        tensors.take(tensor)
    _fold_weights(parsed, tensors)
    used = {stored_name(tensor) for tensor in _tensors_of(parsed) if is_stored(tensor)}
    arrays = {name: array for name, array in tensors.arrays.items() if name in used}
    structure = parsed.SerializeToString(deterministic=True)
    specs = {name: Spec(array.dtype, array.shape) for name, array in arrays.items()}
    _try_lowering(OnnxSource(structure, {**external, **specs}), tensors)
    return structure, arrays


def _nodes_of(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yields nodes, and all those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from _nodes_of(graph.node)


def _tensors_of(model: ModelProto) -> Iterator[TensorProto]:
    yield from model.graph.initializer
    for owner in (model.graph, *model.functions):
        for node in _nodes_of(owner.node):
            yield from (each.t for each in node.attribute if each.HasField("t"))
            for graph in subgraphs(node):
                yield from graph.initializer
    for function in model.functions:
        yield from (each.t for each in function.attribute_proto if each.HasField("t"))


def _strip(model: ModelProto) -> None:
    """Removes what lowering does not read, and the inputs that old models list for each weight."""
    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in weights:
            del graph.input[index]
    del model.training_info[:], model.metadata_props[:], graph.value_info[:]
    for node in _nodes_of(graph.node):
        del node.metadata_props[:]
        node.ClearField("doc_string")


class _Tensors:
    """The tensors that are stored apart from a model. Each is known by its name in the model."""

    def __init__(
        self, model: ModelProto, external: Mapping[str, Spec], read: Callable[[str], Array]
    ) -> None:
        self.arrays: dict[str, Array] = {}
        self.external = external
        self._read = read
        graph = model.graph
        self._inputs = {each.name for each in graph.input}
        taken = {*self._inputs, *external, *[tensor.name for tensor in _tensors_of(model)]}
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
    for node in _nodes_of(nodes):
        names.update(node.input)
        names.update(each.name for graph in subgraphs(node) for each in graph.output)
    return names


def _fold_weights(model: ModelProto, tensors: _Tensors) -> None:
    """Replaces the nodes that only rework weights by their results, and drops what is unused."""
    graph = model.graph
    weight_bytes = sum(spec_of(tensor).nbytes for tensor in _tensors_of(model))
    # Quantised weights grow fourfold, and there is room for the steps on the way.
    emit = FoldingGraph(tensors.read, limits.MAX_FOLDED_BYTES + 16 * weight_bytes)
    lowering = Lowering(model, emit)
    values = lowering.scope.values
    values.update((tensor.name, lowering.tensor(tensor)) for tensor in graph.initializer)
    constant_nodes = set()
    for index, node in enumerate(graph.node):
        if not any(subgraphs(node)) and all(name in values for name in node.input if name):
            lowering.node(node, lowering.scope)
            constant_nodes.add(index)
    others = (node for index, node in enumerate(graph.node) if index not in constant_nodes)
    wanted = _reads(others, [each.name for each in graph.output])
    still_read = {x.value for name in wanted if isinstance(x := values.get(name), Term)}
    for index in sorted(constant_nodes):
        for position, name in enumerate(graph.node[index].output):
            x = values.get(name)
            if name in wanted and isinstance(x, Term) and _is_worth_storing(emit, x, still_read):
                with suppress(Error):
                    array = emit.elements(x)
                    tensors.put(graph.initializer.add(name=name), array)
                    graph.node[index].output[position] = ""
    _drop_unused(graph)


def _is_worth_storing(emit: FoldingGraph, x: Term, still_read: set[Spec]) -> bool:
    """Says whether a value that is computed from weights should take their place.

    It should not if it is much larger than they are, or is a second copy of one that is kept.
    """
    steps = emit.ancestry([x.value])
    weights = {value for step in steps for value in step.inputs if value in emit.names}
    if all(step.op.is_view for step in steps) and not weights.isdisjoint(still_read):
        return False
    return 0 < x.size <= sum(value.size for value in weights if value)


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


def _try_lowering(source: OnnxSource, tensors: _Tensors) -> None:
    """Lowers a model whose input shapes are fixed, so that a fault shows before the first call."""
    specs = {}
    for port in source.inputs:
        sizes = [size for size in port.shape or () if isinstance(size, int)]
        if port.shape is None or len(sizes) < len(port.shape):
            return
        specs[port.name] = Spec(port.dtype, sizes)
    with suppress(NeedsElements):
        source.specialise(specs, tensors.read)
