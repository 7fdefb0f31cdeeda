"""A pytest plugin for a release's own tests: their servers come from `SERVER_ROOT`."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

from layouts import import_servers

import ndwire


def pytest_sessionstart():
    servers = import_servers()
    root, same_version = Path(os.environ["SERVER_ROOT"]), servers.Process

    def for_server(env):
        env = {**os.environ, **env}
        path = [str(root / "client"), str(root / "server"), env["PYTHONPATH"]]
        if "FAKE_CUPY_DEVICES" in env:
            # Today's server uses more of CuPy than a release's stand-in has.
            path.insert(0, str(root / "tests/support/fake_cupy"))
        return env | {"PYTHONPATH": os.pathsep.join(path)}

    def start(program, arguments, out, err, env=None, cwd=None):
        if list(arguments[:1]) != ["serve"]:
            return same_version(program, arguments, out, err, env, cwd)
        line, env = [sys.executable, "-m", program, *map(str, arguments)], for_server(env or {})
        with out.open("a") as stdout, err.open("a") as stderr:
            return subprocess.Popen(line, stdout=stdout, stderr=stderr, env=env, cwd=cwd)

    servers.Process = start
    # A test expects the server to report this.
    ndwire.__version__ = runpy.run_path(root / "client/ndwire/_version.py")["__version__"]
    # An installed ndwire must not stand in for either side.
    line = [sys.executable, "-c", "import ndwire_server; print(ndwire_server.__file__)"]
    assert Path(subprocess.check_output(line, env=for_server({}), text=True)).is_relative_to(root)
    assert Path(ndwire.__file__).is_relative_to(os.environ["SDK_ROOT"])
