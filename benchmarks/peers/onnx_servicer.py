"""ONNX Runtime behind a plain gRPC servicer, which embeds the sentence in each request."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue

from peers import announce

MODELS = Path(__file__).resolve().parents[2] / ".bench-models"
"""Where exported models are kept between runs."""
THREADS = {"one core a request": 1, "all cores a request": 0}
"""ONNX Runtime's `intra_op_num_threads`, in the two usual ways to serve."""


def session(path: Path, threads: int = 0) -> Callable[..., Any]:
    """Loads a model, as a function from its inputs to its first output."""
    # The clients, of which there are many, have no use for it.
    runtime = import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    model = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in model.get_inputs()]
    return lambda *inputs: model.run(None, dict(zip(names, inputs, strict=True)))[0]


def _embed(model: Callable[..., Any], request: BytesValue, context: object) -> BytesValue:
    ids, mask = np.frombuffer(request.value, np.int64).reshape(2, 1, -1)
    return BytesValue(value=model(ids, mask).tobytes())


def _serve() -> None:
    server = grpc.server(ThreadPoolExecutor(2 * (os.cpu_count() or 1)))
    handlers = {
        f"Embed{threads}": grpc.unary_unary_rpc_method_handler(
            partial(_embed, session(MODELS / "minilm.onnx", threads)),
            BytesValue.FromString,
            BytesValue.SerializeToString,
        )
        for threads in THREADS.values()
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Onnx", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    announce(port)


@contextmanager
def dial(port: int) -> Iterator[list[Callable[[Any, Any], Any]]]:
    """Gives a function of ids and a mask for each of `THREADS`."""

    def embed(rpc: Any, ids: Any, mask: Any) -> Any:
        reply = rpc(BytesValue(value=ids.tobytes() + mask.tobytes()))
        return np.frombuffer(reply.value, np.float32)[None]

    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        codec = BytesValue.SerializeToString, BytesValue.FromString
        rpcs = [channel.unary_unary(f"/Onnx/Embed{count}", *codec) for count in THREADS.values()]
        yield [partial(embed, rpc) for rpc in rpcs]


if __name__ == "__main__":
    _serve()
