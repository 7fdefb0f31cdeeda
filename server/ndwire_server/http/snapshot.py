"""All that the dashboard shows, as one JSON object. It is internal, and changes with the page."""

import time
from typing import Any

from ndwire._version import __version__
from ndwire.wire.jobs import FINAL
from ndwire_server.access import Caller
from ndwire_server.base.meter import METER
from ndwire_server.http.history import History
from ndwire_server.http.state import ServerState
from ndwire_server.storage.tables import JobFilter

_MAX_OPS = 10
_MAX_JOBS = 12


def _jobs(state: ServerState, caller: Caller) -> list[dict[str, Any]]:
    tenant, job_store = None if caller.is_admin else caller.tenant, state.job_store
    jobs = job_store.newest(JobFilter(tenant, ["running"]), _MAX_JOBS)
    for states in (["queued", "submitting"], FINAL):
        jobs += job_store.newest(JobFilter(tenant, states), _MAX_JOBS - len(jobs))
    described = []
    for job in jobs:
        seconds_left, obstacle = (None, None) if job.state in FINAL else state.queue.status(job)
        fields = ("id", "name", "state", "items", "succeeded", "failed", "created", "output")
        described.append(
            {field: getattr(job, field) for field in fields}
            | {"owner": job.tenant}
            | {"seconds_left": seconds_left, "obstacle": obstacle and str(obstacle)}
        )
    return described


def snapshot(
    state: ServerState, history: History, since: float, caller: Caller | None
) -> dict[str, Any]:
    """Collects what the dashboard shows, with the samples taken after `since`.

    Without a caller, it has nothing that `/metrics` lacks.
    """
    totals = METER.read()
    costliest = sorted(totals.ops, key=totals.op_seconds.__getitem__, reverse=True)[:_MAX_OPS]
    workers = state.scheduler.statuses()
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
        "job_counts": state.job_store.count_by_state()[0],
        "jobs": _jobs(state, caller) if caller else [],
    }
