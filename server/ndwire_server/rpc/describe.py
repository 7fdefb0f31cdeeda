"""The catalogue, as messages."""

from ndwire.ops.attributes import Attribute
from ndwire.ops.record import Op
from ndwire.v1 import catalogue_pb2
from ndwire.wire.attributes import write_attribute


def _attribute(attribute: Attribute) -> catalogue_pb2.AttributeInfo:
    info = catalogue_pb2.AttributeInfo(
        name=attribute.name,
        doc=attribute.doc,
        type=catalogue_pb2.AttributeType.Value(f"ATTRIBUTE_TYPE_{attribute.type.upper()}"),
        required=attribute.required,
        choices=attribute.choices,
    )
    if attribute.default is not None:
        write_attribute(info.default_value, attribute.default)
    return info


def describe_op(op: Op) -> catalogue_pb2.OpInfo:
    return catalogue_pb2.OpInfo(
        name=op.name,
        summary=op.summary,
        doc=op.doc,
        inputs=[
            catalogue_pb2.InputInfo(
                name=port.name,
                doc=port.doc,
                optional=port.optional,
                differentiable=port.differentiable,
                variadic=port.variadic,
            )
            for port in op.inputs
        ],
        attributes=map(_attribute, op.attributes),
        outputs=[catalogue_pb2.OutputInfo(name=port.name, doc=port.doc) for port in op.outputs],
        cpu_only=op.cpu_only,
    )
