"""The Python array API standard, 2025.12, over remote arrays: `import ndwire.array_api as xp`.

A function uses its operands' client, or that of its `device`, or else the innermost `with` block's,
or else one for `NDWIRE_ADDRESS`. Beyond the standard, it has `einsum`, `random`, `special`,
`float16` and `bfloat16`.
"""

import sys as _sys
from math import e, inf, nan, pi

from ndwire._arrays.array import API_VERSIONS as _API_VERSIONS
from ndwire._version import __version__
from ndwire.array_api import (
    _creation,
    _dispatch,
    _dtypes,
    _elementwise,
    _manipulation,
    _searching,
    _statistics,
    fft,
    linalg,
    random,
    special,
)
from ndwire.array_api._creation import *
from ndwire.array_api._dtypes import *
from ndwire.array_api._elementwise import *
from ndwire.array_api._info import __array_namespace_info__
from ndwire.array_api._manipulation import *
from ndwire.array_api._searching import *
from ndwire.array_api._statistics import *
from ndwire.array_api.linalg import einsum, matmul, matrix_transpose, tensordot, vecdot

__array_api_version__ = _API_VERSIONS[-1]
newaxis = None

__all__ = [
    "__array_api_version__",
    "__array_namespace_info__",
    "__version__",
    "e",
    "einsum",
    "fft",
    "inf",
    "linalg",
    "matmul",
    "matrix_transpose",
    "nan",
    "newaxis",
    "pi",
    "random",
    "special",
    "tensordot",
    "vecdot",
]
__all__ += _creation.__all__
__all__ += _dtypes.__all__
__all__ += _elementwise.__all__
__all__ += _manipulation.__all__
__all__ += _searching.__all__
__all__ += _statistics.__all__

_dispatch.set_public_module(_sys.modules[__name__], fft, linalg, random, special)
