"""Checks the globs and filters that choose tensors from a server's mounts."""

from collections.abc import Iterable
from os import PathLike
from pathlib import PurePath

from ndwire._arguments import check_integer
from ndwire.errors import quote
from ndwire.ops.spec import invalid
from ndwire.v1 import file_pb2


def as_text(given: object, what: str) -> str:
    text = PurePath(given).as_posix() if isinstance(given, PathLike) else given
    if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
        raise invalid(f"{what} must be text, not {quote(text)}")
    return text


def _texts(given: object, what: str) -> list[str]:
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return [as_text(each, what) for each in given]
    return [as_text(given, what)]


def selection(globs: object, match: object, ndim: object) -> file_pb2.FileSelection:
    """Makes the message for one glob or several, one pattern or several or None, and `ndim`."""
    chosen = file_pb2.FileSelection(
        globs=_texts(globs, "a glob"), match=() if match is None else _texts(match, "match")
    )
    if not chosen.globs:
        raise invalid("give at least one glob")
    if ndim is not None:
        chosen.ndim = check_integer(ndim, "ndim", 0, 2**31 - 1)
    return chosen
