"""What an operator can set. `docs/server.md` explains each."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Settings:
    listen: str
    devices: str = "auto"
    memory_limit: int | None = None
    gpu_memory_limit: int | None = None
    insecure: bool = False
    lease_seconds: float = 60.0
    data_dir: Path | None = None
    """None is a temporary one."""
    disk_limit: int | None = None
    retention_seconds: float = 30 * 86400
    submission_seconds: float = 86400
    max_requests: int = 256
    max_streams: int = 1024
    max_sessions: int = 4096
    cluster: str | None = None
    cluster_ca: Path | None = None
    cluster_cert: Path | None = None
    cluster_key: Path | None = None
    local_workers: int = 2
    local_cores: int | None = None
    local_work_seconds: float = 0.01
    worker_timeout_seconds: float = 60.0
