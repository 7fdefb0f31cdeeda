"""The trace and the request id that the SDK's calls carry to the server."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ndwire.errors import InvalidArgument, quote
from ndwire.wire.headers import Headers, parse

_GIVEN: ContextVar[Headers | None] = ContextVar("ndwire.headers", default=None)
# An application that has not imported this has no span, so the SDK never imports it.
_OPENTELEMETRY = "opentelemetry.trace"


@contextmanager
def request_context(
    *, x_request_id: str | None = None, traceparent: str | None = None
) -> Iterator[None]:
    """Sends these headers with every call in a `with` block, for the server's log and spans.

    An application that uses OpenTelemetry need not give `traceparent`, since its calls are already
    [children of its active span](tracing.md).

    Args:
        x_request_id: Your own id for the work. The first 128 characters are kept.
        traceparent: A W3C Trace Context header, which has the place of the active span. A malformed
            one is ignored.

    Example:
        with ndwire.request_context(x_request_id="checkout-8841"):
            client.call("det", np.eye(3))

    It applies to the current thread or asyncio task. An inner block keeps what it does not give.
    """
    for name, value in ("x_request_id", x_request_id), ("traceparent", traceparent):
        if not isinstance(value, str | None):
            raise InvalidArgument(f"{name} must be text, not {quote(value)}")
    given, outer = parse(traceparent or "", "", x_request_id or ""), _GIVEN.get()
    token = _GIVEN.set(given.over(outer) if given else outer)
    try:
        yield
    finally:
        _GIVEN.reset(token)


def current_headers() -> Headers | None:
    """Returns the headers for a request that is made now, if there are any."""
    if _OPENTELEMETRY not in sys.modules:
        return _GIVEN.get()
    given, span = _GIVEN.get(), _active_span()
    return given.over(span) if given else span


def _active_span() -> Headers | None:
    # Another thread may be half way through the import.
    get_span = getattr(sys.modules.get(_OPENTELEMETRY), "get_current_span", None)
    if not get_span or not (span := get_span().get_span_context()).is_valid:
        return None
    traceparent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
    return parse(traceparent, span.trace_state.to_header(), "")
