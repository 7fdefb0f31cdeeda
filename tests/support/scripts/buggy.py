"""A server whose `sin` has a bug, and quotes its input."""

import sys

from ndwire.cli import main
from ndwire_server.kernels import DIRECT_CALLS, KERNELS


def sin(device, step, x):
    raise ValueError(f"cannot take\nthe sine of {x}")


KERNELS["sin"] = sin
del DIRECT_CALLS["sin"]
sys.exit(main())
