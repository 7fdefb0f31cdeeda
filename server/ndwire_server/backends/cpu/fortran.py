"""Finds SciPy's BLAS and LAPACK routines, and the width of the integers that they take.

SciPy exports each routine in a capsule, whose name is its C signature. A call with the wrong types
would corrupt memory, so the routines are used only if every signature is the expected one.
"""

import ctypes
import logging
from collections.abc import Callable

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from ndwire.ops.dtypes import Dtype
from ndwire.wire.capsules import open_capsule

log = logging.getLogger(__name__)

# A letter for each argument: t is a character, i an integer, and the others are BLAS's own.
_ARGUMENTS = {
    cython_blas: {f"{x}gemv": f"tii{x}{x}i{x}i{x}{x}i" for x in "sdcz"},
    cython_lapack: {
        "dgeqrf": "iididdii",
        "zgeqrf": "iizizzii",
        "dgesdd": "tiididdididiii",
        "zgesdd": "tiizidzizizidii",
        "dgesv": "iidiidii",
        "zgesv": "iiziizii",
        "dgesvd": "ttiididdididii",
        "zgesvd": "ttiizidzizizidi",
        "dgetrf": "iidiii",
        "zgetrf": "iiziii",
        "dgetrs": "tiidiidii",
        "zgetrs": "tiiziizii",
        "dorgqr": "iiididdii",
        "zungqr": "iiizizzii",
        "dpotrf": "tidii",
        "zpotrf": "tizii",
        "dsyev": "ttididdii",
        "zheev": "ttizidzidi",
        "dsyevd": "ttididdiiii",
        "zheevd": "ttizidzidiiii",
    },
}
_INTEGERS: dict[str, Dtype] = {"int": np.dtype(np.intc), "int64_t": np.dtype(np.int64)}


def _signature(module: str, arguments: str, integer: str) -> bytes:
    """Spells a routine's C signature as Cython does, with its module's name in each typedef's."""
    prefix = "__pyx_t_" + "".join(f"{len(part)}{part}_" for part in module.split("."))
    types = {
        "t": "char",
        "i": integer,
        "s": f"{prefix}s",
        "d": f"{prefix}d",
        "c": "__pyx_t_float_complex",
        "z": "__pyx_t_double_complex",
    }
    return f"void ({', '.join(f'{types[letter]} *' for letter in arguments)})".encode()


def _load(integer: str) -> dict[str, Callable[..., None]]:
    """Loads the routines, if every one takes that C type for its integers. Otherwise loads none."""
    routines: dict[str, Callable[..., None]] = {}
    for module, table in _ARGUMENTS.items():
        capsules = getattr(module, "__pyx_capi__", {})
        for name, arguments in table.items():
            if name not in capsules:
                return {}
            signature, address = open_capsule(capsules[name])
            if signature != _signature(module.__name__, arguments, integer):
                return {}
            routines[name] = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(address)
    return routines


def _find() -> tuple[dict[str, Callable[..., None]], Dtype, int]:
    """Tries each integer width, and returns the routines, their integer dtype and its maximum."""
    for integer, dtype in _INTEGERS.items():
        if routines := _load(integer):
            return routines, dtype, int(np.iinfo(dtype).max)
    log.warning(
        "this SciPy's LAPACK has unknown signatures, so NumPy's is used instead: "
        "large solvers get one core, and some hold up other requests while they run"
    )
    return {}, _INTEGERS["int"], 0


ROUTINES, INTEGER, MAX_COUNT = _find()
"""The routines by name, their integers' dtype, and the most that they can count: 0 without any."""
