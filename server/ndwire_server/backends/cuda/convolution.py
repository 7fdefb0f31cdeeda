"""Convolution in one launch, with a thread for each result."""

from typing import Any

from ndwire_server.backends.cuda.launching import C_TYPES, Kernel, launch, merged_axes
from ndwire_server.kernels.device import DeviceArray

# With fewer results than this, sums of more terms than this are better shared among threads.
_FEW_RESULTS, _MANY_TERMS = 1 << 12, 1 << 12

_CONVOLVE = Kernel(
    "convolve",
    "const T* x, const T* v, T* out, Index length, Index taps, Index size, Index start, "
    "Index rows, Index x_step, Index v_step, Index out_step",
    """
  FOR_EACH(i, rows * size) {
    const Index row = i / size, place = start + i % size;
    const Index first = place < length ? 0 : place - length + 1;
    const Index stop = place < taps ? place + 1 : taps;
    Sum total = 0;
    for (Index k = first; k < stop; k++)
      total += (Term)x[row * x_step + place - k] * (Term)v[row * v_step + k];
    out[row * out_step + i % size] = (T)total;
  }
""",
)


def convolve(xp: Any, out: DeviceArray, x: DeviceArray, v: DeviceArray, start: int) -> bool:
    """Fills `out` with the convolution of real rows from `start` on, and says if it could.

    The arrays have one batch shape, and each row is contiguous.
    """
    size, taps = out.shape[-1], v.shape[-1]
    axes = merged_axes(out.shape[:-1], *[each.strides[:-1] for each in (x, v, out)])
    is_serial = out.size < _FEW_RESULTS and taps > _MANY_TERMS
    if x.dtype.kind not in "iuf" or out.dtype != x.dtype or len(axes) > 1 or is_serial:
        return False
    ((rows, *strides),), c_type = axes, C_TYPES[x.dtype.name]
    # Only unsigned integers are sure to wrap.
    term, total = (c_type, "double") if x.dtype.kind == "f" else (C_TYPES["uint64"],) * 2
    numbers = x.shape[-1], taps, size, start, rows, *[stride // x.itemsize for stride in strides]
    launch(xp, _CONVOLVE, out.size, x, v, out, *numbers, T=c_type, Term=term, Sum=total)
    return True
