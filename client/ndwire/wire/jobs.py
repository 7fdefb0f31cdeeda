"""The states and limits of `job.proto`, on which the client and the server must agree."""

from collections.abc import Sequence

from ndwire.errors import Error, error, quote, unknown
from ndwire.v1 import job_pb2

MAX_ITEMS = 4096
"""The most items in one batch."""
MAX_TEXT_BYTES = 1024
"""The longest key or name, in UTF-8."""


def state_name(state: job_pb2.JobState.ValueType) -> str:
    return job_pb2.JobState.Name(state).removeprefix("JOB_STATE_").lower()


STATES = {state_name(number): number for number in job_pb2.JobState.values() if number}
FINAL = ("succeeded", "completed_with_failures", "cancelled")
UNFINISHED = ("submitting", "queued", "running")


def state_numbers(state: str | Sequence[str] | None) -> list[job_pb2.JobState.ValueType]:
    """Converts one state's name, or several, for a request. An unknown name is an error."""
    names = [state] if isinstance(state, str) else list(state or ())
    for name in names:
        if name not in STATES:
            raise error("BAD_ARGUMENT", unknown("state", str(name), STATES))
    return [STATES[name] for name in names]


def other_output(job_id: str, output: str) -> Error:
    """The failure of a repeated submission whose output folder is not that of its job."""
    begun = f"the output {quote(output)}" if output else "no output"
    return error(
        "BAD_ARGUMENT",
        f"job {job_id} has this request_id, but was begun with {begun}. Submit it as it was, or "
        "delete it",
    )
