"""NumPy as kernels see it, with the calls that would keep the GIL routed around it."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from ndwire.ops.dtypes import Dtype
from ndwire.ops.spec import Shape
from ndwire.wire.tensors import Array
from ndwire_server.backends.cpu import conv, lapack
from ndwire_server.backends.cpu.cores import Cores, Result
from ndwire_server.backends.cpu.fortran import MAX_COUNT
from ndwire_server.backends.interface import Turn
from ndwire_server.base.memory import HostMemory
from ndwire_server.compiler.loops.streaming import streaming_loops
from ndwire_server.kernels.device import (
    SPECIAL,
    TRANSFORMS,
    ConvLayer,
    Device,
    Part,
    StreamingLoops,
)
from ndwire_server.kernels.tiles import blocks, product_tile, spans

# NumPy's matmul keeps the GIL for an output this small, so a long one is done in panels.
_GIL_OUTPUT = 500
_GIL_WORK = 1 << 22
# The most multiplications between two checkpoints, with BLAS and without.
_BLAS_WORK = 1 << 37
_LOOP_WORK = 1 << 26
# Below the first, NumPy's loop over a stack beats one LAPACK call a matrix. From the second, a
# solver gains from more threads. Both are in units of m * n * min(m, n).
_LAPACK_WORK = 1 << 18
_THREADED_WORK = 1 << 28
# Below that, a core is worth this much of a solve's work, in panels of so many right sides.
_SOLVED_PER_PART, _PANEL = 1 << 21, 24
# The elements from which a matrix times a vector gains from more threads.
_THREADED_READS = 1 << 18
# Matrices below this side are factored as one batch, if there are this many.
_LAPACK_SIDE, _MIN_BATCH = 64, 32
# A run's own Python objects take more than this.
_UNCOUNTED_BYTES, _NOTHING = 1 << 14, nullcontext()


def _are_definite(stack: Array, floors: Array) -> Array:
    """Tests whether all of each matrix's eigenvalues exceed its floor.

    This is Cholesky's method, with each step taken in every matrix at once.

    NumPy's own is a call for each matrix, and raises for the whole stack if one of them fails.
    """
    factor = stack.transpose(1, 2, 0).copy()
    for j in range(len(factor)):
        column = factor[j:, j]
        column -= np.einsum("ikn,kn->in", factor[j:, :j], factor[j, :j].conj())
        # A pivot that is not positive leaves a NaN, which reaches every later one.
        pivot = column[0].real - floors
        column /= np.sqrt(np.where(pivot > 0, pivot, np.nan))
    return np.asarray(pivot > 0)


def _sort(x: Array) -> Array:
    # The vectorised sort is many times faster, and only zeros of both signs show it is not stable.
    has_signed_zeros = x.dtype.kind == "c" or (x.dtype.kind == "f" and np.signbit(x[x == 0]).any())
    return np.sort(x, stable=bool(has_signed_zeros))


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "strided_view": np.ndarray,
    "sort": _sort,
    "argsort": partial(np.argsort, stable=True),
    "quick_argsort": np.argsort,
    "put": operator.setitem,
}


@cache
def _function(name: str) -> Callable[..., Array]:
    # These parts of SciPy are slow to import, and many servers never need them.
    module = "scipy.special" if name in SPECIAL else "scipy.fft" if name in TRANSFORMS else "numpy"
    function: Callable[..., Array] = _OVERRIDES.get(name) or getattr(import_module(module), name)
    return function


class CpuDevice(Device):
    """The CPU, as kernels see it during one run on `count` cores."""

    kind = "cpu"
    xp = np
    slow_integers = True
    block_bytes = 2 << 20

    def __init__(
        self,
        cores: Cores,
        count: int,
        memory: HostMemory,
        poll: Callable[[], bool],
        tenant: str = "",
    ) -> None:
        super().__init__(poll)
        self.cores = count
        self._pool = cores
        self._memory, self._tenant = memory, tenant

    def more_memory(self, nbytes: int) -> AbstractContextManager[None] | None:
        return (
            _NOTHING
            if nbytes <= _UNCOUNTED_BYTES
            else self._memory.reserve_now(nbytes, self._tenant)
        )

    def each(
        self, work: Callable[[Part], object], parts: Sequence[Part], threads: int | None = None
    ) -> None:
        if len(parts) == 1 or self.cores == 1:
            super().each(work, parts)
            return

        def checked(part: Part) -> None:
            self.checkpoint()
            work(part)

        self._pool.each(checked, parts, threads or self.cores)

    def assisted(self, assist: Callable[[], object]) -> AbstractContextManager[None]:
        def keep_on(turn: Turn) -> None:
            while not turn.must_yield and assist():
                pass

        return self._pool.helped(keep_on, self.cores - 1)

    def function(self, name: str) -> Callable[..., Array]:
        return _function(name)

    def factor(self, name: str, *stacks: Array, **options: Any) -> Sequence[Array]:
        work = min(stacks[0].shape[1:]) * sum([each.shape[1] * each.shape[2] for each in stacks])
        if work < _LAPACK_WORK or not lapack.can_factor(name, *(s.shape[1:] for s in stacks)):
            results = getattr(np.linalg, name)(*stacks, **options)
            return results if isinstance(results, tuple) else (results,)
        if name in ("solve", "inv") and len(stacks[0]) == 1 and work < _THREADED_WORK:
            size, columns = stacks[-1].shape[1:]
            parts = min(self.cores, size * size * columns // _SOLVED_PER_PART, columns // _PANEL)
            if parts > 1:
                values = stacks[1][0] if name == "solve" else np.eye(size, dtype=stacks[0].dtype)
                return [self._solve_in_parts(stacks[0][0], values, parts)[None]]
        solve = partial(self._lapack, work, lapack.FACTORISATIONS[name], **options)
        solved = [solve(*[m.copy("F") for m in each]) for each in zip(*stacks, strict=True)]
        return [
            np.stack(each) if len(each) > 1 else each[0][None] for each in zip(*solved, strict=True)
        ]

    def _solve_in_parts(self, matrix: Array, values: Array, parts: int) -> Array:
        """Factors a matrix once, and shares the right sides among the cores."""
        factors, out = matrix.copy("F"), self.empty(values.shape[::-1], values.dtype).T
        pivots = self._lapack(0, lapack.lu_factor, factors)

        def work(span: slice) -> None:
            # Whole panels give each column the arithmetic that it would have in one call.
            columns = slice(span.start * _PANEL, span.stop * _PANEL)
            out[:, columns] = values[:, columns]
            self._lapack(0, lapack.lu_solve, factors, pivots, out[:, columns])

        self.each(work, spans(-(-values.shape[1] // _PANEL), parts))
        return out

    def empty(self, shape: Shape, dtype: Dtype) -> Array:
        return self._memory.pool.empty(shape, dtype)

    def from_host(self, array: Array) -> Array:
        return array

    def assign(self, out: Array, x: Array) -> None:
        np.copyto(out, x, casting="unsafe")

    def matmul(self, a: Array, b: Array, out: Array) -> None:
        inner = a.shape[-1]
        limit = max((_BLAS_WORK if out.dtype.kind in "fc" else _LOOP_WORK) // inner, 1)
        if out.size > limit:
            for tile in blocks(out.shape, limit):
                self.checkpoint()
                self.matmul(*product_tile(a, b, out, tile))
            return
        if out.size > _GIL_OUTPUT or out.size * inner <= _GIL_WORK:
            np.matmul(a, b, out=out)
            return
        out.fill(0)
        panel = _GIL_WORK // out.size
        for start in range(0, inner, panel):
            self.checkpoint()
            out += a[..., start : start + panel] @ b[..., start : start + panel, :]

    def times_vector(self, shape: Shape, dtype: Dtype) -> Callable[..., Array] | None:
        suits = dtype.kind in "fc" and max(shape) <= MAX_COUNT
        if self.cores == 1 or shape[0] * shape[1] < _THREADED_READS or not suits:
            return None
        # It is over so soon that waking a helper takes as long. BLAS's own threads spin instead.
        return partial(self._pool.call_lapack, True, lapack.times_vector(shape, dtype))

    def convolve(self, layer: ConvLayer, out: Array) -> bool:
        return conv.convolve(self, layer, out)

    def streaming_loops(self, dtype: Dtype) -> StreamingLoops | None:
        return streaming_loops(dtype)

    def singular_values(self, stack: Array) -> Array:
        return self._solve(stack, np.linalg.svdvals, lapack.singular_values)

    def eigenvalues(self, stack: Array) -> Array:
        return self._solve(stack, np.linalg.eigvalsh, lapack.eigenvalues)

    def can_prove_definite(self, shape: Shape) -> bool:
        return shape[0] >= _MIN_BATCH if shape[1] < _LAPACK_SIDE else shape[1] <= MAX_COUNT

    def eigenvalues_exceed(self, stack: Array, floors: Array) -> Array:
        if stack.shape[1] < _LAPACK_SIDE:
            return _are_definite(stack, floors)

        def is_definite(matrix: Array, floor: float) -> bool:
            shifted = matrix.copy()
            shifted.reshape(-1)[:: len(matrix) + 1] -= floor
            return self._lapack(len(matrix) ** 3, lapack.is_positive_definite, shifted)

        return np.array(list(map(is_definite, stack, floors)))

    def _lapack(self, work: int, call: Callable[..., Result], *args: Any, **options: Any) -> Result:
        return self._pool.call_lapack(
            work >= _THREADED_WORK and self.cores > 1, partial(call, **options), *args
        )

    def _solve(
        self, stack: Array, stacked: Callable[[Array], Array], single: Callable[[Array], Array]
    ) -> Array:
        _, short, long = stack.shape
        work = short * short * long
        if work < _LAPACK_WORK or long > MAX_COUNT:
            return stacked(stack)
        return np.stack([self._lapack(work, single, matrix) for matrix in stack])
