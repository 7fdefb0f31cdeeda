"""A pytest plugin for a release's own tests: their servers come from `SERVER_ROOT`."""

import os
import subprocess
import sys
from pathlib import Path

import ndwire


def pytest_sessionstart():
    import servers

    assert Path(ndwire.__file__).is_relative_to(os.environ["SDK_ROOT"])
    server_path = [str(Path(os.environ["SERVER_ROOT"], part)) for part in ("client", "server")]
    same_version = servers.Process

    def start(program, arguments, out, err, env=None, cwd=None):
        if list(arguments[:1]) != ["serve"]:
            return same_version(program, arguments, out, err, env, cwd)
        env = {**os.environ, **(env or {})}
        env["PYTHONPATH"] = os.pathsep.join([*server_path, env["PYTHONPATH"]])
        line = [sys.executable, "-m", program, *map(str, arguments)]
        with out.open("a") as stdout, err.open("a") as stderr:
            return subprocess.Popen(line, stdout=stdout, stderr=stderr, env=env, cwd=cwd)

    servers.Process = start
