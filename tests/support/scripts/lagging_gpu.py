"""Like all_on_gpu.py, but once told to lag, whatever was launched takes 0.1 s to wait for."""

import runpy
import time
from pathlib import Path

from cupy import cuda

synchronize = cuda.Stream.synchronize


def wait_for_kernels(stream):
    behind, stream.waited = stream.clock - getattr(stream, "waited", 0), stream.clock
    if behind and cuda.told_to("lag"):
        time.sleep(0.1)
    synchronize(stream)


cuda.Stream.synchronize = wait_for_kernels
runpy.run_path(str(Path(__file__).with_name("all_on_gpu.py")))
