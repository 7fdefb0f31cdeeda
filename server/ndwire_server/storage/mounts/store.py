"""The interface of what lies behind a mount, and the cancelling of work that waits for it."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeAlias

from ndwire._formats.paths import Child, File
from ndwire.errors import error

Names: TypeAlias = tuple[str, ...]
"""A path from a store's root. No name is empty, `.` or `..`, or has a slash."""

_CANCELLED: ContextVar[threading.Event | None] = ContextVar("ndwire.mounts", default=None)


class LeadsOut(OSError):
    """A link's target is outside the store."""


class StoreDown(OSError):
    """The store fails as a whole, for now. Its text is fit for clients."""


class Store(Protocol):
    """A tree of files. Its methods raise only `OSError`, or CANCELLED."""

    is_remote: bool

    def check(self) -> None:
        """Raises if the root cannot be listed. The text is for the operator."""

    def is_folder(self, names: Names) -> bool: ...

    def children(self, names: Names) -> Sequence[Child]: ...

    def open(self, names: Names) -> File: ...

    def write(self, names: Names, pieces: Iterable[memoryview], replace: bool) -> None: ...

    def delete(self, names: Names) -> None: ...

    def close(self) -> None: ...


@contextmanager
def cancelled_by(event: threading.Event) -> Iterator[None]:
    """Makes this thread's reads, writes and listings of mounts stop once the event is set."""
    token = _CANCELLED.set(event)
    try:
        yield
    finally:
        _CANCELLED.reset(token)


def checkpoint() -> None:
    if (event := _CANCELLED.get()) and event.is_set():
        raise error("CANCELLED", "the work was cancelled while it used a mount")
