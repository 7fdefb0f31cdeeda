"""Times ways of doing one thing, in turns, so that the machine's noise falls on them all."""

import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.testing import assert_array_equal
from numpy.typing import NDArray

# OpenBLAS's threads spin for a while after a call, and would take cores from the next contender.
SETTLE_SECONDS = 0.2


class Row(NamedTuple):
    work: str
    ours: str
    peer: str
    ratio: str
    target: str
    met: bool | None
    speedup: float | None = None
    """How many times as fast as the peer, for a row that belongs in the chart."""
    rival: str = ""


HEADING = "| Work | ndwire | Peers | Ratio | Target |\n|---|---|---|---|---|"


def line(row: Row) -> str:
    verdict = "" if row.met is None else f"{row.target}: {'met' if row.met else 'MISSED'}"
    return f"| {row.work} | {row.ours} | {row.peer} | {row.ratio} | {verdict} |"


class Target(NamedTuple):
    """How many times as fast as the fastest of some peers. With none named, all count."""

    speedup: float | None
    peers: Collection[str] = ()


def floats(*shape: int, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"


@dataclass
class Elsewhere:
    """A contender in another process, which has given its result and times its own turns."""

    result: Any
    take_turn: Callable[[int, float], list[float]]

    def __call__(self) -> Any:
        return self.result


def take_turn(work: Callable[[], Any], repeat: int, pause: float) -> list[float]:
    if isinstance(work, Elsewhere):
        return work.take_turn(repeat, pause)
    time.sleep(pause)
    samples = []
    for _ in range(repeat):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return samples


def medians(
    contenders: Sequence[Callable[[], Any]], rounds: int, repeat: int, pause: float = SETTLE_SECONDS
) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    order = list(zip(contenders, times, strict=True))
    for turn in range(rounds):
        # One contender can leave the machine slower for the next, so each follows every other.
        random.Random(turn).shuffle(order)
        for contender, samples in order:
            samples += take_turn(contender, repeat, pause)
    return list(map(statistics.median, times))


def compare(work: str, ours: float, peers: Mapping[str, float], target: Target) -> Row:
    """Of seconds. The ratio is to the peer that the target is about, and the others follow it."""
    rival = min(target.peers or peers, key=peers.__getitem__)
    speedup, least = peers[rival] / ours, target.speedup
    others = [
        f"{duration(peers[name])}, {name} ({peers[name] / ours:.2f}×)"
        for name in sorted(peers.keys() - {rival}, key=peers.__getitem__)
    ]
    return Row(
        work,
        duration(ours),
        "; ".join([f"{duration(peers[rival])}, {rival}", *others]),
        f"{speedup:.2f}× as fast" if speedup >= 0.1 else f"{1 / speedup:,.0f}× as slow",
        f"at least {least:.3g}×" if least else "",
        speedup >= least if least else None,
        speedup,
        rival,
    )


def close_race(
    work: str, ours: Callable[[], Any], peer: Callable[[], Any], peer_name: str, target: float
) -> Row:
    """Of two small calls that differ by less than the drift: many short turns, with no pause."""
    assert_array_equal(ours(), peer())
    seconds, theirs = medians([ours, peer], rounds=300, repeat=100, pause=0)
    return compare(work, seconds, {peer_name: theirs}, Target(target))


def race(
    ours: Mapping[str, tuple[Callable[[], Any], Target]],
    peers: Mapping[str, Callable[[], Any]],
    check: Callable[[Any, Any], object],
    *,
    rounds: int,
    repeat: int = 1,
) -> list[Row]:
    """A row for each of ours, after a warm-up in which `check` gets its result and each peer's."""
    for contender, _ in ours.values():
        result = contender()
        for peer in peers.values():
            check(result, peer())
        del result
    contenders = [*(contender for contender, _ in ours.values()), *peers.values()]
    times = medians(contenders, rounds, repeat)
    theirs = dict(zip(peers, times[len(ours) :], strict=True))
    return [
        compare(work, seconds, theirs, target)
        for (work, (_, target)), seconds in zip(ours.items(), times, strict=False)
    ]


def duel(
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
    contender = {work: (ours, Target(target))}
    return race(contender, {peer_name: peer}, check, rounds=rounds, repeat=repeat)[0]
