"""Sizes and times as people type them."""

import math
import re
from string import ascii_letters

from ndwire.errors import InvalidArgument, quote

_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _quantity(text: str) -> tuple[float, str]:
    """Splits text into a number and its unit, in lower case. The number is NaN if it is bad."""
    number = text.strip().rstrip(ascii_letters)
    try:
        return float(number), text.strip().removeprefix(number).lower()
    except ValueError:
        return math.nan, ""


def parse_size(text: str | None, flag: str) -> int | None:
    """Parses `512MiB`, `8G` or `1.5GB` as bytes. `flag` names the option in an error.

    As in `dd`, GB is decimal, and G and GiB are binary.
    """
    if text is None:
        return None
    number, unit = _quantity(text)
    if match := re.fullmatch(r"([kmgt])(i?b?)|b?", unit):
        base = 1000 if match[2] == "b" else 1024
        if 1 <= (size := number * base ** " kmgt".index(match[1] or " ")) < 2**63:
            return int(round(size, 3))
    raise InvalidArgument(f"{flag} takes a positive size such as 512MiB or 8GB, not {quote(text)}")


def parse_time(text: str, flag: str, may_be_zero: bool = False) -> float:
    """Parses `10ms`, `90s`, `15m`, `12h` or `30d` as seconds."""
    number, unit = _quantity(text)
    if may_be_zero and number == 0 and unit in ("", *_SECONDS):
        return 0.0
    if not 0 < (seconds := number * _SECONDS.get(unit, 0)) < math.inf:
        raise InvalidArgument(
            f"{flag} takes a positive time in ms, s, m, h or d, such as 90s, not {quote(text)}"
        )
    return seconds
