"""Finds the inner loops of NumPy's and SciPy's ufuncs, which compiled code calls for their bits."""

import ctypes
from functools import cache
from importlib import import_module

import numpy as np

from ndwire.ops.dtypes import Dtype
from ndwire_server.kernels.device import SPECIAL

OVERFLOW = 2
"""The bit of `float_errors` that NumPy calls `NPY_FPE_OVERFLOW`."""
_GETFPERR = 28


class _UFunc(ctypes.Structure):
    """The start of `PyUFuncObject`, in NumPy's C API, after the header that every object has."""

    _fields_ = (
        *((name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")),
        *((name, ctypes.POINTER(ctypes.c_void_p)) for name in ("functions", "data")),
        ("ntypes", ctypes.c_int),
    )


@cache
def inner_loop(name: str, inputs: tuple[Dtype, ...], out: Dtype) -> tuple[int, int] | None:
    """Gives the address of a ufunc's loop for exactly these dtypes, and that loop's last argument.

    Returns None if there is no such loop.
    """
    ufunc = getattr(import_module("scipy.special") if name in SPECIAL else np, name)
    signature = f"{''.join(each.char for each in inputs)}->{out.char}"
    if not isinstance(ufunc, np.ufunc) or signature not in ufunc.types:
        return None
    found, index = (
        _UFunc.from_address(id(ufunc) + object.__basicsize__),
        ufunc.types.index(signature),
    )
    if (found.nin, found.nout, found.ntypes) != (ufunc.nin, ufunc.nout, ufunc.ntypes):
        return None
    function = found.functions[index]
    return (function, (found.data and found.data[index]) or 0) if function else None


def float_errors() -> int:
    """Gives the address of `PyUFunc_getfperr`, which reads and clears its thread's error flags."""
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    capsule = import_module("numpy._core._multiarray_umath")._UFUNC_API
    return int(unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[_GETFPERR])
