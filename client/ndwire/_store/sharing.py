"""Whom a tensor or a function is shared with, to and from its message."""

from collections.abc import Iterable

from ndwire._store.text import check_text
from ndwire.v1 import function_pb2

_EVERYONE = "*"


def write_audience(to: str | Iterable[str] | None) -> function_pb2.Audience:
    names = [check_text(x, "a tenant") for x in ([to] if isinstance(to, str) and to else to or ())]
    tenants = [name for name in names if name != _EVERYONE]
    return function_pb2.Audience(tenants=tenants, everyone=_EVERYONE in names)


def read_audience(message: function_pb2.Audience) -> tuple[str, ...]:
    return (_EVERYONE,) if message.everyone else tuple(message.tenants)
