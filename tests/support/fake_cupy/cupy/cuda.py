"""Fake devices, streams and memory.

FAKE_CUPY_DEVICES is the number of GPUs, where 0 is a missing driver. FAKE_CUPY_CONTROL is a folder
in which a test creates `poison-N`, `oom-N` or `solver-N` to make GPU N fail in that way, or
`turing-N` to make it too old for bfloat16 and TF32.
`library-oom-N` fails one solver call for memory outside the pool. For as long as `hold-kernels-N`
or `hold-downloads-N` exists, those do not end, and `held-N` appears once one is waiting.
With `split-N`, all free memory lies in the free lists of streams that have run no kernel.

Events read a modelled clock, on which the GPU is a fast one. `slow-N` holds a factor for its
kernels' times.
"""

import os
import threading
import time
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cupy._counts import note

_RuntimeError = type("CUDARuntimeError", (RuntimeError,), {})
_OutOfMemoryError = type("OutOfMemoryError", (MemoryError,), {})


class _Current(threading.local):
    device = 0
    stream = None
    outer = ()
    allocator = None
    linalg = "ignore"


current = _Current()
_poisoned = set()
_pinned = []


_LAUNCH_SECONDS, _MEMORY_RATE, _COPY_RATE = 2e-6, 1e12, 3e9
_FLOPS_BY_ITEMSIZE = {2: 2e14, 4: 2.6e13}
_DOUBLE_FLOPS = 1.3e13


def _control(name):
    return Path(os.environ["FAKE_CUPY_CONTROL"], f"{name}-{current.device}")


def told_to(fault):
    return _control(fault).exists()


def hold(what):
    while told_to(f"hold-{what}"):
        _control("held").touch()
        time.sleep(0.005)


def _spend(seconds):
    current.stream.clock += seconds * (
        float(_control("slow").read_text()) if told_to("slow") else 1
    )


def spend_on(name, arrays):
    """Moves the stream's clock on by a kernel's work on these host arrays."""
    hold("kernels")
    current.stream.has_computed = True
    seconds = sum(x.nbytes for x in arrays) / _MEMORY_RATE
    if name == "matmul":
        a, b = arrays[:2]
        seconds += 2 * a.size * b.shape[-1] / _FLOPS_BY_ITEMSIZE.get(a.itemsize, _DOUBLE_FLOPS)
    _spend(seconds)


def get_elapsed_time(start_event, end_event):
    stream, position = end_event._mark
    assert stream.done_count >= position, "cudaErrorNotReady"
    return (end_event._time - start_event._time) * 1000


def check_library_memory():
    if told_to("library-oom"):
        _control("library-oom").unlink()
        raise RuntimeError("CUSOLVER_STATUS_ALLOC_FAILED")


def _check_context():
    if current.device in _poisoned:
        raise _RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")


def launch():
    """A kernel runs after the copies before it. If it faults, only the next call finds out."""
    assert current.stream, "work on the null stream"
    current.stream.run_until(current.stream.queued)
    _spend(_LAUNCH_SECONDS)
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
    raise _RuntimeError("cudaErrorInsufficientDriver: CUDA driver version is insufficient")


runtime = SimpleNamespace(
    getDevice=lambda: current.device,
    getDeviceCount=_device_count,
    getDeviceProperties=lambda index, /: {
        "name": b"Fake GPU",
        "multiProcessorCount": 132,
        "singleToDoublePrecisionPerfRatio": 2,
    },
)


class Device:
    mem_info = (8 << 30, 8 << 30)

    def __init__(self, index, /):
        self.id = index

    @property
    def compute_capability(self):
        return "75" if told_to("turing") else "90"

    def use(self):
        current.device = self.id


class Stream:
    """Puts copies off for as long as it may, so that a buffer reused too soon gives wrong data."""

    def __init__(self, *, non_blocking):
        self._pending = deque()
        self.queued = 0
        self.clock = 0.0
        self.has_computed = False

    @property
    def done_count(self):
        return self.queued - len(self._pending)

    def __enter__(self):
        current.outer += (current.stream,)
        current.stream = self

    def __exit__(self, *failure):
        current.stream, current.outer = current.outer[-1], current.outer[:-1]

    def copy_later(self, target, source):
        _check_context()
        self._pending.append((target, source))
        self.queued += 1
        self.clock += source.nbytes / _COPY_RATE

    def run_until(self, position):
        _check_context()
        while self.done_count < position:
            np.copyto(*self._pending.popleft())

    def synchronize(self):
        note("syncs", "stream")
        self.run_until(self.queued)


class Event:
    def __init__(self, *, disable_timing=False):
        self._mark = None
        self._is_timed = not disable_timing

    def record(self, stream):
        self._mark = stream, stream.queued
        self._time = stream.clock if self._is_timed else None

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
        is_refused = told_to("oom") or (told_to("split") and current.stream.has_computed)
        if is_refused or self.used_bytes() + size > self._limits[current.device]:
            raise _OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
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
