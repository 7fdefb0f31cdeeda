"""PyTorch RPC, on its same-host transports or on TCP.

On one host, each end spins a whole core even when idle, which would slow every other contender.
So its client is a process of its own too, and both are suspended outside their turns.
"""

import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed import rpc

from peers import Floats
from timing import Elsewhere, take_turn

# What it picks between two hosts.
_TCP = {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]}


def _add_one(reference: Any) -> Any:
    return reference.local_value() + 1


def negation(x: Floats) -> Callable[[], Any]:
    return lambda: rpc.rpc_sync("server", torch.neg, (torch.from_numpy(x),)).numpy()


def chain(x: Floats, steps: int) -> Callable[[], Any]:
    """Adds 1 on the server `steps` times, through remote references, and reads the result."""
    start = rpc.remote("server", torch.clone, (torch.from_numpy(x),))

    def run() -> Any:
        reference = start
        for _ in range(steps):
            reference = rpc.remote("server", _add_one, (reference,))
        return reference.to_here().numpy()

    return run


def _member(rank: int, rendezvous: str, over_tcp: bool, orders: Connection) -> None:
    """An order is a function that makes the work, or a number of times to time it."""
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", "You are using a Backend")
    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous, **(_TCP if over_tcp else {}))
    rpc.init_rpc(("client", "server")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    while True:
        work = orders.recv()()
        orders.send(work())
        while turn := orders.recv():
            orders.send(take_turn(work, *turn))


class Pair:
    """It does one kind of work at a time."""

    def __init__(self, orders: Connection, processes: list[psutil.Process]) -> None:
        self._orders, self._processes = orders, processes
        self._is_busy = False

    def contender(self, make: Callable[..., Callable[[], Any]], *arguments: Any) -> Elsewhere:
        if self._is_busy:
            self._orders.send(None)
        self._is_busy = True
        return Elsewhere(self._ask(partial(make, *arguments)), lambda *turn: self._ask(turn))

    def _ask(self, order: object) -> Any:
        for process in self._processes:
            process.resume()
        self._orders.send(order)
        answer = self._orders.recv()
        for process in self._processes:
            process.suspend()
        return answer


@contextmanager
def pair(over_tcp: bool) -> Iterator[Pair]:
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        members = [
            context.Process(target=_member, args=(rank, rendezvous, over_tcp, far))
            for rank, (_, far) in enumerate(pipes)
        ]
        for member, (_, far) in zip(members, pipes, strict=True):
            member.start()
            far.close()
        try:
            yield Pair(pipes[0][0], [psutil.Process(member.pid) for member in members])
        finally:
            for member in members:
                member.kill()
                member.join()
