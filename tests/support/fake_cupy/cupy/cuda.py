"""Fake devices, streams and memory.

FAKE_CUPY_DEVICES is the number of GPUs, where 0 is a missing driver. FAKE_CUPY_CONTROL is a folder
in which a test creates `poison-N`, `oom-N` or `solver-N` to make GPU N fail in that way, or
`turing-N` to make it too old for bfloat16 and TF32.
"""

import os
import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cupy._counts import note


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class _Current(threading.local):
    device = 0
    stream = None
    allocator = None
    linalg = "ignore"


current = _Current()
_poisoned = set()
_pinned = []


def told_to(fault):
    return Path(os.environ["FAKE_CUPY_CONTROL"], f"{fault}-{current.device}").exists()


def _check_context():
    if current.device in _poisoned:
        raise CUDARuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")


def launch():
    """A kernel runs after the copies before it. If it faults, only the next call finds out."""
    assert current.stream, "work on the null stream"
    current.stream.run_until(current.stream.queued)
    if told_to("poison"):
        _poisoned.add(current.device)


def require_pinned(array):
    assert any(np.shares_memory(array, np.frombuffer(b, np.uint8)) for b in _pinned), "not pinned"


def alloc_pinned_memory(size):
    _pinned.append(bytearray(size))
    return _pinned[-1]


def _device_count():
    if count := int(os.environ["FAKE_CUPY_DEVICES"]):
        return count
    raise CUDARuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient")


runtime = SimpleNamespace(
    getDevice=lambda: current.device,
    getDeviceCount=_device_count,
    getDeviceProperties=lambda index: {
        "name": b"Fake GPU",
        "multiProcessorCount": 132,
        "singleToDoublePrecisionPerfRatio": 2,
    },
)


class Device:
    mem_info = (8 << 30, 8 << 30)

    def __init__(self, index):
        self.id = index

    @property
    def compute_capability(self):
        return "75" if told_to("turing") else "90"

    def use(self):
        current.device = self.id


class Stream:
    """Puts copies off for as long as it may, so that a buffer reused too soon gives wrong data."""

    def __init__(self, non_blocking):
        self._pending = deque()
        self.queued = 0

    def __enter__(self):
        current.stream = self

    def __exit__(self, *failure):
        current.stream = None

    def copy_later(self, target, source):
        _check_context()
        self._pending.append((target, source))
        self.queued += 1

    def run_until(self, position):
        _check_context()
        while self.queued - len(self._pending) < position:
            np.copyto(*self._pending.popleft())

    def synchronize(self):
        note("syncs", "stream")
        self.run_until(self.queued)


class Event:
    def __init__(self, disable_timing):
        self._mark = None

    def record(self, stream):
        self._mark = stream, stream.queued

    def synchronize(self):
        if self._mark:
            note("syncs", "event")
            self._mark[0].run_until(self._mark[1])


class Memory:
    def __init__(self):
        self.device = current.device


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, offset


class MemoryPool:
    def __init__(self):
        self._limits = {}
        self._used = Counter()

    def set_limit(self, size):
        self._limits[current.device] = size

    def used_bytes(self):
        return self._used[current.device]

    def free_all_blocks(self):
        pass

    def malloc(self, size):
        if told_to("oom") or self.used_bytes() + size > self._limits[current.device]:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        memory = Memory()
        self._used[memory.device] += size
        weakref.finalize(memory, self._used.subtract, {memory.device: size})
        return memory


@contextmanager
def using_allocator(allocator):
    current.allocator = allocator
    try:
        yield
    finally:
        current.allocator = None
