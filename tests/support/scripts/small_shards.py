"""A server whose shards are small, and which kills itself at the nth step of writing an output."""

import os
import signal
import sys
import threading

from ndwire.cli import main
from ndwire_server.jobs import runner
from ndwire_server.jobs.outputs import backlog
from ndwire_server.storage.mounts import paths
from ndwire_server.storage.sqlite.database import SqliteDatabase

backlog.SHARD_TENSORS, backlog.SHARD_BYTES = int(os.environ.get("SHARD_TENSORS", 8)), 2 << 20
# Deaths come so fast that an item could be running alone at three, and be failed for them.
runner.MAX_CRASHES = 1000
left = int(os.environ.get("CRASH_AFTER_STEPS", -1))


def counted(function, counts=lambda *args: True):
    def step(*args, **options):
        global left
        if threading.current_thread().name.startswith("ndwire-output") and counts(*args):
            left -= 1
            if left == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **options)

    return step


SqliteDatabase.query = counted(
    SqliteDatabase.query, lambda _, sql, *values: sql.startswith(("UPDATE outputs", "UPDATE jobs"))
)
# Once before each piece of a file is written.
paths.METER.mounted = counted(paths.METER.mounted, lambda _, way, size: way == "written")
os.fsync, os.link, os.replace = map(counted, (os.fsync, os.link, os.replace))
sys.exit(main())
