"""A profile's intervals, as a file in Chrome's JSON trace format."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

from ndwire._profile.rows import Key

CLIENT, SERVER = "client", "server"
# Perfetto may truncate a start and a length to nanoseconds separately, and does not nest slices
# that then overlap by one. Eighths of a microsecond are exact, both as floats and in nanoseconds.
_TICKS_PER_MICROSECOND = 8


class Slice(NamedTuple):
    """One interval, by the clock of the side that measured it."""

    side: str
    track: str
    """A thread of the client's, or a device of the server's."""
    work: int
    """Only slices of the same work may lie inside one another."""
    start: float
    end: float
    category: str
    key: Key
    moved: int = 0
    """The bytes that it sent and received."""


def write_trace(
    file: IO[str], slices: Iterable[Slice], zeros: dict[str, float], notes: Sequence[str]
) -> None:
    """Writes a trace. `zeros` has the moment at which it begins, by each side's clock."""
    about = json.dumps({"notes": " ".join(notes)})
    file.write(f'{{"displayTimeUnit": "ms", "otherData": {about}, "traceEvents": [')
    for index, event in enumerate(_events(slices, zeros)):
        file.write(",\n" * bool(index) + json.dumps(event))
    file.write("]}\n")


def _events(slices: Iterable[Slice], zeros: dict[str, float]) -> Iterator[dict[str, Any]]:
    pids = {CLIENT: 1, SERVER: 2}
    for side, pid in pids.items():
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": side}}
    lanes: dict[tuple[str, str], list[list[tuple[int, int]]]] = {}
    tids: dict[tuple[str, str, int], int] = {}
    for each in sorted(slices, key=lambda each: (each.start, -each.end)):
        side, track, pid = each.side, each.track, pids[each.side]
        start, end = (_ticks(x - zeros[side]) for x in (each.start, each.end))
        lane = _place(lanes.setdefault((side, track), []), start, end, each.work)
        if not (tid := tids.get((side, track, lane))):
            # A thread whose id is that of a process would be taken for its main thread.
            tid = tids[side, track, lane] = len(tids) + len(pids) + 1
            name = f"{track} ({lane + 1})" if lane else track
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": name}}
        yield {
            "ph": "X",
            "name": each.key.name,
            "cat": each.category,
            "pid": pid,
            "tid": tid,
            "ts": start / _TICKS_PER_MICROSECOND,
            "dur": (end - start) / _TICKS_PER_MICROSECOND,
            "args": {"lines": ", ".join(each.key.lines)}
            | ({"bytes": each.moved} if each.moved else {}),
        }


def _ticks(seconds: float) -> int:
    return max(round(seconds * 1e6 * _TICKS_PER_MICROSECOND), 0)


def _place(lanes: list[list[tuple[int, int]]], start: int, end: int, work: int) -> int:
    """Finds a lane in which a slice overlaps nothing in part, since the format forbids that.

    A lane is a stack of the ends and works of its open slices.
    """
    for stack in lanes:
        while stack and stack[-1][0] <= start:
            stack.pop()
    around = (i for i, x in enumerate(lanes) if x and x[-1][0] >= end and x[-1][1] == work)
    index = next(around, None)
    if index is None:
        index = next((i for i, stack in enumerate(lanes) if not stack), len(lanes))
    if index == len(lanes):
        lanes.append([])
    lanes[index].append((end, work))
    return index
