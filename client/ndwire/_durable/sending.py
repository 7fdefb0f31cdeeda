"""Requests that name things, and that outlast a server's restart."""

import time
from collections.abc import Callable
from typing import TypeVar

from ndwire._deadline import Deadline
from ndwire.errors import DeadlineExceeded, Error, SessionLost, Unavailable, quote
from ndwire.ops.spec import invalid
from ndwire.wire.jobs import MAX_TEXT_BYTES

Result = TypeVar("Result")

_PAUSE_SECONDS = 0.2


def text(value: object, what: str) -> str:
    try:
        if isinstance(value, str) and len(value.encode()) <= MAX_TEXT_BYTES:
            return value
    except UnicodeEncodeError:
        pass
    raise invalid(f"{what} must be text of at most {MAX_TEXT_BYTES} bytes, not {quote(value)}")


def persist(attempt: Callable[[], Result], patience: float, deadline: Deadline) -> Result:
    """Tries again, for up to `patience` seconds, while the server is away or short of room."""
    end, losses = time.monotonic() + patience, 0
    while True:
        try:
            return attempt()
        except Error as cause:
            is_away = isinstance(cause, Unavailable | DeadlineExceeded) and cause.reason in (
                None,
                "SHUTTING_DOWN",
            )
            # A session that keeps being lost is a remote array's, and will not come back.
            losses += isinstance(cause, SessionLost)
            passes = is_away or cause.reason in ("SERVER_BUSY", "MEMORY_BUSY", "SESSION_LOST")
            if (
                is_away
                and deadline.left <= _PAUSE_SECONDS
                and not isinstance(cause, DeadlineExceeded)
            ):
                raise DeadlineExceeded(f"{deadline.exceeded()}: {cause}") from None
            if not passes or losses > 3 or time.monotonic() > end or not deadline.left:
                raise
            pause = max(_PAUSE_SECONDS, cause.retry_after or 0)
        deadline.check_abort()
        time.sleep(pause)
