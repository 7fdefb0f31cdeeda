"""Checks a whole model at publish, and names all that is unsupported in one message."""

import time
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, NamedTuple

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
)
from onnx.defs import OpSchema

from ndwire.errors import quote
from ndwire.ops.spec import MAX_RANK
from ndwire_server.base.allowance import Allowance
from ndwire_server.onnx import families, limits, schemas
from ndwire_server.onnx.reading import (
    ELEMENT_TYPES,
    attribute_value,
    domain_of,
    malformed,
    too_large,
    type_name,
    unsupported,
)
from ndwire_server.onnx.rules import Rule

# A status message travels in a header.
_MAX_MESSAGE = 4000
_KINDS = ("opsets", "ops", "dtypes", "features")


class _Scope(NamedTuple):
    names: MutableMapping[str, None]
    opsets: schemas.Opsets
    attributes: Mapping[str, AttributeProto]
    """Those of the call, inside a function."""
    calls: tuple[schemas.FunctionKey, ...]
    depth: int


def check(model: ModelProto, allowance: Allowance) -> list[FunctionProto]:
    """Raises unless the model is well formed, within the limits, and supported.

    Returns the functions that it calls, since the others have not been checked.
    """
    checker, graph = _Checker(model, allowance), model.graph
    if not graph.output:
        raise malformed("the model has no outputs")
    for port in (*graph.input, *graph.output):
        checker.port(port)
    checker.graph(graph, _Scope({}, schemas.opsets_of(model), {}, (), 0))
    if parts := [f"{kind}: {', '.join(names)}" for kind, names in checker.found.items() if names]:
        text = "; ".join(parts)
        text = text if len(text) <= _MAX_MESSAGE else f"{text[:_MAX_MESSAGE]} and more"
        raise unsupported(f"the model has what ndwire does not support. {text}")
    return list(checker.called.values())


def _name(text: str) -> str:
    is_plain = isinstance(text, str) and len(text) < 80 and text.isascii()
    return text if is_plain and text.replace(".", "_").isidentifier() else quote(text)


