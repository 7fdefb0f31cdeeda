"""What a client reports about its server and itself."""

from dataclasses import dataclass, fields

from ndwire.v1 import server_pb2


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Totals since the client was made. Each RPC is a round trip, and so is each retry."""

    round_trips: int
    bytes_sent: int
    bytes_received: int


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    name: str
    device: str
    """Such as "cpu" or "cuda:0": what `device=` takes."""
    description: str
    fault: str
    """Why the worker left the pool. Empty while it takes work."""
    memory_limit_bytes: int
    memory_used_bytes: int
    active: int
    """Graphs that are queued or running."""
    completed: int
    cpu_fallbacks: int
    """Graphs that were meant to run here and ran on the CPU."""


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    version: str
    libraries: dict[str, str]
    workers: tuple[WorkerInfo, ...]
    limits: dict[str, float]
    uptime_seconds: float
    sessions: int
    disk_used_bytes: int


def read_info(message: server_pb2.GetServerInfoResponse) -> ServerInfo:
    return ServerInfo(
        version=message.version,
        libraries=dict(sorted(message.libraries.items())),
        workers=tuple(
            WorkerInfo(**{field.name: getattr(worker, field.name) for field in fields(WorkerInfo)})
            for worker in message.workers
        ),
        limits={
            name: getattr(message.limits, name) for name in message.limits.DESCRIPTOR.fields_by_name
        },
        uptime_seconds=message.uptime_seconds,
        sessions=message.sessions,
        disk_used_bytes=message.disk_used_bytes,
    )
