"""Compiles and launches the CUDA kernels that are written by hand.

They are plain CUDA C, with no headers. CuPy compiles them with -ftz=true, so one that must keep
float32 subnormals works on their bits.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from ndwire.ops.spec import Shape
from ndwire_server.kernels.device import DeviceArray

THREADS = 256
"""The threads of a block."""
# Enough to fill any GPU many times over. Beyond that, each thread takes several items.
_MOST_BLOCKS = 1 << 15

C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}

_PRELUDE = """\
typedef long long Index;
#define FOR_EACH(i, count) \\
  for (Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \\
       i += (Index)gridDim.x * blockDim.x)
"""


class Kernel(NamedTuple):
    """The parts of a kernel's source. `FOR_EACH(i, count)` shares a loop among all its threads."""

    name: str
    parameters: str
    body: str


@cache
def _compiled(xp: Any, kernel: Kernel, types: tuple[tuple[str, str], ...]) -> Any:
    aliases = "".join(f"typedef {c_type} {alias};\n" for alias, c_type in types)
    head = f'extern "C" __global__ void {kernel.name}({kernel.parameters})'
    return xp.RawKernel(f"{_PRELUDE}{aliases}{head} {{{kernel.body}}}\n", kernel.name)


def launch(xp: Any, kernel: Kernel, threads: int, *arguments: object, **types: str) -> None:
    """Runs a kernel on about that many threads, with `types` as its typedefs.

    An array arrives as the address of its first element, an int as an `Index`, and a float as a
    double.
    """
    if threads:
        grid = min(-(-threads // THREADS), _MOST_BLOCKS)
        _compiled(xp, kernel, tuple(types.items()))((grid,), (THREADS,), arguments)


def merged_axes(shape: Shape, *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """Describes a walk over several arrays in the fewest axes: a size and each array's stride."""
    axes: list[tuple[int, ...]] = []
    for size, *steps in zip(shape, *strides, strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1:] == tuple(step * size for step in steps):
            size *= axes.pop()[0]
        axes.append((size, *steps))
    return axes or [(1, *[0] * len(strides))]


@cache
def _mapping(name: str, expression: str, rank: int) -> Kernel:
    axes = "".join(f", Index size{k}, Index from{k}, Index to{k}" for k in range(rank))
    walk = "".join(
        f"    source += rest % size{k} * from{k}, target += rest % size{k} * to{k};\n"
        f"    rest /= size{k};\n"
        for k in range(rank - 1, 0, -1)
    )
    body = f"""
  FOR_EACH(i, count) {{
    Index rest = i, source = 0, target = 0;
{walk}    const In x = *(const In*)(in + source + rest * from0);
    *(Out*)(out + target + rest * to0) = {expression};
  }}
"""
    return Kernel(name, f"const char* in, char* out, Index count{axes}", body)


def map_elements(
    xp: Any, name: str, expression: str, x: DeviceArray, out: DeviceArray, **types: str
) -> DeviceArray:
    """Sets each `Out` of `out` to an expression of the `In` called x, in one launch.

    The arrays have one shape and any strides. If they are complex, each part is an element.
    """
    shape, sources, targets = out.shape, x.strides, out.strides
    if x.dtype.kind == "c":
        shape = (*shape, 2)
        sources, targets = (*sources, x.itemsize // 2), (*targets, out.itemsize // 2)
    axes, count = merged_axes(shape, sources, targets), math.prod(shape)
    numbers = [number for axis in axes for number in axis]
    launch(xp, _mapping(name, expression, len(axes)), count, x, out, count, *numbers, **types)
    return out
