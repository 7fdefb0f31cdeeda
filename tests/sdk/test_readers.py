"""Reading rows of .npy, .npz and .safetensors files: values, bytes read, memory, and change."""

import io
import json
import os
import struct
import sys
import threading
import tracemalloc
import zipfile
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ndwire
from ndwire._formats import dense
from ndwire._formats.files import find_tensor, tensors_in
from ndwire._formats.paths import LocalPath
from ndwire._formats.selection import select
from ndwire.cli import inputs, items
from ndwire.ops.dtypes import BFLOAT16
from support.files import Watched
from support.numerics import assert_same

ZIPS = {"stored": 0, "deflated": 8, "bzip2": 12, "lzma": 14}
KINDS = ["npy", *ZIPS, "safetensors"]
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
NOISE = np.random.default_rng(0).integers(0, 99, (2048, 64)).astype("f4")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(kind, array):
    """Writes one array with its format's own library."""
    path = Path(f"a.{'npz' if kind in ZIPS else kind}")
    if kind == "npy":
        np.save(path, array)
    elif kind == "safetensors":
        save_file({"x": array}, path)
    elif kind in ("stored", "deflated"):
        (np.savez if kind == "stored" else np.savez_compressed)(path, x=array)
    else:
        with zipfile.ZipFile(path, "w", ZIPS[kind]) as archive, archive.open("x.npy", "w") as file:
            np.save(file, array)
    return Watched(LocalPath(path))


def refusal(read):
    with pytest.raises(ndwire.InvalidArgument) as failure:
        read()
    return failure.value


@pytest.mark.parametrize("kind", KINDS)
def test_any_rows_of_any_layout(kind, monkeypatch):
    rng = np.random.default_rng(KINDS.index(kind))
    for case in range(40):
        monkeypatch.setattr(dense, "PIECE_BYTES", int(rng.choice([24, 1000, 1 << 20])))
        monkeypatch.setattr(dense, "_LOCAL_GAP", int(rng.choice([0, 1 << 20])))
        shape = [rng.integers(1, 30), *rng.integers(1, 5, case % 4)]
        array = rng.integers(0, 99, shape).astype(rng.choice(["u1", "f2", "i4", "c8"]))
        stored = array
        if kind != "safetensors":
            stored = array.astype(array.dtype.newbyteorder(rng.choice(["<", ">"])), "CFF"[case % 3])
        entry = find_tensor(write(kind, stored), None)
        start, stop = sorted(rng.integers(0, len(array) + 1, 2).tolist())
        out = np.empty_like(array[start:stop])
        assert entry.read(range(start, stop), out) is out
        assert_same(out, array[start:stop])
        assert_same(entry.read(), array)
    for array in (np.array(2.5), np.ones((0, 3)), np.ones((3, 0))):
        assert_same(find_tensor(write(kind, array), None).read(), array)


def test_rows_and_buffers_that_do_not_fit_are_refused():
    entry = find_tensor(write("npy", NOISE), None)
    for rows in (range(-1, 2), range(2049), range(0, 4, 2), range(3, 2)):
        assert "so no rows" in str(refusal(lambda rows=rows: entry.read(rows)))
    for out in (NOISE[1:], NOISE.astype("i4"), NOISE.copy("F")):
        with pytest.raises(ValueError, match="C-contiguous"):
            entry.read(out=out)


@pytest.mark.parametrize(
    ("kind", "order"),
    [("npy", "C"), ("npy", "F"), ("stored", "C"), ("stored", "F"), ("safetensors", "C")],
)
def test_only_the_header_and_the_rows_are_read(kind, order):
    array = NOISE.reshape(-1, 4).copy(order)
    entry = find_tensor(path := write(kind, array), None)
    assert path.log.bytes < 500
    path.log.bytes = 0
    assert_same(entry.read(range(9000, 9010)), array[9000:9010])
    assert path.log.bytes == array[9000:9010].nbytes


def test_the_blocks_of_a_compressed_member_unpack_it_once():
    entry = find_tensor(path := write("deflated", NOISE), None)
    blocks = [entry.read(range(start, start + 64)) for start in range(0, len(NOISE), 64)]
    assert_same(np.concatenate(blocks), NOISE)
    assert path.log.bytes < Path("a.npz").stat().st_size + 2 * NOISE.nbytes


