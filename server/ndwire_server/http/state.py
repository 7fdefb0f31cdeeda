"""The parts of a server that monitoring reads."""

from collections.abc import Callable
from threading import Event
from typing import NamedTuple

from ndwire_server.base.quotas import Quotas
from ndwire_server.certificates import Certificates
from ndwire_server.functions.registry import Functions
from ndwire_server.health import Health
from ndwire_server.jobs.failure_summary import FailureSummaries
from ndwire_server.jobs.queue import Queue
from ndwire_server.jobs.store import JobStore
from ndwire_server.rpc.disks import Disks
from ndwire_server.rpc.jobs import JobService
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.sessions.registry import Sessions
from ndwire_server.storage.daily_usage import DailyUsage


class ServerState(NamedTuple):
    address: str
    """Where it takes RPCs."""
    scheduler: Scheduler
    sessions: Sessions
    functions: Functions
    job_store: JobStore
    queue: Queue
    jobs: JobService
    failures: FailureSummaries
    daily_usage: DailyUsage
    quotas: Quotas
    disks: Disks
    in_flight: Callable[[], int]
    certificates: Certificates | None
    health: Health
    stopping: Event
    started: float
    """In seconds since 1970."""
