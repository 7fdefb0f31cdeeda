"""Elementwise formulas that recur, each compiled to one kernel by CuPy."""

from collections.abc import Callable
from typing import Any, TypeAlias

from ndwire_server.kernels.device import DeviceArray, Formula

Kernel: TypeAlias = Callable[..., tuple[DeviceArray, ...]]

# Plain ufuncs in CuPy, which is what its fusion can trace.
_FUSIBLE = frozenset(
    ("add", "subtract", "multiply", "divide", "negative", "abs", "square", "sqrt", "exp", "log")
) | {"log1p", "sin", "cos", "tanh", "maximum", "minimum"}
# CuPy never drops a kernel that it has compiled, so no more than this many are made.
_MOST = 512

_KERNELS: dict[Formula, Kernel] = {}
_SEEN_ONCE: set[Formula] = set()


def fused(cupy: Any, formula: Formula) -> Kernel | None:
    """None the first time, since compiling takes longer than running the functions one by one."""
    if kernel := _KERNELS.get(formula):
        return kernel
    if len(_KERNELS) >= _MOST or any(name not in _FUSIBLE for name, *_ in formula.calls):
        return None
    if formula not in _SEEN_ONCE:
        if len(_SEEN_ONCE) >= _MOST:
            _SEEN_ONCE.clear()
        _SEEN_ONCE.add(formula)
        return None

    def chain(*arrays: DeviceArray) -> tuple[DeviceArray, ...]:
        values = list(arrays)
        for name, *operands in formula.calls:
            values.append(getattr(cupy, name)(*[values[index] for index in operands]))
        return tuple(values[index] for index in formula.outputs)

    return _KERNELS.setdefault(formula, cupy.fuse(chain))
