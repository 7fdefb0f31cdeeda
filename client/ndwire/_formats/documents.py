"""Parses the JSON of headers, indexes and metadata, in bounded time and memory."""

import json
from typing import Any

from ndwire._formats.paths import File, read_bytes

MAX_DOCUMENT_BYTES = 100_000_000
"""The limit that safetensors sets for its header."""
# Each takes some 60 bytes of memory, and as few as three of text.
_MAX_CONTAINERS = 3_000_000


def parse_json(text: bytes) -> Any:
    """Parses JSON, and raises a `ValueError` for any that is wrong or out of bounds."""
    if text.count(b"[") + text.count(b"{") > _MAX_CONTAINERS:
        raise ValueError("its JSON has too many parts")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def read_json(file: File) -> Any:
    if file.size > MAX_DOCUMENT_BYTES:
        raise ValueError("it is too large for an index or for metadata")
    return parse_json(read_bytes(file, 0, file.size))
