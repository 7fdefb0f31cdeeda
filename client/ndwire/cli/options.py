"""Options that several commands share."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ndwire._units import parse_size as parse_size
from ndwire._units import parse_time as parse_time
from ndwire.errors import InvalidArgument, Unavailable


def parse_timeout(text: str) -> float:
    """Parses a time such as `5m`, or a bare number, as seconds."""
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
    """Declares an option that the environment variable `NDWIRE_<variable>` can also set."""
    return typer.Option(envvar=f"NDWIRE_{variable}", metavar=metavar, help=text, **more)


def switch(flag: str, text: str) -> Any:
    """Declares a flag without a value, which the environment variable of its name can also set."""
    variable = flag.removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, envvar=f"NDWIRE_{variable}", help=text)


def file_option(variable: str, text: str) -> Any:
    """Declares an option that names an existing file."""
    return option(variable, "FILE", text, exists=True, dir_okay=False)


Devices = Annotated[
    str, option("DEVICES", "LIST", "auto, or devices that must be there, such as cpu,cuda:0.")
]
GpuMemoryLimit = Annotated[
    str | None,
    option("GPU_MEMORY_LIMIT", "SIZE", "Memory on each GPU. By default, 90% of what is free."),
]
Tf32 = Annotated[bool, switch("--tf32", "Let GPUs round float32 matrices to TF32 in products.")]
LogFormat = Annotated[Literal["text", "json"], option("LOG_FORMAT", "FORMAT", "text or json.")]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"],
    option("LOG_LEVEL", "LEVEL", "debug, which has every request, info, warning or error."),
]
ClusterCa = Annotated[Path | None, file_option("CLUSTER_CA", "For tls://, the cluster's CA.")]
ClusterCert = Annotated[Path | None, file_option("CLUSTER_CERT", "For tls://, a certificate.")]
ClusterKey = Annotated[Path | None, file_option("CLUSTER_KEY", "For tls://, its private key.")]
Mount = Annotated[
    list[str] | None,
    option("MOUNT", "NAME=PATH_OR_URL", "Offer a folder or an s3:// prefix. It may be repeated."),
]
MountRw = Annotated[
    list[str] | None, option("MOUNT_RW", "NAME=PATH_OR_URL", "The same, and jobs may write there.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def group(summary: str) -> typer.Typer:
    """Makes a group of commands, with plain help text."""
    return typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


Audience = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TENANT]...", help="Or '*' for everyone. None ends the sharing."),
]
