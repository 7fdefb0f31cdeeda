"""The dashboard's card of slow requests."""

from typing import Any

from ndwire_server.base.slow import SLOW
from ndwire_server.http.state import ServerState
from ndwire_server.http.viewers import Question


def slowest_requests(state: ServerState, question: Question) -> list[dict[str, Any]]:
    """Lists the viewer's slowest recent requests, or for an admin everyone's."""
    caller = question.caller
    return [each._asdict() for each in SLOW.slowest(None if caller.is_admin else caller.tenant)]
