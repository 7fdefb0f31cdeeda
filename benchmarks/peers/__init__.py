"""Other ways to negate float32 elements in another process, each on loopback."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Negate: TypeAlias = Callable[[Floats], Floats]


@contextmanager
def child(module: str) -> Iterator[int]:
    """Runs a module that calls `announce`, and gives its port."""
    with subprocess.Popen(
        [sys.executable, "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[1],
    ) as process:
        assert process.stdout
        yield int(process.stdout.readline())


def announce(port: int) -> None:
    """Returns when the parent has no more use for this process."""
    print(port, flush=True)
    sys.stdin.read()
