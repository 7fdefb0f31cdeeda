"""The command, with SciPy's capsules replaced as those of another build would be.

With OTHER_LAPACK=ilp64 they hold the routines of NumPy's OpenBLAS, whose integers have 64 bits.
Otherwise their signatures have an unknown integer type, and calling one aborts the process.
"""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np

ILP64 = next(Path(np.__file__).parent.parent.glob("numpy.libs/libscipy_openblas64_*"), None)
# A capsule does not own its name.
NAMES = []


def replace_capsules(is_known):
    import scipy.special  # noqa: F401  It checks the signatures that it was compiled against.
    from scipy.linalg import cython_blas, cython_lapack

    from ndwire.wire.capsules import open_capsule

    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new_capsule = prototype(("PyCapsule_New", ctypes.pythonapi))
    library, abort = ctypes.CDLL(str(ILP64) if is_known else None), ctypes.CDLL(None).abort
    for capsules in (cython_blas.__pyx_capi__, cython_lapack.__pyx_capi__):
        for name, capsule in capsules.items():
            integer = b"int64_t *" if is_known else b"index_t *"
            NAMES.append(open_capsule(capsule)[0].replace(b"int *", integer))
            routine = getattr(library, f"scipy_{name}_64_", abort)
            capsules[name] = new_capsule(routine, NAMES[-1], None)


if __name__ == "__main__":
    if "ndwire_server" in sys.modules:
        # The launcher's process has read the capsules already.
        os.execv(sys.executable, [sys.executable, *sys.argv])
    replace_capsules(os.environ["OTHER_LAPACK"] == "ilp64")
    from ndwire.cli import main

    main()
