"""What one would write first: a unary gRPC method with one bytes field."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue

from peers import Negate, announce, child, own_pem
from routes import DIRECT, Route

_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def _negate(request: BytesValue, context: grpc.ServicerContext) -> BytesValue:
    return BytesValue(value=np.negative(np.frombuffer(request.value, np.float32)).tobytes())


def _serve() -> None:
    server = grpc.server(ThreadPoolExecutor(4), options=_OPTIONS)
    handler = grpc.unary_unary_rpc_method_handler(
        _negate, BytesValue.FromString, BytesValue.SerializeToString
    )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("Plain", {"Negate": handler})]
    )
    if pem := own_pem():
        credentials = grpc.ssl_server_credentials([(pem.read_bytes(), pem.read_bytes())])
        port = server.add_secure_port("127.0.0.1:0", credentials)
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    announce(port)


@contextmanager
def dial(port: int, route: Route = DIRECT) -> Iterator[Negate]:
    address = f"127.0.0.1:{port}"
    if route.ca:
        credentials = grpc.ssl_channel_credentials(route.ca.read_bytes())
        channel = grpc.secure_channel(address, credentials, _OPTIONS)
    else:
        channel = grpc.insecure_channel(address, _OPTIONS)
    with channel:
        rpc = channel.unary_unary(
            "/Plain/Negate", BytesValue.SerializeToString, BytesValue.FromString
        )
        yield lambda x: np.frombuffer(rpc(BytesValue(value=x.tobytes())).value, np.float32)


@contextmanager
def negation(route: Route = DIRECT) -> Iterator[Negate]:
    with child(__name__, route) as port, dial(port, route) as negate:
        yield negate


if __name__ == "__main__":
    _serve()
