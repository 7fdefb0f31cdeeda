"""The kernels, one for each primitive op, written once for NumPy and CuPy.

A kernel is `kernel(device, step, *arrays)`. An input that is absent, or whose elements are not
read, is None. It returns an array, or a tuple with an entry for each output. It never writes to its
inputs, unless the step has the attribute `overwrite`.

Each family lists its kernels in `KERNELS`, and may list faster ways to run small steps in
`DIRECT_CALLS`, which `direct.py` describes.
"""

from ndwire_server.kernels import (
    control_flow,
    conv,
    convolution,
    counting,
    creation,
    elementwise,
    fft,
    float_parts,
    indexing,
    interpolation,
    linalg,
    matmul,
    matrix_rank,
    norms,
    pooling,
    reduction,
    selection,
    softmax,
    sorting,
    spectral_norm,
    strided,
    ufunc_methods,
    views,
)
from ndwire_server.kernels.device import Kernels
from ndwire_server.kernels.direct import DirectCalls

_FAMILIES = (
    control_flow,
    conv,
    convolution,
    counting,
    creation,
    elementwise,
    fft,
    float_parts,
    indexing,
    interpolation,
    linalg,
    matmul,
    matrix_rank,
    norms,
    pooling,
    reduction,
    selection,
    softmax,
    sorting,
    spectral_norm,
    strided,
    ufunc_methods,
    views,
)

KERNELS: Kernels = {name: kernel for family in _FAMILIES for name, kernel in family.KERNELS.items()}
DIRECT_CALLS: DirectCalls = {
    name: choose
    for family in _FAMILIES
    for name, choose in getattr(family, "DIRECT_CALLS", {}).items()
}
