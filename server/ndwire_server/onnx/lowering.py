"""Walks a checked model's nodes, and applies each one's rule or expands its function."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto
from onnx.checker import ValidationError
from onnx.defs import OpSchema
from onnx.shape_inference import InferenceError

from ndwire.errors import Error, quote, within
from ndwire.ops.spec import invalid
from ndwire.ops.term import Term
from ndwire_server.onnx import families, limits, schemas
from ndwire_server.onnx.folding import FoldingGraph
from ndwire_server.onnx.reading import (
    ELEMENT_TYPES,
    attribute_value,
    elements,
    is_stored,
    spec_of,
    stored_name,
    too_large,
)
from ndwire_server.onnx.rules import Node, Rule, Value

# How a rule fails on shapes or attributes that break its op's definition.
_MISFITS = (
    *(ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError),
    *(InferenceError, ValidationError),
)


class Scope(NamedTuple):
    values: MutableMapping[str, Value]
    opsets: schemas.Opsets
    attributes: Mapping[str, AttributeProto]
    """Those of the call, inside a function."""
    depth: int = 0
    is_definition: bool = False
    """It is ONNX's own function for an op, so errors name that op and not these nodes."""


class Lowering:
    """Lowers one model into one graph."""

    def __init__(self, model: ModelProto, emit: FoldingGraph) -> None:
        self.emit = emit
        self.scope = Scope({}, schemas.opsets_of(model), {})
        self._functions = schemas.local_functions(model)
        self._stored: dict[str, Term] = {}
        self._nodes = 0

    def tensor(self, tensor: TensorProto) -> Term:
        if not is_stored(tensor):
            return self.emit.literal(elements(tensor))
        if (name := stored_name(tensor)) not in self._stored:
            self._stored[name] = self.emit.stored(name, spec_of(tensor))
        return self._stored[name]

    def graph(self, outer: Scope, graph: GraphProto, arguments: Sequence[Value]) -> list[Value]:
        """Lowers a graph for its inputs, and returns its outputs."""
        if len(arguments) != len(graph.input):
            raise invalid(f"its graph takes {len(graph.input)} inputs, not {len(arguments)}")
        values: dict[str, Value] = {each.name: self.tensor(each) for each in graph.initializer}
        values.update(zip([each.name for each in graph.input], arguments, strict=True))
        scope = outer._replace(values=ChainMap(values, outer.values), depth=outer.depth + 1)
        return self._nodes_of(graph.node, [each.name for each in graph.output], scope)

    def _nodes_of(
        self, nodes: Iterable[NodeProto], outputs: Iterable[str], scope: Scope
    ) -> list[Value]:
        if scope.depth > 2 * limits.MAX_NESTING:
            raise too_large(f"subgraphs and functions nest more than {limits.MAX_NESTING} deep")
        for node in nodes:
            self.node(node, scope)
        return [scope.values.get(name) for name in outputs]

    def node(self, node: NodeProto, scope: Scope) -> None:
        """Lowers a node, and adds its outputs to the scope."""
        self._nodes += 1
        if self._nodes > limits.MAX_NODES:
            raise too_large(f"the model unrolls to more than {limits.MAX_NODES:,} nodes")
        self.emit.checkpoint()
        inputs = [scope.values[name] if name else None for name in node.input]
        outer, label = self.emit.label, ""
        if not scope.is_definition:
            is_local = schemas.function_key(node) in self._functions
            label = quote(node.op_type) if is_local else node.op_type
            self.emit.label = label = f"{label} {quote(node.name)}" if node.name else label
        try:
            results = self._apply(node, inputs, scope)
            if any(node.output[len(results) :]):
                raise invalid(f"it gives {len(results)} outputs, not {len(node.output)}")
        except Error as cause:
            raise (cause if str(cause).startswith(label) else within(label, cause)) from None
        except _MISFITS as cause:
            given = quote(inputs[:8])
            raise within(
                label, invalid(f"its attributes and inputs do not fit: {given}")
            ) from cause
        finally:
            self.emit.label = outer
        scope.values.update(zip(node.output, results, strict=False))

    def _apply(self, node: NodeProto, inputs: list[Value], scope: Scope) -> Sequence[Value]:
        attributes = schemas.bound_attributes(node, scope.attributes)
        key = schemas.function_key(node)
        if not scope.is_definition and (function := self._functions.get(key)):
            return self._call(function, inputs, attributes, scope)
        domain, op_type, _ = key
        opset = scope.opsets[domain]
        schema = schemas.find_schema(domain, op_type, opset)
        if schema and (rule := families.RULES.get((domain, op_type))):
            call = partial(self.graph, scope)
            while inputs and inputs[-1] is None:
                inputs.pop()
            result = rule.lower(
                Node(op_type, opset, node.output, self.emit, call),
                *inputs,
                **self._arguments(rule, schema, attributes),
            )
            return result if isinstance(result, tuple) else (result,)
        if not schema or (domain, op_type) not in families.EXPANDED:
            raise invalid(f"it is defined by {op_type}, which is not supported")
        tensors = [x if isinstance(x, Term) else None for x in inputs]
        function = schemas.definition(schema, opset, node, attributes, tensors)
        attributes = schemas.default_attributes(schema) | attributes
        return self._call(function, inputs, attributes, scope._replace(is_definition=True))

    def _call(
        self,
        function: FunctionProto,
        inputs: Sequence[Value],
        attributes: Mapping[str, AttributeProto],
        scope: Scope,
    ) -> list[Value]:
        values: dict[str, Value] = dict.fromkeys(function.input)
        values.update(zip(function.input, inputs, strict=False))
        inner = scope._replace(
            values=values,
            opsets={**scope.opsets, **schemas.opsets_of(function)},
            attributes=schemas.with_defaults(function, attributes),
            depth=scope.depth + 1,
        )
        return self._nodes_of(function.node, function.output, inner)

    def _arguments(
        self, rule: Rule, schema: OpSchema, attributes: Mapping[str, AttributeProto]
    ) -> dict[str, Any]:
        given: dict[str, Any] = schemas.default_values(schema) | {
            name: self.tensor(each.t) if each.HasField("t") else attribute_value(each)
            for name, each in attributes.items()
        }
        return {
            name: ELEMENT_TYPES[value] if name in rule.dtypes else value
            for name, value in given.items()
            if name in rule.parameters and (value or name not in rule.dtypes)
        }
