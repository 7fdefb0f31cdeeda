"""Many clients at once, each a process with a connection of its own."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import TypeAlias

import ndwire
from peers import Negate, child, plain_servicer
from serving import TOKEN, started
from timing import SETTLE_SECONDS, Row, floats

CLIENTS = 32
_ROUNDS, _SECONDS = 7, 1.5

Member: TypeAlias = Callable[[], AbstractContextManager[Sequence[Callable[[], None]]]]
"""Connects one client, and gives a call for each contender, which checks its own result."""


def _client(orders: Connection, member: Member) -> None:
    """For each order, reports the calls that it has finished between two moments."""
    with member() as contenders:
        orders.send(None)
        for index, start, end in iter(orders.recv, None):
            count = 0
            while True:
                contenders[index]()
                if (now := time.monotonic()) > end:
                    break
                count += now > start
            orders.send(count)


@contextmanager
def gathered(members: Sequence[Member]) -> Iterator[Callable[[int, float], float]]:
    """Starts the clients. Gives a function of a contender and seconds, for its calls a second."""
    context = multiprocessing.get_context("forkserver")
    # The fork server cannot import from this folder, so it is given what this module needs.
    context.set_forkserver_preload(["ndwire._client", "numpy.testing", "psutil"])
    clients, processes = list[Connection](), []

    def rate(index: int, seconds: float) -> float:
        # The count starts once every client is under way.
        start = time.monotonic() + 2 * SETTLE_SECONDS
        for client in clients:
            client.send((index, start, start + seconds))
        return float(sum(client.recv() for client in clients)) / seconds

    try:
        for member in members:
            near, far = context.Pipe()
            process = context.Process(target=_client, args=(far, member))
            process.start()
            far.close()
            processes.append(process)
            clients.append(near)
        for client in clients:
            client.recv()
        yield rate
    finally:
        for process in processes:
            process.terminate()


def median_rates(contenders: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """They take turns, and the first round warms them up."""
    _, *turns = [[rate() for rate in contenders] for _ in range(rounds + 1)]
    return list(map(statistics.median, zip(*turns, strict=True)))


def compare_rates(work: str, ours: float, peers: Mapping[str, float], least: float) -> Row:
    """Of calls a second. The ratio is to the fastest peer."""
    names = sorted(peers, key=peers.__getitem__, reverse=True)
    speedup = ours / peers[names[0]]
    return Row(
        work,
        f"{ours:,.0f} a second",
        "; ".join(f"{peers[name]:,.0f} a second, {name}" for name in names),
        f"{speedup:.2f}× as fast",
        f"at least {least:.3g}×",
        speedup >= least,
        speedup,
        names[0],
    )


@contextmanager
def _negating(address: str, plain_port: int) -> Iterator[list[Callable[[], None]]]:
    x = floats(16)
    wanted = (-x).tobytes()

    def checked(negate: Negate) -> None:
        assert negate(x).tobytes() == wanted

    with (
        ndwire.connect(address, token=TOKEN) as near,
        ndwire.connect(address, token=TOKEN, shared_memory=False) as tcp,
        plain_servicer.dial(plain_port) as plain,
    ):
        contenders = partial(near.call, "negative"), partial(tcp.call, "negative"), plain
        yield [partial(checked, each) for each in contenders]


def crowd() -> Iterator[Row]:
    with (
        started() as (own, _),
        child(plain_servicer.__name__) as port,
        gathered([partial(_negating, own.address, port)] * CLIENTS) as rate,
    ):
        *rates, plain = median_rates([partial(rate, i, _SECONDS) for i in range(3)], _ROUNDS)
    for where, ours in zip(("", ", over TCP"), rates, strict=True):
        work = f"{CLIENTS} clients making small calls{where}"
        yield compare_rates(work, ours, {"plain servicer": plain}, 1.5)
