"""A pool that reuses large arrays' memory, since faulting in a page costs more than a copy."""

import math
import threading
import weakref
from collections import deque

import numpy as np

from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape
from ndwire.wire.tensors import Array

# From this size, malloc maps fresh pages for each array.
_MIN_POOLED_BYTES = 128 << 10
# A loop over arrays of a few sizes needs spare blocks of each.
_SLACK_BYTES = 16 << 20


class _Block(np.ndarray):
    """A pool's memory, which it lends to one array at a time."""


def is_loan(array: Array) -> bool:
    """Says whether an array has a pool's block, which only it and its views can then reach."""
    base: object = array.base
    return isinstance(base, memoryview) and isinstance(base.obj, _Block)


class BufferPool:
    """Keeps up to `capacity` bytes of memory that no array refers to any more."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._spare: deque[Array] = deque()
        self._spare_bytes = 0
        self._low_water_bytes = 0
        # Reentrant, because the garbage collector may return a block in the middle of anything.
        self._lock = threading.RLock()

    def empty(self, shape: Shape, dtype: Dtype) -> Array:
        """Like `np.empty`. The memory comes back when the array and all its views are gone."""
        size = math.prod(shape) * dtype.itemsize
        if size < _MIN_POOLED_BYTES:
            return np.empty(shape, dtype)
        block = self._acquire(size)
        # The memoryview stops NumPy from making `block` the base of later views, so each of them
        # keeps `loan` alive.
        loan = np.frombuffer(block.data, dtype)
        weakref.finalize(loan, self._recycle, block).atexit = False
        return loan.reshape(shape)

    def trim(self, most: int = 0) -> None:
        """Gives the oldest spare memory back to the system, until at most `most` bytes are left."""
        if self._spare_bytes <= most:
            return
        with self._lock:
            while self._spare and self._spare_bytes > most:
                size = len(self._spare.popleft())
                self._spare_bytes -= size

    def trim_unused(self) -> None:
        """Frees as many bytes as have stayed spare throughout the time since the last call."""
        with self._lock:
            self.trim(self._spare_bytes - min(self._low_water_bytes, self._spare_bytes))
            self._low_water_bytes = self._spare_bytes

    def _acquire(self, size: int) -> Array:
        """Returns a spare block of exactly that size, or else allocates one."""
        with self._lock:
            for _ in range(len(self._spare)):
                if not self._spare:
                    break
                block = self._spare.pop()
                if len(block) == size:
                    self._spare_bytes -= size
                    self._low_water_bytes = min(self._low_water_bytes, self._spare_bytes)
                    return block
                self._spare.appendleft(block)
            # Spare blocks make way for a new one, so that keeping them hardly raises the peak.
            self.trim(max(self._spare_bytes - size, _SLACK_BYTES))
        return _Block(size, np.uint8)

    def _recycle(self, block: Array) -> None:
        with self._lock:
            if len(block) <= self.capacity:
                self._spare.append(block)
                self._spare_bytes += len(block)
                self.trim(self.capacity)
