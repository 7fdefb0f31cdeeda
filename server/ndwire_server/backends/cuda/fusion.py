"""Compiles each elementwise formula that recurs into one kernel, with `cupy.fuse`."""

from collections.abc import Callable
from typing import Any, TypeAlias

from ndwire_server.kernels.device import DeviceArray, Formula

Kernel: TypeAlias = Callable[..., tuple[DeviceArray, ...]]

# CuPy never drops a kernel that it has compiled, so no more than this many are made.
_MAX_KERNELS = 512

_KERNELS: dict[Formula, Kernel] = {}
_SEEN_ONCE: set[Formula] = set()


def fused(cupy: Any, formula: Formula) -> Kernel | None:
    """Compiles a formula, or finds its kernel from an earlier run. Returns None if it has none.

    A formula is compiled only the second time that it is seen, since compiling takes longer than
    running its functions one by one.
    """
    if kernel := _KERNELS.get(formula):
        return kernel
    if len(_KERNELS) >= _MAX_KERNELS or not all(op.fuses_on_gpu for op, _ in formula.calls):
        return None
    if formula not in _SEEN_ONCE:
        if len(_SEEN_ONCE) >= _MAX_KERNELS:
            _SEEN_ONCE.clear()
        _SEEN_ONCE.add(formula)
        return None

    def evaluate(*arrays: DeviceArray) -> tuple[DeviceArray, ...]:
        values = list(arrays)
        for op, operands in formula.calls:
            assert op.ufunc
            values.append(getattr(cupy, op.ufunc)(*[values[index] for index in operands]))
        return tuple(values[index] for index in formula.outputs)

    return _KERNELS.setdefault(formula, cupy.fuse(evaluate))
