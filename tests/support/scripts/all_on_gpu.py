"""A server that places even the smallest work on its last GPU, and has no llvmlite.

With SMALL_LIMITS, every index has 64 bits, and there is room for only three fused kernels.
"""

import os
import sys

sys.modules["llvmlite"] = None

from ndwire.cli import main  # noqa: E402
from ndwire_server.backends.cuda import nvrtc  # noqa: E402
from ndwire_server.compiler.loops.cuda import grids  # noqa: E402
from ndwire_server.scheduler import scheduler  # noqa: E402

scheduler.place = lambda backends, *_: backends[-1]
scheduler.is_tiny = lambda plan: False
if "SMALL_LIMITS" in os.environ:
    grids._NARROW_COUNT, nvrtc._MAX_KERNELS = 1, 3
main()
