"""The command, run where it sees the mounts of the process MOUNTS_OF."""

import ctypes
import os
import sys
from pathlib import Path

from ndwire.cli import main

for kind in ("user", "mnt"):
    with Path(f"/proc/{os.environ['MOUNTS_OF']}/ns/{kind}").open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
sys.exit(main())
