"""A server whose batched runs wait while a file exists in the folder GATES, and are listed there.

The file `lone` holds runs of one call, and `merged` holds the others.
"""

import json
import os
import time
from pathlib import Path

from ndwire.cli import main
from ndwire_server.compiler.executable import Executable
from ndwire_server.scheduler.merge_queue import MergeQueue
from ndwire_server.scheduler.stacks import RowFunction

GATES = Path(os.environ["GATES"])
run, add, is_held_up = RowFunction.run, MergeQueue.add, MergeQueue._is_held_up
stack = Executable._stack


def note(name, entry):
    with (GATES / name).open("a") as log:
        log.write(json.dumps(entry) + "\n")


def gated_run(self, scheduler, parts, context):
    note("runs", {"rows": [len(part[0]) for part in parts], "shares": context.shares})
    while (GATES / ("lone" if len(parts) == 1 else "merged")).exists():
        time.sleep(0.005)
    return run(self, scheduler, parts, context)


def noted_add(self, call):
    # One batch at a time, whatever the machine's cores.
    self._slots = 1
    add(self, call)
    note("queued", call.count)


def noted_stack(self, positions, count):
    note("sizes", count)
    return stack(self, positions, count)


RowFunction.run, MergeQueue.add, Executable._stack = gated_run, noted_add, noted_stack
# A slow machine must not make calls give up on the run that a test is holding.
MergeQueue._is_held_up = lambda *given: (GATES / "impatient").exists() and is_held_up(*given)
main()
