"""Output for people and for scripts. Names and keys are users' text, and stay text."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import chain, islice
from typing import Any

from ndwire.errors import Error, printable


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], lookahead: int = 200
) -> None:
    """Columns are as wide as the first rows need, so that a long table streams."""
    lines = ([printable(str(cell)) for cell in row] for row in chain([header], rows))
    first = list(islice(lines, lookahead))
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    for line in chain(first, lines):
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def json_default(value: Any) -> Any:
    """The `default` of `json.dumps`, for the SDK's records."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Error):
        return {"reason": value.reason, "message": str(value)}
    return value.isoformat() if isinstance(value, datetime) else str(value)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=json_default))
