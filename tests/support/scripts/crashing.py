"""A server that kills itself: at the nth of its steps on disk, or on meeting the number 666."""

import os
import signal
import sys

from ndwire.cli import main
from ndwire_server.kernels import KERNELS
from ndwire_server.storage.sqlite.database import SqliteDatabase

left = int(os.environ.get("CRASH_AFTER_STEPS", -1))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def counted(function, counts=lambda *args: True):
    def step(*args):
        global left
        if counts(*args):
            left -= 1
            if left == 0:
                die()
        return function(*args)

    return step


def poisoned(kernel):
    def run(device, step, x, *rest):
        os.write(2, b"an item is running\n")
        return die() if (x == 666).any() else kernel(device, step, x, *rest)

    return run


SqliteDatabase.query = counted(
    SqliteDatabase.query, lambda _, sql, *values: not sql.startswith("SELECT")
)
os.fsync = counted(os.fsync)
KERNELS["cumulative_sum"] = counted(poisoned(KERNELS["cumulative_sum"]))
sys.exit(main())
