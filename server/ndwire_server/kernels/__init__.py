"""One kernel per primitive op, written once for NumPy and CuPy.

A kernel is `kernel(device, step, *arrays)`. It returns an array, or a tuple with an entry for each
output, and never writes to its inputs, unless its plan says that it may.
An input that is absent, or not read, is None.
"""

from ndwire_server.kernels import (
    creation,
    elementwise,
    fft,
    indexing,
    linalg,
    matmul,
    matrix_rank,
    norms,
    reduction,
    softmax,
    sorting,
    spectral_norm,
    views,
)
from ndwire_server.kernels.device import Kernels
from ndwire_server.kernels.direct import DirectCalls

_FAMILIES = (
    creation,
    elementwise,
    fft,
    indexing,
    linalg,
    matmul,
    matrix_rank,
    norms,
    reduction,
    softmax,
    sorting,
    spectral_norm,
    views,
)

KERNELS: Kernels = {name: kernel for family in _FAMILIES for name, kernel in family.KERNELS.items()}
DIRECT_CALLS: DirectCalls = {
    name: choose
    for family in _FAMILIES
    for name, choose in getattr(family, "DIRECT_CALLS", {}).items()
}
