"""`make check-gpu`, with the fake CuPy in place of a GPU."""

import os
import subprocess
import sys

import pytest

from support.servers import ROOT, fake_gpus


def check_gpu(folder, parts, gpus=1, **variables):
    command = ["make", "check-gpu", f"PYTHON={sys.executable}", f"REPORT={folder / 'report.md'}"]
    command += [f"GPU={folder / 'venv'}", f"PARTS={parts}"]
    env = os.environ | fake_gpus(folder, gpus) | variables
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_it_installs_nothing_and_goes_on_past_a_failure(tmp_path):
    # The fake lacks what the benchmark needs, so that part fails.
    done = check_gpu(tmp_path, "resident values", PYTEST_ADDOPTS="--collect-only")
    report = (tmp_path / "report.md").read_text()
    assert done.returncode != 0
    assert "Fake GPU, CuPy 0+fake" in report
    assert "| resident | failed |" in report
    assert "| values | passed |" in report
    assert "test_values[gpu-matmul" in report
    assert not (tmp_path / "venv").exists()


@pytest.mark.slow
def test_a_part_that_runs_out_of_time_is_stopped_and_reported(tmp_path):
    check_gpu(tmp_path, "gradients --seconds=0.1")
    assert "| gradients | ran out of time |" in (tmp_path / "report.md").read_text()


def test_with_no_gpu_it_says_so(tmp_path):
    done = check_gpu(tmp_path, "", gpus=0)
    assert done.returncode != 0
    assert "CuPy finds no GPU" in done.stderr
    assert not (tmp_path / "report.md").exists()