class _Checker:
    def __init__(self, model: ModelProto, allowance: Allowance) -> None:
        self._allowance = allowance
        self.found: dict[str, dict[str, None]] = {kind: {} for kind in _KINDS}
        self._functions = schemas.local_functions(model)
        self.called: dict[schemas.FunctionKey, FunctionProto] = {}
        self._nodes = self._parts = 0
        self._deadline = time.thread_time() + limits.MAX_SECONDS

    def refuse(self, kind: str, what: str) -> None:
        self.found[kind][what] = None

    def dtype(self, code: int) -> None:
        if code not in ELEMENT_TYPES:
            self.refuse("dtypes", type_name(code))

    def tensor(self, tensor: TensorProto) -> None:
        self.dtype(tensor.data_type)

    def port(self, port: ValueInfoProto) -> None:
        kind = port.type.WhichOneof("value")
        if kind is None:
            raise malformed(f"the input or output {quote(port.name)} has no type")
        if kind != "tensor_type":
            self.refuse("features", f"an input or output of {kind.replace('_', ' ')}")
        elif len(port.type.tensor_type.shape.dim) > MAX_RANK:
            raise too_large(f"{quote(port.name)} has more than {MAX_RANK} axes")
        else:
            self.dtype(port.type.tensor_type.elem_type)

    def graph(self, graph: GraphProto, outer: _Scope) -> None:
        scope = outer._replace(names=ChainMap({}, outer.names), depth=outer.depth + 1)
        self._count(0, len(graph.input) + len(graph.initializer) + len(graph.output))
        if graph.sparse_initializer:
            self.refuse("features", "sparse initializers")
        for tensor in graph.initializer:
            self.tensor(tensor)
        for names in ([x.name for x in graph.input], [x.name for x in graph.initializer]):
            if len(set(names)) < len(names) or not all(x and isinstance(x, str) for x in names):
                raise malformed("each input and initializer needs a name of its own, in UTF-8")
            scope.names.update(dict.fromkeys(names))
        scope.names.update((each.values.name, None) for each in graph.sparse_initializer)
        self.nodes(graph.node, [each.name for each in graph.output], scope)

    def _count(self, nodes: int, parts: int) -> None:
        self._nodes += nodes
        self._parts += parts
        self._allowance.checkpoint()
        if time.thread_time() > self._deadline:
            raise too_large(f"checking the model takes over {limits.MAX_SECONDS:g} s")
        if self._nodes > limits.MAX_NODES or self._parts > limits.MAX_FIELDS:
            raise too_large(
                f"with its functions expanded, the model has more than {limits.MAX_NODES:,} nodes "
                f"or {limits.MAX_FIELDS:,} inputs, outputs and attributes"
            )

    def nodes(self, nodes: Iterable[NodeProto], outputs: Iterable[str], scope: _Scope) -> None:
        if scope.depth > limits.MAX_NESTING:
            raise too_large(f"subgraphs and functions nest more than {limits.MAX_NESTING} deep")
        made = set()
        for node in nodes:
            self._count(1, len(node.input) + len(node.output) + len(node.attribute))
            _require_defined(filter(None, node.input), scope)
            self.node(node, scope)
            for name in filter(None, node.output):
                if name in made or not isinstance(name, str):
                    raise malformed(f"the value {quote(name)} is defined twice, or is not UTF-8")
                made.add(name)
                scope.names[name] = None
        _require_defined(outputs, scope)

    def node(self, node: NodeProto, scope: _Scope) -> None:
        attributes = schemas.bound_attributes(node, scope.attributes)
        for attribute in attributes.values():
            if attribute.HasField("t"):
                self.tensor(attribute.t)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                self.graph(attribute.g, scope)
            elif attribute.ref_attr_name and attributes.get(attribute.name, attribute).HasField(
                "g"
            ):
                self.refuse("features", "a graph as an attribute of a function")
        domain, key = domain_of(node.domain), schemas.function_key(node)
        name = _name(f"{domain}.{node.op_type}" if domain else node.op_type)
        if function := self._functions.get(key):
            if key in scope.calls:
                raise malformed(f"the function {name} calls itself")
            if len(node.input) > len(function.input) or len(node.output) > len(function.output):
                raise malformed(f"a call of {name} has too many inputs or outputs")
            self._count(0, len(function.input) + len(function.attribute_proto))
            self._count(0, len(function.output) + len(function.opset_import))
            self.called[key] = function
            for default in function.attribute_proto:
                if default.HasField("t"):
                    self.tensor(default.t)
            inner = _Scope(
                dict.fromkeys(function.input),
                {**scope.opsets, **schemas.opsets_of(function)},
                schemas.with_defaults(function, attributes),
                (*scope.calls, key),
                scope.depth + 1,
            )
            self.nodes(function.node, function.output, inner)
        elif key[:2] not in families.RULES and key[:2] not in families.EXPANDED:
            self.refuse("ops", name)
        elif schema := self._schema(node, name, scope.opsets.get(domain)):
            _require_fits(node, attributes, schema)
            if rule := families.RULES.get(key[:2]):
                self._attributes(node, attributes, schema, rule)
            else:
                for each in families.DTYPE_ATTRIBUTES & attributes.keys():
                    self.dtype(attributes[each].i)

    def _schema(self, node: NodeProto, name: str, opset: int | None) -> OpSchema | None:
        domain = domain_of(node.domain)
        if opset is None:
            raise malformed(f"the model imports no opset for {name}")
        schema = schemas.find_schema(domain, node.op_type, opset)
        # An op that has not changed since an older opset is as good as in the oldest of ours.
        oldest = schemas.find_schema(domain, node.op_type, schemas.OLDEST_OPSET)
        is_old = not domain and (not oldest or opset < oldest.since_version)
        if opset > schemas.NEWEST_OPSET or (opset < schemas.OLDEST_OPSET and is_old):
            supported = f"{schemas.OLDEST_OPSET} to {schemas.NEWEST_OPSET} are supported"
            self.refuse("opsets", f"{opset} ({supported})")
            return None
        if not schema:
            self.refuse("ops", f"{name} in opset {opset}")
        return schema

    def _attributes(
        self, node: NodeProto, given: Mapping[str, AttributeProto], schema: OpSchema, rule: Rule
    ) -> None:
        defaults = schemas.default_values(schema)
        values: dict[str, Any] = defaults | {k: attribute_value(v) for k, v in given.items()}
        for name, value in values.items():
            if name not in rule.parameters:
                if value != defaults.get(name):
                    self.refuse("features", f"{node.op_type} with {name}")
            elif name in rule.dtypes:
                if value or schema.attributes[name].required:
                    self.dtype(value)
            elif value not in rule.choices.get(name, [value]):
                self.refuse("features", f"{node.op_type} with {name}={quote(value)}")
        count = max([i + 1 for i, name in enumerate(node.output) if name], default=0)
        if rule.check and (what := rule.check(values, count)):
            self.refuse("features", f"{node.op_type} with {what}")


def _require_defined(names: Iterable[str], scope: _Scope) -> None:
    for name in names:
        if name not in scope.names:
            raise malformed(f"no input, initializer or earlier node defines {quote(name)}")


def _require_fits(node: NodeProto, given: Mapping[str, AttributeProto], schema: OpSchema) -> None:
    """Requires that a node has the inputs, outputs and attributes of its op."""
    what = f"the {node.op_type} node {quote(node.name)}"
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise malformed(f"{what} cannot have {len(node.input)} inputs")
    if not min(schema.min_output, 1) <= len(node.output) <= schema.max_output:
        raise malformed(f"{what} cannot have {len(node.output)} outputs")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == OpSchema.FormalParameterOption.Single:
            raise malformed(f"{what} lacks its input {formal.name}")
    known: Mapping[str, Any] = schema.attributes
    for name, attribute in given.items():
        if name not in known:
            raise malformed(f"{what} has the unknown attribute {quote(name)}")
        if attribute.type != int(known[name].type):
            raise malformed(f"{what} needs its attribute {name} to be {known[name].type.name}")
        if attribute.type == AttributeProto.TENSOR and not attribute.HasField("t"):
            raise malformed(f"{what} has no tensor in its attribute {name}")
    for name, formal_attribute in known.items():
        if formal_attribute.required and name not in given:
            raise malformed(f"{what} lacks its attribute {name}")
