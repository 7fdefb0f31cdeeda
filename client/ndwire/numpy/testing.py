"""`numpy.testing`. Its comparisons download their arguments, and are then NumPy's own."""

from typing import Any as _Any

import numpy.testing as _testing

from ndwire.numpy._dispatch import downloading as _downloading
from ndwire.numpy._dispatch import export as _export
from ndwire.numpy._registry import CLIENT as _CLIENT

_COMPARISONS = (
    *("assert_allclose", "assert_almost_equal", "assert_approx_equal", "assert_equal"),
    *("assert_array_almost_equal", "assert_array_almost_equal_nulp", "assert_array_compare"),
    *("assert_array_equal", "assert_array_less", "assert_array_max_ulp", "print_assert_equal"),
)
for _name in _testing.__all__:
    _member = getattr(_testing, _name)
    if _name in _COMPARISONS:
        _downloading(_member)
    elif callable(_member) and not isinstance(_member, type):
        _CLIENT[_member] = _member


def __getattr__(name: str) -> _Any:
    """`_export` replaces this. It tells type checkers that the module has other names."""


_export(globals(), _testing)
