"""The interface between kernels and the hardware that they run on."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import methodcaller
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from ndwire.errors import error
from ndwire.ops.costs import WORKSPACE
from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape, Spec
from ndwire.ops.windows import Window
from ndwire.wire.tensors import Array

DeviceArray: TypeAlias = Any
"""A NumPy or CuPy array."""

Kernels: TypeAlias = dict[str, Callable[..., DeviceArray]]

Part = TypeVar("Part")

SPECIAL = ("erf", "expit", "gammaln", "digamma", "zeta", "ndtri", "i0", "i1")
TRANSFORMS = ("fft", "ifft", "rfft", "irfft")


class TooManyKernels(Exception):
    """A GPU has as many compiled kernels as it may."""


class KernelCompiler(Protocol):
    """Compiles CUDA C for one GPU, on any thread. Those of one GPU are equal, and outlive runs."""

    def compile(self, source: str, name: str) -> Callable[..., None]:
        """Makes the `f(grid, block, arguments)` that launches a kernel on the current stream."""


class Bounds(NamedTuple):
    """A claim that an array's elements, or their real and imaginary parts, are in a range."""

    array: DeviceArray
    """It is not half precision."""
    low: float
    high: float
    """The first value above the range."""
    tiny: float = 0
    """No magnitude but 0 is below this."""


class ConvLayer(NamedTuple):
    """`minimum(maximum(conv(x, weight, bias) + residual, low), high)`.

    The arrays are row-major and of one dtype, and those after `weight` may be None.
    """

    x: DeviceArray
    weight: DeviceArray
    bias: DeviceArray
    residual: DeviceArray
    low: DeviceArray
    high: DeviceArray
    window: Window
    groups: int


class StreamingLoops(Protocol):
    """Loops that are faster than the library's on row-major host arrays that no cache holds."""

    def both(self, rows: Array, vector: Array, image: Array, total: Array) -> None:
        """Sets `image` to `rows @ vector`, and `total` to `image @ rows`. There must be a row."""

    def divide(self, x: Array, divisor: float, out: Array) -> None:
        """Sets another array to `x / divisor`. They must have at least 64 bytes."""


