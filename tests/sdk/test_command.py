import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ndwire._units import parse_size, parse_time
from ndwire.errors import InvalidArgument
from support.numerics import BFLOAT16, assert_same
from support.servers import command

A = np.arange(6.0).reshape(2, 3)


@pytest.fixture
def call(server, tmp_path):
    env = {"NDWIRE_ADDRESS": server.address}
    return lambda *arguments: command("call", *arguments, env=env, cwd=tmp_path)


def printed(result):
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refusal(result):
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    return line


def test_json_literals_and_attributes(call):
    result = call("matmul", "[[1, 2], [3, 4]]", "y=[[1.0, 0]]", "transpose_y=True", "alpha=-2")
    assert printed(result) == "out: float64[2, 1]\n[[-2.]\n [-6.]]\n"
    assert printed(call("divide", "[0, -1]", "-0.0", "--json")) == '["nan", "inf"]\n'
    assert printed(call("negative", '["inf", 1]', "--json")) == '["-inf", -1.0]\n'
    assert printed(call("astype", "1", "dtype=complex64", "--json")) == "[1.0, 0.0]\n"


def test_files_as_people_save_them(call, tmp_path):
    with (tmp_path / "lr=0.1 é.NPY").open("wb") as file:
        np.save(file, np.asfortranarray(A).astype(">f4"))
    np.savez_compressed(tmp_path / "many.npz", **{"a/b:c d": A, "other": A.T})
    np.savez(tmp_path / "one.npz", A)
    save_file({"w": A.astype(BFLOAT16), "other": A}, tmp_path / "model.safetensors")
    (tmp_path / "a.json").write_text(json.dumps(A.tolist(), indent=1), encoding="utf-8-sig")
    for source in ("lr=0.1 é.NPY", "many.npz:a/b:c d", "one.npz", "model.safetensors:w", "a.json"):
        assert json.loads(printed(call("negative", source, "--json"))) == (-A).tolist()


def test_an_archive_named_after_the_inputs_gives_them_all(call, tmp_path):
    np.savez(tmp_path / "both.npz", y=A.T, x=A)
    assert json.loads(printed(call("matmul", "both.npz", "--json"))) == (A @ A.T).tolist()


def test_writing_results(call, tmp_path):
    weight = "[[2.0, 0], [0, 1]]"
    assert not printed(call("spectral_norm", weight, "u=[1, 0]", "--outputs=sigma", "-o", "s.NPY"))
    assert_same(np.load(tmp_path / "s.NPY"), np.array(2.0), ulps=1e4)
    for name, load in [
        ("r.npz", np.load),
        ("r.safetensors", load_file),
        ("r.json", lambda path: json.loads(path.read_text())),
    ]:
        printed(call("spectral_norm", weight, "u=[1, 0]", "-o", name))
        saved = load(tmp_path / name)
        assert set(saved) == {"out", "u", "v", "sigma"}
        np.testing.assert_allclose(saved["out"], [[1, 0], [0, 0.5]])


