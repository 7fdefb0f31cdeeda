"""`numpy.random`. NumPy draws the numbers in this process, and their arrays go to the server.

The functions share NumPy's global state, so `seed` also seeds the libraries that use that.
"""

from typing import Any as _Any

import numpy.random as _random

from ndwire.numpy._dispatch import export as _export
from ndwire.numpy._generators import Generator as Generator
from ndwire.numpy._generators import RandomState as RandomState
from ndwire.numpy._generators import default_rng as default_rng


def __getattr__(name: str) -> _Any:
    """`_export` replaces this. It tells type checkers that the module has other names."""


_export(globals(), _random)
