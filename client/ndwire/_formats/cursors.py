"""A place in a selection, as a short text, and what a selection remembers between its pages."""

import base64
import json
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sized
from typing import Any, NamedTuple, TypeVar

from ndwire._formats.documents import parse_json
from ndwire.errors import error

_Kept = TypeVar("_Kept", bound=Sized)

DONE = 2**62
"""As a cursor's `tensor`, it says that the whole file has been given."""
_MAX_NAMES = 500_000
_MAX_IDLE_SECONDS = 600
# Anything shorter is quick to read again.
_MIN_NAMES = 100


class Cursor(NamedTuple):
    """The first place of a selection that has not been given yet."""

    walk: str
    """A random name for the selection, under which its listings are remembered."""
    parts: tuple[str, ...] = ()
    """The path of a file."""
    tensor: int = 0
    row: int = 0

    def __str__(self) -> str:
        return base64.urlsafe_b64encode(json.dumps(self, separators=(",", ":")).encode()).decode()


def read_cursor(text: str) -> Cursor:
    """Parses a cursor. An empty text starts a new selection."""
    if not text:
        return Cursor(secrets.token_hex(12))
    try:
        fields = parse_json(base64.urlsafe_b64decode(text))
    except ValueError:
        fields = None
    match fields:
        case [str(walk), [*parts], int(tensor), int(row)] if (
            len(walk) == 24 and min(tensor, row) >= 0 and all(type(p) is str for p in parts)
        ):
            return Cursor(walk, tuple(parts), tensor, row)
    raise error("BAD_ARGUMENT", "the page token is none that a listing gave")


class Memory:
    """Keeps long listings and headers for the next page, which would otherwise read them again.

    A selection sees only its own, so a new one finds the files as they are. One that finds nothing
    here, as after a restart, reads again.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[str, str, str], tuple[float, Any]] = OrderedDict()
        self._names = 0

    def recall(
        self, walk: str, kind: str, path: str, read: Callable[[], _Kept], is_slow: bool = False
    ) -> _Kept:
        """Returns what `read` gave before, or calls it. What `is_slow` is kept however short."""
        key = walk, kind, path
        with self._lock:
            kept = self._kept.get(key)
        value: _Kept = read() if kept is None else kept[1]
        if len(value) >= _MIN_NAMES or is_slow:
            self._keep(key, value)
        return value

    def _keep(self, key: tuple[str, str, str], value: Sized) -> None:
        now = time.monotonic()
        with self._lock:
            if key in self._kept:
                self._drop(key)
            # Room is made before it is added, so even a listing beyond the bound is kept.
            while self._kept:
                oldest, (used, _) = next(iter(self._kept.items()))
                if self._names <= _MAX_NAMES and now - used < _MAX_IDLE_SECONDS:
                    break
                self._drop(oldest)
            self._kept[key] = now, value
            self._names += _weight(value)

    def forget(self, walk: str, kind: str, path: str) -> None:
        with self._lock:
            if (walk, kind, path) in self._kept:
                self._drop((walk, kind, path))

    def _drop(self, key: tuple[str, str, str]) -> None:
        self._names -= _weight(self._kept.pop(key)[1])


def _weight(value: Sized) -> int:
    # A giant must leave room for the headers that are read while it is in use.
    return min(max(len(value), _MIN_NAMES), _MAX_NAMES // 2)
