"""What an admin token may see and end."""

from dataclasses import dataclass
from datetime import UTC, datetime

from ndwire._deadline import Deadline
from ndwire._jobs.jobs import JobInfo, read_job
from ndwire._store.text import check_text
from ndwire._transport.transport import Transport
from ndwire.v1 import admin_pb2


@dataclass(frozen=True, kw_only=True)
class SessionUsage:
    id: str
    memory_bytes: int
    tensors: int
    opened: datetime


@dataclass(frozen=True, kw_only=True)
class Usage:
    name: str
    memory_bytes: int
    """On the host, on GPUs and on the cluster."""
    disk_bytes: int
    sessions: tuple[SessionUsage, ...]
    jobs: tuple[JobInfo, ...]
    """Those that are not final."""


def _session(message: admin_pb2.SessionUsage) -> SessionUsage:
    return SessionUsage(
        id=message.id,
        memory_bytes=message.memory_bytes,
        tensors=message.tensors,
        opened=datetime.fromtimestamp(message.opened_time, UTC),
    )


class Admin:
    """`client.admin`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def usage(self) -> list[Usage]:
        """What each name holds, most memory first."""
        request, reply = admin_pb2.GetUsageRequest(), admin_pb2.GetUsageResponse
        return [
            Usage(
                name=each.name,
                memory_bytes=each.memory_bytes,
                disk_bytes=each.disk_bytes,
                sessions=tuple(map(_session, each.sessions)),
                jobs=tuple(map(read_job, each.jobs)),
            )
            for each in self._transport.unary("GetUsage", request, reply, Deadline()).names
        ]

    def end_session(self, id: str) -> None:
        """Stops anybody's session. Its client then gets `SessionLost`."""
        request = admin_pb2.EndSessionRequest(session_id=check_text(id, "a session's id"))
        existed = any(each.id == id for name in self.usage() for each in name.sessions)
        self._transport.remove("EndSession", request, admin_pb2.EndSessionResponse, existed)

    def end_job(self, id: str, *, delete: bool = False) -> None:
        """Cancels anybody's job, or with `delete` removes it with its results."""
        request = admin_pb2.EndJobRequest(id=check_text(id, "a job's id"))
        # Cancelling is safe to repeat, and shows that the job exists.
        self._transport.unary("EndJob", request, admin_pb2.EndJobResponse, Deadline())
        if delete:
            request.delete = True
            self._transport.remove("EndJob", request, admin_pb2.EndJobResponse, existed=True)
