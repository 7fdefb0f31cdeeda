"""As a script, it times small calls on whichever ndwire is on its path, in turns.

Each line of its input is a number of calls, and it answers with their mean seconds.
"""

import sys
import time

import numpy as np

import ndwire

if __name__ == "__main__":
    x = np.arange(16, dtype=np.float32)
    with ndwire.local(devices="cpu") as client:
        for _ in range(500):
            assert (client.call("negative", x) == -x).all()
        for count in map(int, sys.stdin):
            start = time.perf_counter()
            for _ in range(count):
                client.call("negative", x)
            print((time.perf_counter() - start) / count, flush=True)
