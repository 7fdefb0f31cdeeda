"""`numpy.linalg`."""

from typing import Any as _Any

import numpy.linalg as _linalg

from ndwire.numpy._dispatch import export as _export


def __getattr__(name: str) -> _Any:
    """`_export` replaces this. It tells type checkers that the module has other names."""


_export(globals(), _linalg)
