"""`numpy.testing`. Its comparisons are NumPy's own, on downloaded arguments.

`assert_allclose` and `assert_array_equal` first compare two remote arrays of one shape and dtype on
the server, and download them only to report a failure.
"""

from typing import Any as _Any

import numpy as _numpy
import numpy.testing as _testing

from ndwire.numpy._array import ndarray as _ndarray
from ndwire.numpy._dispatch import downloading as _downloading
from ndwire.numpy._dispatch import export as _export
from ndwire.numpy._registry import CLIENT as _CLIENT


def _are_alike(a: _Any, b: _Any) -> bool:
    if type(a) is not _ndarray or type(b) is not _ndarray:
        return False
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _are_equal(actual: _Any = None, desired: _Any = None, *_: _Any, **__: _Any) -> bool:
    return _are_alike(actual, desired) and bool(_numpy.array_equal(actual, desired, True))


def _are_close(
    actual: _Any = None,
    desired: _Any = None,
    rtol: _Any = 1e-7,
    atol: _Any = 0,
    equal_nan: bool = True,
    *_: _Any,
    **__: _Any,
) -> bool:
    return _are_alike(actual, desired) and bool(
        _numpy.allclose(actual, desired, rtol, atol, equal_nan)
    )


_ON_SERVER: dict[str, _Any] = {
    "assert_allclose": _are_close,
    "assert_array_equal": _are_equal,
}
_COMPARISONS = (
    *("assert_allclose", "assert_almost_equal", "assert_approx_equal", "assert_equal"),
    *("assert_array_almost_equal", "assert_array_almost_equal_nulp", "assert_array_compare"),
    *("assert_array_equal", "assert_array_less", "assert_array_max_ulp", "print_assert_equal"),
)
for _name in _testing.__all__:
    _member = getattr(_testing, _name)
    if _name in _COMPARISONS:
        _downloading(_member, unless=_ON_SERVER.get(_name))
    elif callable(_member) and not isinstance(_member, type):
        _CLIENT[_member] = _member


def __getattr__(name: str) -> _Any:
    """`_export` replaces this. It tells type checkers that the module has other names."""


_export(globals(), _testing)
