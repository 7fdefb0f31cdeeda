"""Other ways to negate float32 elements in another process, each on loopback."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from routes import DIRECT, Route

Floats: TypeAlias = NDArray[np.float32]
Negate: TypeAlias = Callable[[Floats], Floats]


@contextmanager
def child(module: str, route: Route = DIRECT) -> Iterator[int]:
    """Runs a module that calls `announce`, and gives the port that leads to it."""
    with subprocess.Popen(
        [sys.executable, "-m", module, str(route.pem or "")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[1],
    ) as process:
        assert process.stdout
        with route.reach(int(process.stdout.readline())) as port:
            yield port


def own_pem() -> Path | None:
    """In a child, the key and certificate that it is to serve TLS with."""
    return Path(sys.argv[1]) if sys.argv[1] else None


def announce(port: int) -> None:
    """Returns when the parent has no more use for this process."""
    print(port, flush=True)
    sys.stdin.read()
