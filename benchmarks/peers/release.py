"""A loop over single elements. As a script, it times that on whichever ndwire is on its path."""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ndwire

STEPS = 5000


def recurrence(make: Callable[[Any], Any]) -> Any:
    x = make(np.zeros(STEPS + 1))
    for i in range(STEPS):
        x[i + 1] = x[i] * 0.5 + 1
    return np.asarray(x)


if __name__ == "__main__":
    with ndwire.local(devices="cpu") as client:
        assert (recurrence(client.put) == recurrence(np.array)).all()
        for _ in sys.stdin:
            start = time.perf_counter()
            recurrence(client.put)
            print(time.perf_counter() - start, flush=True)
