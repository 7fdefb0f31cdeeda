"""The database's tables as typed operations, and their rows."""

from typing import NamedTuple


class JobOptions(NamedTuple):
    """What a client chooses for a new job."""

    name: str = ""
    priority: int = 0
    device: str = ""


class Job(NamedTuple):
    """A row of the table `jobs`."""

    seq: int
    id: str
    tenant: str
    request_id: str
    name: str
    priority: int
    device: str
    state: str
    created: float
    updated: float
    items: int
    succeeded: int
    failed: int
    bookmark: str


class FinishedUnit(NamedTuple):
    first: int
    items: int
    blob: int
    size: int