class Device(ABC):
    """What a kernel may ask of its hardware. A backend makes one for each run."""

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
    workspace: int = WORKSPACE
    """The bytes that the matrices being solved at once may share."""
    screen: Callable[..., bool] | None = None
    """Says whether several `Bounds` all hold, in one wait. A device that never waits has none."""
    kernel_compiler: KernelCompiler | None = None
    queued_bytes = 0
    """How much memory compiled loops have been launched on, since they last waited for the GPU."""

    def __init__(self, poll: Callable[[], bool]) -> None:
        self.cancelled = poll
        """Gives way to other work if the scheduler asks, and says if this run is cancelled."""
        self.check_work: Callable[[], None] | None = None
        """Raises if this run has taken longer than the server allows."""
        self.copied_numbers: dict[Spec, DeviceArray] = {}
        """The copies on a GPU of the numbers among `host_values`."""
        self.host_values: dict[Spec | None, Array] = {}
        """The host's copies of values that were sent to a GPU, which can be read with no wait."""

    def checkpoint(self) -> None:
        """Gives way to other work if asked to. Raises if this run is unwanted, or too long."""
        if self.cancelled():
            raise error("CANCELLED", "it was cancelled")
        if self.check_work:
            self.check_work()

    def quickest_to_read(self, value: Spec | None, array: DeviceArray) -> DeviceArray:
        """Gives the host's copy of a step's input if there is one, or else the device's array."""
        return self.host_values.get(value, array)

    def more_memory(self, nbytes: int) -> AbstractContextManager[None] | None:
        """Reserves bytes beyond what the plan declared, or returns None if they are not free."""
        return None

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

    def assisted(self, assist: Callable[[], object]) -> AbstractContextManager[None]:
        """Has each idle core call `assist` again and again, until that returns something false.

        A core may be wanted elsewhere between two calls. The `with` block's end waits for them all.
        """
        return nullcontext()

    def can_prove_definite(self, shape: Shape) -> bool:
        """Says whether `eigenvalues_exceed` takes such a stack, and beats `eigenvalues` on it."""
        return False

    def eigenvalues_exceed(self, stack: DeviceArray, floors: DeviceArray) -> DeviceArray:
        """Tests whether all of each Hermitian matrix's eigenvalues are above its floor.

        It tries for a Cholesky factor of the matrix less that multiple of the identity.
        """
        raise NotImplementedError

    def multiplies_halves(self, dtype: Dtype) -> bool:
        """Says whether `matmul` takes this half-precision dtype, and sums it in float32."""
        return False

    def reducer(self, name: str, axes: Shape, dtype: Dtype | None = None) -> Callable[..., Any]:
        """Makes the function that calls an array's `sum`, `prod`, `max`, `min`, `all` or `any`.

        It keeps the axes. It holds nothing of this run, so it may be kept.
        """
        if dtype is None:
            return methodcaller(name, axis=axes, keepdims=True)
        return methodcaller(name, axis=axes, keepdims=True, dtype=dtype)

    def normalised(self, vector: DeviceArray, eps: float) -> DeviceArray | None:
        """Computes `vector / (|vector| + eps)` in one step, or returns None if it cannot."""
        return None

    def times_vector(self, shape: Shape, dtype: Dtype) -> Callable[..., DeviceArray] | None:
        """Makes a fast `f(matrix, vector, out)` for this shape, or returns None if it has none.

        The function fills and returns a contiguous `out`. It holds nothing of this run, so it may
        be kept.
        """
        return None

    def convolve(self, layer: ConvLayer, out: DeviceArray) -> bool:
        """Fills `out` with a layer's result, if it has a faster way just now than by `matmul`."""
        return False

    def streaming_loops(self, dtype: Dtype) -> StreamingLoops | None:
        """Gives the loops for float32 or float64, or None if it has none just now."""
        return None

    @abstractmethod
    def function(self, name: str) -> Callable[..., DeviceArray]:
        """Looks up NumPy's function of that name, or one of `SPECIAL` or `TRANSFORMS`.

        `sort`, `argsort`, `partition` and `argpartition` work on the last axis. The first two are
        stable, and `quick_argsort` need not be. `put(out, indices, values)` is
        `out[indices] = values`. `strided_view` takes the first five arguments of `numpy.ndarray`.
        A GPU also has `xorshift_multiply`, `convolve_into` and `standard_floor_divide`, which each
        save many launches.
        The function holds nothing of this run, so it may be kept.
        """

    @abstractmethod
    def factor(self, name: str, *stacks: DeviceArray, **options: Any) -> Sequence[DeviceArray]:
        """Calls that function of `numpy.linalg` on double-precision 3-D stacks, for its results."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: Dtype) -> DeviceArray:
        """Allocates an uninitialised row-major array, from the device's pool."""

    @abstractmethod
    def from_host(self, array: Array) -> DeviceArray:
        """Brings a NumPy array to the device."""

    @abstractmethod
    def assign(self, out: DeviceArray, x: DeviceArray) -> None:
        """Sets `out[...] = x`, converting as NumPy's `astype` does."""

    @abstractmethod
    def matmul(self, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> None:
        """Sets `out[...] = a @ b`, for stacks of matrices of one dtype, on one core.

        For half-precision operands, `out` may be float32.
        """

    @abstractmethod
    def singular_values(self, stack: DeviceArray) -> DeviceArray:
        """Finds the singular values of a row-major `[count, m, n]` stack with m <= n.

        It may overwrite the stack.
        """

    @abstractmethod
    def eigenvalues(self, stack: DeviceArray) -> DeviceArray:
        """Finds the eigenvalues of a row-major `[count, n, n]` stack of Hermitian matrices.

        It reads only the lower triangles, and may overwrite the stack.
        """
