"""Small calls, chains of small ops and bulk transfers, beside the other ways to make them."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from numpy.testing import assert_array_equal

import ndwire
import routes
from peers import Floats, Negate, arrow_flight, bare_socket, dask_futures, plain_servicer, torch_rpc
from remote_arrays import CHAIN, STEPS, chain
from serving import started
from timing import Row, Target, floats, race

SMALL, BULK = "One small `call`", "64 MiB there and back"
PLAIN, FLIGHT, TORCH, DASK = "plain servicer", "Arrow Flight", "PyTorch RPC", "Dask"
_SMALL_SIZE, _BULK_SIZE = 16, 16 << 20


def _peers(stack: ExitStack) -> dict[str, Negate]:
    return {
        "bare socket": stack.enter_context(bare_socket.negation()),
        PLAIN: stack.enter_context(plain_servicer.negation()),
        FLIGHT: stack.enter_context(arrow_flight.negation()),
        DASK: stack.enter_context(dask_futures.negation()),
    }


def _negation(client: ndwire.Client, x: Floats) -> Callable[[], Any]:
    """A small call multiplies by a new number each time. The first is -1, to match the peers."""
    if x.size > _SMALL_SIZE:
        return partial(client.call, "negative", x)
    numbers = itertools.count(-1.0, 0.001)
    return lambda: client.call("multiply", x, next(numbers))


def _negations(
    x: Floats,
    ours: Mapping[str, tuple[ndwire.Client, Target]],
    peers: Mapping[str, Negate],
    torch: torch_rpc.Pair | None,
    **turns: int,
) -> list[Row]:
    calls = {work: (_negation(client, x), target) for work, (client, target) in ours.items()}
    theirs: dict[str, Callable[[], Any]] = {
        name: partial(negate, x) for name, negate in peers.items()
    }
    if torch:
        theirs[TORCH] = torch.contender(torch_rpc.negation, x)
    return race(calls, theirs, assert_array_equal, **turns)


def _chains(
    client: ndwire.Client,
    torch: torch_rpc.Pair,
    where: str,
    plain: float | None,
    traced: float | None,
) -> list[Row]:
    x = floats(_SMALL_SIZE)
    held = client.put(x)

    def read(f: Callable[[Any], Any]) -> Any:
        return f(held).numpy()

    ours = {
        f"{CHAIN}{where}": (partial(read, chain), Target(plain)),
        f"{CHAIN}{where}, as a `program`": (partial(read, ndwire.program(chain)), Target(traced)),
    }
    return race(
        ours,
        {TORCH: torch.contender(torch_rpc.chain, x, STEPS)},
        assert_array_equal,
        rounds=11,
        repeat=20,
    )


def one_host() -> Iterator[Row]:
    with started() as (client, _), ExitStack() as stack:
        peers, torch = _peers(stack), stack.enter_context(torch_rpc.pair(over_tcp=False))
        small = {SMALL: (client, Target(1 / 0.7, [PLAIN]))}
        yield from _negations(floats(_SMALL_SIZE), small, peers, torch, rounds=9, repeat=100)
        yield from _chains(client, torch, "", 20, 50)
        # It takes ten times as long, and its churn of memory slows the next contender.
        del peers[PLAIN]
        bulk = {f"{BULK}, on one host": (client, Target(2.5, [FLIGHT, TORCH, DASK]))}
        yield from _negations(floats(_BULK_SIZE), bulk, peers, torch, rounds=15, repeat=3)


def tcp() -> Iterator[Row]:
    with started(shared_memory=False) as (client, _), ExitStack() as stack:
        peers, torch = _peers(stack), stack.enter_context(torch_rpc.pair(over_tcp=True))
        by_grpc = stack.enter_context(started("--lanes=off"))[0]
        small = {
            f"{SMALL}, over TCP": (client, Target(1 / 0.7, [PLAIN])),
            f"{SMALL}, by gRPC alone": (by_grpc, Target(None, [PLAIN])),
        }
        yield from _negations(floats(_SMALL_SIZE), small, peers, torch, rounds=9, repeat=100)
        yield from _chains(client, torch, ", over TCP", None, None)
        plain = {PLAIN: peers.pop(PLAIN)}
        bulk = {
            f"{BULK}, over TCP": (client, Target(1, [FLIGHT, TORCH])),
            f"{BULK}, by gRPC alone": (by_grpc, Target(None, [FLIGHT, TORCH])),
        }
        yield from _negations(floats(_BULK_SIZE), bulk, peers, torch, rounds=15, repeat=3)
        bulk = {f"{BULK}, over TCP, beside the plain servicer": (client, Target(6))}
        yield from _negations(floats(_BULK_SIZE), bulk, plain, None, rounds=5)


def _on_route(
    route: routes.Route, where: str, small_target: float, bulk_target: float
) -> Iterator[Row]:
    with started(route=route, shared_memory=False) as (client, _), ExitStack() as stack:
        peers = {
            PLAIN: stack.enter_context(plain_servicer.negation(route)),
            FLIGHT: stack.enter_context(arrow_flight.negation(route)),
        }
        if route.pem:
            peers["bare TLS socket"] = stack.enter_context(bare_socket.negation(route))
        small = {f"{SMALL}, {where}": (client, Target(small_target, [PLAIN]))}
        yield from _negations(floats(_SMALL_SIZE), small, peers, None, rounds=15, repeat=100)
        del peers[PLAIN]
        bulk = {f"{BULK}, {where}": (client, Target(bulk_target, [FLIGHT]))}
        yield from _negations(floats(_BULK_SIZE), bulk, peers, None, rounds=9, repeat=2)


def tls() -> Iterator[Row]:
    with routes.tls() as route:
        yield from _on_route(route, "over TLS", 1.7, 1.2)


def nginx() -> Iterator[Row]:
    return _on_route(routes.NGINX, "through nginx", 1.1, 1)
