"""A profile's totals, and the lines of the program that they belong to."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, NamedTuple

from ndwire.graph.gradient import GRADIENT_OF

_MAX_ROWS = 20_000
_LEAST_WEIGHT = 0.05
# A label is a line, with a gradient's words before it and the names of composite ops after it.
_LINE = re.compile(rf"(?:{GRADIENT_OF}\w+ at )*(.+?:[0-9]{{1,9}})(?:: \w+)*")


@dataclass(frozen=True)
class ProfileRow:
    """What was measured for some ops on some lines. Times are in seconds."""

    names: tuple[str, ...] = ()
    """What was done, such as "matmul", "fused(add, exp)" or "Upload". The longest comes first."""
    lines: tuple[str, ...] = ()
    """Each as `file.py:12`. There are several if their ops ran as one step."""
    devices: tuple[str, ...] = ()
    """Where it ran, such as "cpu" or "cuda:0". A cluster's has "@" and its worker's address."""
    count: int = 0
    """How often it was done."""
    compute_seconds: float = 0.0
    """The time of its steps on the server."""
    compile_seconds: float = 0.0
    """The time to trace, plan, specialise and compile, on either side."""
    background_seconds: float = 0.0
    """The time that the server compiled loops on a thread of their own, which no work waits for."""
    queue_seconds: float = 0.0
    """The time that the server's work waited for a device or for memory."""
    transfer_seconds: float = 0.0
    """The time that the server moved tensors to and from GPUs and cluster workers."""
    wait_seconds: float = 0.0
    """The time that the program waited for the server, which overlaps the server's own times."""
    fallback_seconds: float = 0.0
    """The time that local NumPy ran in place of the server."""
    fallbacks: int = 0
    """How often work went to local NumPy, or from a GPU to the CPU."""
    recorded_ops: int = 0
    """The ops on remote arrays that Python recorded one by one."""
    round_trips: int = 0
    """How often the program waited for an answer."""
    bytes_sent: int = 0
    """The bytes of messages and tensors that went to the server."""
    bytes_received: int = 0
    """Those that came back."""


_AMOUNTS = [each.name for each in fields(ProfileRow)][3:]


class Key(NamedTuple):
    """What one of the finest rows is for."""

    name: str
    lines: tuple[str, ...]
    device: str


def split_line(line: str) -> tuple[str, int]:
    file, _, number = line.rpartition(":")
    return file, int(number)


@lru_cache(1024)
def lines_of(labels: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the lines that some labels name, in order and each once."""
    return tuple(sorted({m[1] for m in map(_LINE.fullmatch, labels) if m}, key=split_line))


def _work_seconds(row: ProfileRow) -> float:
    return row.compute_seconds + row.transfer_seconds + row.compile_seconds + row.fallback_seconds


class Totals:
    """Adds up amounts by key, in bounded memory."""

    def __init__(self) -> None:
        self._amounts: dict[Key, dict[str, Any]] = {}
        self.has_overflowed = False
        """Whether some amounts are under "other", with no lines."""

    def add(self, key: Key, **amounts: float) -> None:
        if key not in self._amounts and len(self._amounts) >= _MAX_ROWS:
            key, self.has_overflowed = Key("other", (), ""), True
        own = self._amounts.setdefault(key, {})
        for name, amount in amounts.items():
            own[name] = own.get(name, 0) + amount

    def rows(self) -> list[ProfileRow]:
        return _ranked(
            [
                ProfileRow((name,), lines, (device,) if device else (), **amounts)
                for (name, lines, device), amounts in self._amounts.items()
            ]
        )


def joined(rows: Sequence[ProfileRow]) -> ProfileRow:
    """Adds rows up."""
    return ProfileRow(
        names=tuple(dict.fromkeys(name for row in rows for name in row.names)),
        lines=tuple(sorted({line for row in rows for line in row.lines}, key=split_line)),
        devices=tuple(sorted({device for row in rows for device in row.devices})),
        **{name: sum(getattr(row, name) for row in rows) for name in _AMOUNTS},
    )


def grouped(rows: Iterable[ProfileRow], key: Callable[[ProfileRow], Hashable]) -> list[ProfileRow]:
    """Adds up the rows that have the same key."""
    groups: dict[Hashable, list[ProfileRow]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return _ranked(list(map(joined, groups.values())))


def _ranked(rows: list[ProfileRow]) -> list[ProfileRow]:
    """Puts the longest first.

    Waiting counts for little where work explains it, or else the line that prints a result would
    come before the line that computes it. This decides the order alone, and no figure.
    """
    waited, worked = sum(row.wait_seconds for row in rows), sum(map(_work_seconds, rows))
    weight = max(1 - worked / waited, _LEAST_WEIGHT) if waited else _LEAST_WEIGHT

    def length(row: ProfileRow) -> float:
        idle = row.wait_seconds + row.queue_seconds
        return _work_seconds(row) + weight * idle + _LEAST_WEIGHT * row.background_seconds

    return sorted(rows, key=length, reverse=True)