def test_bfloat16_is_written_only_where_it_has_a_name(call, tmp_path):
    printed(call("astype", "[1.5]", "dtype=bfloat16", "-o", "out.safetensors"))
    assert_same(load_file(tmp_path / "out.safetensors")["out"], np.array([1.5], BFLOAT16))
    np.save(tmp_path / "kept.npy", A)
    assert "use .safetensors" in refusal(call("negative", "out.safetensors", "-o", "kept.npy"))
    assert_same(np.load(tmp_path / "kept.npy"), A)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["kept.npy", "out.safetensors"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["matmull"], "did you mean 'matmul'"),
        (["matmul", "[1]", "[1]", "alpah=2"], "did you mean 'alpha'"),
        (["matmul", "[1]", "[1]", "--alpha=2"], "an attribute is NAME=VALUE"),
        (["matmul", "[1]", "[1, 2]"], "inner sizes 1 and 2"),
        (["negative", "[1, 2"], "is neither a file"),
        (["negative", "absent.npy"], "cannot read 'absent.npy': No such file"),
        (["negative", "~no such user/a.npy"], "No such file"),
        (["negative", f"{'n' * 300}=1.npy"], "unknown input or attribute"),
        (["negative", "objects.npy"], "'objects.npy': it holds pickled Python objects"),
        (["negative", "bfloat16.npy"], "use .safetensors"),
        (["negative", "cut.npy"], "cannot read 'cut.npy'"),
        (["negative", "cut.npz"], "cannot read 'cut.npz'"),
        (["negative", "cut.safetensors"], "cannot read 'cut.safetensors'"),
        (["negative", "two.npz"], "holds 2 tensors, ['first', 'second']; pick one"),
        (["negative", "two.npz:frist"], "did you mean 'first'"),
        (["negative", "1", "-o", "out.txt"], "must end in one of"),
        (["negative", "1", "-o", "absent/out.npy"], "its folder does not exist"),
        (["spectral_norm", "[[1.0]]", "-o", "out.npy"], "use .npz, or --outputs"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gives_one_line(call, tmp_path, arguments, message):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "bfloat16.npy", A.astype(BFLOAT16))
    np.savez(tmp_path / "two.npz", first=A, second=A)
    save_file({"w": A.astype("float8_e4m3fn")}, tmp_path / "float8.safetensors")
    for whole in ("bfloat16.npy", "two.npz", "float8.safetensors"):
        source = tmp_path / whole
        source.with_stem("cut").write_bytes(source.read_bytes()[:-3])
    assert message in refusal(call(*arguments))


def test_ops():
    listing = printed(command("ops"))
    assert "matmul(x, y; transpose_x=False, transpose_y=False, alpha=1.0) -> out" in listing
    assert "power_iters" in printed(command("ops", "spectral_norm"))


def test_status(server):
    lines = printed(command("status", "--address", server.address)).splitlines()
    assert server.address in lines[0]
    assert lines[3].split()[:2] == ["local/cpu", "cpu"]
    assert "ready" in lines[3]
    info = json.loads(printed(command("status", "--json", "--address", server.address)))
    assert info["workers"][0]["memory_limit_bytes"] == server.worker().memory_limit_bytes


def test_a_taken_port_gives_one_line(server):
    line = refusal(command("serve", env={"NDWIRE_LISTEN": server.address}))
    assert line.startswith(f"ndwire: cannot listen on {server.address}: Address already in use")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--listen=0.0.0.0:0", "is not loopback"),
        ("--listen=50051", "an address is HOST:PORT"),
        ("--devices=gpu", "--devices takes auto"),
        ("--memory-limit=0", "takes a positive size"),
    ],
)
def test_bad_server_flags(flag, message):
    assert message in refusal(command("serve", "--listen=127.0.0.1:0", flag))


def test_the_default_address_is_loopback():
    assert "default: 127.0.0.1:50051" in " ".join(printed(command("serve", "--help")).split())


def test_sizes():
    sizes = {"100": 100, "2k": 2048, "1.5 GiB": 3 << 29, "8GB": 8 * 10**9, "4Gi": 4 << 30}
    sizes |= {
        "1e9": 10**9,
        "1_000 kB": 10**6,
        "2.G": 2 << 30,
        "+.5MiB": 1 << 19,
        "4.1GB": 41 * 10**8,
    }
    assert {text: parse_size(text, "--flag") for text in sizes} == sizes
    for text in ("1,5GB", "inf", "nan", "1e999", "-1G", "G", "1e", "2 EB", ""):
        with pytest.raises(InvalidArgument, match="--flag"):
            parse_size(text, "--flag")


def test_times():
    times = {"10ms": 0.01, "1e3s": 1000, "1_0 m": 600, ".5H": 1800, "2.d": 172_800, "0.0": 0}
    assert {text: parse_time(text, "--flag", may_be_zero=True) for text in times} == times
    for text in ("1,5s", "60", "0s", "infs", "1e999s", "-1s", "1h30m", "2 years"):
        with pytest.raises(InvalidArgument, match="--flag"):
            parse_time(text, "--flag")


def test_numbers_as_python_spells_them(call):
    result = call("matrix_rank", "[[1., 0], [0, .4]]", "rtol=.5", "--timeout=1m", "--json")
    assert printed(result) == "1\n"
    assert (
        printed(call("multiply", "-.5", "(2j, 1_0)", "--json")) == "[[-0.0, -1.0], [-5.0, 0.0]]\n"
    )
