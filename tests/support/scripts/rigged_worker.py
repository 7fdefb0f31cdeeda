"""A `dask worker` whose `cumulative_sum` dies of the number 666, and waits at 777 for a file."""

import os
import signal
import sys
import time
from pathlib import Path

from ndwire import _version

_version.__version__ = os.environ.get("RIGGED_VERSION", _version.__version__)

from distributed.cli.dask_worker import main  # noqa: E402

from ndwire_server.kernels import KERNELS  # noqa: E402

kernel = KERNELS["cumulative_sum"]
folder = Path(os.environ["DASK_TEMPORARY_DIRECTORY"])


def rigged(device, step, x, *rest):
    if (x == 666).any():
        os.kill(os.getpid(), signal.SIGKILL)
    if (x == 777).any():
        (folder / f"waiting-{os.getpid()}").touch()
        while not (folder / "go").exists():
            device.checkpoint()
            time.sleep(0.01)
    return kernel(device, step, x, *rest)


KERNELS["cumulative_sum"] = rigged
sys.exit(main())
