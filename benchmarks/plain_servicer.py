"""The peer: what one would write first. A unary RPC with one bytes field, which negates floats."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue
from numpy.typing import NDArray

Floats = NDArray[np.float32]

OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def _negate(request: BytesValue, context: grpc.ServicerContext) -> BytesValue:
    return BytesValue(value=np.negative(np.frombuffer(request.value, np.float32)).tobytes())


def _serve() -> None:
    server = grpc.server(ThreadPoolExecutor(4), options=OPTIONS)
    handler = grpc.unary_unary_rpc_method_handler(
        _negate, BytesValue.FromString, BytesValue.SerializeToString
    )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("Plain", {"Negate": handler})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()


@contextmanager
def plain_negate() -> Iterator[Callable[[Floats], Floats]]:
    """Runs the servicer in a process of its own."""
    command = [sys.executable, __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        port = int(process.stdout.readline())
        with grpc.insecure_channel(f"127.0.0.1:{port}", OPTIONS) as channel:
            rpc = channel.unary_unary(
                "/Plain/Negate", BytesValue.SerializeToString, BytesValue.FromString
            )
            yield lambda x: np.frombuffer(rpc(BytesValue(value=x.tobytes())).value, np.float32)


if __name__ == "__main__":
    _serve()
