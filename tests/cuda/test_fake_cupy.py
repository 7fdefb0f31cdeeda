"""The fake CuPy runs CUDA source as a GPU would, and counts what it is asked."""

import os
import subprocess
import sys

import numpy as np

from support.gpu_counts import counted
from support.servers import SCRIPTS, fake_gpus


def test_raw_kernels_run_on_the_host(tmp_path):
    line = [sys.executable, SCRIPTS / "raw_kernels.py"]
    subprocess.run(line, env=os.environ | fake_gpus(tmp_path), check=True)


def test_a_product_is_counted(gpu_server):
    a, b = np.ones((8, 16)), np.ones((16, 4))
    with counted(gpu_server) as counts:
        gpu_server.client.call("matmul", a, b, device="cuda:0")
    assert (counts.launches, counts.library_calls) == (0, 1), counts
    assert (counts.bytes_to_device, counts.bytes_to_host) == (a.nbytes + b.nbytes, 8 * 4 * 8)
    assert counts.syncs
