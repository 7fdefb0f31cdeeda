"""`JobInfo`: a job's state and progress."""

from dataclasses import dataclass
from datetime import UTC, datetime

from ndwire.errors import Error, received
from ndwire.v1 import job_pb2
from ndwire.wire.jobs import state_name


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A job's state and progress at one moment, from `Job.info` or `Job.refresh`."""

    id: str
    """The id that `Jobs.get` takes."""
    name: str
    """The label that it was submitted with."""
    state: str
    """One of the states that `Job.state` lists."""
    priority: int
    """The priority that it was submitted with."""
    items: int
    """How many items the server has received."""
    succeeded: int
    """How many items have a value."""
    failed: int
    """How many items have an error."""
    created: datetime
    """When its submission began, in UTC."""
    finished: datetime | None
    """When it reached a final state, in UTC, or None until then."""
    seconds_left: float | None
    """An estimate from its recent rate, or None if it has no rate yet."""
    obstacle: Error | None
    """What is holding it up, such as a full disk, or None. It goes on by itself when it can."""
    output: str | None = None
    """The folder in a mount that its results go to, or None."""
    tenant: str | None = None
    """Whose it is, or None from a server of version 0.1."""
    started: datetime | None = None
    """When its first items began to run, in UTC. None until then, or if version 0.1 ran them."""
    retry_of: str | None = None
    """The id of the job whose failed items it has, or None if it is no retry."""


def read_job(job: job_pb2.Job) -> JobInfo:
    """Converts a job's message to a `JobInfo`."""
    has = job.HasField
    return JobInfo(
        id=job.id,
        name=job.name,
        state=state_name(job.state),
        priority=job.priority,
        items=job.items,
        succeeded=job.succeeded,
        failed=job.failed,
        created=datetime.fromtimestamp(job.created_time, UTC),
        finished=datetime.fromtimestamp(job.finished_time, UTC) if has("finished_time") else None,
        seconds_left=job.seconds_left if has("seconds_left") else None,
        obstacle=received(job.obstacle.reason, job.obstacle.message) if has("obstacle") else None,
        output=job.output or None,
        tenant=job.tenant or None,
        started=datetime.fromtimestamp(job.started_time, UTC) if has("started_time") else None,
        retry_of=job.retry_of or None,
    )
