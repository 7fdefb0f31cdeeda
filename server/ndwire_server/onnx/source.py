"""A published model, which gives a graph of our ops for each set of input shapes."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count

from onnx import ModelProto, ValueInfoProto

from ndwire.errors import quote
from ndwire.graph.function import Node, Signature
from ndwire.ops.spec import Spec
from ndwire.ops.term import Term
from ndwire.wire.graphs import write_nodes
from ndwire.wire.tensors import Array
from ndwire_server.base.allowance import Allowance
from ndwire_server.compiler.function import Function
from ndwire_server.functions.source import Port, Source, Specialised
from ndwire_server.onnx.folding import FoldingGraph
from ndwire_server.onnx.lowering import Lowering
from ndwire_server.onnx.reading import ELEMENT_TYPES, malformed, stored_names


def _port(info: ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param)
        for dim in tensor.shape.dim
    )
    shape = sizes if tensor.HasField("shape") else None
    return Port(info.name, ELEMENT_TYPES[tensor.elem_type], shape)


class OnnxSource(Source):
    """A model, from the structure that `prepare` gave, and the specs of its stored tensors."""

    def __init__(self, structure: bytes, tensor_specs: Mapping[str, Spec]) -> None:
        self._model = ModelProto.FromString(structure)
        self.inputs = [_port(each) for each in self._model.graph.input]
        self.outputs = [_port(each) for each in self._model.graph.output]
        self.tensor_names = stored_names(self._model)
        """The stored tensors that it reads. A weight that has been reworked is not among them."""
        self._taken = {*tensor_specs, *[port.name for port in self.inputs]}

    def specialise(
        self, inputs: Mapping[str, Spec], read: Callable[[str], Array], allowance: Allowance
    ) -> Specialised:
        emit = FoldingGraph(read, allowance)
        lowering = Lowering(self._model, emit)
        arguments = [emit.input(port.name, inputs[port.name]) for port in self.inputs]
        results = lowering.graph(lowering.scope, self._model.graph, arguments)
        outputs = []
        for port, result in zip(self.outputs, results, strict=True):
            if not isinstance(result, Term) or result.dtype != port.dtype:
                raise malformed(
                    f"the output {quote(port.name)} is declared as {port.dtype}, but is "
                    f"{quote(result)}"
                )
            outputs.append(result.astype(port.dtype).value)
        return self._function(emit, outputs)

    def _function(self, emit: FoldingGraph, outputs: Sequence[Spec]) -> Specialised:
        """Writes the steps as a function, whose other values are named by their position."""
        steps, constants = emit.finish(outputs)
        unused = (name for name in map(str, count()) if name not in self._taken)
        names: dict[Spec | None, str] = {None: ""}

        def name(value: Spec | None) -> str:
            if value not in names:
                names[value] = (value and emit.names.get(value)) or next(unused)
            return names[value]

        nodes = [
            Node(
                step.op.name,
                [name(x) for x in step.inputs],
                step.attrs,
                [
                    name(x if is_wanted else None)
                    for x, is_wanted in zip(step.outputs, step.wanted, strict=True)
                ],
                step.label,
            )
            for step in steps
        ]
        results = tuple(map(name, outputs))
        given = tuple(names[x] for x in names if x in emit.names or x in constants)
        return Specialised(
            Function.of(write_nodes(nodes), Signature(given, results)),
            {names[value]: array for value, array in constants.items()},
            tuple(emit.fixed_inputs),
        )
