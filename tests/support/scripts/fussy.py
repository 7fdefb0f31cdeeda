"""A server whose `cumulative_sum` refuses the numbers that end in 00, 01 or 04."""

import sys

import numpy as np

from ndwire.cli import main
from ndwire.errors import error
from ndwire_server.kernels import KERNELS


def fussy(kernel):
    def run(device, step, x, *rest):
        if np.isin(x % 100, (0, 1, 4)).any():
            raise error("BAD_VALUE", "not that one")
        return kernel(device, step, x, *rest)

    return run


KERNELS["cumulative_sum"] = fussy(KERNELS["cumulative_sum"])
sys.exit(main())
