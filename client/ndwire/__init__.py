"""Tensor ops on a server, called like local NumPy.

The public API is the names in `__all__`, and the generated messages in `ndwire.v1`.
"""

from ndwire._client import Client, connect
from ndwire._info import ServerInfo, Stats, WorkerInfo
from ndwire._local import local
from ndwire._version import __version__
from ndwire.errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    Internal,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    SessionLost,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "Error",
    "Internal",
    "InvalidArgument",
    "NotFound",
    "ResourceExhausted",
    "ServerInfo",
    "SessionLost",
    "Stats",
    "Unauthenticated",
    "Unavailable",
    "WorkerInfo",
    "__version__",
    "connect",
    "local",
]
