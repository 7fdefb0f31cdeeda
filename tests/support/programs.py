"""The outside programs that these tests run."""

import os
import shutil
import subprocess

from support.servers import ROOT


def find(name):
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin", str(ROOT / ".tools/bin")])
    found = shutil.which(name, path=path)
    assert found, f"{name} is missing: run scripts/install_system_tools.sh"
    return found


def attempt(name, *arguments, **options):
    line = [find(name), *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=60, **options)


def output(name, *arguments, **options):
    result = attempt(name, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
