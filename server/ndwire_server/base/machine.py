"""What this process gets from its system: cores, memory, open files, priority and signals."""

import ctypes
import math
import os
import platform
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_NICENESS = 10
# macOS may give no hard limit on open files, and still refuse a soft one above this.
_MACOS_OPEN_MAX = 10240


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the cores in the affinity mask, up to the cgroup's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = []
    for folder in _cgroups(root, "cpu"):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        # No quota is "max" in cgroup v2, and -1 in v1.
        if len(words) == 2 and words[0].isdigit():
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min([cores or 1, *quotas])


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's memory, cut down to the cgroup's limit."""
    limits = [
        int(word)
        for folder in _cgroups(root, "memory")
        for word in _words(folder, "memory.max", "memory.limit_in_bytes")
        if word.isdigit()
    ]
    return min([psutil.virtual_memory().total, *limits])


@cache
def host_id() -> str:
    """A text that is equal for processes under one kernel, even in different containers."""
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return platform.node()


def release_freed_memory() -> None:
    """Gives freed heap memory back to the system.

    glibc keeps what many threads have freed, in arenas that would only ever grow.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def allow_many_files() -> None:
    """Raises the soft limit on open files as far as it can go.

    Each client takes a descriptor or two, and the usual soft limit is 1,024, or 256.
    """
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = max(soft, min(hard, _MACOS_OPEN_MAX)) if sys.platform == "darwin" else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def on_stop_signal(stop: Callable[[], object]) -> None:
    """Has Ctrl-C and SIGTERM call `stop`, and on Windows Ctrl-Break, which a program can send."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform == "win32":
        numbers.append(signal.SIGBREAK)
    for number in numbers:
        signal.signal(number, lambda *_: stop())


def on_reload_signal(reload: Callable[[], object]) -> None:
    """Has SIGHUP call `reload`, where there is such a signal."""
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: reload())


def notify_ready() -> None:
    """Tells systemd that the service has started, if its unit has `Type=notify`."""
    if sys.platform == "linux" and (name := os.environ.pop("NOTIFY_SOCKET", "")):
        address = "\0" + name[1:] if name.startswith("@") else name
        # If this fails, systemd reports that the start timed out.
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", address)


def lower_thread_priority() -> None:
    """Lowers this thread's priority for good, on Linux, where a thread has one of its own."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(_NICENESS)


def _words(folder: Path, *names: str) -> list[str]:
    files = [folder / name for name in names]
    return [word for file in files if file.is_file() for word in file.read_text().split()]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folder and each one above it, since any of them may set a limit."""
    membership = root / "proc/self/cgroup"
    if not membership.is_file():
        return
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder
