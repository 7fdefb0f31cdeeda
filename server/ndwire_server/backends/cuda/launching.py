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
def _mapping(name: str, formula: str, inputs: int, rank: int) -> Kernel:
    arrays = ["out", *"xy"[:inputs]]
    parameters = ["Index count", *[f"char* {each}_base" for each in arrays]]
    lines = ["Index outer = i;", *[f"char* {each}_at = {each}_base;" for each in arrays]]
    for axis in range(rank):
        parameters += [f"Index size{axis}", *[f"Index {each}_step{axis}" for each in arrays]]
    for axis in reversed(range(rank)):
        index = f"outer % size{axis}" if axis else "outer"
        lines += [f"{each}_at += {index} * {each}_step{axis};" for each in arrays]
        lines += [f"outer /= size{axis};"] * (axis > 0)
    lines += [f"In {each} = *(In*){each}_at;" for each in arrays[1:]]
    lines += ["Out out;", formula, "*(Out*)out_at = out;"]
    body = "".join(f"    {line}\n" for line in lines)
    return Kernel(name, ", ".join(parameters), f"\n  FOR_EACH(i, count) {{\n{body}  }}\n")


def map_elements(
    xp: Any, name: str, formula: str, out: DeviceArray, *inputs: DeviceArray, **types: str
) -> DeviceArray:
    """Fills `out` in one launch, by statements that set an `Out out` from `In x` and `In y`.

    The arrays may have any strides, and the inputs broadcast. If they are complex, each part is an
    element.
    """
    shape = out.shape
    arrays = [out, *[x if x.shape == shape else xp.broadcast_to(x, shape) for x in inputs]]
    strides = [x.strides for x in arrays]
    if out.dtype.kind == "c":
        shape, strides = (*shape, 2), [(*x.strides, x.itemsize // 2) for x in arrays]
    axes, count = merged_axes(shape, *strides), math.prod(shape)
    kernel = _mapping(name, formula, len(inputs), len(axes))
    launch(xp, kernel, count, count, *arrays, *[n for axis in axes for n in axis], **types)
    return out
