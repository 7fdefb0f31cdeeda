"""Prints tables and JSON. Users' names and keys are escaped, so a terminal only shows them."""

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
    """Prints rows in aligned columns.

    The first `lookahead` lines set the widths, so that a long table prints as it arrives.
    """
    lines = ([printable(str(cell)) for cell in row] for row in chain([header], rows))
    first = list(islice(lines, lookahead))
    widths = [max(map(len, column)) for column in zip(*first, strict=True)]
    for line in chain(first, lines):
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"


def json_default(value: Any) -> Any:
    """Converts the SDK's records, errors and times for `json.dumps`."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Error):
        return {"reason": value.reason, "message": str(value)}
    return value.isoformat() if isinstance(value, datetime) else str(value)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=json_default))
