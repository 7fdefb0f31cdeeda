"""The command on Linux, with what PRETEND_PLATFORM lacks taken away and what it refuses refused.

The libraries are imported first, since they are Linux's builds. Each sync is printed to stderr.
"""

import errno
import fcntl
import importlib
import mmap
import os
import resource
import select
import selectors
import signal
import socket
import sqlite3
import stat
import sys
from functools import partial

PLATFORM = os.environ["PRETEND_PLATFORM"]
LINUX_ONLY = {
    os: "sched_getaffinity memfd_create posix_fallocate fdatasync MFD_CLOEXEC",
    socket: "TCP_KEEPIDLE TCP_USER_TIMEOUT",
    mmap: "MADV_REMOVE MADV_HUGEPAGE MAP_POPULATE",
    fcntl: "F_ADD_SEALS",
}
POSIX_ONLY = {
    os: "fork register_at_fork nice pread pwrite getuid killpg setsid sysconf O_DIRECTORY",
    socket: "AF_UNIX MSG_NOSIGNAL MSG_DONTWAIT SO_REUSEPORT send_fds recv_fds",
    mmap: "MAP_PRIVATE MAP_SHARED PROT_READ",
    select: "poll",
    selectors: "PollSelector",
    signal: "SIGKILL SIGHUP SIGPIPE",
}
real_open, real_fsync, real_connect = os.open, os.fsync, sqlite3.connect


def remove(names_by_module):
    for module, names in names_by_module.items():
        for name in names.split():
            vars(module).pop(name, None)


def windows_open(path, flags, *rest, **options):
    if os.path.isdir(path):  # noqa: PTH112
        raise PermissionError(errno.EACCES, "Permission denied")
    return real_open(path, flags, *rest, **options)


def windows_fsync(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    report("fsync", descriptor)


def windows_connect(name, *rest, **options):
    assert "unix-" not in str(name)
    return real_connect(str(name).replace("vfs=win32-", "vfs=unix-"), *rest, **options)


class MacConnection(sqlite3.Connection):
    def execute(self, sql, *values):
        if sql == "COMMIT":
            print("fullfsync", *super().execute("PRAGMA fullfsync").fetchone(), file=sys.stderr)
        return super().execute(sql, *values)


def mac_setrlimit(kind, limits):
    print("open files", limits[0], file=sys.stderr)


def report(call, descriptor):
    real_fsync(descriptor)
    print(call, "folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file", file=sys.stderr)


for name in ("ndwire.cli", "ndwire_server.server"):
    importlib.import_module(name)
for name in [name for name in sys.modules if name.startswith("ndwire") and ".v1" not in name]:
    del sys.modules[name]
remove(LINUX_ONLY)
if PLATFORM == "win32":
    # Windows has `socketpair`, which an event loop needs, without having Unix sockets.
    socket.socketpair = partial(socket.socketpair, socket.AF_UNIX)
    remove(POSIX_ONLY)
    sys.modules["fcntl"] = sys.modules["resource"] = None
    signal.SIGBREAK = signal.SIGUSR1
    os.open, os.fsync, sqlite3.connect = windows_open, windows_fsync, windows_connect
else:
    fcntl.F_FULLFSYNC = "F_FULLFSYNC"
    fcntl.fcntl = lambda descriptor, call: report(call, descriptor)
    os.fsync = lambda descriptor: report("fsync", descriptor)
    sqlite3.connect = lambda *args, **more: real_connect(*args, **more, factory=MacConnection)
    resource.getrlimit, resource.setrlimit = lambda kind: (256, 2**63 - 1), mac_setrlimit
sys.platform = PLATFORM
sys.exit(importlib.import_module("ndwire.cli").main())
