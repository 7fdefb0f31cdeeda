"""A profile's rows as text."""

import linecache
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from ndwire._arrays.labels import source_path
from ndwire._profile.rows import ProfileRow, joined, split_line
from ndwire.errors import format_size, printable

_LONGEST_CELL = 56


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 9.995e-4 else f"{seconds * 1e6:.0f} us"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "count": ("count", str),
    "compute_seconds": ("compute", format_seconds),
    "compile_seconds": ("compile", format_seconds),
    "background_seconds": ("background", format_seconds),
    "queue_seconds": ("queue", format_seconds),
    "transfer_seconds": ("transfer", format_seconds),
    "fallback_seconds": ("local", format_seconds),
    "fallbacks": ("fallbacks", str),
    "wait_seconds": ("wait", format_seconds),
    "round_trips": ("trips", str),
    "bytes_sent": ("sent", format_size),
    "bytes_received": ("received", format_size),
    "recorded_ops": ("recorded", str),
}


def _lines(lines: Sequence[str]) -> str:
    """Writes lines briefly, as in `a.py:3-5,9`."""
    files = []
    for file, places in groupby(map(split_line, lines), lambda place: place[0]):
        numbers = enumerate(number for _, number in places)
        runs = [[n for _, n in run] for _, run in groupby(numbers, lambda x: x[1] - x[0])]
        files.append(f"{file}:" + ",".join(f"{x[0]}-{x[-1]}" if x[1:] else f"{x[0]}" for x in runs))
    return " ".join(files)


def _code(row: ProfileRow) -> str:
    """Gives the text of a row's only line, if its file is known, or else what the row did."""
    if len(row.lines) == 1:
        file, number = split_line(row.lines[0])
        if text := linecache.getline(source_path(file), number).strip():
            return text
    return ", ".join(row.names)


def _devices(row: ProfileRow) -> str:
    kinds = [each.partition("@")[0] + " (cluster)" * ("@" in each) for each in row.devices]
    return ", ".join(dict.fromkeys(kinds))


def _cut(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 3]}..."


def _table(
    rows: Sequence[ProfileRow],
    limit: int,
    amounts: Sequence[str],
    titles: tuple[str, str],
    describe: Callable[[ProfileRow], tuple[str, str]],
) -> str:
    """Lays rows out between two columns of text. Those past the limit are added up in one."""
    shown = [(row, *describe(row)) for row in rows[:limit]]
    if rest := rows[limit:]:
        shown.append((joined(rest), f"({len(rest)} more)", ""))
    columns = [([titles[0], *(_cut(first) for _, first, _ in shown)], str.ljust)]
    for name in amounts:
        (title, write), values = _COLUMNS[name], [getattr(row, name) for row, *_ in shown]
        columns.append(([title, *(write(x) if x else "" for x in values)], str.rjust))
    columns.append((["device", *(_cut(_devices(row)) for row, *_ in shown)], str.ljust))
    columns.append(([titles[1], *(_cut(last) for *_, last in shown)], str.ljust))
    padded = [
        [pad(cell, max(map(len, cells))) for cell in cells]
        for cells, pad in columns
        if any(cells[1:])
    ]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def table_by_line(rows: Sequence[ProfileRow], limit: int) -> str:
    return _table(
        rows,
        limit,
        [name for name in _COLUMNS if name != "count"],
        ("line", "code"),
        lambda row: (_lines(row.lines) or "(no line)", _code(row)),
    )


def table_by_op(rows: Sequence[ProfileRow], limit: int) -> str:
    return _table(
        rows, limit, list(_COLUMNS), ("op", "lines"), lambda row: (row.names[0], _lines(row.lines))
    )
