"""What ONNX's own definitions say of an op: its attributes, and the function that it may be."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import onnx
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TypeProto
from onnx.defs import OpSchema

from ndwire.ops.spec import Spec, invalid
from ndwire_server.onnx.reading import ELEMENT_TYPES, attribute_value, domain_of

Opsets: TypeAlias = Mapping[str, int]
FunctionKey: TypeAlias = tuple[str, str, str]

OLDEST_OPSET = 7
NEWEST_OPSET = min(29, onnx.defs.onnx_opset_version())

_CODES = {dtype: code for code, dtype in ELEMENT_TYPES.items()}


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in owner.opset_import}


def local_functions(model: ModelProto) -> dict[FunctionKey, FunctionProto]:
    return {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}


def function_key(node: NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


@lru_cache(4096)
def find_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    """Finds the definition that a known op has in an opset."""
    try:
        return onnx.defs.get_schema(op_type, min(max(opset, 0), NEWEST_OPSET), domain)
    except onnx.defs.SchemaError:
        return None


@lru_cache(4096)
def default_attributes(schema: OpSchema) -> dict[str, AttributeProto]:
    defaults = {name: each.default_value for name, each in schema.attributes.items()}
    return {name: default for name, default in defaults.items() if default.type}


@lru_cache(4096)
def default_values(schema: OpSchema) -> dict[str, Any]:
    return {name: attribute_value(each) for name, each in default_attributes(schema).items()}


def bound_attributes(
    node: NodeProto, given: Mapping[str, AttributeProto]
) -> dict[str, AttributeProto]:
    """Gives a node's attributes. In a function, some may refer to those that its call was given."""
    return {
        each.name: given[each.ref_attr_name] if each.ref_attr_name else each
        for each in node.attribute
        if not each.ref_attr_name or each.ref_attr_name in given
    }


def with_defaults(
    function: FunctionProto, given: Mapping[str, AttributeProto]
) -> dict[str, AttributeProto]:
    return {each.name: each for each in function.attribute_proto} | dict(given)


def definition(
    schema: OpSchema,
    opset: int,
    node: NodeProto,
    attributes: Mapping[str, AttributeProto],
    inputs: Sequence[Spec | None],
) -> FunctionProto:
    """Gives the function that ONNX defines an op as. It may depend on the node and its inputs."""
    raw: Any = schema
    if raw.has_context_dependent_function:
        call = NodeProto(op_type=node.op_type, domain=schema.domain)
        # ONNX writes the function as text, so it is given none of the model's names.
        call.input.extend(f"x{i}" if x else "" for i, x in enumerate(inputs))
        call.output.extend(f"y{i}" if name else "" for i, name in enumerate(node.output))
        for name, attribute in attributes.items():
            call.attribute.append(attribute)
            call.attribute[-1].name = name
        types = [
            onnx.helper.make_tensor_type_proto(_CODES[x.dtype], x.shape) if x else TypeProto()
            for x in inputs
        ]
        body = raw.get_context_dependent_function_with_opset_version(
            _nearest(raw.context_dependent_function_opset_versions, opset),
            call.SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    else:
        body = raw.get_function_with_opset_version(_nearest(raw.function_opset_versions, opset))
    if not body or not (function := FunctionProto.FromString(body)).node:
        raise invalid(f"ONNX does not define it for its attributes and the inputs {list(inputs)}")
    return function


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))
