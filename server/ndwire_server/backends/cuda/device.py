"""The `Device` of a GPU: CuPy, with corrections where it differs from NumPy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from ndwire.ops.costs import WORKSPACE
from ndwire.ops.dtypes import (
    BFLOAT16,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    INT64,
    Dtype,
    is_inexact,
    kind,
)
from ndwire.ops.families.solvers import BATCHED_SIDE
from ndwire.ops.spec import Shape
from ndwire.wire.tensors import Array
from ndwire_server.backends.cuda import bits, products, reductions, screening
from ndwire_server.backends.cuda.functions import OVERRIDES
from ndwire_server.backends.cuda.nvrtc import Nvrtc
from ndwire_server.backends.cuda.staging import Staging
from ndwire_server.kernels.device import SPECIAL, TRANSFORMS, Device, DeviceArray
from ndwire_server.kernels.tiles import spans

# cuSOLVER's batched eigensolver takes a workspace of about this many elements for even the smallest
# matrix, and counts the total in 32 bits.
_JACOBI_ELEMENTS, _JACOBI_COUNT = 1100, 1 << 20
# CuPy's integer product launches a grid of at most this many rows, and indexes with 32 bits.
_INTEGER_ROWS = 65535 * 128
_INTEGER_ELEMENTS = 2**31 - 1
# CuPy's own casts would flush the subnormals of these.
_WIDENINGS = {(FLOAT32, FLOAT64), (BFLOAT16, FLOAT64), (np.dtype(np.complex64), COMPLEX128)}


def _is_batched(name: str, count: int, side: int) -> bool:
    """Says whether CuPy is best given a whole stack, which it checks for failures once.

    A batched solver gives each matrix one block of threads. A large matrix is worth the whole GPU,
    unless there are many.
    """
    if name in ("inv", "cholesky"):
        return count * BATCHED_SIDE**2 >= side**2
    # For the rest of them, CuPy goes through large matrices one at a time by itself.
    return side <= BATCHED_SIDE or name not in ("solve", "eigh", "eigvalsh")


class CudaDevice(Device):
    """One GPU, as kernels see it during one run."""

    kind = "cuda"
    slow_integers = False
    block_bytes = 256 << 20
    tf32 = False
    """Whether single-precision products may round their operands to TF32."""

    def __init__(self, cupy: ModuleType, staging: Staging, poll: Callable[[], bool]) -> None:
        super().__init__(poll)
        self.xp = cupy
        self._staging = staging
        self.screen = partial(screening.screen, cupy)
        self.kernel_compiler = Nvrtc(cupy, cupy.cuda.runtime.getDevice())
        self._spare = 0

    def use_spare(self, nbytes: int) -> None:
        """Gives solvers larger batches, and compiled loops more memory, in what the run leaves."""
        self._spare = max(nbytes // 2, 0)
        self.workspace = max(nbytes // 4, WORKSPACE)

    def finish(self) -> None:
        self._staging.stream.synchronize()

    def function(self, name: str) -> Callable[..., DeviceArray]:
        if name in OVERRIDES:
            return partial(OVERRIDES[name], self.xp)
        module = self.xp.fft if name in TRANSFORMS else self.xp
        function: Callable[..., DeviceArray] = getattr(
            import_module("cupyx.scipy.special") if name in SPECIAL else module, name
        )
        return function

    def more_memory(self, nbytes: int) -> AbstractContextManager[None] | None:
        return self._taken(max(nbytes, 0)) if nbytes <= self._spare else None

    @contextmanager
    def _taken(self, nbytes: int) -> Iterator[None]:
        self._spare -= nbytes
        try:
            yield
        finally:
            self._spare += nbytes

    def multiplies_halves(self, dtype: Dtype) -> bool:
        return products.takes_halves(self.xp, dtype)

    def reducer(self, name: str, axes: Shape, dtype: Dtype | None = None) -> Callable[..., Any]:
        return partial(reductions.reduce, self.xp, name, axes, dtype)

    def normalised(self, vector: DeviceArray, eps: float) -> DeviceArray | None:
        return reductions.normalised(self.xp, vector, eps)

    def factor(self, name: str, *stacks: DeviceArray, **options: Any) -> Sequence[DeviceArray]:
        def solve(*operands: DeviceArray) -> Sequence[DeviceArray]:
            self.checkpoint()
            results = getattr(self.xp.linalg, name)(*operands, **options)
            return results if isinstance(results, tuple) else (results,)

        count, side = len(stacks[0]), max(stacks[0].shape[1:])
        if count == 1:
            return [x[None] for x in solve(*[stack[0] for stack in stacks])]
        if _is_batched(name, count, side):
            most = min(self.workspace // (_JACOBI_ELEMENTS * stacks[0].itemsize), _JACOBI_COUNT)
            if name not in ("eigh", "eigvalsh") or count <= most:
                return solve(*stacks)
            parts = [solve(stacks[0][span]) for span in spans(count, -(-count // most))]
            return [self.xp.concatenate(each) for each in zip(*parts, strict=True)]
        solved = [solve(*[stack[index] for stack in stacks]) for index in range(count)]
        return [self.xp.stack(each) for each in zip(*solved, strict=True)]

    def empty(self, shape: Shape, dtype: Dtype) -> DeviceArray:
        return self.xp.empty(shape, dtype)

    def from_host(self, array: Array) -> DeviceArray:
        return self._staging.to_device(array)

    def assign(self, out: DeviceArray, x: DeviceArray) -> None:
        if (x.dtype, out.dtype) in _WIDENINGS:
            bits.widen(self.xp, x, out)
            return
        if x.dtype != out.dtype:
            # CuPy's bfloat16 is young, so it only ever meets float32.
            if out.dtype != FLOAT32 and (
                x.dtype == BFLOAT16 or (out.dtype == BFLOAT16 and x.dtype != FLOAT64)
            ):
                x = x.astype(FLOAT32, copy=False)
            if kind(x.dtype) == "f" and out.dtype.kind in "iu" and out.dtype.itemsize < 8:
                # A GPU saturates where a CPU wraps, as for a negative float made unsigned.
                x = x.astype(INT64)
        self.xp.copyto(out, x, casting="unsafe")

    def matmul(self, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> None:
        rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
        largest = max(rows * inner, inner * columns, rows * columns)
        if is_inexact(out.dtype):
            products.inexact_product(self.xp, a, b, out, self.tf32)
        elif rows <= _INTEGER_ROWS and largest <= _INTEGER_ELEMENTS:
            self.xp.matmul(a, b, out=out)
        elif rows > _INTEGER_ROWS or rows >= max(inner, columns):
            for half in spans(rows, 2):
                self.matmul(a[..., half, :], b, out[..., half, :])
        elif columns >= inner:
            for half in spans(columns, 2):
                self.matmul(a, b[..., half], out[..., half])
        else:
            rest = self.empty(out.shape, out.dtype)
            for half, part in zip(spans(inner, 2), (out, rest), strict=True):
                self.matmul(a[..., half], b[..., half, :], part)
            out += rest

    def singular_values(self, stack: DeviceArray) -> DeviceArray:
        return self.factor("svd", stack, compute_uv=False)[0]

    def eigenvalues(self, stack: DeviceArray) -> DeviceArray:
        return self.factor("eigvalsh", stack)[0]
