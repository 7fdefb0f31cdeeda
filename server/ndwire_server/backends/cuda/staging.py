"""Copies between host and GPU through two pinned buffers, so that one fills while one is sent."""

from collections.abc import Callable
from types import ModuleType

import numpy as np

from ndwire.wire.chunks import flat_bytes, pieces
from ndwire.wire.tensors import Array
from ndwire_server.kernels.device import DeviceArray

_BUFFER_BYTES = 8 << 20
# A download lets others go first after each span of this size.
_SPAN_BYTES = 8 * _BUFFER_BYTES
_ALIGNMENT = 256


def _go_on() -> None:
    return


class Staging:
    """A stream, and the buffers through which it moves arrays.

    One thread at a time may use it, with its GPU and stream current. Another may take over during
    a copy's `checkpoint`.
    """

    def __init__(self, cupy: ModuleType) -> None:
        self._cupy = cupy
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self._buffers = [
            np.frombuffer(cupy.cuda.alloc_pinned_memory(_BUFFER_BYTES), np.uint8, _BUFFER_BYTES)
            for _ in range(2)
        ]
        self._events = [cupy.cuda.Event(disable_timing=True) for _ in self._buffers]
        self._is_busy = [False, False]
        self._current = self._filled = 0

    def to_device(self, array: Array, checkpoint: Callable[[], None] = _go_on) -> DeviceArray:
        """Queues a copy. Any other stream must wait for this one before it reads the result."""
        out = self._cupy.empty(array.shape, array.dtype)
        if not array.size:
            return out
        flat: DeviceArray = flat_bytes(out)
        start = 0
        for piece in pieces(array, _BUFFER_BYTES):
            if start:
                checkpoint()
            buffer, index = self._room(len(piece))
            buffer[:] = piece
            flat[start : start + len(piece)].set(buffer, stream=self.stream)
            self._mark(index)
            start += len(piece)
        return out

    def to_host(self, array: DeviceArray, out: Array, checkpoint: Callable[[], None]) -> Array:
        """Fills a row-major host array of the same shape and dtype."""
        if not array.size:
            return out
        flat, target = flat_bytes(self._cupy.ascontiguousarray(array)), flat_bytes(out)
        for start in range(0, len(target), _SPAN_BYTES):
            if start:
                checkpoint()
            self._fetch(flat[start : start + _SPAN_BYTES], target[start : start + _SPAN_BYTES])
        return out

    def finish(self) -> None:
        """Waits for all that is queued on the stream."""
        self.stream.synchronize()
        self._is_busy, self._filled = [False, False], 0

    def _fetch(self, flat: DeviceArray, target: Array) -> None:
        arriving = None
        for start in range(0, len(target) + _BUFFER_BYTES, _BUFFER_BYTES):
            span = slice(start, start + _BUFFER_BYTES)
            arrived, arriving = arriving, None
            if size := len(target[span]):
                buffer, index = self._room(size)
                flat[span].get(stream=self.stream, out=buffer, blocking=False)
                self._mark(index)
                arriving = target[span], buffer, index
            if arrived:
                part, buffer, index = arrived
                self._await(index)
                part[:] = buffer

    def _room(self, size: int) -> tuple[Array, int]:
        """Finds bytes that no queued copy uses, and gives their buffer's index too.

        Small pieces follow each other in one buffer, so that they need no wait.
        """
        if self._filled + size > _BUFFER_BYTES:
            self._current, self._filled = self._current ^ 1, 0
            self._await(self._current)
        start = self._filled
        self._filled += size + -size % _ALIGNMENT
        return self._buffers[self._current][start : start + size], self._current

    def _mark(self, index: int) -> None:
        self._events[index].record(self.stream)
        self._is_busy[index] = True

    def _await(self, index: int) -> None:
        if self._is_busy[index]:
            self._events[index].synchronize()
            self._is_busy[index] = False