@pytest.mark.parametrize(
    ("kind", "dtype", "order"),
    [
        ("npy", "<f4", "C"),
        ("npy", ">f4", "C"),
        ("npy", "<f4", "F"),
        ("deflated", "<f4", "C"),
        ("safetensors", "float8_e5m2", "C"),
    ],
)
def test_a_read_keeps_within_its_scratch_memory_and_can_be_cancelled(
    kind, dtype, order, monkeypatch
):
    monkeypatch.setattr(dense, "PIECE_BYTES", 1 << 18)
    entry = find_tensor(write(kind, np.ones((4096, 1024), dtype, order)), None)
    out = np.empty(entry.shape, entry.dtype)
    tracemalloc.start()
    entry.read(out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - 20_000 < entry.scratch_bytes() < out.nbytes / 4
    calls = count()

    def cancel():
        if next(calls) == 3:
            raise ndwire.Cancelled("enough")

    entry.path.log.bytes = 0
    with pytest.raises(ndwire.Cancelled):
        entry.read(checkpoint=cancel)
    assert entry.path.log.bytes < 1 << 20


@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_value_of_fp8_is_read_as_bfloat16(dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype).reshape(16, 16)
    write("safetensors", values)
    read = inputs.read_input("a.safetensors")
    assert read.dtype == BFLOAT16
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(read.astype("f8"), values.astype("f8"))


@pytest.mark.torch
def test_what_pytorch_saves():
    import safetensors.torch
    import torch

    every = torch.arange(256, dtype=torch.uint8)
    tensors = {name: every.clone().view(getattr(torch, name)) for name in FLOAT8}
    tensors["bfloat16"] = torch.linspace(-3, 3, 256, dtype=torch.bfloat16)
    safetensors.torch.save_file(tensors, "a.safetensors")
    for name, tensor in tensors.items():
        read = inputs.read_input(f"a.safetensors:{name}")
        np.testing.assert_array_equal(read.astype("f4"), tensor.float().numpy())
    torch.save(tensors, "a.pt")
    assert "PyTorch checkpoint" in str(refusal(lambda: inputs.read_input("a.pt")))


@pytest.mark.parametrize("kind", ["npy", "safetensors"])
def test_any_byte_but_zero_is_true(kind):
    entry = find_tensor(write(kind, np.array([0, 1, 2, 255], np.uint8).view(bool)), None)
    assert entry.read().view(np.uint8).tolist() == [0, 1, 1, 1]


def rewrite(path):
    """Changes a byte, and keeps the size and the time of modification."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"\1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    Path("new").write_bytes(path.read_bytes())
    Path("new").replace(path)


@pytest.mark.parametrize("kind", ["npy", "stored", "deflated", "safetensors"])
@pytest.mark.parametrize("change", [rewrite, replace, lambda path: os.truncate(path, 200)])
def test_a_file_that_changes_before_or_during_a_read(kind, change, monkeypatch):
    monkeypatch.setattr(dense, "PIECE_BYTES", 1 << 14)
    entry, calls = find_tensor(path := write(kind, NOISE[:512]), None), count()

    def change_once():
        if next(calls) == 2:
            change(path.inner.path)

    assert refusal(lambda: entry.read(checkpoint=change_once)).reason == "FILE_CHANGED"
    assert refusal(entry.read).reason == "FILE_CHANGED"


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a reader wait for a write")
def test_a_writer_that_keeps_the_size_never_gives_mixed_values():
    versions = [np.full(1 << 19, n) for n in range(3)]
    path, stop, outcomes = write("npy", versions[0]).inner, threading.Event(), []

    def keep_writing():
        with Path("a.npy").open("r+b", buffering=0) as file:
            for turn in count():
                file.seek(128)
                file.write(versions[turn % 3])
                if stop.wait(turn % 8 * 0.002):
                    return

    (writer := threading.Thread(target=keep_writing)).start()
    try:
        while min(outcomes.count("whole"), outcomes.count("FILE_CHANGED")) < 15:
            try:
                values = find_tensor(path, None).read()
            except ndwire.Error as failure:
                outcomes.append(failure.reason)
            else:
                assert values.min() == values.max()
                outcomes.append("whole")
    finally:
        stop.set()
        writer.join()
    assert set(outcomes) == {"whole", "FILE_CHANGED"}


@pytest.mark.parametrize("order", "CF")
def test_a_damaged_member_is_noticed_when_the_command_splits_it(order, monkeypatch):
    monkeypatch.setattr(items, "_READ_BYTES", 1 << 16)
    path = write("stored", NOISE.copy(order)).inner.path

    def split():
        return [
            each.inputs[0] for each in items.read_items(items.files_by_key([path]), (), 1, True)
        ]

    assert_same(np.stack(split()), NOISE)
    rewrite(path)
    assert "Bad CRC-32" in str(refusal(split))


def test_the_commands_large_tensor_is_off_the_heap_and_outlives_its_file(monkeypatch):
    monkeypatch.setattr(inputs, "_SPOOLED_BYTES", NOISE.nbytes)
    path = write("npy", NOISE.copy("F")).inner.path
    assert isinstance((read := inputs.read_input("a.npy")).base, np.memmap)
    path.write_bytes(b"")
    assert np.array_equal(read, NOISE)


def test_the_command_says_when_a_large_tensor_has_no_room(tmp_path):
    with (path := tmp_path / "vast.npy").open("wb") as file:
        file.write(npy((1 << 40,)))
        file.truncate(file.tell() + (8 << 40))
    with pytest.raises(ndwire.InvalidArgument, match="set TMPDIR"):
        inputs.read_input(str(path))


def npy(shape, descr="<f8"):
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text


def safetensors(text):
    return struct.pack("<Q", len(text)) + text.encode()


def tensor(shape):
    return safetensors(json.dumps({"x": {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}}))


def npz(data, method=zipfile.ZIP_DEFLATED, **claims):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        archive.writestr("x.npy", data)
        archive.writestr("y.txt", "")
        for field, value in claims.items():
            setattr(archive.getinfo("x.npy"), field, value)
    return file.getvalue()


HOSTILE = {
    "huge.npy": (lambda: npy((2**40, 2**20)), "truncated"),
    "negative.npy": (lambda: npy((-1, -1)), "no header"),
    "axes.npy": (lambda: npy((1,) * 3000), "no header"),
    "many axes.npy": (lambda: npy((1,) * 40) + bytes(8), "at most 32 axes"),
    "empty rows.npy": (lambda: npy((2**50, 0)), "too many empty rows"),
    "empty but huge.npy": (lambda: npy((1, 0, 2**62, 2**62)), "too large"),
    "deep.npy": (lambda: npy("(" * 4000 + ")" * 4000), "no header"),
    "long.npy": (lambda: b"\x93NUMPY\2\0\xff\xff\xff\xff" + bytes(99), "no header"),
    "text.npy": (lambda: npy((1,), "<U1") + bytes(4), "holds text"),
    "deep.safetensors": (lambda: safetensors('{"a":' + "[" * 200_000), "damaged"),
    "wide.safetensors": (
        lambda: safetensors('{"a":[' + "[]," * 3_000_000 + "0]}"),
        "header is damaged;",
    ),
    "axes.safetensors": (lambda: tensor([2**62] * 100_000), "damaged"),
    "deep.safetensors.index.json": (lambda: b"[" * 200_000, "nested too deeply"),
    "huge.npz": (lambda: npz(npy((2**40,))), "fewer bytes"),
    "bomb.npz": (lambda: npz(npy((2**40,)), file_size=2**44), "cannot be as large"),
    "overlap.npz": (lambda: npz(npy((1,)), compress_size=2**20), "overlap"),
    "secret.npz": (lambda: npz(npy((1,)), flag_bits=1), "encrypted"),
    "method.npz": (lambda: npz(npy((1,)), compress_type=99), "not supported"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_header_is_one_failure(name):
    make, message = HOSTILE[name]
    Path(name).write_bytes(make())
    (found,) = select(LocalPath(Path()), [name], split=True)
    assert message in str(found.failure)


@pytest.mark.parametrize("kind", ["deflated", "bzip2", "lzma"])
def test_a_member_is_unpacked_no_further_than_its_array_and_its_data(kind):
    Path("a.npz").write_bytes(npz(npy((2,)) + bytes(12 << 20), ZIPS[kind]))
    tracemalloc.start()
    assert inputs.read_input("a.npz").tolist() == [0, 0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 << 20
    Path("a.npz").write_bytes(npz(npy((99,)) + bytes(200), ZIPS[kind], file_size=1000))
    assert "truncated" in str(refusal(lambda: inputs.read_input("a.npz")))


@pytest.mark.parametrize("kind", KINDS)
def test_no_damage_to_a_file_escapes_as_another_exception(kind):
    path = write(kind, NOISE[:3, :9])
    whole, rng, refused = path.inner.path.read_bytes(), np.random.default_rng(1), 0
    for _ in range(60):
        data = np.frombuffer(whole, np.uint8).copy()
        data[rng.integers(0, len(data), 2)] = rng.integers(0, 256, 2)
        path.inner.path.write_bytes(data)
        try:
            for entry in tensors_in(path):
                entry.read()
        except ndwire.InvalidArgument:
            refused += 1
    assert refused > 20


def test_a_named_pipe_is_refused_without_waiting():
    os.mkfifo("a.npy")
    assert "no regular file" in str(refusal(lambda: inputs.read_input("a.npy")))
