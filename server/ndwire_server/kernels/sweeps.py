"""Products of vectors with a matrix that no cache holds, arranged to read less from memory."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from ndwire.wire.tensors import Array
from ndwire_server.kernels.device import Device, DeviceArray
from ndwire_server.kernels.tiles import spans

UNCACHED_BYTES = 32 << 20
# Each strip keeps a row of sums. Their number is fixed, so that results do not depend on the load.
_STRIPS, _ROW_BYTES = 16, 128 << 10
# Native loops pay for each row, so shorter ones than these are left to BLAS.
_MIN_NATIVE_ROW_BYTES = 1 << 10


def _block_bytes() -> int:
    """Estimates how much of a matrix a core can read twice for little more than the price of once.

    That is most of its own cache. But small blocks have threads pass the GIL back and forth. So
    where that cache is small, or the shared one is as quick as AMD's, blocks suit the shared one.
    """
    own = 0
    with suppress(OSError):
        if "AuthenticAMD" not in Path("/proc/cpuinfo").read_text():
            size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
            own = int(size.strip().removesuffix("K")) << 10
    return own * 5 // 8 if own >= 1 << 20 else 4 << 20


_BLOCK_BYTES = _block_bytes()


class Sweeps:
    """Multiplies one large matrix by vectors, in passes over strips of its rows.

    Each pass goes the opposite way to the last, and so starts with rows that are still cached.
    """

    def __init__(self, device: Device, matrix: Array) -> None:
        self._device = device
        self._matrix = matrix
        self._rows = _BLOCK_BYTES // matrix[0].nbytes
        self._strips = list(enumerate(spans(len(matrix), _STRIPS)))
        self._sums = np.empty((_STRIPS, matrix.shape[1]), matrix.dtype)
        self._native = device.streaming_loops(matrix.dtype)

    @staticmethod
    def applies_to(device: Device, matrix: DeviceArray) -> bool:
        """Says whether a matrix is a row-major one on the host that no cache holds."""
        is_large = matrix.nbytes >= UNCACHED_BYTES and matrix[0].nbytes <= _ROW_BYTES
        return device.kind == "cpu" and matrix.flags.c_contiguous and is_large

    @staticmethod
    def scratch(row_bytes: int) -> int:
        """Bounds the temporary memory for a matrix with rows of that size."""
        return 2 * _STRIPS * min(row_bytes, _ROW_BYTES)

    def _sweep(self, work: Callable[[slice, Array], object]) -> None:
        self._device.each(lambda strip: work(strip[1], self._sums[strip[0]]), self._strips)
        self._strips.reverse()

    def times(self, vector: Array) -> Array:
        """Computes `matrix @ vector`."""
        image = np.empty(len(self._matrix), self._matrix.dtype)
        self._sweep(lambda rows, _: self._matrix[rows].dot(vector, image[rows]))
        return image

    def transpose_times(self, vector: Array) -> Array:
        """Computes `vector @ matrix`."""
        self._sweep(lambda rows, total: vector[rows].dot(self._matrix[rows], total))
        return np.asarray(self._sums.sum(0))

    def both(self, vector: Array) -> tuple[Array, Array]:
        """Computes `image = matrix @ vector` and `image @ matrix`, reading each block only once."""
        image, step = np.empty(len(self._matrix), self._matrix.dtype), self._rows

        def work(rows: slice, total: Array) -> None:
            strip, part = self._matrix[rows], image[rows]
            strip[:step].dot(vector, part[:step]).dot(strip[:step], total)
            for start in range(step, len(strip), step):
                block = strip[start : start + step]
                total += block.dot(vector, part[start : start + step]).dot(block)

        if (native := self._native) and self._matrix[0].nbytes >= _MIN_NATIVE_ROW_BYTES:
            vector = np.ascontiguousarray(vector, self._matrix.dtype)
            self._sweep(
                lambda rows, total: native.both(self._matrix[rows], vector, image[rows], total)
            )
        else:
            self._sweep(work)
        return image, self._sums.sum(0)

    def divide(self, divisor: float, out: Array) -> None:
        """Fills a row-major array of the matrix's size and dtype with `matrix / divisor`."""
        divide = self._native.divide if self._native else np.divide
        out = out.reshape(self._matrix.shape)
        self._sweep(lambda rows, _: divide(self._matrix[rows], divisor, out[rows]))
