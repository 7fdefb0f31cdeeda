"""Splits a graph whose heavy parts are independent into waves of subgraphs that run side by side.

An anchor is a step at which enough work has built up to be worth a task. A wave holds the anchors
that follow the same number of others, dealt out to tracks. A light step goes with the anchors that
it follows, and one that follows none, or several tracks, is repeated wherever it is needed.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from ndwire.graph.prune import operands, prune
from ndwire.ops.record import Step
from ndwire.ops.spec import Spec

_HEAVY_SECONDS = 0.02
_TRIP_SECONDS = 0.02
_MAX_ANCHORS = 1024
# A split must promise to take at most this share of the time.
_WORTHWHILE = 0.8

_Track: TypeAlias = tuple[int, int]
"""A wave, and a place in it."""


class Subgraph(NamedTuple):
    """The steps that one task runs, and the values wanted of them."""

    steps: Sequence[Step]
    targets: Collection[Spec]


def split(
    steps: Sequence[Step],
    seconds: Sequence[float],
    targets: Collection[Spec],
    workers: int,
    transfer_bytes: float,
) -> list[list[Subgraph]]:
    """Splits steps into waves to run in order, of which the last gives the targets.

    Returns no waves if splitting would not pay.
    """
    if workers < 2 or sum(seconds) < 2 * _HEAVY_SECONDS:
        return []
    follows, anchors = _find_anchors(steps, seconds)
    if len(anchors) > _MAX_ANCHORS:
        return []
    tracks = _assign_tracks(anchors, workers)
    if not any(place for _, place in tracks.values()):
        return []
    track_of: dict[Spec, _Track] = {}
    for step, latest in zip(steps, follows, strict=True):
        if len(found := {tracks[anchor] for anchor in latest}) == 1:
            track_of |= dict.fromkeys(step.outputs, found.pop())
    waves, estimate = _subgraphs(steps, seconds, targets, track_of, transfer_bytes)
    return waves if estimate < _WORTHWHILE * sum(seconds) else []


class _Anchor(NamedTuple):
    depth: int
    seconds: float


def _find_anchors(
    steps: Sequence[Step], seconds: Sequence[float]
) -> tuple[list[frozenset[int]], dict[int, _Anchor]]:
    """For each step the deepest anchors that it is or follows, and the anchors by their steps."""
    follows: list[frozenset[int]] = []
    anchors: dict[int, _Anchor] = {}
    depths: list[int] = []
    built_up: list[float] = []
    makers: dict[Spec | None, int] = {}
    for index, step in enumerate(steps):
        parents = [makers[value] for value in operands(step) if value in makers]
        depth = max((depths[parent] for parent in parents), default=0)
        work = seconds[index] + max((built_up[parent] for parent in parents), default=0)
        latest = frozenset[int]().union(*(follows[p] for p in parents if depths[p] == depth))
        if work >= _HEAVY_SECONDS:
            anchors[index] = _Anchor(depth := depth + 1, work)
            latest, work = frozenset([index]), 0
        follows.append(latest)
        depths.append(depth)
        built_up.append(work)
        makers |= dict.fromkeys(step.outputs, index)
    return follows, anchors


def _assign_tracks(anchors: dict[int, _Anchor], workers: int) -> dict[int, _Track]:
    """Assigns anchors to tracks, longest first, each to the least loaded track.

    Adjoining waves that have only one track become one wave.
    """
    by_depth: dict[int, list[int]] = {}
    for index, anchor in anchors.items():
        by_depth.setdefault(anchor.depth, []).append(index)
    tracks: dict[int, _Track] = {}
    wave, was_single = 0, False
    for _, members in sorted(by_depth.items()):
        wave += not (was_single and len(members) == 1)
        was_single = len(members) == 1
        loads = [0.0] * workers
        for index in sorted(members, key=lambda each: -anchors[each].seconds):
            place = loads.index(min(loads))
            loads[place] += anchors[index].seconds
            tracks[index] = wave, place
    return tracks


def _subgraphs(
    steps: Sequence[Step],
    seconds: Sequence[float],
    targets: Collection[Spec],
    track_of: dict[Spec, _Track],
    transfer_bytes: float,
) -> tuple[list[list[Subgraph]], float]:
    """Works back from the targets, and estimates the time that it all takes."""
    cost = {step.out: each for step, each in zip(steps, seconds, strict=True)}
    last = max(track_of.values())[0] + 1
    wanted: dict[_Track, set[Spec]] = {(last, 0): set(targets)}
    waves: dict[int, list[Subgraph]] = {}
    durations: dict[int, float] = {}
    while wanted:
        track = max(wanted)
        results = wanted.pop(track)
        earlier = {value for value, each in track_of.items() if each[0] < track[0]}
        own, sources = prune(steps, results, earlier)
        for value in sources & earlier:
            wanted.setdefault(track_of[value], set()).add(value)
        # The track whose inputs are largest can stay with them.
        moved = sum(value.nbytes for value in sources) if track[1] else 0
        moved += sum(v.nbytes for v in sources & earlier if not track[1] and track_of[v][1])
        duration = _TRIP_SECONDS + moved / transfer_bytes + sum(cost[step.out] for step in own)
        durations[track[0]] = max(durations.get(track[0], 0), duration)
        waves.setdefault(track[0], []).insert(0, Subgraph(own, results))
    return [waves[wave] for wave in sorted(waves)], sum(durations.values())
