"""What an operator can set. Its flag in `ndwire serve` explains each, and gives its default."""

from dataclasses import dataclass
from pathlib import Path

from ndwire.wire.address import unix_path
from ndwire.wire.handshake import HAS_SOCKET_LANES
from ndwire_server.base.mounting import MountSetting


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str
    http: str | None
    http_is_optional: bool
    """It is the default address, which another server may have."""
    devices: str
    jit: str
    data_dir: Path | None
    """None is a temporary one."""
    recover: bool
    mounts: tuple[MountSetting, ...]

    tokens: Path | None
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    http_tls: bool
    insecure: bool
    lanes: str
    lane_listen: str | None

    quotas: Path | None
    memory_limit: int | None
    memory_limit_per_name: int | None
    gpu_memory_limit: int | None
    tf32: bool
    disk_limit: int | None
    max_nodes: int
    max_work_seconds: float
    max_power_iters: int
    max_sessions: int
    queue_depth: int

    lease_seconds: float
    memory_wait_seconds: float
    stall_seconds: float
    slow_seconds: float
    drain_seconds: float
    retention_seconds: float
    submission_seconds: float

    cluster: str | None
    cluster_ca: Path | None
    cluster_cert: Path | None
    cluster_key: Path | None
    local_workers: int
    local_cores: int | None
    local_work_seconds: float
    worker_timeout_seconds: float

    @property
    def lane_address(self) -> str | None:
        """Where lanes over TCP are served, if anywhere. The host defaults to that of `listen`."""
        if self.lanes != "all" or not HAS_SOCKET_LANES:
            return None
        address = self.lane_listen or ":0"
        if not address.startswith(":"):
            return address
        return None if unix_path(self.listen) else self.listen.rpartition(":")[0] + address
