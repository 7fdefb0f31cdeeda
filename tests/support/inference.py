"""Plain requests of the Open Inference Protocol, and the functions that its tests publish."""

import http.client
import json
from typing import NamedTuple
from urllib.parse import urlsplit

import ml_dtypes
import numpy as np
from google.protobuf.json_format import ParseDict

import ndwire
from ndwire_server.rpc.inference import inference_pb2
from support.tenants import ENDLESS

DATATYPES = {
    "BOOL": "bool",
    **{f"{u.upper()}INT{bits}": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
}
W = np.array([[1, 2], [3, 4], [5, 6]], np.float32)
X = np.array([[1, 0, 2], [0.5, -1, 3]], np.float32)


def publish_all(client):
    """`affine` is batched and has two versions, `flip_*` reverses, and `endless` never ends."""
    row = (np.zeros(3, np.float32),)
    client.functions.publish("affine", lambda x: {"y": -x @ W, "total": x.sum()}, row, True)
    client.functions.publish("affine", lambda x: {"y": x @ W, "total": x.sum()}, row, True)
    client.functions.publish("add", lambda a, b: a + b, (np.zeros(1, "i1"), np.zeros(())))
    for name, dtype in DATATYPES.items():
        client.functions.publish(f"flip_{name}", lambda x: x[::-1], (np.zeros(3, dtype),), True)
    client.functions.publish(
        "endless", lambda x: ndwire.op("spectral_norm", x, **ENDLESS)[0], (np.eye(2),)
    )


def form_of(array, name="x", **fields):
    """An input without its elements."""
    datatype = next(key for key, dtype in DATATYPES.items() if array.dtype == dtype)
    return {"name": name, "datatype": datatype, "shape": list(array.shape)} | fields


def tensor(array, name="x", **fields):
    """An input in JSON."""
    return form_of(array, name, data=array.ravel().tolist()) | fields


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        def refuse(word):
            raise AssertionError(f"{word} is not JSON")

        end = int(self.headers.get("Inference-Header-Content-Length", len(self.body)))
        return json.loads(self.body[:end], parse_constant=refuse)

    def data(self):
        assert self.status == 200, self.body
        return {each["name"]: each["data"] for each in self.json()["outputs"]}


class Http:
    """One connection to a server's HTTP port."""

    def __init__(self, server, token=None, context=None):
        address = urlsplit(server.http).netloc
        self.connection = (
            http.client.HTTPSConnection(address, timeout=30, context=context)
            if context
            else http.client.HTTPConnection(address, timeout=30)
        )
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def start(self, path, body=None, headers=(), method=None):
        method = method or ("GET" if body is None else "POST")
        body = json.dumps(body).encode() if isinstance(body, dict | list) else body
        self.connection.request(method, path, body, self._headers | dict(headers))

    def wait(self):
        response = self.connection.getresponse()
        return Response(response.status, response.headers, response.read())

    def __call__(self, *arguments, **options):
        self.start(*arguments, **options)
        return self.wait()

    def infer(self, name, *inputs, headers=(), **fields):
        return self(f"/v2/models/{name}/infer", {"inputs": inputs, **fields}, headers)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.connection.close()


def rpc(raw, method, seconds=30, compression=None, raw_inputs=(), **fields):
    request = ParseDict(fields, getattr(inference_pb2, f"{method}Request")())
    if raw_inputs:
        request.raw_input_contents.extend(raw_inputs)
    call = raw.channel.unary_unary(f"/inference.GRPCInferenceService/{method}")
    reply = call(request.SerializeToString(), timeout=seconds, compression=compression)
    return getattr(inference_pb2, f"{method}Response").FromString(reply)
