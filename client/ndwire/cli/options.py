"""Options that several commands share."""

import math
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from string import ascii_letters
from typing import Annotated, Any, Literal

import typer

from ndwire.errors import InvalidArgument, Unavailable, quote

_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}


def _quantity(text: str) -> tuple[float, str]:
    """The number, as Python spells it, or else NaN, and the unit after it."""
    number = text.strip().rstrip(ascii_letters)
    try:
        return float(number), text.strip().removeprefix(number).lower()
    except ValueError:
        return math.nan, ""


def parse_size(text: str | None, flag: str) -> int | None:
    """Bytes from `512MiB`, `8G` or `1.5GB`. As in `dd`, GB is decimal, and G and GiB are binary."""
    if text is None:
        return None
    number, unit = _quantity(text)
    if match := re.fullmatch(r"([kmgt])(i?b?)|b?", unit):
        base = 1000 if match[2] == "b" else 1024
        if 1 <= (size := number * base ** " kmgt".index(match[1] or " ")) < 2**63:
            return int(round(size, 3))
    raise InvalidArgument(f"{flag} takes a positive size such as 512MiB or 8GB, not {quote(text)}")


def parse_time(text: str, flag: str, may_be_zero: bool = False) -> float:
    """Seconds from `10ms`, `90s`, `15m`, `12h` or `30d`."""
    number, unit = _quantity(text)
    if may_be_zero and number == 0 and unit in ("", *_SECONDS):
        return 0.0
    if not 0 < (seconds := number * _SECONDS.get(unit, 0)) < math.inf:
        raise InvalidArgument(
            f"{flag} takes a positive time in ms, s, m, h or d, such as 90s, not {quote(text)}"
        )
    return seconds


def parse_timeout(text: str) -> float:
    """Seconds from a time, or from a bare number."""
    with suppress(ValueError):
        return float(text)
    try:
        return parse_time(text, "it")
    except InvalidArgument as cause:
        raise typer.BadParameter(str(cause)) from None


def require_dask() -> None:
    if not find_spec("distributed"):
        raise Unavailable("a cluster needs Dask: install ndwire with its `cluster` extra")


def option(variable: str, metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(envvar=f"NDWIRE_{variable}", metavar=metavar, help=text, **more)


def switch(flag: str, text: str) -> Any:
    variable = flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, envvar=f"NDWIRE_{variable}", help=text)


def file_option(variable: str, text: str) -> Any:
    return option(variable, "FILE", text, exists=True, dir_okay=False)


Devices = Annotated[
    str, option("DEVICES", "LIST", "auto, or devices that must be there, such as cpu,cuda:0.")
]
GpuMemoryLimit = Annotated[
    str | None,
    option("GPU_MEMORY_LIMIT", "SIZE", "Memory on each GPU. By default, 90% of what is free."),
]
LogFormat = Annotated[Literal["text", "json"], option("LOG_FORMAT", "FORMAT", "text or json.")]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    option("LOG_LEVEL", "LEVEL", "debug, which has every request, info, warning or error."),
]
ClusterCa = Annotated[Path | None, file_option("CLUSTER_CA", "For tls://, the cluster's CA.")]
ClusterCert = Annotated[Path | None, file_option("CLUSTER_CERT", "For tls://, a certificate.")]
ClusterKey = Annotated[Path | None, file_option("CLUSTER_KEY", "For tls://, its private key.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def group(summary: str) -> typer.Typer:
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
