import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

from support.numerics import BFLOAT16, assert_same
from support.servers import NDWIRE, command, eventually

RANK_2 = np.array([[1.0, 2, 3], [2, 4, 6], [0, 1, 1], [1, 3, 4]])


@pytest.fixture
def run(server, tmp_path):
    def run(*arguments, status=0):
        result = command(*arguments, env={"NDWIRE_ADDRESS": server.address}, cwd=tmp_path)
        assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
        return result

    return run


def save(path, array):
    with path.open("wb") as file:
        np.save(file, array)


def test_files_as_people_save_them(run, client, tmp_path):
    folder = tmp_path / "in put"
    (folder / "sub").mkdir(parents=True)
    save(folder / "F.NPY", np.asfortranarray(RANK_2))
    save(folder / "sub/big é.npy", RANK_2.astype(">f4"))
    (folder / "._F.NPY").write_bytes(b"\0\5\26\7")
    (folder / "notes.txt").write_text("skipped")
    np.savez_compressed(
        folder / "c.npz", **{"../a b": RANK_2, "file\x1b[2J": RANK_2.T, "bias": np.ones(3)}
    )
    save_file({"layer/ü": RANK_2.astype(BFLOAT16)}, folder / "m.SafeTensors")
    job = run("job", "submit", "negative", folder, "--ndim=2", "--name=../x\n").stdout.strip()
    wants = {
        "F.NPY": -RANK_2,
        "c.npz:../a b": -RANK_2,
        "c.npz:file\x1b[2J": -RANK_2.T,
        "m.SafeTensors:layer/ü": -RANK_2.astype(BFLOAT16),
        "sub/big é.npy": -RANK_2.astype("f4"),
    }
    run("job", "results", job, "-o", "out.safetensors")
    written = load_file(tmp_path / "out.safetensors")
    assert [item.key for item in client.jobs.get(job).results()] == list(wants)
    for key, want in wants.items():
        assert_same(written[key], want)
    assert "c.npz:file\\x1b[2J" in run("job", "results", job).stdout
    assert "../x\\n" in run("job", "list", "--state=succeeded").stdout
    assert "use .safetensors" in run("job", "results", job, "-o", "out.npz", status=1).stderr
    assert {path.name for path in tmp_path.iterdir()} == {"in put", "out.safetensors"}


def test_splitting_filters_shared_inputs_and_failures(run, tmp_path):
    np.savez(
        tmp_path / "a.npz",
        stack=np.stack([RANK_2, RANK_2 * np.nan, 0 * RANK_2]),
        other=np.ones((2, 2, 2)),
    )
    run("tensor", "put", "cli/tol", "0.5")
    arguments = [
        "matrix_rank",
        "a.npz",
        "tol=@cli/tol",
        "--split",
        "--match=st*",
        "--wait",
        "--json",
    ]
    result = run("job", "submit", *arguments, status=1)
    info = json.loads(result.stdout)
    assert (info["state"], info["succeeded"], info["failed"]) == ("completed_with_failures", 2, 1)
    assert "3/3" in result.stderr
    lines = [
        json.loads(line)
        for line in run("job", "results", info["id"], "--json", status=1).stdout.splitlines()
    ]
    assert [(line["key"], line["value"]) for line in lines] == [
        ("a.npz:stack[0]", 2),
        ("a.npz:stack[1]", None),
        ("a.npz:stack[2]", 0),
    ]
    assert lines[1]["error"]["reason"] == "BAD_VALUE"
    run("job", "results", info["id"], "--start=2", "-o", "r.jsonl")
    assert json.loads((tmp_path / "r.jsonl").read_text()) == lines[2]
    assert "stack[1] failed" in run("job", "results", info["id"], "-o", "r.npz", status=1).stderr
    assert dict(np.load(tmp_path / "r.npz")) == {"a.npz:stack[0]": 2, "a.npz:stack[2]": 0}
    assert json.loads(run("job", "wait", info["id"], "--json", status=1).stdout) == info
    run("job", "delete", info["id"])
    assert "there is no job" in run("job", "status", info["id"], status=1).stderr


def test_cancel(run, tmp_path):
    save(tmp_path / "a.npy", RANK_2)
    job = run("job", "submit", "spectral_norm", "a.npy", f"power_iters={10**12}").stdout.strip()
    assert "cancelled" in run("job", "cancel", job).stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("objects.npy", "pickled"),
        ("pickle.npy", "pickled"),
        ("cut.npy", "truncated"),
        ("cut.npz", "truncated"),
        ("torch.npz", "pickled"),
        ("cut.safetensors", "incomplete"),
        ("absent.npy", "No such file"),
    ],
)
def test_a_bad_file_is_named_and_leaves_no_job(run, client, tmp_path, name, message):
    save(tmp_path / "good.npy", np.ones(300_000))
    save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(RANK_2))
    with zipfile.ZipFile(tmp_path / "torch.npz", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(RANK_2))
    np.savez(tmp_path / "good.npz", a=RANK_2)
    save_file({"a": RANK_2}, tmp_path / "good.safetensors")
    for form in ("npy", "npz", "safetensors"):
        (tmp_path / f"cut.{form}").write_bytes((tmp_path / f"good.{form}").read_bytes()[:-30])
    before = len(client.jobs.list())
    (line,) = run("job", "submit", "negative", "good.npy", name, status=1).stderr.splitlines()
    assert line.startswith(f"ndwire: cannot read '{name}'")
    assert message in line
    assert len(client.jobs.list()) == before


def test_tensor_commands(run, tmp_path):
    save(tmp_path / "a.npy", np.asfortranarray(RANK_2))
    assert "float64[4, 3]" in run("tensor", "put", "shell/../é", "a.npy").stdout
    (listed,) = json.loads(run("tensor", "list", "shell/", "--json").stdout)
    assert (listed["name"], listed["shape"], listed["dtype"]) == ("shell/../é", [4, 3], "float64")
    run("tensor", "get", "shell/../é", "-o", "b.npy")
    assert_same(np.load(tmp_path / "b.npy"), RANK_2)
    run("tensor", "delete", "shell/../é")
    assert "no tensor is stored" in run("tensor", "get", "shell/../é", status=1).stderr


@pytest.mark.download
def test_a_real_checkpoint_with_the_server_killed_halfway(serve, restart):
    path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    server = serve()
    line = [
        sys.executable,
        "-m",
        NDWIRE,
        "job",
        "submit",
        "matrix_rank",
        path,
        "--ndim",
        "2",
        "--wait",
    ]
    with subprocess.Popen(
        [*line, "--address", server.address], stdout=subprocess.PIPE, text=True
    ) as shell:
        job = server.client.jobs.get(shell.stdout.readline().strip())
        eventually(lambda: job.refresh().succeeded >= 20)
        server = restart(server)
        assert job.info.succeeded < 41
        assert shell.wait(60) == 0
    assert 0 < server.worker().completed <= 21
    wants = {
        f"model.safetensors:{n}": np.linalg.matrix_rank(w)
        for n, w in load_file(path).items()
        if w.ndim == 2
    }
    assert {item.key: item.value for item in server.client.jobs.get(job.id).results()} == wants
