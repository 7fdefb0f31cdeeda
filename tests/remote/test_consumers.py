import os
import subprocess
import sys

from support.servers import SCRIPTS


def test_scikit_learn_and_scipy_run_unchanged_without_downloading():
    result = subprocess.run(
        [sys.executable, SCRIPTS / "consumers.py"],
        capture_output=True,
        text=True,
        env={**os.environ, "SCIPY_ARRAY_API": "1"},
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("matches") == 20
