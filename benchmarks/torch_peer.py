"""The peer for dependent ops: PyTorch RPC with remote references, on its same-host transports."""

import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed import rpc

from ndwire.wire.tensors import Array


def _negate(reference: Any) -> Any:
    return -reference.local_value()


def _join(rank: int, rendezvous: str) -> None:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "You are using a Backend")
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous)
    rpc.init_rpc(("client", "server")[rank], rank=rank, world_size=2, rpc_backend_options=options)


def _serve(rendezvous: str) -> None:
    _join(1, rendezvous)
    rpc.shutdown()


@contextmanager
def torch_chain(x: Array, steps: int) -> Iterator[Callable[[], Array]]:
    """A function that negates a tensor on the server `steps` times, and reads the result."""
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        server = multiprocessing.get_context("spawn").Process(target=_serve, args=[rendezvous])
        server.start()
        _join(0, rendezvous)
        start = rpc.remote("server", torch.clone, (torch.from_numpy(x),))

        def chain() -> Array:
            reference = start
            for _ in range(steps):
                reference = rpc.remote("server", _negate, (reference,))
            result: Array = reference.to_here().numpy()
            return result

        try:
            yield chain
        finally:
            rpc.shutdown()
            server.join()
