"""Runs a module or script in a process of its own, forked from one that has done the imports.

Importing takes a second, and the tests start hundreds of servers and commands.
"""

import gc
import logging
import multiprocessing
import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
# Typer imports the last of these only as it parses, and that is half of a server's start.
_CONTEXT.set_forkserver_preload(
    ["pytest", "ndwire.cli", "ndwire_server.server", "distributed", "typer._adapters"]
)


def _main(program, arguments, env, out, err, cwd):
    # A collection would otherwise copy every inherited page that holds an object.
    gc.freeze()
    for descriptor, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = [str(program), *arguments]
    logging.root.handlers.clear()
    # The op tests also run where there is no Dask.
    if dask := sys.modules.get("dask"):
        dask.config.refresh()
    if isinstance(program, Path):
        runpy.run_path(str(program), run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)


class Process:
    """Like `subprocess.Popen`, with its output in files. `program` is a module's name or a path."""

    def __init__(self, program, arguments, out, err, env=None, cwd=None):
        for path in (out, err):
            path.touch()
        env, arguments = {**os.environ, **(env or {})}, list(map(str, arguments))
        self._process = _CONTEXT.Process(
            target=_main, args=(program, arguments, env, out, err, cwd or Path.cwd())
        )
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=60):
        self._process.join(timeout)
        if self.poll() is None:
            self.kill()
            raise TimeoutError(f"process {self.pid} did not end")
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
