"""The table of our counterparts of NumPy's functions, through which arrays reach them."""

from typing import Any

SERVER: dict[Any, Any] = {}
"""For each NumPy function, ufunc or class that runs on the server, our counterpart."""

CLIENT: dict[Any, Any] = {}
"""The same, for those that belong in the program's own process, such as `save` and `finfo`."""

DEFERRED: dict[int, Any] = {}
"""By its id and oldest first, what each array that `_masks.py` has deferred stands for."""


class Unsupported(Exception):
    """The server cannot run a call with these arguments, so it falls back. Its text says why."""


class NotNumeric(Exception):
    """A call involves strings, dates, records or objects, which stay local without a warning."""


OF_DEFERRED: dict[Any, Any] = {}
"""For some of NumPy's functions, one that takes a lone deferred array, and may return None."""
