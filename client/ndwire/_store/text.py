"""Checks the names, keys and ids that are sent to a server."""

from ndwire.errors import quote
from ndwire.ops.spec import invalid
from ndwire.wire.jobs import MAX_TEXT_BYTES


def check_text(value: object, what: str) -> str:
    """Returns the value if it is a string that the server accepts. `what` names it in the error."""
    try:
        if isinstance(value, str) and len(value.encode()) <= MAX_TEXT_BYTES:
            return value
    except UnicodeEncodeError:
        pass
    raise invalid(f"{what} must be text of at most {MAX_TEXT_BYTES} bytes, not {quote(value)}")
