"""The examples and the docs, run as a reader would run them."""

import json
import os
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from support.numerics import BFLOAT16, double, sample
from support.servers import ROOT

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def run(script, *arguments, env=None, cwd=None):
    return subprocess.run(
        [sys.executable, ROOT / script, *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
    )


@pytest.fixture
def audit(server):
    def rows(*arguments):
        result = run("examples/audit_checkpoint.py", *arguments, "--address", server.address)
        assert "Traceback" not in result.stderr
        lines = [line.split() for line in result.stdout.splitlines()[1:]]
        return {name: cells for name, _, *cells in lines}, result

    return rows


def test_demo():
    result = run("examples/demo.py")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("matches NumPy") == 6
    assert result.stderr == ""


def test_audit_of_a_sharded_checkpoint(audit, tmp_path):
    rng = np.random.default_rng(0)
    low = (sample(rng, (64, 4)) @ sample(rng, (4, 64))).astype(BFLOAT16)
    shards = {
        "a.safetensors": {"zero": np.zeros((3, 3), "f4"), "bias": np.ones(3), "[b]low": low},
        "b.safetensors": {"tiny": np.diag([2e-20, 1e-20]), "ids": np.ones((1, 3), int)},
    }
    for file, tensors in shards.items():
        save_file(tensors, tmp_path / file)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {n: f for f in shards for n in shards[f]}}))
    for source in (tmp_path, index):
        rows, result = audit(source, "--rtol", "0.004")
        assert result.returncode == 0
        assert {name: [int(rank), float(norm)] for name, (rank, norm) in rows.items()} == {
            "[b]low": [4, pytest.approx(np.linalg.norm(double(low), 2), rel=1e-3)],
            "tiny": [2, pytest.approx(2e-20, rel=1e-3, abs=0)],
            "zero": [0, 0],
        }
        assert "3/3" in result.stderr
    rows, result = audit(tmp_path / "a.safetensors")
    assert int(rows["[b]low"][0]) > 50
    assert "--rtol" in result.stderr


def test_a_top_value_that_barely_stands_out_is_found(audit, tmp_path):
    tensors = {f"{top}@{i}": np.eye(768, dtype="f4") for top in (1.01, 1.002) for i in (0, 6, 99)}
    for name, weight in tensors.items():
        top, index = name.split("@")
        weight[int(index), int(index)] = float(top)
    save_file({**tensors, "conv": np.ones((1, 1, 1))}, tmp_path / "model.safetensors")
    rows, result = audit(tmp_path)
    for name in tensors:
        assert float(rows[name][1]) == pytest.approx(float(name.split("@")[0]), rel=1e-3)
    assert "no floats: 1" in result.stderr


def test_a_bad_matrix_fails_alone(audit, tmp_path):
    tensors = {"a": np.full((2, 2), np.nan), "b": np.eye(2).astype("float8_e5m2"), "c": np.eye(2)}
    save_file(tensors, tmp_path / "model.safetensors")
    rows, result = audit(tmp_path)
    assert (rows["a"][0], rows["b"][0], rows["c"]) == ("failed:", "2", ["2", "1"])
    assert result.returncode == 1


@pytest.mark.parametrize("name", ["absent.safetensors", "cut.safetensors", "config.json", "."])
def test_a_bad_checkpoint_gives_one_line(audit, tmp_path, name):
    (tmp_path / "cut.safetensors").write_bytes(b"version https")
    (tmp_path / "config.json").write_text("{}")
    _, result = audit(tmp_path / name)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("cannot read")


@pytest.mark.download
def test_audit_of_a_real_model(audit):
    rows, result = audit(MODEL)
    assert result.returncode == 0, result.stderr
    assert Counter(int(rank) for rank, _ in rows.values()) == {384: 37, 383: 2, 2: 1}
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    for name, (rank, norm) in rows.items():
        assert int(rank) == np.linalg.matrix_rank(weights[name])
        assert float(norm) == pytest.approx(np.linalg.norm(weights[name], 2), rel=1e-3)


def test_the_generated_pages_are_current(tmp_path):
    result = run("scripts/write_reference.py", tmp_path)
    assert result.returncode == 0, result.stderr
    names = ["ops.md", "errors.md", "api.md"]
    # Each release of NumPy has other names, and the oldest Python cannot install the newest.
    listed = re.search(r"NumPy (\d+\.\d+)", (ROOT / "docs/numpy-coverage.md").read_text())[1]
    if np.__version__.startswith(f"{listed}.") or sys.version_info < (3, 12):
        names.append("numpy-coverage.md")
    for name in names:
        assert (ROOT / "docs" / name).read_bytes() == (tmp_path / name).read_bytes(), "make docs"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/numpy.md",
        "docs/numpy-differences.md",
        "docs/compiled-loops.md",
        "docs/sdk.md",
        "docs/remote-arrays.md",
        "docs/control-flow.md",
        "docs/gradients.md",
        "docs/transforms.md",
        "docs/array-api.md",
        "docs/jobs.md",
        "docs/files.md",
        "docs/functions.md",
        "docs/models.md",
        "docs/batching.md",
        "docs/profiling.md",
        "docs/tracing.md",
    ],
)
def test_the_python_in_the_docs_runs(server, tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert blocks
    (tmp_path / "page.py").write_text("\n".join(blocks))
    result = run(tmp_path / "page.py", env={"NDWIRE_ADDRESS": server.address}, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
