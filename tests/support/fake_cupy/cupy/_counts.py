"""Notes what a real CuPy would ask of the GPU, for `support.gpu_counts` to add up."""

import os
from contextlib import suppress


def note(kind, name, amount=1):
    """Adds a line to the file `calls` in FAKE_CUPY_CONTROL, if a test has made one."""
    with suppress(FileNotFoundError):
        calls = os.open(f"{os.environ['FAKE_CUPY_CONTROL']}/calls", os.O_WRONLY | os.O_APPEND)
        os.write(calls, f"{kind} {amount} {name}\n".encode())
        os.close(calls)
