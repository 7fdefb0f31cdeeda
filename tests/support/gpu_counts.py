"""Counts what a server with the fake CuPy asks of its GPUs."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest


@dataclass
class Counts:
    launches: int = 0
    library_calls: int = 0
    """Calls of cuBLAS, cuSOLVER and cuFFT, which are not among the launches."""
    syncs: int = 0
    """The times that the host waits for the GPU, whether or not it had anything left to do."""
    serial_terms: int = 0
    """The terms that one block of threads goes through for one result, over all reductions."""
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    by_name: Counter = field(default_factory=Counter)
    """The same, by the kind and then the function or kernel, as in `("launches", "add")`."""


@contextmanager
def counted(server):
    """Gives `Counts`, which are filled in when the block ends."""
    if "FAKE_CUPY_CONTROL" not in server.env:
        pytest.skip("only the fake CuPy counts")
    calls = Path(server.env["FAKE_CUPY_CONTROL"], "calls")
    calls.touch(exist_ok=False)
    counts = Counts()
    try:
        yield counts
        for line in calls.read_text().splitlines():
            kind, amount, name = line.split(" ", 2)
            setattr(counts, kind, getattr(counts, kind) + int(amount))
            counts.by_name[kind, name] += int(amount)
    finally:
        calls.unlink()
