"""Times two ways of doing one thing, in turns, so that the machine's noise falls on both."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

# OpenBLAS's threads spin for a while after a call, and would take cores from the next contender.
_SETTLE_SECONDS = 0.2


class Row(NamedTuple):
    work: str
    ours: str
    peer: str
    ratio: str
    target: str
    met: bool | None


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


def race(
    work: str,
    ours: Callable[[], Any],
    peer: Callable[[], Any],
    peer_name: str,
    check: Callable[[Any, Any], object],
    *,
    rounds: int,
    target: float | None,
    repeat: int = 1,
) -> Row:
    peers = {peer_name: (peer, target)}
    return race_all(work, ours, peers, check, rounds=rounds, repeat=repeat)[0]


def medians(contenders: Sequence[Callable[[], Any]], rounds: int, repeat: int) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, samples in zip(contenders, times, strict=True):
            time.sleep(_SETTLE_SECONDS)
            for _ in range(repeat):
                start = time.perf_counter()
                contender()
                samples.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def race_all(
    work: str,
    ours: Callable[[], Any],
    peers: Mapping[str, tuple[Callable[[], Any], float | None]],
    check: Callable[[Any, Any], object],
    *,
    rounds: int,
    repeat: int = 1,
) -> list[Row]:
    """A row for each peer and its target, after a warm-up whose results go to `check`."""
    result = ours()
    for peer, _ in peers.values():
        check(result, peer())
    del result
    our_time, *times = medians([ours, *(peer for peer, _ in peers.values())], rounds, repeat)
    return [
        Row(
            work,
            duration(our_time),
            f"{duration(time)}, {name}",
            f"{time / our_time:.2f}× as fast",
            f"at least {target:.3g}×" if target else "",
            time / our_time >= target if target else None,
        )
        for (name, (_, target)), time in zip(peers.items(), times, strict=True)
    ]
