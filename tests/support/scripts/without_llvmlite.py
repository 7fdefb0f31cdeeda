"""The command, as it is without the `jit` extra."""

import sys

from ndwire.cli import main

sys.modules["llvmlite"] = None
main()
