"""Server addresses, and the form of a token."""

import os
import re
import urllib.parse
from pathlib import Path

from ndwire.errors import InvalidArgument, quote

DEFAULT_ADDRESS = "127.0.0.1:50051"
TOKEN = re.compile(r"[!-9;-~]+")
"""Printable ASCII but for the colon, which separates the token file's fields."""

_UNIX = "unix:"
# What macOS allows, which is a little less than Linux does.
_MAX_PATH_BYTES = 103


def split_address(address: str) -> tuple[str, int]:
    """Parses `HOST:PORT` or `[IPV6]:PORT` into a host and a port."""
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", str(address))
    if not match or int(match[3]) > 65535:
        raise InvalidArgument(
            f"an address is HOST:PORT, such as {DEFAULT_ADDRESS}, not {quote(address)}"
        )
    return match[1] or match[2], int(match[3])


def unix_path(address: str) -> Path | None:
    """Returns the absolute path in a `unix:PATH` address, or None for any other form."""
    if not str(address).startswith(_UNIX):
        return None
    text = address.removeprefix(_UNIX).removeprefix("//")
    path = Path(text).expanduser().absolute()
    if not text or "\0" in text or len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise InvalidArgument(
            f"unix:PATH needs a path of at most {_MAX_PATH_BYTES} bytes when it is made absolute, "
            f"not {quote(address)}"
        )
    return path


def grpc_target(address: str) -> str:
    """Checks an address of either form, and returns it as gRPC spells it."""
    if path := unix_path(address):
        return _UNIX + urllib.parse.quote(os.fsencode(path))
    split_address(address)
    return address
