"""What the command makes of files and typed text, and the SDK of values that are not arrays."""

import gzip
import io
import json
import math
import pickle
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from safetensors.numpy import save, save_file

import ndwire
from ndwire.cli.inputs import read_input
from ndwire.cli.items import files_by_key, read_items
from ndwire.cli.literals import read_attribute
from ndwire.ops.dtypes import DTYPES
from support.numerics import assert_same
from support.servers import command

A = np.arange(6.0).reshape(2, 3)
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(members):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, data)

    return written(write)


def safetensors(header, data):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def items(*paths, patterns=(), ndim=None):
    found = read_items(files_by_key([*map(Path, paths)]), patterns, ndim, False)
    return {item.key: item.inputs[0] for item in found}


NPY, NPZ = written(lambda file: np.save(file, A)), written(lambda file: np.savez(file, a=A))
TORCH = zipped({"model/data.pkl": pickle.dumps(A), "model/data/0": A.tobytes()})
F32 = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
FOREIGN = {
    "a.pt": (TORCH, "PyTorch checkpoint.*safetensors.torch.save_file"),
    "old.pth": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint"),
    **{f"{n}.pkl": (pickle.dumps({"a": A}, n), "pickled") for n in (0, 1, 2, 5)},
    "a.joblib": (written(lambda file: joblib.dump(A, file)), "pickle or joblib"),
    "z.joblib": (written(lambda file: joblib.dump(A, file, compress=3)), "zlib.*joblib"),
    "a.mat": (written(lambda file: scipy.io.savemat(file, {"a": A})), "MATLAB.*loadmat"),
    "a.npy.gz": (gzip.compress(NPY), "gzip"),
    "a.h5": (b"\x89HDF\r\n\x1a\n\0\0", "HDF5.*h5py"),
    "a.gguf": (b"GGUF\3\0\0\0", "GGUF"),
    "a.onnx": (b"\x08\x0d\x3a\x42\x12\1g", "ONNX"),
    "a.parquet": (b"PAR1\x15\4\x15", "Parquet"),
    "a.zip": (zipped({"a.csv": "1,2"}), "zip archive"),
    "a.csv": (b"1,2\n3,4\n", "text that starts with '1,2.*loadtxt"),
    "lfs": (LFS, "Git LFS pointer.*git lfs pull"),
    "page": (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
    "empty": (b"", "empty"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_file_of_another_format_is_named_under_any_suffix(name):
    data, message = FOREIGN[name]
    for path in (name, "x.npy", "x.npz", "x.safetensors"):
        Path(path).write_bytes(data)
        for read in (read_input, items):
            with pytest.raises(ndwire.InvalidArgument, match=f"^cannot read '{path}': .*{message}"):
                read(path)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.npy", NPZ, "a .npz file under another name"),
        ("a.bin", save({"a": A}), "a .safetensors file under another name"),
        ("a.npy", NPY + NPY, "several arrays"),
        ("a.npy", A.tobytes(), "no header"),
        ("a.npz", NPZ.replace(A.tobytes(), bytes(48)), "damaged"),
        ("a.json", LFS, "Git LFS"),
        ("a.safetensors", save({"a": A}) + b"\0", "more bytes"),
        ("a.safetensors", safetensors({"a": F32, "b": F32}, bytes(4)), "overlap"),
        ("a.safetensors", safetensors({"a": F32 | {"shape": [2]}}, bytes(4)), "at the tensor 'a'"),
        ("a.safetensors", safetensors({"a": F32 | {"shape": [-1, -1]}}, bytes(4)), "damaged"),
        ("a.safetensors", safetensors({"a": 1}, b""), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_misnamed_file(name, data, message):
    Path(name).write_bytes(data)
    for read in (read_input, items):
        with pytest.raises(ndwire.InvalidArgument, match=message):
            read(name)


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.npy", NPY), ("a.npz", NPZ), ("a.safetensors", save({"a": A}))],
    ids=["npy", "npz", "safetensors"],
)
def test_a_download_that_was_cut_anywhere_is_called_truncated(name, data):
    for length in range(6, len(data)):
        Path(name).write_bytes(data[:length])
        with pytest.raises(ndwire.InvalidArgument, match="truncated"):
            read_input(name)


def test_safetensors_of_every_dtype_read_as_the_library_wrote_them():
    tensors = {name: A.astype(dtype) for name, dtype in DTYPES.items() if name != "complex128"}
    tensors |= {"scalar": np.array(1.5), "empty": np.ones((0, 3)), "odd": np.ones(3, "i1")}
    save_file(tensors, "a.safetensors", {"format": "np"})
    found = items("a.safetensors")
    assert list(found) == [f"a.safetensors:{name}" for name in sorted(tensors)]
    for name, tensor in tensors.items():
        assert_same(found[f"a.safetensors:{name}"], tensor)


def test_a_member_that_cannot_be_read_fails_alone(server):
    ragged = np.array([[{}, 1]], object)
    np.savez("a.npz", objects=ragged, good=A, float8=A.astype("float8_e5m2"), text=[["x"]])
    unknown = {"dtype": "Q3_NEW", "shape": [2, 4], "data_offsets": [0, 3]}
    good = {"dtype": "F64", "shape": [2, 3], "data_offsets": [3, 51]}
    Path("b.safetensors").write_bytes(safetensors({"q": unknown, "w": good}, b"abc" + A.tobytes()))
    result = command("job", "submit", "negative", ".", "--ndim=2", "--address", server.address)
    results = {item.key: item for item in server.client.jobs.get(result.stdout.strip()).results()}
    for key in ("a.npz:good", "b.safetensors:w"):
        assert_same(results.pop(key).value, -A)
        assert_same(read_input(key), A)
    messages = {
        "a.npz:objects": "'objects' holds pickled",
        "a.npz:float8": "dtype",
        "a.npz:text": "holds text",
        "b.safetensors:q": "'q' is Q3_NEW",
    }
    assert results.keys() == messages.keys()
    for key, message in messages.items():
        assert message in str(results[key].error)


class Trap:
    def __reduce__(self):
        return Path("unpickled").touch, ()


def test_nothing_is_unpickled():
    np.save("a.npy", np.array([Trap()]))
    np.savez("a.npz", a=np.array([Trap()]))
    Path("a.pkl").write_bytes(pickle.dumps(Trap()))
    for name in ("a.npy", "a.npz", "a.pkl"):
        with pytest.raises(ndwire.InvalidArgument, match="pickled"):
            read_input(name)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dia", "bsr"])
def test_a_sparse_matrix_is_not_taken_for_its_parts(form):
    scipy.sparse.save_npz("s.npz", scipy.sparse.coo_array(A).asformat(form))
    np.save("w.npy", A)
    for read in (lambda: read_input("s.npz"), lambda: items("."), lambda: items(".", ndim=2)):
        with pytest.raises(ndwire.InvalidArgument, match=r"SciPy sparse matrix.*toarray"):
            read()
    assert list(items(".", patterns=["w"])) == ["w.npy"]
    assert read_input("s.npz:shape").tolist() == [2, 3]


@pytest.fixture
def model():
    """A sharded model as a Hugging Face cache keeps it: links to files that have no suffix."""
    folder = Path("cache/snapshots/main")
    folder.mkdir(parents=True)
    Path("cache/blobs").mkdir()
    index = {"metadata": {}, "weight_map": {"c": SECOND, "a": FIRST, "b": FIRST}}
    files = {
        FIRST: save({"a": A, "b": 2 * A}),
        SECOND: save({"c": 3 * A}),
        INDEX: json.dumps(index).encode(),
        "config.json": b"{}",
    }
    for number, (name, data) in enumerate(files.items()):
        Path(f"cache/blobs/{number}").write_bytes(data)
        (folder / name).symlink_to(f"../../blobs/{number}")
    return folder


def test_an_index_says_what_a_model_is(model, capsys):
    keys = [f"{FIRST}:a", f"{FIRST}:b", f"{SECOND}:c"]
    assert list(items("cache")) == [f"snapshots/main/{key}" for key in keys]
    assert not capsys.readouterr().err
    save_file({"a": A}, model / "consolidated.safetensors")
    (model / "pytorch_model.bin").write_bytes(TORCH)
    (model / SECOND).write_bytes(save({"c": 3 * A, "a": -A}))
    for source in (model, model / INDEX):
        np.testing.assert_equal(items(source), dict(zip(keys, [A, 2 * A, 3 * A], strict=True)))
    notes = capsys.readouterr().err
    for name in ("consolidated.safetensors", "pytorch_model.bin", "a"):
        assert f"left out '{name}'" in notes
    assert len(items(model / SECOND, model)) == 4
    assert_same(read_input(f"{model / INDEX}:a"), A)
    for suffix, message in {"": "holds 3 tensors.*FILE:NAME", ":d": "unknown tensor"}.items():
        with pytest.raises(ndwire.InvalidArgument, match=message):
            read_input(f"{model / INDEX}{suffix}")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (SECOND, None, f"lacks 1 of its 2 shards: '{SECOND}'"),
        ("../../blobs/1", None, f"lacks 1 of its 2 shards: '{SECOND}'"),
        (FIRST, save({"a": A}), f"'{FIRST}' lacks 'b'"),
        (SECOND, save({"c": A})[:-1], "truncated"),
        (SECOND, LFS, "Git LFS"),
        (INDEX, b"<html>", "HTML"),
        (INDEX, b'{"weight_map": {"a": ["x"]}}', "no weight_map"),
        (INDEX, b'{"weight_map": {"a": "../x.safetensors"}}', "outside its folder"),
        (INDEX, b'{"weight_map": {"a": "pytorch_model-1.bin"}}', "not .safetensors.*torch.load"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_part_of_a_model_is_refused_before_any_item_is_read(model, name, data, message):
    (model / name).unlink()
    if data:
        (model / name).write_bytes(data)
    for source in (Path("cache"), model, model / INDEX):
        with pytest.raises(ndwire.InvalidArgument, match=message):
            files_by_key([source])


def test_half_a_model_exits_with_1_and_leaves_no_job(model, server):
    def submit(source):
        return command("job", "submit", "negative", source, "--address", server.address)

    job = server.client.jobs.get(submit(model / INDEX).stdout.strip())
    assert [item.value.sum() for item in job.results()] == [-15, -30, -45]
    before = len(server.client.jobs.list())
    for name in (SECOND, INDEX):
        (model / name).unlink()
        result = submit(model)
        assert (result.returncode, SECOND in result.stderr) == (1, True)
    assert len(server.client.jobs.list()) == before
    assert len(items(model / FIRST)) == 2


def test_a_folder_with_only_other_formats_names_one():
    Path("pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "pytorch_model.bin"}}')
    Path("pytorch_model.bin").write_bytes(TORCH)
    with pytest.raises(ndwire.InvalidArgument, match=r"pytorch_model\.bin': it is a PyTorch"):
        items(".")


def test_literals():
    spellings = [".5", "5.", "+1", "-.5e-3", "1_000", "0x10", "1-2j", "True", "None", "[1., .5,]"]
    for text in [*spellings, "(2, -1)", "(3,)", "'float32'"]:
        assert repr(read_attribute(text)) == repr(eval(text))
    words = {"-Inf": -math.inf, "NaN": math.nan, "[nan, +inf]": [math.nan, math.inf], "TRUE": True}
    assert repr({text: read_attribute(text) for text in words}) == repr(words)
    for text in ("ij,jk", "...", "bfloat16", "1,5", "1,000", "2**3", "[1 -2]", "1],[2", "f()", ""):
        assert read_attribute(text) == text
        with pytest.raises(ndwire.InvalidArgument, match="neither a file"):
            read_input(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[1, "N/A"]]', "'N/A', which is no number"),
        ("[1, null]", "None, which is no number"),
        ('{"u": [1], "v": [2]}', r"an object with the keys \['u', 'v'\]"),
        ("[1,\n2,\n]", "it is not JSON.*line"),
    ],
)
def test_a_json_file_that_is_no_array(text, message):
    Path("a.json").write_text(text)
    with pytest.raises(ndwire.InvalidArgument, match=f"^cannot read 'a.json': .*{message}"):
        read_input("a.json")


def test_large_integers_are_not_rounded():
    Path("a.json").write_text(json.dumps([2**64 - 1, 1]))
    for text in ("a.json", f"[{2**64 - 1}, 1]"):
        assert_same(read_input(text), np.array([2**64 - 1, 1], np.uint64))
    with pytest.raises(ndwire.InvalidArgument, match="neither int64 nor uint64"):
        read_input(f"[{2**63 + 1}, -1]")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (scipy.sparse.csr_matrix(A), r"SciPy sparse matrix.*\.toarray\(\)"),
        (scipy.sparse.dok_array(A), "SciPy sparse matrix"),
        ([scipy.sparse.csr_array(A)] * 2, "SciPy sparse matrix"),
        ([A, np.ma.masked_less(A, 1)], "would lose its mask"),
        ("a.npy", "text, 'a.npy'.*numpy.load.*tensors.get"),
        (Path("a.npy"), "text, 'a.npy'"),
        (np.load(io.BytesIO(NPZ)), r"mapping with the keys \['a'\]"),
        (map(float, "12"), "make a list"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_is_no_array_is_named(client, value, message):
    def fail_as_an_item(x):
        raise next(client.jobs.submit("negative", [x]).results()).error

    for use in (
        lambda x: client.call("negative", x),
        lambda x: client.tensors.put("never", x),
        client.put,
        fail_as_an_item,
    ):
        with pytest.raises(ndwire.InvalidArgument, match=message):
            use(value)


@pytest.mark.parametrize(
    ("value", "message"),
    [("weights/", "job submit"), (Path("a.npz"), "job submit"), (scipy.sparse.eye(2), "toarray")],
)
def test_items_that_are_a_path_or_a_sparse_matrix_are_refused(client, value, message):
    with pytest.raises(ndwire.InvalidArgument, match=message):
        client.jobs.submit("negative", value)
