"""Why a server that answers cannot do all of its work: for the page, the metrics and the SDK."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from ndwire.errors import format_size
from ndwire_server.backends.interface import Status
from ndwire_server.certificates import Certificates
from ndwire_server.jobs.queue import Queue
from ndwire_server.scheduler.scheduler import Scheduler
from ndwire_server.sessions.registry import Sessions
from ndwire_server.storage.blobs import Blobs
from ndwire_server.storage.database import Database

_MAKE_ROOM = "Delete jobs, tensors or functions"
# What is wrong, and what ends it. Anybody may read these.
CAUSES = {
    "scheduler_lost": (
        "The cluster's scheduler cannot be reached.",
        "Work for the cluster waits or fails until it is back. The server keeps trying.",
    ),
    "no_workers": (
        "The cluster has no worker.",
        "Jobs and large calls need one. Start one with the command ndwire worker.",
    ),
    "gpu_lost": (
        "The cluster has lost a GPU.",
        "Its worker died, as one does when its GPU fails. See its log, and start it again.",
    ),
    "worker_failed": (
        "A worker cannot take work.",
        "The list of workers says why. Mend that, and restart it.",
    ),
    "disk_full": (
        "The disk is full.",
        f"Saves and jobs are refused. {_MAKE_ROOM}, or other files on that disk.",
    ),
    "disk_limit": ("The disk limit is reached.", f"{_MAKE_ROOM}, or raise --disk-limit."),
    "disk_failed": (
        "The data directory cannot be written.",
        "Saves and jobs fail. Check its disk and its permissions. The server keeps trying.",
    ),
    "database_damaged": (
        "The database is damaged.",
        "Restore a backup, or restart the server with --recover.",
    ),
    "tenant_disk_limit": (
        "A tenant has reached its disk quota.",
        f"Others can go on. {_MAKE_ROOM} of that tenant's, or raise its limit in --quotas.",
    ),
    "jobs_held_up": ("Jobs are held up.", "Each job says what it waits for."),
    "memory_full": (
        "Tensors fill the host's memory.",
        "Drop remote arrays, end sessions, or raise --memory-limit.",
    ),
    "sessions_full": (
        "No more sessions can be opened.",
        "End sessions, or raise --max-sessions.",
    ),
    "certificate_expired": (
        "The TLS certificate has expired.",
        "Clients refuse to connect. Replace its files, which the server then reads again.",
    ),
}
_CAUSES_BY_REASON = {"DISK_FULL": "disk_full", "DATA_LOSS": "database_damaged"}
_MOST_MARGIN_BYTES = 64 << 20


class Problem(NamedTuple):
    cause: str
    """A key of `CAUSES`."""
    detail: str = ""
    """What was found, for callers who are known. It never names a tenant."""

    @property
    def summary(self) -> str:
        return CAUSES[self.cause][0]

    @property
    def remedy(self) -> str:
        return CAUSES[self.cause][1]

    def __str__(self) -> str:
        return " ".join(filter(None, (self.summary, self.detail, self.remedy)))


def _is_spent(used: int, limit: int) -> bool:
    """Whether next to nothing is left. Work is refused well before the last byte is taken."""
    return limit - used <= min(limit / 100, _MOST_MARGIN_BYTES)


def _usage(used: int, limit: int) -> str:
    return f"{format_size(used)} of {format_size(limit)} is in use."


@dataclass(frozen=True)
class Health:
    """Finds a server's problems from its present state, so each ends with its cause."""

    scheduler: Scheduler
    sessions: Sessions
    database: Database
    blobs: Blobs
    queue: Queue
    certificates: Certificates | None

    def problems(self, workers: Sequence[Status]) -> list[Problem]:
        """Lists why the server is degraded, with one problem at most for each cause.

        It runs no query and waits for no lock, so it answers while the database cannot.
        """
        found = (*self._of_workers(workers), *self._of_storage(), *self._of_limits())
        return list({each.cause: each for each in found}.values())

    def _of_workers(self, workers: Sequence[Status]) -> Iterator[Problem]:
        for backend in self.scheduler.backends:
            if outage := backend.outage:
                yield Problem("scheduler_lost", f"{outage[0].upper()}{outage[1:]}.")
            elif not backend.slots and not backend.devices:
                yield Problem("no_workers")
            elif backend.lost_gpus:
                yield Problem("gpu_lost")
        if failed := [each for each in workers if each.fault]:
            others = f" So have {len(failed) - 1} more." if failed[1:] else ""
            fault = failed[0].fault.rstrip(".")
            yield Problem("worker_failed", f"{failed[0].name} has failed: {fault}.{others}")

    def _of_storage(self) -> Iterator[Problem]:
        disk = self.blobs.quota
        if fault := self.database.fault:
            cause = _CAUSES_BY_REASON.get(fault.reason or "", "disk_failed")
            yield Problem(cause, f"Its last failure was: {str(fault).partition(';')[0]}.")
        try:
            if _is_spent(disk.used, disk.used + disk.room_on_disk):
                yield Problem("disk_full", f"The server's data takes {format_size(disk.used)}.")
        except OSError as failure:
            yield Problem("disk_failed", f"Its last failure was: {failure.strerror}.")
        if disk.limit is not None and _is_spent(disk.used, disk.limit):
            yield Problem("disk_limit", _usage(disk.used, disk.limit))
        if any(_is_spent(*each) for each in disk.tenants_with_limits()):
            yield Problem("tenant_disk_limit")

    def _of_limits(self) -> Iterator[Problem]:
        if reasons := self.queue.obstacles():
            yield Problem("jobs_held_up", f"They wait because of {', '.join(sorted(reasons))}.")
        memory = self.scheduler.memory
        if _is_spent(memory.held, memory.limit):
            held = memory.held - memory.evictable(None)
            if _is_spent(held, memory.limit):
                yield Problem("memory_full", _usage(held, memory.limit))
        if len(self.sessions) >= self.sessions.limit:
            yield Problem("sessions_full", f"All {self.sessions.limit} are in use.")
        if self.certificates and (end := self.certificates.current.expires) < datetime.now(UTC):
            yield Problem("certificate_expired", f"It ended at {end.isoformat()}.")
