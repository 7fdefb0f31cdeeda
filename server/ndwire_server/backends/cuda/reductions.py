"""Reductions that keep the whole GPU busy, however few results they have.

CuPy gives each result to at most one block of threads, unless it reduces a whole contiguous array.
"""

import math
from typing import Any

from ndwire.ops.dtypes import INT64, Dtype
from ndwire.ops.spec import Shape, resized
from ndwire_server.backends.cuda.launching import C_TYPES, THREADS, Kernel, launch
from ndwire_server.kernels.device import DeviceArray

_COMBINE = {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "all": "logical_and",
    "any": "logical_or",
}
# One block gets through this many terms in about the time of a launch.
_PARTIALS = 1 << 15
# The fewest terms for each partial result.
_TERMS = 16
# This many blocks fill a GPU. Along an outer axis, a block takes a warp's worth of results.
_BLOCKS, _WARP = 512, 32
# The most elements that one thread compares in a pass of `arg_extreme`.
_COMPARED = 128
# Up to this length, one block normalises a vector sooner than several launches would.
_NORMALISED = 1 << 16


def _is_narrow(x: DeviceArray, axes: Shape) -> bool:
    """Says whether CuPy would leave most of the GPU idle, for long."""
    if x.size < 4 * _PARTIALS or max([x.shape[axis] for axis in axes], default=0) < _TERMS:
        return False
    if len(axes) == x.ndim:
        return not (x.flags.c_contiguous or x.flags.f_contiguous)
    results = math.prod(size for axis, size in enumerate(x.shape) if axis not in axes)
    innermost = min(range(x.ndim), key=lambda axis: (x.shape[axis] == 1, abs(x.strides[axis])))
    blocks = results if innermost in axes else results // _WARP
    return bool(blocks < _BLOCKS and x.size > 4 * _TERMS * results)


def reduce(xp: Any, name: str, axes: Shape, dtype: Dtype | None, x: DeviceArray) -> DeviceArray:
    """Calls that method of x, and keeps the axes. A narrow x is first reduced to many partials."""
    options = {} if dtype is None else {"dtype": dtype}
    while _is_narrow(x, axes):
        axis = max(axes, key=x.shape.__getitem__)
        before, length = (slice(None),) * axis, x.shape[axis]
        # Neighbours go to different partials, so that a warp's reads lie together.
        lanes = max(min(_PARTIALS * length // x.size, length // _TERMS), 1)
        terms, rest = divmod(length, lanes)
        whole = x[*before, : terms * lanes].reshape(resized(x.shape, axis, terms, lanes))
        partials = getattr(whole, name)(axis=axis, **options)
        if rest:
            head, tail = partials[*before, :rest], x[*before, terms * lanes :]
            getattr(xp, _COMBINE[name])(head, tail.astype(head.dtype, copy=False), out=head)
        x = partials
    return getattr(x, name)(axis=axes, keepdims=True, **options)


# Each thread finds the best of every `lanes`-th element of a row. After the first pass, `known`
# has the index that each element came from, and those do not rise along a row.
_ARG_EXTREME = Kernel(
    "arg_extreme",
    "const T* x, const Index* known, Index is_first, Index is_max, Index rows, Index length, "
    "Index row_step, Index step, Index lanes, T* values, Index* indices",
    """
  const bool rows_are_near = llabs(row_step) < llabs(step);
  FOR_EACH(i, rows * lanes) {
    const Index row = rows_are_near ? i % rows : i / lanes;
    const Index lane = rows_are_near ? i / rows : i % lanes;
    T best = x[row * row_step + lane * step];
    Index where = is_first ? lane : known[row * length + lane];
    for (Index k = lane + lanes; k < length; k += lanes) {
      const T value = x[row * row_step + k * step];
      const Index index = is_first ? k : known[row * length + k];
      const bool is_nan = value != value, was_nan = best != best;
      const bool beats = is_nan ? !was_nan : is_max ? value > best : value < best;
      const bool ties = is_nan ? was_nan : value == best;
      if (beats || (ties && index < where)) best = value, where = index;
    }
    values[row * lanes + lane] = best;
    indices[row * lanes + lane] = where;
  }
""",
)


def arg_extreme(name: str, xp: Any, x: DeviceArray, *, axis: int, keepdims: bool) -> DeviceArray:
    """Computes `argmax` or `argmin` along the last axis, which it keeps. The first NaN wins.

    CuPy's own finds any one of several NaNs.
    """
    assert axis == -1
    assert keepdims
    if x.dtype.kind == "c":
        return getattr(x, name)(axis=axis, keepdims=keepdims)
    rows, known = x.reshape(-1, x.shape[-1]), None
    while known is None or rows.shape[1] > 1:
        count, length = rows.shape
        lanes = -(-length // _COMPARED)
        if lanes > 1:
            lanes = max(lanes, _WARP)
        values, indices = xp.empty((count, lanes), x.dtype), xp.empty((count, lanes), INT64)
        source = rows, indices if known is None else known, int(known is None)
        steps = [stride // x.itemsize for stride in rows.strides]
        walk = int(name == "argmax"), count, length, *steps, lanes
        c_type = C_TYPES[x.dtype.name]
        launch(xp, _ARG_EXTREME, count * lanes, *source, *walk, values, indices, T=c_type)
        rows, known = values, indices
    return known.reshape(*x.shape[:-1], 1)


# It runs as one block. A double is scaled by the largest, so that no square leaves the range.
_NORMALISE = Kernel(
    "normalise",
    "const T* x, Index count, double eps, T* out",
    f"""
  __shared__ double shared[{THREADS}];
  const unsigned me = threadIdx.x;
  double peak = 4.9406564584124654e-324, total = 0;
  FOR_EACH(i, count) peak = fmax(peak, fabs((double)x[i]));
  shared[me] = peak;
  __syncthreads();
  for (unsigned reach = blockDim.x / 2; reach; reach /= 2) {{
    if (me < reach) shared[me] = fmax(shared[me], shared[me + reach]);
    __syncthreads();
  }}
  // The square of every float is within a double's range.
  peak = sizeof(T) == 8 ? shared[0] : 1.0;
  __syncthreads();
  FOR_EACH(i, count) {{
    const double unit = sizeof(T) == 8 ? x[i] / peak : (double)x[i];
    total += unit * unit;
  }}
  shared[me] = total;
  __syncthreads();
  for (unsigned reach = blockDim.x / 2; reach; reach /= 2) {{
    if (me < reach) shared[me] += shared[me + reach];
    __syncthreads();
  }}
  const double norm = sqrt(shared[0]) + eps / peak;
  FOR_EACH(i, count) out[i] = (T)((sizeof(T) == 8 ? x[i] / peak : (double)x[i]) / norm);
""",
)


def normalised(xp: Any, vector: DeviceArray, eps: float) -> DeviceArray | None:
    """Computes `vector / (|vector| + eps)` in one launch, or returns None if it is too long."""
    if len(vector) > _NORMALISED:
        return None
    x, out = xp.ascontiguousarray(vector), xp.empty(vector.shape, vector.dtype)
    launch(xp, _NORMALISE, THREADS, x, len(x), float(eps), out, T=C_TYPES[x.dtype.name])
    return out
