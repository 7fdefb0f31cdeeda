"""Times two ways of doing one thing, in turns, so that the machine's noise falls on both."""

import statistics
import time
from collections.abc import Callable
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
    """Medians over `rounds` turns, after a warm-up whose results go to `check`."""
    check(ours(), peer())
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds):
        for contender, samples in zip((ours, peer), times, strict=True):
            time.sleep(_SETTLE_SECONDS)
            for _ in range(repeat):
                start = time.perf_counter()
                contender()
                samples.append(time.perf_counter() - start)
    our_time, peer_time = map(statistics.median, times)
    ratio = peer_time / our_time
    return Row(
        work,
        duration(our_time),
        f"{duration(peer_time)}, {peer_name}",
        f"{ratio:.2f}× as fast",
        f"at least {target:g}×" if target else "",
        ratio >= target if target else None,
    )
