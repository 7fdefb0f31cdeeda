"""NumPy's namespace, with arrays that live on the server: `import ndwire.numpy as np`.

Every name of NumPy's is here. docs/numpy-coverage.md says where each one runs.
"""

from importlib import import_module as _import_module
from typing import Any as _Any

import numpy as _numpy

from ndwire.numpy._array import ndarray as ndarray
from ndwire.numpy._dispatch import export as _export

# Importing a family registers its functions.
_FAMILIES = (
    "_bits",
    "_calculus",
    "_callbacks",
    "_creation",
    "_decompositions",
    "_einops",
    "_einsum",
    "_elementwise",
    "_emath",
    "_files",
    "_fourier",
    "_grids",
    "_gufuncs",
    "_histograms",
    "_indexing",
    "_inspection",
    "_iterators",
    "_joining",
    "_matrices",
    "_moments",
    "_nan_reductions",
    "_norms",
    "_padding",
    "_polynomials",
    "_positions",
    "_predicates",
    "_printing",
    "_products",
    "_quantiles",
    "_rearranging",
    "_reductions",
    "_rounding",
    "_selection",
    "_sets",
    "_signals",
    "_solvers",
    "_sorting",
    "_submodules",
    "_ufunc_methods",
    "_ufuncs",
    "_views",
    "fft",
    "lib",
    "linalg",
)
for _family in _FAMILIES:
    _import_module(f"{__name__}.{_family}")
emath = _import_module(f"{__name__}.lib.scimath")


def __getattr__(name: str) -> _Any:
    """`_export` replaces this. It tells type checkers that the module has other names."""


_export(globals(), _numpy)
