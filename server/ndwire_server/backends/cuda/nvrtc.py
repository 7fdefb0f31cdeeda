"""Compiles the kernels of fused loops with NVRTC, and keeps a bounded number of them."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from ndwire_server.kernels.device import TooManyKernels

# CuPy never unloads a kernel that it has compiled, so no more than this many are made for a GPU.
_MAX_KERNELS = 2048
# Otherwise a product and a sum would be rounded once, where the plain steps round twice.
_OPTIONS = ("--fmad=false",)

_KERNELS: dict[int, dict[str, Callable[..., None]]] = {}


class Nvrtc(NamedTuple):
    """The `KernelCompiler` of one GPU."""

    cupy: ModuleType
    gpu: int

    def compile(self, source: str, name: str) -> Callable[..., None]:
        kernels = _KERNELS.setdefault(self.gpu, {})
        if source not in kernels:
            if len(kernels) >= _MAX_KERNELS:
                raise TooManyKernels
            # Switching back afterwards would open a context on GPU 0.
            self.cupy.cuda.Device(self.gpu).use()
            kernel = self.cupy.RawKernel(source, name, options=_OPTIONS)
            kernel.compile()
            kernels[source] = kernel
        return kernels[source]
