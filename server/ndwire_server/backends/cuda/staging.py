"""Copies between host and GPU through two pinned buffers, so that one fills while one is sent."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from ndwire.wire.chunks import pieces
from ndwire.wire.tensors import Array
from ndwire_server.kernels.device import DeviceArray

_BUFFER_BYTES = 8 << 20


class Staging:
    """Moves arrays to and from one GPU. One thread at a time may use it, with that GPU current."""

    def __init__(self, cupy: ModuleType, stream: Any) -> None:
        self._cupy = cupy
        self.stream = stream
        self._turn = 0
        self._buffers = [
            np.frombuffer(cupy.cuda.alloc_pinned_memory(_BUFFER_BYTES), np.uint8, _BUFFER_BYTES)
            for _ in range(2)
        ]
        self._events = [cupy.cuda.Event(disable_timing=True) for _ in self._buffers]

    def to_device(self, array: Array) -> DeviceArray:
        out = self._cupy.empty(array.shape, array.dtype)
        if not array.size:
            return out
        flat = self._bytes(out)
        start = 0
        for piece in pieces(array, _BUFFER_BYTES):
            buffer, event = self._next(len(piece))
            buffer[:] = piece
            flat[start : start + len(piece)].set(buffer, stream=self.stream)
            event.record(self.stream)
            start += len(piece)
        return out

    def to_host(self, array: DeviceArray, out: Array) -> Array:
        """Fills a row-major host array of the same shape and dtype."""
        if not array.size:
            return out
        flat = self._bytes(self._cupy.ascontiguousarray(array))
        target = out.reshape(-1).view(np.uint8)
        arriving = None
        for index in range(math.ceil(len(target) / _BUFFER_BYTES) + 1):
            span = slice(index * _BUFFER_BYTES, (index + 1) * _BUFFER_BYTES)
            arrived, arriving = arriving, None
            if size := len(target[span]):
                buffer, event = self._next(size)
                flat[span].get(stream=self.stream, out=buffer, blocking=False)
                event.record(self.stream)
                arriving = target[span], buffer, event
            if arrived:
                part, buffer, event = arrived
                event.synchronize()
                part[:] = buffer
        return out

    def _next(self, size: int) -> tuple[Array, Any]:
        """The buffer that was used longer ago, once its last copy is done."""
        self._turn ^= 1
        self._events[self._turn].synchronize()
        return self._buffers[self._turn][:size], self._events[self._turn]

    @staticmethod
    def _bytes(array: DeviceArray) -> DeviceArray:
        return array.reshape(-1).view(np.uint8)
