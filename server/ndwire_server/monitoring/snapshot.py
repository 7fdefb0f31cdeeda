"""All that the dashboard shows, as one JSON object. It is internal, and changes with the page."""

import time
from typing import Any

from ndwire._version import __version__
from ndwire.wire.jobs import FINAL
from ndwire_server.access import Caller
from ndwire_server.meter import METER
from ndwire_server.monitoring.history import History
from ndwire_server.monitoring.subject import Subject

_MAX_OPS = 10
_MAX_JOBS = 12


def _jobs(subject: Subject, caller: Caller) -> list[dict[str, Any]]:
    owner, ledger = None if caller.is_admin else caller.name, subject.ledger
    jobs = ledger.newest(owner, ["running"], _MAX_JOBS)
    for states in (["queued", "submitting"], FINAL):
        jobs += ledger.newest(owner, states, _MAX_JOBS - len(jobs))
    described = []
    for job in jobs:
        seconds_left, obstacle = (None, None) if job.state in FINAL else subject.queue.outlook(job)
        fields = ("id", "name", "owner", "state", "items", "succeeded", "failed", "created")
        described.append(
            {field: getattr(job, field) for field in fields}
            | {"seconds_left": seconds_left, "obstacle": obstacle and str(obstacle)}
        )
    return described


def snapshot(
    subject: Subject, history: History, since: float, caller: Caller | None
) -> dict[str, Any]:
    """Without a caller, it has nothing that `/metrics` lacks."""
    totals = METER.read()
    costliest = sorted(totals.ops, key=totals.op_seconds.__getitem__, reverse=True)[:_MAX_OPS]
    return {
        "version": __version__,
        "time": time.time(),
        "started": subject.started,
        "stopping": subject.stopping.is_set(),
        "caller": caller and caller._asdict(),
        "samples": history.since(since),
        "memory_limit": subject.executor.memory.limit,
        "disk_used": subject.ledger.blobs.used,
        "sessions": len(subject.sessions),
        "in_flight": subject.in_flight(),
        "workers": [status._asdict() for status in subject.executor.statuses()],
        "compute_seconds": totals.seconds["compute"],
        "ops": [
            {"op": k[0], "device": k[1], "count": totals.ops[k], "seconds": totals.op_seconds[k]}
            for k in costliest
        ],
        "job_counts": subject.ledger.census()[0],
        "jobs": _jobs(subject, caller) if caller else [],
    }
