"""A server that places even the smallest work on its last GPU, and has no llvmlite."""

import sys

sys.modules["llvmlite"] = None

from ndwire.cli import main  # noqa: E402
from ndwire_server.scheduler import scheduler  # noqa: E402

scheduler.place = lambda backends, *_: backends[-1]
scheduler.is_tiny = lambda plan: False
main()
