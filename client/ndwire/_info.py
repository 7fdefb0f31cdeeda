"""What a client reports about its server and itself."""

from dataclasses import dataclass, field, fields

from ndwire.v1 import server_pb2


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A client's traffic since it was made, from `Client.stats`."""

    round_trips: int
    """How often it has waited for the server. Each RPC counts, and so does each retry."""
    bytes_sent: int
    """The size of its requests and uploads."""
    bytes_received: int
    """The size of its responses and downloads."""


@dataclass(frozen=True, kw_only=True)
class WorkerInfo:
    """One of a server's workers, each of which runs graphs on a CPU or a GPU."""

    name: str
    """"local/" and its device, or on a cluster its address."""
    device: str
    """The name that `device=` takes for it, such as "cpu" or "cuda:0"."""
    description: str
    """Its hardware, in words."""
    fault: str
    """Why it has stopped taking work. It is empty for a healthy worker."""
    memory_limit_bytes: int
    """The most memory that it may use for tensors."""
    memory_used_bytes: int
    """The memory that its tensors hold, or that running work has reserved."""
    active: int
    """How many graphs are queued or running on it."""
    completed: int
    """How many graphs it has run to their end."""
    cpu_fallbacks: int
    """How many graphs were meant for it but ran on the CPU."""
    memory_cached_bytes: int = 0
    """The memory of a GPU's copies of tensors on the host, which make way for other work."""


@dataclass(frozen=True, kw_only=True)
class ServerInfo:
    """A server at one moment, from `Client.info`."""

    version: str
    """Its version of ndwire."""
    libraries: dict[str, str]
    """The versions of the libraries that do its work, by name."""
    workers: tuple[WorkerInfo, ...]
    """Its CPU and GPU workers."""
    limits: dict[str, float]
    """Its limits by name, such as "max_nodes"."""
    uptime_seconds: float
    """The time since it started."""
    sessions: int
    """How many sessions are open, for all clients."""
    disk_used_bytes: int
    """The disk space that jobs, tensors and functions take."""
    problems: dict[str, str] = field(default_factory=dict)
    """Why it is degraded, in words, by causes such as "disk_full". It is empty if all is well."""


def read_info(message: server_pb2.GetServerInfoResponse) -> ServerInfo:
    return ServerInfo(
        version=message.version,
        libraries=dict(sorted(message.libraries.items())),
        workers=tuple(
            WorkerInfo(**{each.name: getattr(worker, each.name) for each in fields(WorkerInfo)})
            for worker in message.workers
        ),
        limits={
            name: getattr(message.limits, name) for name in message.limits.DESCRIPTOR.fields_by_name
        },
        uptime_seconds=message.uptime_seconds,
        sessions=message.sessions,
        disk_used_bytes=message.disk_used_bytes,
        problems=dict(sorted(message.problems.items())),
    )
