"""The dashboard's routes for jobs: the list, one job with its failures, cancel and retry."""

import logging
import math
import threading
from typing import Any

from ndwire.errors import REASONS, error, quote, unknown
from ndwire.ops.spec import invalid
from ndwire.v1 import job_pb2
from ndwire.wire.jobs import FINAL, STATES, UNFINISHED
from ndwire_server.access import Caller
from ndwire_server.http.state import ServerState
from ndwire_server.http.viewers import Question
from ndwire_server.jobs.batch import check_text
from ndwire_server.jobs.failure_summary import Group
from ndwire_server.storage.tables import Job, JobFilter, JobPlace

log = logging.getLogger(__name__)

_UNFINISHED_ROWS, _ENDED_ROWS = 5, 10
_MAX_RETRIES_SHOWN = 10
_FIELDS = ("id", "name", "tenant", "state", "items", "succeeded", "failed", "created", "output")
_LOWEST, _HIGHEST = JobPlace(-math.inf, 0), JobPlace(math.inf, 2**63 - 1)
# A retry may wait long for a mount, and must leave some of the pages' threads to monitoring.
_RETRYING = threading.BoundedSemaphore(2)


def _tenant(caller: Caller) -> str | None:
    """Whose jobs a viewer may see. None means everyone's."""
    return None if caller.is_admin else caller.tenant


def job_counts(state: ServerState, caller: Caller | None) -> dict[str, int]:
    """Counts a viewer's jobs by state. With no viewer, it counts all as `/metrics` does."""
    totals = state.job_store.database.jobs.totals(_tenant(caller) if caller else None)
    return dict.fromkeys(STATES, 0) | {each.state: each.jobs for each in totals}


def _describe(state: ServerState, job: Job) -> dict[str, Any]:
    is_final = job.state in FINAL
    seconds_left, obstacle = (None, None) if is_final else state.queue.status(job)
    return {field: getattr(job, field) for field in _FIELDS} | {
        "ended": job.updated if is_final else None,
        "seconds_left": seconds_left,
        "obstacle": obstacle and str(obstacle),
    }


def _cursor(job: Job) -> str:
    return "{!r}_{}".format(*job.place)


def _read_cursor(cursor: str) -> JobPlace:
    ended, _, seq = cursor.partition("_")
    place = JobPlace(float(ended), int(seq))
    if not (math.isfinite(place.ended) and _LOWEST.seq < place.seq < _HIGHEST.seq):
        raise invalid(f"{quote(cursor)} names no page")
    return place


def _page(
    state: ServerState, wanted: JobFilter, cursor: str, rows: int, rising: bool
) -> dict[str, Any]:
    """Lists the jobs after a cursor, with the cursors of the pages around, where there are any.

    A cursor is the place of the job before the page, so new jobs do not move it.
    """
    table = state.job_store.database.jobs
    place = _read_cursor(cursor) if cursor else _LOWEST if rising else _HIGHEST
    jobs, previous = table.beyond(wanted, place, rows + 1, rising), None
    if cursor:
        own = place._replace(seq=place.seq + (1 if rising else -1))
        before = table.beyond(wanted, own, rows + 1, not rising)
        previous = _cursor(before[rows]) if len(before) > rows else ""
    return {
        "jobs": [_describe(state, job) for job in jobs[:rows]],
        "previous": previous,
        "next": _cursor(jobs[rows - 1]) if len(jobs) > rows else None,
    }


def list_jobs(state: ServerState, question: Question) -> dict[str, Any]:
    """Gives a page of unfinished jobs, oldest first, and one of the others, last ended first.

    So a long job is at the top of one list, and then of the other.
    """
    search, chosen, tenant = (question.query.get(key, "") for key in ("search", "state", "tenant"))
    check_text("a search", search, may_be_empty=True)
    if chosen and chosen not in STATES:
        raise invalid(unknown("state", chosen, STATES))
    whose = _tenant(question.caller) or tenant or None

    def page(name: str, states: tuple[str, ...], rows: int, rising: bool) -> dict[str, Any]:
        wanted = JobFilter(whose, [each for each in states if chosen in ("", each)], search)
        return _page(state, wanted, question.query.get(name, ""), rows, rising)

    # In this order, a job that ends meanwhile is in both lists for a moment, and never in neither.
    return {
        "unfinished": page("unfinished", UNFINISHED, _UNFINISHED_ROWS, rising=True),
        "ended": page("ended", FINAL, _ENDED_ROWS, rising=False),
    }


def _find(state: ServerState, question: Question) -> Job:
    return state.job_store.get(_tenant(question.caller), question.query.get("id", ""))


def _reasons(failures: Group) -> list[dict[str, Any]]:
    return [
        {
            "reason": reason,
            "meaning": REASONS[reason][1] if reason in REASONS else "",
            "count": group.count,
            "messages": [
                {"text": text, "count": part.count, "keys": part.keys}
                for text, part in group.parts.items()
            ],
        }
        for reason, group in sorted(failures.parts.items(), key=lambda pair: -pair[1].count)
    ]


def show_job(state: ServerState, question: Question) -> dict[str, Any]:
    job = _find(state, question)
    failures = state.failures.of(job)
    retries = state.job_store.database.jobs.retries(job.id, _MAX_RETRIES_SHOWN)
    # If it was deleted meanwhile, its failures are missing and not damaged.
    _find(state, question)
    details = ("priority", "device", "queued", "started", "retry_of")
    return {
        **_describe(state, job),
        **{field: getattr(job, field) for field in details},
        "retries": [each.id for each in retries],
        "failures_read": failures.count,
        "reasons": _reasons(failures),
    }


def _log(act: str, question: Question, job: Job, **more: str) -> None:
    fields = {"name": question.caller.tenant, "of": job.tenant, "job": job.id, **more}
    log.info("a job was %s from the dashboard", act, extra={"fields": fields})


def cancel_job(state: ServerState, question: Question) -> dict[str, Any]:
    before = _find(state, question)
    job = state.jobs.cancel(before.tenant, before.id)
    if job.state == "cancelled" != before.state:
        _log("cancelled", question, job)
    return {"state": job.state}


def retry_job(state: ServerState, question: Question) -> dict[str, Any]:
    """Makes the new job as the owner would, whoever asks. A repeated `key` gives the same one."""
    source, key = _find(state, question), question.query.get("key", "")
    check_text("key", key)
    if state.stopping.is_set():
        raise error("SHUTTING_DOWN", "the server is stopping, and takes no new work")
    if not _RETRYING.acquire(blocking=False):
        raise error("SERVER_BUSY", "other retries are being submitted; try again in a moment")
    try:
        request = job_pb2.RetryJobRequest(id=source.id, request_id=f"dashboard/{source.id}/{key}")
        job, _ = state.jobs.retry(source.tenant, request, state.stopping)
    finally:
        _RETRYING.release()
    _log("retried", question, source, retry=job.id)
    return {"id": job.id}
