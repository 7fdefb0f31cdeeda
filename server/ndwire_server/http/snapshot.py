"""All that the dashboard shows, as one JSON object. It is internal, and changes with the page."""

import time
from typing import Any

from ndwire._version import __version__
from ndwire.errors import Error
from ndwire_server.access import Caller
from ndwire_server.base.meter import METER
from ndwire_server.http.history import History
from ndwire_server.http.jobs import job_counts
from ndwire_server.http.state import ServerState

_MAX_OPS = 10


def _job_counts(state: ServerState, caller: Caller | None) -> dict[str, int] | None:
    """Gives None if the database fails, so that the page still loads and says why."""
    try:
        return job_counts(state, caller)
    except Error:
        return None


def snapshot(
    state: ServerState, history: History, since: float, caller: Caller | None
) -> dict[str, Any]:
    """Collects what the dashboard shows, with the samples taken after `since`.

    Without a caller, it has no tenant's name or text.
    """
    totals = METER.read()
    costliest = sorted(totals.ops, key=totals.op_seconds.__getitem__, reverse=True)[:_MAX_OPS]
    workers, counts = state.scheduler.statuses(), _job_counts(state, None)
    return {
        "version": __version__,
        "time": time.time(),
        "started": state.started,
        "stopping": state.stopping.is_set(),
        "caller": caller and {"name": caller.tenant, "is_admin": caller.is_admin},
        "samples": history.since(since),
        "memory_limit": state.scheduler.memory.limit,
        "disk_used": state.job_store.blobs.used,
        "sessions": len(state.sessions),
        "in_flight": state.in_flight(),
        "workers": [status._asdict() for status in workers],
        "problems": [
            {"summary": each.summary, "detail": caller and each.detail, "remedy": each.remedy}
            for each in state.health.problems(workers)
        ],
        "compute_seconds": totals.seconds["compute"],
        "ops": [
            {"op": k[0], "device": k[1], "count": totals.ops[k], "seconds": totals.op_seconds[k]}
            for k in costliest
        ],
        "job_counts": counts,
        "own_job_counts": _job_counts(state, caller) if caller else None,
    }
