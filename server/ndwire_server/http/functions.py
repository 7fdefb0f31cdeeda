"""The dashboard's rows for published functions."""

from typing import Any

from ndwire_server.functions.activity import ACTIVITY
from ndwire_server.functions.registry import name_for
from ndwire_server.http.state import ServerState
from ndwire_server.http.viewers import Question

_MAX_ROWS = 50


def list_functions(state: ServerState, question: Question) -> dict[str, Any]:
    """Describes the functions that the viewer may call, or for an admin all, by compute."""
    caller, functions = question.caller, state.functions

    def is_shown(owner: str, name: str) -> bool:
        if caller.is_admin or caller.tenant == owner:
            # A call may end after its function has been deleted.
            return bool(functions.versions(owner, name))
        return functions.audience(owner, name).includes(caller.tenant)

    rows = ACTIVITY.costliest(is_shown, _MAX_ROWS + 1)
    for row in rows:
        row["name"] = name_for(caller.tenant, row.pop("owner"), row["name"])
    return {"functions": rows[:_MAX_ROWS], "has_more": len(rows) > _MAX_ROWS}
