"""Tensor ops on a server, called like local NumPy.

The public API is the names in `__all__`, `ndwire.numpy`, `ndwire.array_api`, and the generated
messages in `ndwire.v1`. Start with `connect` or `local`, which return a `Client`.
"""

from ndwire import aio
from ndwire._admin import SessionUsage, Usage
from ndwire._arrays.array import RemoteArray, op
from ndwire._backup import BackupInfo, Damage
from ndwire._client import Client, connect
from ndwire._functions.info import FunctionInfo, PortInfo
from ndwire._functions.published import Function
from ndwire._info import ServerInfo, Stats, WorkerInfo
from ndwire._jobs.files import Files
from ndwire._jobs.info import JobInfo
from ndwire._jobs.job import Job
from ndwire._jobs.results import ItemResult
from ndwire._jobs.submission import Item
from ndwire._local import local
from ndwire._profile.profile import Profile, profile
from ndwire._profile.rows import ProfileRow
from ndwire._request_context import request_context
from ndwire._store.files import FileInfo, MountInfo
from ndwire._store.tensors import TensorInfo
from ndwire._strict import FallbackWarning, strict
from ndwire._transforms.control_flow import cond, fori_loop, scan, while_loop
from ndwire._transforms.gradients import grad, stop_gradient, value_and_grad
from ndwire._transforms.jacobians import hessian, jacobian, jvp, vjp
from ndwire._transforms.program import program
from ndwire._transforms.vmap import vmap
from ndwire._transport.credentials import TLS
from ndwire._usage import DailyUsage, DiskItem, DiskPage, Quota, UsageTotals
from ndwire._version import __version__
from ndwire.errors import (
    Cancelled,
    DataLoss,
    DeadlineExceeded,
    Error,
    Internal,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    SessionLost,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "TLS",
    "BackupInfo",
    "Cancelled",
    "Client",
    "DailyUsage",
    "Damage",
    "DataLoss",
    "DeadlineExceeded",
    "DiskItem",
    "DiskPage",
    "Error",
    "FallbackWarning",
    "FileInfo",
    "Files",
    "Function",
    "FunctionInfo",
    "Internal",
    "InvalidArgument",
    "Item",
    "ItemResult",
    "Job",
    "JobInfo",
    "MountInfo",
    "NotFound",
    "PermissionDenied",
    "PortInfo",
    "Profile",
    "ProfileRow",
    "Quota",
    "RemoteArray",
    "ResourceExhausted",
    "ServerInfo",
    "SessionLost",
    "SessionUsage",
    "Stats",
    "TensorInfo",
    "Unauthenticated",
    "Unavailable",
    "Usage",
    "UsageTotals",
    "WorkerInfo",
    "__version__",
    "aio",
    "cond",
    "connect",
    "fori_loop",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "local",
    "op",
    "profile",
    "program",
    "request_context",
    "scan",
    "stop_gradient",
    "strict",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
