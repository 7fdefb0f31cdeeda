"""Server addresses, and the form of a token."""

import re

from ndwire.errors import InvalidArgument, quote

DEFAULT_ADDRESS = "127.0.0.1:50051"
TOKEN = re.compile(r"[!-9;-~]+")
"""Printable ASCII but for the colon, which separates the token file's fields."""


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]+)):([0-9]{1,5})", str(address))
    if not match or int(match[3]) > 65535:
        raise InvalidArgument(
            f"an address is HOST:PORT, such as {DEFAULT_ADDRESS}, not {quote(address)}"
        )
    return match[1] or match[2], int(match[3])
