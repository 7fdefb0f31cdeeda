"""What happens when `ndwire.numpy` has to leave the server: a warning, or an error."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ndwire._arrays.labels import caller
from ndwire.errors import Error

# An entry for each `strict` block that is open. It covers the threads that such a block starts.
_BLOCKS: list[None] = []


class FallbackWarning(UserWarning):
    """A NumPy function ran in this process, since `ndwire.numpy` cannot run it on the server.

    Its arrays were downloaded, and its results uploaded. The results are still NumPy's.
    """


class _FallbackRefused(Error, FallbackWarning):
    """A fallback inside `strict`."""


@contextmanager
def strict() -> Iterator[None]:
    """Makes each fallback to local NumPy raise, in every thread, for the length of a `with` block.

    The exception is both an `Error` and a `FallbackWarning`, and nothing has been downloaded.

    Example:
        import ndwire.numpy

        with ndwire.strict():
            assert ndwire.numpy.median(ndwire.numpy.arange(5.0)) == 2
    """
    _BLOCKS.append(None)
    try:
        yield
    finally:
        _BLOCKS.pop()


def fall_back(name: str, why: str = "") -> None:
    """Warns that the named function is about to run locally, or raises inside `strict`."""
    lack = f"{caller()}: {name} does not run on the server" + (f" ({why})" if why else "")
    if _BLOCKS:
        raise _FallbackRefused(f"{lack}, and ndwire.strict() forbids running it here") from None
    frame, level = sys._getframe(), 1
    while frame.f_globals.get("__name__", "").startswith("ndwire.") and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{lack}, so it ran in local NumPy", FallbackWarning, stacklevel=level)
