"""All that a kernel may ask of the hardware that it runs on."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ndwire.errors import error
from ndwire.ops.dtypes import Dtype
from ndwire.ops.record import Primitive
from ndwire.ops.spec import Shape
from ndwire.wire.tensors import Array

DeviceArray: TypeAlias = Any
"""A NumPy or CuPy array."""

Kernels: TypeAlias = dict[str, Callable[..., DeviceArray]]

Part = TypeVar("Part")

SPECIAL = ("erf", "expit", "gammaln", "digamma", "zeta", "ndtri")
TRANSFORMS = ("fft", "ifft", "rfft", "irfft")


class Formula(NamedTuple):
    """Elementwise calls. Values are numbered: the inputs first, and then each call's result."""

    calls: tuple[tuple[Primitive, tuple[int, ...]], ...]
    """Each call's op, and its operands' numbers."""
    outputs: tuple[int, ...]


class Device(ABC):
    """One run's use of a worker."""

    kind: str
    """Either "cpu" or "cuda"."""
    xp: Any
    """The array library."""
    cores: int = 1
    """The number of parts that `each` can work on at once."""
    block_bytes: int
    """The best size for a temporary that a kernel streams its input through."""
    slow_integers: bool
    """Whether an integer product is far slower than a float64 one, as in NumPy."""

    def __init__(self, cancelled: threading.Event) -> None:
        self.cancelled = cancelled.is_set

    def checkpoint(self) -> None:
        """Raises if nobody is waiting for this run any more."""
        if self.cancelled():
            raise error("CANCELLED", "it was cancelled")

    def finish(self) -> None:
        """Waits for the work that was launched."""
        return

    def each(
        self, work: Callable[[Part], object], parts: Sequence[Part], threads: int | None = None
    ) -> None:
        """Calls `work` on each of the independent parts, on at most `threads` of them at once."""
        for part in parts:
            self.checkpoint()
            work(part)

    def can_prove_definite(self, shape: Shape) -> bool:
        """Whether it has an `eigenvalues_exceed` for such a stack, cheaper than `eigenvalues`."""
        return False

    def eigenvalues_exceed(self, stack: DeviceArray, floors: DeviceArray) -> DeviceArray:
        """For each Hermitian matrix, whether it has a Cholesky factor once less its floor."""
        raise NotImplementedError

    def times_vector(self, shape: Shape, dtype: Dtype) -> Callable[..., DeviceArray] | None:
        """`f(matrix, vector, out)` for matrices of this shape, if the device has a faster way.

        It fills and returns a contiguous `out`. It holds nothing of this run, so it may be kept.
        """
        return None

    def fuse(self, formula: Formula) -> Callable[..., tuple[DeviceArray, ...]] | None:
        """It as one kernel for float32 or float64 arrays, if it can be one."""
        return None

    @abstractmethod
    def function(self, name: str) -> Callable[..., DeviceArray]:
        """NumPy's function of that name, or one of `SPECIAL` or `TRANSFORMS`, for this device.

        `sort` and `argsort` are stable and work on the last axis. `put(out, indices, values)` is
        `out[indices] = values`. The function holds nothing of this run, so it may be kept.
        """

    @abstractmethod
    def factor(self, name: str, *stacks: DeviceArray, **options: Any) -> Sequence[DeviceArray]:
        """The results of that function of `numpy.linalg`, for double-precision 3-D stacks."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: Dtype) -> DeviceArray: ...

    @abstractmethod
    def from_host(self, array: Array) -> DeviceArray: ...

    @abstractmethod
    def assign(self, out: DeviceArray, x: DeviceArray) -> None:
        """`out[...] = x`, converting as NumPy's `astype` does."""

    @abstractmethod
    def matmul(self, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> None:
        """`out[...] = a @ b`, for stacks of matrices of one dtype, on one core."""

    @abstractmethod
    def singular_values(self, stack: DeviceArray) -> DeviceArray:
        """For a row-major `[count, m, n]` stack with m <= n, which it may overwrite."""

    @abstractmethod
    def eigenvalues(self, stack: DeviceArray) -> DeviceArray:
        """For the lower triangles of a row-major `[count, n, n]` stack, which it may overwrite."""
