"""A small file system that a test can fill."""

import errno
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from support.servers import SCRIPTS

MIB = 1 << 20


class Disk:
    """A tmpfs in the mount namespace of `holder`."""

    def __init__(self, mount, holder):
        self.data = mount / "data"
        self.options = {
            "program": SCRIPTS / "mounted.py",
            "env": {"MOUNTS_OF": str(holder.pid)},
        }
        self.root = Path(f"/proc/{holder.pid}/root{mount}")
        self.reserve = self.root / "data/ndwire-reserve"

    def fill(self):
        with (self.root / "filler").open("ab", 0) as file:
            try:
                while True:
                    file.write(bytes(MIB))
            except OSError as cause:
                if cause.errno != errno.ENOSPC:
                    raise

    def empty(self):
        (self.root / "filler").unlink()


@contextmanager
def small_disk(folder):
    (mount := folder / "disk").mkdir()
    if not shutil.which("unshare"):
        pytest.skip("mounting a tmpfs needs Linux's unshare")
    script = 'mount -t tmpfs -o size=64m tmpfs "$0" && echo mounted && cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, mount], **pipes) as holder:
        if (line := holder.stdout.readline().decode().strip()) != "mounted":
            pytest.skip(f"a tmpfs may not be mounted here: {line}")
        yield Disk(mount, holder)
