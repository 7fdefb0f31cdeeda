"""`FunctionService` and `StoreService` through their generated stubs, as from another language."""

import numpy as np
from google.protobuf.json_format import ParseDict

from ndwire.v1 import (
    function_pb2,
    function_service_pb2_grpc,
    store_pb2,
    store_service_pb2_grpc,
    tensor_pb2,
)
from support.servers import Raw, array, operand

AFFINE = [("matmul", ["x", "w"], ["xw"]), ("add", ["xw", "b"], ["y"])]


def _operand(value):
    """Text is a stored name, a Python number a scalar, and a dict an operand's own fields."""
    if isinstance(value, str):
        return tensor_pb2.Operand(stored=value)
    if type(value) in (int, float):
        return tensor_pb2.Operand(scalar={f"{type(value).__name__}_value": value})
    return tensor_pb2.Operand(**value) if isinstance(value, dict) else operand(value)


def _operands(values):
    return {name: _operand(value) for name, value in (values or {}).items()}


def spec(dtype, *shape):
    return {"dtype": f"DTYPE_{dtype.upper()}", "shape": shape}


def graph_source(nodes, inputs, outputs, **fields):
    """Each node is (op, inputs, outputs) or (op, inputs, outputs, attributes)."""
    keys = ("op", "inputs", "outputs", "attributes")
    graph = {"nodes": [dict(zip(keys, node, strict=False)) for node in nodes]}
    source = ParseDict({"graph": graph, "outputs": outputs, **fields}, function_pb2.GraphSource())
    for name, port in inputs.items():
        source.inputs.add(name=name, **port)
    return source


def relu_model(w, rows="rows"):
    """The bytes of an ONNX model of `relu(x @ w)`."""
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["xw"]),
        helper.make_node("Relu", ["xw"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, size])
        for name, size in zip("xy", w.shape, strict=True)
    )
    graph = helper.make_graph(nodes, "model", [x], [y], [numpy_helper.from_array(w, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString()


def _audience(tenants):
    return {"tenants": [name for name in tenants if name != "*"], "everyone": "*" in tenants}


class RawFunctions:
    def __init__(self, server, tenant=None):
        self.raw = Raw(server.address, f"{tenant}-secret") if tenant else server.raw
        self.stub = function_service_pb2_grpc.FunctionServiceStub(self.raw.channel)
        self.store = store_service_pb2_grpc.StoreServiceStub(self.raw.channel)

    def publish(self, name, source, tensors=None, **fields):
        """`source` is a `GraphSource`, a model's bytes, or any operand."""
        if isinstance(source, function_pb2.GraphSource):
            fields["graph"] = source
        elif source is not None:
            is_bytes = isinstance(source, bytes)
            fields["onnx"] = _operand(np.frombuffer(source, np.uint8) if is_bytes else source)
        request = function_pb2.PublishFunctionRequest(
            name=name, tensors=_operands(tensors), **fields
        )
        return self.stub.PublishFunction(request).function

    def publish_affine(self, name, w, b=0.0, size=None, **fields):
        """Publishes `x @ w + b`, for a float32 vector x."""
        source = graph_source(AFFINE, {"x": spec("float32", size or len(w))}, ["y"])
        return self.publish(name, source, {"w": w, "b": b}, **fields)

    def request(self, name, inputs, cotangents=None, **fields):
        request = function_pb2.CallFunctionRequest(name=name, inputs=_operands(inputs), **fields)
        for output, value in _operands(cotangents).items():
            request.gradient.cotangents[output].CopyFrom(value)
        return request

    def call(self, name, inputs, cotangents=None, **fields):
        return self.stub.CallFunction(self.request(name, inputs, cotangents, **fields))

    def y(self, name, x, **fields):
        return array(self.call(name, {"x": x}, **fields).outputs["y"])

    def expand(self, name, inputs, **fields):
        request = function_pb2.ExpandFunctionRequest(name=name, inputs=_operands(inputs), **fields)
        return self.stub.ExpandFunction(request)

    def get(self, name, version=0):
        request = function_pb2.GetFunctionRequest(name=name, version=version)
        return self.stub.GetFunction(request).function

    def list(self, **fields):
        return self.stub.ListFunctions(function_pb2.ListFunctionsRequest(**fields))

    def names(self):
        return [each.name for each in self.list().functions]

    def delete(self, name, version=0):
        request = function_pb2.DeleteFunctionRequest(name=name, version=version)
        return self.stub.DeleteFunction(request).existed

    def share(self, name, *tenants):
        request = function_pb2.ShareFunctionRequest(name=name, audience=_audience(tenants))
        self.stub.ShareFunction(request)

    def save(self, name, value):
        self.store.SaveTensor(store_pb2.SaveTensorRequest(name=name, value=_operand(value)))

    def tensor(self, name, **fields):
        return self.store.GetTensor(store_pb2.GetTensorRequest(name=name, **fields))

    def read(self, name):
        session = self.raw.open()
        try:
            return self.raw.download(self.tensor(name, session_id=session).handle)
        finally:
            self.raw.close(session)

    def delete_tensor(self, name):
        return self.store.DeleteTensor(store_pb2.DeleteTensorRequest(name=name)).existed

    def share_tensor(self, name, *tenants):
        self.store.ShareTensor(store_pb2.ShareTensorRequest(name=name, audience=_audience(tenants)))
