"""Many clients at once, each a process with a connection of its own."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection

import ndwire
from peers import child, plain_servicer
from serving import TOKEN, started
from timing import SETTLE_SECONDS, Row, floats

CLIENTS = 32
_ROUNDS, _SECONDS = 7, 1.5


def _client(orders: Connection, address: str, plain_port: int) -> None:
    """For each order, reports the calls that it has finished between two moments."""
    x = floats(16)
    wanted = (-x).tobytes()
    with (
        ndwire.connect(address, token=TOKEN) as near,
        ndwire.connect(address, token=TOKEN, shared_memory=False) as tcp,
        plain_servicer.dial(plain_port) as plain,
    ):
        contenders = partial(near.call, "negative"), partial(tcp.call, "negative"), plain
        orders.send(None)
        for index, start in iter(orders.recv, None):
            count = 0
            while True:
                assert contenders[index](x).tobytes() == wanted
                if (now := time.monotonic()) > start + _SECONDS:
                    break
                count += now > start
            orders.send(count)


def _rate(clients: list[Connection], index: int) -> float:
    # The count starts once every client is under way.
    start = time.monotonic() + 2 * SETTLE_SECONDS
    for client in clients:
        client.send((index, start))
    return float(sum(client.recv() for client in clients)) / _SECONDS


def crowd() -> Iterator[Row]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with started() as (own, _), child(plain_servicer.__name__) as port:
        clients, processes = [], []
        for _ in range(CLIENTS):
            near, far = context.Pipe()
            processes.append(context.Process(target=_client, args=(far, own.address, port)))
            processes[-1].start()
            far.close()
            clients.append(near)
        try:
            for client in clients:
                client.recv()
            _, *turns = [[_rate(clients, index) for index in range(3)] for _ in range(_ROUNDS + 1)]
        finally:
            for process in processes:
                process.terminate()
    *rates, plain = map(statistics.median, zip(*turns, strict=True))
    for where, ours in zip(("", ", over TCP"), rates, strict=True):
        yield Row(
            f"{CLIENTS} clients making small calls{where}",
            f"{ours:,.0f} a second",
            f"{plain:,.0f} a second, plain servicer",
            f"{ours / plain:.2f}× as fast",
            "at least 1.5×",
            ours >= 1.5 * plain,
            ours / plain,
            "plain servicer",
        )
