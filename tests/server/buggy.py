"""A server whose `sin` has a bug, and quotes its input."""

import sys

from ndwire.cli import main
from ndwire_server.compiler import plan
from ndwire_server.kernels import KERNELS


def sin(device, step, x):
    raise ValueError(f"cannot take\nthe sine of {x}")


KERNELS["sin"] = sin
plan.shortcut = lambda *arguments: None
sys.exit(main())
