"""The arguments that the fake's functions take, where NumPy's would take some that CuPy's do not.

`make test-cuda` compares each of the fake's signatures with the real CuPy's.
"""

import inspect

import numpy as np

_UFUNCS = {
    1: lambda x, /, out=None, *, casting="same_kind", dtype=None: ...,
    2: lambda x1, x2, /, out=None, *, casting="same_kind", dtype=None: ...,
}

_SIGNATURES = {
    **dict.fromkeys(
        ("sum", "prod"), lambda x, /, axis=None, dtype=None, out=None, keepdims=False: ...
    ),
    **dict.fromkeys(
        ("max", "min", "any", "all"), lambda x, /, axis=None, out=None, keepdims=False: ...
    ),
    **dict.fromkeys(("cumsum", "cumprod"), lambda x, /, axis=None, dtype=None, out=None: ...),
    **dict.fromkeys(("fft", "ifft", "rfft"), lambda x, /, n=None, axis=-1, norm=None: ...),
    **dict.fromkeys(("asarray", "ascontiguousarray", "view"), lambda x, /, dtype=None: ...),
    **dict.fromkeys(("reshape", "transpose"), lambda x, /, *sizes: ...),
    **dict.fromkeys(("item", "cholesky", "frexp"), lambda x, /: ...),
    "astype": lambda x, /, dtype, order="K", *, copy=True: ...,
    "zeta": lambda x, q, /: ...,
    "zeros": lambda shape, dtype=float: ...,
    "full": lambda shape, fill_value, dtype=None: ...,
    "arange": lambda start, stop=None, step=1, dtype=None: ...,
    "broadcast_to": lambda x, /, shape: ...,
    "stack": lambda arrays, /, axis=0: ...,
    "concatenate": lambda arrays, /, axis=0: ...,
    "take_along_axis": lambda x, /, indices, axis: ...,
    "count_nonzero": lambda x, /, axis=None: ...,
    "where": lambda condition, x, y, /: ...,
    "copyto": lambda out, x, /, casting="same_kind", where=None: ...,
    "copy": lambda x, /, order="C": ...,
    "fill": lambda x, value, /: ...,
    "swapaxes": lambda x, axis1, axis2, /: ...,
    "diagonal": lambda x, /, offset=0, axis1=0, axis2=1: ...,
    "dot": lambda x, y, /: ...,
    "matmul": lambda a, b, /, *, out=None: ...,
    "scatter": lambda x, indices, values, /: ...,
    "last_nan": lambda x, /, axis=None, *, keepdims=False: ...,
    "irfft": lambda x, /, n, *, norm: ...,
}


def signature_of(name, function):
    """It is the function's own, with the first parameter positional, unless one is given above."""
    if name in _SIGNATURES:
        return inspect.signature(_SIGNATURES[name])
    ufunc = function if isinstance(function, np.ufunc) else getattr(np, name, None)
    if isinstance(ufunc, np.ufunc):
        return inspect.signature(_UFUNCS[ufunc.nin])
    first, *rest = inspect.signature(function).parameters.values()
    if first.kind == first.POSITIONAL_OR_KEYWORD:
        first = first.replace(kind=first.POSITIONAL_ONLY)
    return inspect.Signature([first, *rest])
