"""PyTorch RPC, on its same-host transports or on TCP. A process can join only once."""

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

from peers import Floats, Negate

# What it picks between two hosts.
_TCP = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]}


def _add_one(reference: Any) -> Any:
    return reference.local_value() + 1


def _join(rank: int, rendezvous: str, over_tcp: bool) -> None:
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", "You are using a Backend")
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous, **(_TCP if over_tcp else {}))
    rpc.init_rpc(("client", "server")[rank], rank=rank, world_size=2, rpc_backend_options=options)


def _serve(rendezvous: str, over_tcp: bool) -> None:
    _join(1, rendezvous, over_tcp)
    rpc.shutdown()


def _negate(x: Floats) -> Floats:
    result: Floats = rpc.rpc_sync("server", torch.neg, (torch.from_numpy(x),)).numpy()
    return result


@contextmanager
def negation(over_tcp: bool) -> Iterator[Negate]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = Path(folder, "rendezvous").as_uri(), over_tcp
        server = multiprocessing.get_context("spawn").Process(target=_serve, args=arguments)
        server.start()
        _join(0, *arguments)
        try:
            yield _negate
        finally:
            rpc.shutdown()
            server.join()


def chain(x: Floats, steps: int) -> Callable[[], Floats]:
    """Inside `negation`, a function that adds 1 to x there `steps` times and reads the result."""
    start = rpc.remote("server", torch.clone, (torch.from_numpy(x),))

    def run() -> Floats:
        reference = start
        for _ in range(steps):
            reference = rpc.remote("server", _add_one, (reference,))
        result: Floats = reference.to_here().numpy()
        return result

    return run
