"""The headers that tie a request to its caller's trace and logs."""

import re
import string
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote

from ndwire.v1 import headers_pb2

NAMES = "traceparent", "tracestate", "x-request-id"

# From W3C Trace Context: neither id is all zeros, and only a later version may have more fields.
_TRACEPARENT = re.compile(
    r"(?!ff|00.{53}-)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?=-|\Z)"
)
_TRACESTATE = re.compile(r"[ -~]{0,512}")
_MAX_ID_CHARACTERS = 128


class Headers(NamedTuple):
    """A request's headers. Each is short printable ASCII, and is empty if it was not given."""

    traceparent: str = ""
    tracestate: str = ""
    x_request_id: str = ""

    def metadata(self) -> tuple[tuple[str, str], ...]:
        return tuple((name, value) for name, value in zip(NAMES, self, strict=True) if value)

    def message(self) -> headers_pb2.Headers:
        return headers_pb2.Headers(**self._asdict())

    def over(self, outer: "Headers | None") -> "Headers":
        """Takes the trace or the id that these lack from `outer`."""
        if not outer:
            return self
        trace = self if self.traceparent else outer
        return Headers(trace.traceparent, trace.tracestate, self.x_request_id or outer.x_request_id)


def parse(traceparent: str, tracestate: str, x_request_id: str) -> Headers | None:
    """Makes headers of anybody's text, or returns None if none of it is of use.

    A malformed `traceparent` is dropped with its `tracestate`. An id is cut short, and what is not
    printable ASCII in it is percent-encoded.
    """
    match = _TRACEPARENT.match(traceparent.strip())
    if not (match or x_request_id):
        return None
    text = quote(x_request_id[:_MAX_ID_CHARACTERS], string.punctuation + " ", errors="replace")
    return Headers(
        match[0] if match else "",
        tracestate if match and _TRACESTATE.fullmatch(tracestate) else "",
        text[:_MAX_ID_CHARACTERS].strip(),
    )


def from_metadata(metadata: Mapping[str, object]) -> Headers | None:
    """Reads the headers of an HTTP request, or an RPC's metadata."""
    if "traceparent" not in metadata and "x-request-id" not in metadata:
        return None
    return parse(*(str(metadata.get(name, "")) for name in NAMES))


def from_message(message: headers_pb2.Headers, outer: Headers | None) -> Headers | None:
    """Reads the headers of a request inside a stream, whose own are `outer`."""
    own = parse(message.traceparent, message.tracestate, message.x_request_id)
    return own.over(outer) if own else outer
